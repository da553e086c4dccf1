//! Debian packages that are unpacked into the cache, and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::{setup, shell};

/// Most of a kernel's bulk, none of which a guest has.
const UNUSED: [&str; 6] = [
    "sound",
    "drivers/gpu",
    "drivers/media",
    "drivers/scsi",
    "drivers/net/ethernet",
    "drivers/net/wireless",
];

pub struct Kernel {
    /// As `uname -r` has it.
    pub release: String,
    pub root: PathBuf,
}

impl Kernel {
    /// `choice` is a series such as `6.1`, or a package's file.
    pub fn get(choice: &str) -> Result<Self> {
        let file = Some(Path::new(choice)).filter(|_| choice.ends_with(".deb"));
        let package = match file {
            Some(file) => {
                shell::output(Command::new("dpkg-deb").arg("--field").arg(file).arg("Package"))?
            }
            None => search(choice)?,
        };
        let package = package.trim();
        let release = package.strip_prefix("linux-image-");
        let release = release.with_context(|| format!("{package} is not a kernel"))?;
        let release = release.trim_end_matches("-unsigned").to_owned();
        let root = unpacked(package, file, |root| {
            if !root.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
            }
            shell::run(shell::system("depmod").arg("--basedir").arg(root).arg(&release))
        })?;
        Ok(Self { release, root })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// The files of these modules and of those that they need, in the order of loading.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let mut modprobe = shell::system("modprobe");
        modprobe.args(["--config", "/dev/null", "--dirname"]).arg(&self.root);
        modprobe.args(["--set-version", &self.release, "--all", "--show-depends"]).args(names);
        let mut files = Vec::new();
        for line in shell::output(&mut modprobe)?.lines() {
            let file = line.strip_prefix("insmod ").map(|file| PathBuf::from(file.trim()));
            files.extend(file.filter(|file| !files.contains(file)));
        }
        Ok(files)
    }
}

/// One that needs no library.
pub fn busybox() -> Result<PathBuf> {
    let root = unpacked("busybox-static", None, |_| Ok(()))?;
    let mut places = ["usr/bin/busybox", "bin/busybox"].into_iter().map(|path| root.join(path));
    places.find(|path| path.exists()).context("busybox-static holds no busybox")
}

fn search(series: &str) -> Result<String> {
    let names = shell::output(Command::new("apt-cache").args(["pkgnames", "linux-image-"]))?;
    newest(&names, series).map(str::to_owned).with_context(|| {
        format!(
            "apt knows no Linux {series}: run `apt-get update` on Debian 12, or give --kernel a \
             package's file"
        )
    })
}

/// Of the plain flavour, since the cloud one cannot mount a shared directory.
fn newest<'a>(packages: &'a str, series: &str) -> Option<&'a str> {
    let numbers = |package: &str| {
        let version = package.strip_prefix(&format!("linux-image-{series}."))?;
        let version = version.strip_suffix("-amd64")?;
        let numbers = version.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
        version.ends_with(|c: char| c.is_ascii_digit()).then(|| numbers.collect::<Vec<u32>>())
    };
    let found = packages.split_whitespace().filter_map(|name| Some((numbers(name)?, name)));
    found.max().map(|(_, name)| name)
}

/// The directory of a package's files. Without a `file` the package is downloaded.
fn unpacked(
    package: &str,
    file: Option<&Path>,
    finish: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let root = setup::cache_dir()?.join(package);
    let complete = root.join("complete");
    if complete.exists() {
        return Ok(root);
    }
    eprintln!("Unpacking {package} into {}", root.display());
    if root.exists() {
        fs::remove_dir_all(&root)?;
    }
    let download = root.join("download");
    fs::create_dir_all(&download)?;
    let file = match file {
        Some(file) => file.to_owned(),
        None => {
            shell::output(
                Command::new("apt-get").args(["download", package]).current_dir(&download),
            )?;
            fs::read_dir(&download)?.next().context("apt-get downloaded nothing")??.path()
        }
    };
    shell::run(Command::new("dpkg-deb").arg("--extract").arg(file).arg(&root))?;
    fs::remove_dir_all(download)?;
    for modules in ["lib/modules", "usr/lib/modules"] {
        for release in fs::read_dir(root.join(modules)).into_iter().flatten() {
            let kernel = release?.path().join("kernel");
            let unused = UNUSED.iter().map(|path| kernel.join(path));
            unused.filter(|path| path.exists()).try_for_each(fs::remove_dir_all)?;
        }
    }
    finish(&root)?;
    fs::write(complete, "")?;
    Ok(root)
}

#[test]
fn newest_plain_kernel_of_the_series_is_chosen() {
    let packages = "linux-image-6.1.0-9-amd64 linux-image-6.1.0-48-amd64 linux-image-6.12-amd64
        linux-image-6.1.0-50-cloud-amd64 linux-image-6.1.0-50-amd64-dbg
        linux-image-6.12.95+deb12-amd64 linux-image-6.12.101+deb12-amd64
        linux-image-6.12.102+deb12-rt-amd64";
    assert_eq!(newest(packages, "6.1"), Some("linux-image-6.1.0-48-amd64"));
    assert_eq!(newest(packages, "6.12"), Some("linux-image-6.12.101+deb12-amd64"));
    assert_eq!(newest(packages, "6.6"), None);
}
