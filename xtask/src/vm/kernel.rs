//! The kernel that `--kernel` names, with its modules. It is never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::image;
use crate::apt::Apt;
use crate::arch::Arch;
use crate::{cache, shell};

/// Most of a kernel's bulk, none of which a guest has.
const UNUSED: [&str; 7] = [
    "sound",
    "drivers/gpu",
    "drivers/infiniband",
    "drivers/media",
    "drivers/scsi",
    "drivers/staging",
    "drivers/net/wireless",
];

pub struct Kernel {
    /// As `uname -r` has it.
    pub release: String,
    pub image: PathBuf,
    /// Holds `lib/modules`, which is empty if the kernel came without any.
    root: PathBuf,
}

impl Kernel {
    /// `choice` is a series such as `6.1`, a package's file or an image. An image's modules are
    /// copied into `work`.
    pub fn get(arch: Arch, choice: &str, work: &Path) -> Result<Self> {
        let path = Path::new(choice);
        if choice.chars().all(|c| c.is_ascii_digit() || c == '.') {
            return Self::from_package(arch, &search(arch, choice)?, None);
        }
        ensure!(path.is_file(), "--kernel {choice} is neither a file nor a series such as 6.1");
        if !choice.ends_with(".deb") {
            return Self::from_image(arch, path, work)
                .with_context(|| format!("cannot use {choice} as a kernel"));
        }
        let field = |name| {
            let text = shell::output(Command::new("dpkg-deb").args(["--field", choice, name]))?;
            anyhow::Ok(text.trim().to_owned())
        };
        let built_for = field("Architecture")?;
        ensure!(built_for == arch.debian_name(), "{choice} is for {built_for}; is --arch right?");
        Self::from_package(arch, &field("Package")?, Some(path))
    }

    /// Without a `file` the package is downloaded.
    fn from_package(arch: Arch, package: &str, file: Option<&Path>) -> Result<Self> {
        let release = package.strip_prefix("linux-image-");
        let release = release.with_context(|| format!("{package} is not a kernel"))?;
        let release = release.trim_end_matches("-unsigned").to_owned();
        let image = format!("boot/vmlinuz-{release}");
        // A package that is built again keeps its name.
        let built = file.map(|file| fs::metadata(file)?.modified()).transpose()?;
        let root = cache::entry(package, (UNUSED, built), |root| {
            let deb = match file {
                Some(file) => file.to_owned(),
                None => Apt::open(arch)?.download(package, root)?,
            };
            shell::run(Command::new("dpkg-deb").arg("--extract").arg(&deb).arg(root))?;
            if file.is_none() {
                fs::remove_file(deb)?;
            }
            ensure!(root.join(&image).exists(), "{package} holds no {image}");
            if !root.join("lib").exists() {
                std::os::unix::fs::symlink("usr/lib", root.join("lib"))?;
            }
            index_modules(root, &release)
        })?;
        Ok(Self { release, image: root.join(image), root })
    }

    fn from_image(arch: Arch, path: &Path, work: &Path) -> Result<Self> {
        let image = fs::canonicalize(path)?;
        let release = image::release(arch, &image, &fs::read(&image)?)?;
        let kernel = Self { release, image, root: work.join("kernel") };
        fs::create_dir_all(kernel.modules_dir())?;
        let places = image::module_dirs(&kernel.image, &kernel.release);
        let has_modules = |dir: &&PathBuf| {
            ["kernel", "modules.builtin"].iter().any(|name| dir.join(name).exists())
        };
        let Some(modules) = places.iter().find(has_modules) else {
            eprintln!(
                "Linux {} has no modules in {places:?}, so all that the tests use must be built in.",
                kernel.release
            );
            return Ok(kernel);
        };
        // A copy, since an unpacked rpm lacks the index that depmod writes.
        let copy = kernel.modules_dir().join(&kernel.release);
        shell::run(Command::new("cp").arg("-RH").arg(modules).arg(copy))?;
        index_modules(&kernel.root, &kernel.release)?;
        Ok(kernel)
    }

    /// What the guest has as `/lib/modules`.
    pub fn modules_dir(&self) -> PathBuf {
        self.root.join("lib/modules")
    }

    /// The files of these modules and of those that they need, in the order of loading. One that
    /// is built in has none.
    pub fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        if !self.modules_dir().join(&self.release).exists() {
            return Ok(files);
        }
        let mut modprobe = shell::system("modprobe");
        modprobe.args(["--config", "/dev/null", "--dirname"]).arg(&self.root);
        modprobe.args(["--set-version", &self.release, "--all", "--show-depends"]).args(names);
        let lines = shell::output(&mut modprobe).with_context(|| {
            format!("Linux {} needs {} to boot a guest", self.release, names.join(", "))
        })?;
        for line in lines.lines() {
            let file = line.strip_prefix("insmod ").map(|file| PathBuf::from(file.trim()));
            files.extend(file.filter(|file| !files.contains(file)));
        }
        Ok(files)
    }
}

/// Drops the unused modules under `root`, and lists the others for modprobe.
fn index_modules(root: &Path, release: &str) -> Result<()> {
    let modules = root.join("lib/modules").join(release).join("kernel");
    let unused = UNUSED.iter().map(|path| modules.join(path));
    unused.filter(|path| path.exists()).try_for_each(fs::remove_dir_all)?;
    shell::run(shell::system("depmod").arg("--basedir").arg(root).arg(release))
}

fn search(arch: Arch, series: &str) -> Result<String> {
    let apt = Apt::open(arch)?;
    match newest(&apt.names("linux-image-")?, arch, series) {
        Some(package) => Ok(package.to_owned()),
        None => bail!(
            "apt knows no Linux {series} for {}: use Debian 12, or give --kernel a file ({})",
            arch.debian_name(),
            apt.hint()
        ),
    }
}

/// Of the plain flavour, since the cloud one has few drivers.
fn newest<'a>(packages: &'a str, arch: Arch, series: &str) -> Option<&'a str> {
    let numbers = |package: &str| {
        let version = package.strip_prefix(&format!("linux-image-{series}."))?;
        let version = version.strip_suffix(arch.debian_name())?.strip_suffix('-')?;
        let numbers = version.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
        version.ends_with(|c: char| c.is_ascii_digit()).then(|| numbers.collect::<Vec<u32>>())
    };
    let found = packages.split_whitespace().filter_map(|name| Some((numbers(name)?, name)));
    found.max().map(|(_, name)| name)
}

#[test]
fn newest_plain_kernel_of_the_series_is_chosen() {
    let packages = "linux-image-6.1.0-9-amd64 linux-image-6.1.0-48-amd64 linux-image-6.12-amd64
        linux-image-6.1.0-50-cloud-amd64 linux-image-6.1.0-50-amd64-dbg
        linux-image-6.12.95+deb12-amd64 linux-image-6.12.101+deb12-amd64
        linux-image-6.12.102+deb12-rt-amd64";
    assert_eq!(newest(packages, Arch::Amd64, "6.1"), Some("linux-image-6.1.0-48-amd64"));
    assert_eq!(newest(packages, Arch::Amd64, "6.12"), Some("linux-image-6.12.101+deb12-amd64"));
    assert_eq!(newest(packages, Arch::Amd64, "6.6"), None);
    assert_eq!(newest(packages, Arch::Arm64, "6.1"), None);
}
