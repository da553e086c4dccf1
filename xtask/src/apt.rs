//! Downloads from this machine's apt sources, for any processor. The lists are apart from the
//! system's, so this needs no root and installs nothing.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::{cache, shell};

/// Older lists may name files that the mirror has dropped.
const LIST_LIFETIME: Duration = Duration::from_hours(1);

pub struct Apt {
    arch: Arch,
    state: PathBuf,
    _lock: File,
}

impl Apt {
    pub fn open(arch: Arch) -> Result<Self> {
        ensure!(
            shell::find_program("apt-get").is_some(),
            "guests and the image are made of Debian's packages, and this machine has no apt-get"
        );
        let name = format!("apt-{}", arch.debian_name());
        let apt = Self { arch, state: cache::dir()?.join(&name), _lock: cache::lock(&name)? };
        fs::create_dir_all(apt.state.join("lists/partial"))?;
        fs::write(apt.state.join("status"), "")?;
        fs::write(apt.state.join("apt.conf"), apt.config())?;
        apt.update()?;
        Ok(apt)
    }

    /// The hooks that are cleared would act on the system.
    fn config(&self) -> String {
        let (state, arch) = (self.state.display(), self.arch.debian_name());
        format!(
            r#"#clear APT::Update;
            #clear APT::Architectures;
            APT::Architecture "{arch}";
            APT::Architectures {{ "{arch}"; }};
            APT::Install-Recommends "false";
            Acquire::Languages "none";
            Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
            Dir::State "{state}";
            Dir::State::status "{state}/status";
            Dir::Cache "{state}";
            Dir::Cache::pkgcache "pkgcache.bin";
            "#
        )
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--quiet").arg("--config-file").arg(self.state.join("apt.conf"));
        command
    }

    /// A source that fails may be one that no guest needs, so its error is kept for [`Self::hint`].
    fn update(&self) -> Result<()> {
        let log = self.log();
        let age = fs::metadata(&log).ok().and_then(|file| file.modified().ok()?.elapsed().ok());
        if age.is_none_or(|age| age > LIST_LIFETIME) {
            let mut update = self.command("apt-get");
            let output = update.args(["-o", "Acquire::Retries=0", "update"]).output()?;
            fs::write(log, [output.stdout, output.stderr].concat())?;
        }
        Ok(())
    }

    fn log(&self) -> PathBuf {
        self.state.join("update.log")
    }

    /// Where to look when a package is missing.
    pub fn hint(&self) -> String {
        format!("{} tells how apt's lists were fetched; remove it to retry", self.log().display())
    }

    pub fn names(&self, prefix: &str) -> Result<String> {
        shell::output(self.command("apt-cache").args(["pkgnames", prefix]))
    }

    /// Puts one package into the empty directory `into`, and returns its file.
    pub fn download(&self, package: &str, into: &Path) -> Result<PathBuf> {
        shell::output(self.command("apt-get").args(["download", package]).current_dir(into))
            .with_context(|| format!("cannot download {package} ({})", self.hint()))?;
        Ok(fs::read_dir(into)?.next().context("apt-get downloaded nothing")??.path())
    }

    /// Puts these packages into `into`, with all that they depend on.
    pub fn download_with_dependencies(&self, packages: &[&str], into: &Path) -> Result<()> {
        fs::create_dir_all(into.join("partial"))?;
        let mut apt = self.command("apt-get");
        apt.arg("-o").arg(format!("Dir::Cache::archives={}", into.display()));
        shell::output(apt.args(["install", "--download-only", "--yes"]).args(packages))
            .with_context(|| format!("cannot download Debian's packages ({})", self.hint()))?;
        Ok(())
    }
}
