//! `cargo xtask image`: a container image as an OCI archive, made with no container engine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::apt::Apt;
use crate::arch::Arch;
use crate::package;
use crate::setup::{self, tool};
use crate::shell;

/// `doctor` runs `nft` and `ethtool`, and `track` and `notify` commands may need a shell.
const PACKAGES: [&str; 6] = ["libc6", "libgcc-s1", "busybox", "ethtool", "netbase", "nftables"];
/// As the manifests in `packaging/container` have it.
const NAME: &str = "localhost/fairlead:latest";
/// A runtime cannot make a mount point in a root that is read-only.
const MOUNT_POINTS: &str = "dev proc sys tmp etc/fairlead run/bpf run/fairlead var/lib/fairlead";

pub fn run(options: &package::Options) -> Result<()> {
    let archive =
        build(options.arch, &options.binary()?, &options.arch.target_dir()?.join("image"))?;
    println!("{}", archive.display());
    Ok(())
}

pub fn build(arch: Arch, binary: &Path, output: &Path) -> Result<PathBuf> {
    setup::install(&[&[tool("dpkg", "dpkg-deb"), tool("umoci", "umoci")]])?;
    if output.exists() {
        fs::remove_dir_all(output)?;
    }
    let work = output.join("work");
    lay_out(arch, binary, &work)?;
    let image = format!("layout:{NAME}");
    let settings = format!(
        "--os linux --architecture {} --config.entrypoint /usr/bin/fairlead --config.cmd run \
         --config.env PATH=/usr/sbin:/usr/bin:/sbin:/bin",
        arch.debian_name()
    );
    for step in [
        "init --layout layout".to_owned(),
        format!("new --image {image}"),
        format!("insert --rootless --image {image} root /"),
        format!("config --image {image} {settings}"),
        "gc --layout layout".to_owned(),
    ] {
        shell::output(Command::new("umoci").args(step.split_whitespace()).current_dir(&work))?;
    }
    let archive = output.join("fairlead.tar");
    let mut tar = Command::new("tar");
    shell::run(tar.arg("-cf").arg(&archive).arg("-C").arg(work.join("layout")).arg("."))?;
    fs::remove_dir_all(work)?;
    Ok(archive)
}

fn lay_out(arch: Arch, binary: &Path, work: &Path) -> Result<()> {
    let (packages, root) = (work.join("packages"), work.join("root"));
    Apt::open(arch)?.download_with_dependencies(&PACKAGES, &packages)?;
    let files =
        fs::read_dir(packages)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    // Vulnerability scanners read the list of packages there.
    let mut status = String::new();
    for package in files.iter().filter(|it| it.extension().is_some_and(|it| it == "deb")) {
        shell::run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(&root))?;
        status += "Status: install ok installed\n";
        status += &shell::output(Command::new("dpkg-deb").arg("--field").arg(package))?;
        status += "\n";
    }
    for directory in MOUNT_POINTS.split(' ').chain(["usr/bin", "var/lib/dpkg"]) {
        fs::create_dir_all(root.join(directory))?;
    }
    fs::write(root.join("var/lib/dpkg/status"), status)?;
    symlink("busybox", root.join("bin/sh"))?;
    let mut strip = Command::new(arch.tool("strip"));
    shell::run(
        strip.arg("--strip-debug").arg("-o").arg(root.join("usr/bin/fairlead")).arg(binary),
    )?;
    // Whatever the umask is.
    shell::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(root))
}
