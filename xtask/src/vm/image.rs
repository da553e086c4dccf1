//! What a bare kernel image says of itself, and where its modules lie.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;

/// The release of the kernel at `path`, whose contents are `image`.
pub fn release(arch: Arch, path: &Path, image: &[u8]) -> Result<String> {
    let has = |offset: usize, magic: &[u8]| image.get(offset..offset + magic.len()) == Some(magic);
    let text = match arch {
        Arch::Amd64 => {
            ensure!(has(0x202, b"HdrS"), "it is not an x86-64 bzImage; is --arch right?");
            // The boot protocol's `kernel_version`.
            let pointer = image.get(0x20e..0x210).map(|it| u16::from_le_bytes([it[0], it[1]]));
            pointer.filter(|&it| it != 0).and_then(|it| image.get(usize::from(it) + 0x200..))
        }
        Arch::Arm64 => {
            let is_image = has(0x38, b"ARM\x64") || has(0, b"\x1f\x8b");
            ensure!(is_image, "it is not an arm64 Image, plain or gzipped; is --arch right?");
            const BANNER: &[u8] = b"Linux version ";
            let mut places = image.windows(BANNER.len() + 1);
            let start = places
                .position(|it| it.starts_with(BANNER) && it.last().is_some_and(u8::is_ascii_digit));
            start.map(|start| &image[start + BANNER.len()..])
        }
    };
    let word = text.and_then(|text| text.split(|byte| !byte.is_ascii_graphic()).next());
    let word = word.and_then(|word| str::from_utf8(word).ok());
    let is_release = |it: &&str| it.starts_with(|c: char| c.is_ascii_digit()) && !it.contains('/');
    let release = word.filter(is_release).or_else(|| release_in(path).filter(is_release));
    Ok(release.context("it does not state its release: name it vmlinuz-RELEASE")?.to_owned())
}

fn release_in(path: &Path) -> Option<&str> {
    let dir = path.parent()?;
    let by_dir = || dir.parent()?.ends_with("modules").then_some(dir.file_name()?.to_str()?);
    path.file_name()?.to_str()?.strip_prefix("vmlinuz-").or_else(by_dir)
}

/// Where distributions keep the modules of the image at `path`, the likeliest place first.
pub fn module_dirs(path: &Path, release: &str) -> Vec<PathBuf> {
    let Some(dir) = path.parent() else { return Vec::new() };
    if dir.parent().is_some_and(|it| it.ends_with("modules")) {
        return vec![dir.to_owned()];
    }
    let root = if dir.ends_with("boot") { dir.parent().unwrap_or(dir) } else { dir };
    ["lib/modules", "usr/lib/modules"].map(|it| root.join(it).join(release)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(parts: &[(usize, &[u8])]) -> Vec<u8> {
        let mut image = vec![0; 0x400];
        for (offset, bytes) in parts {
            image[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        image
    }

    fn release_of(arch: Arch, path: &str, image: &[u8]) -> String {
        release(arch, Path::new(path), image).unwrap_or_else(|error| error.to_string())
    }

    #[test]
    fn image_is_believed_before_its_path() {
        let x86 = with(&[(0x202, b"HdrS"), (0x20e, &[0, 1]), (0x300, b"5.14.0-1.el9 (a@b) #1")]);
        assert_eq!(release_of(Arch::Amd64, "/boot/vmlinuz-6.1", &x86), "5.14.0-1.el9");
        let arm = with(&[(0x38, b"ARM\x64"), (0x80, b"Linux version %s Linux version 6.6.1 (a")]);
        assert_eq!(release_of(Arch::Arm64, "/boot/vmlinuz-6.1", &arm), "6.6.1");
    }

    #[test]
    fn compressed_image_is_named_by_its_path() {
        let of = |path| release_of(Arch::Arm64, path, b"\x1f\x8b");
        assert_eq!(of("/x/boot/vmlinuz-6.1.0"), "6.1.0");
        assert_eq!(of("/x/lib/modules/5.14.0/vmlinuz"), "5.14.0");
        assert!(of("/x/9.2/Image.gz").contains("does not state its release"));
    }

    #[test]
    fn file_that_is_no_kernel_for_the_processor_is_refused() {
        let x86 = with(&[(0x202, b"HdrS")]);
        assert!(release_of(Arch::Arm64, "/vmlinuz-6.1", &x86).contains("not an arm64 Image"));
        assert!(release_of(Arch::Amd64, "/vmlinuz-6.1", b"").contains("not an x86-64 bzImage"));
    }

    #[test]
    fn modules_are_looked_for_as_red_hat_and_debian_lay_them_out() {
        let first = |path| module_dirs(Path::new(path), "6.1").remove(0);
        for image in ["/x/lib/modules/6.1/vmlinuz", "/x/boot/vmlinuz-6.1", "/x/bzImage"] {
            assert_eq!(first(image), Path::new("/x/lib/modules/6.1"));
        }
    }
}
