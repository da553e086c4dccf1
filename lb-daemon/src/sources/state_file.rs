//! A file of the state directory. Every method may wait for the disk.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub struct StateFile {
    path: PathBuf,
    /// What it should hold, or `None` if it need not exist.
    contents: Option<Vec<u8>>,
    unsaved: bool,
}

impl StateFile {
    pub fn new(path: PathBuf, contents: Option<Vec<u8>>) -> Self {
        Self { path, contents, unsaved: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Leaves the old file as it was unless this succeeds.
    pub fn replace(&mut self, contents: Vec<u8>) -> io::Result<()> {
        write(&self.path, &contents)?;
        (self.contents, self.unsaved) = (Some(contents), false);
        Ok(())
    }

    /// As [`Self::replace`], but after a failure [`Self::repair`] tries again.
    pub fn replace_when_possible(&mut self, contents: Vec<u8>) {
        self.unsaved |= self.contents.as_ref() != Some(&contents);
        self.contents = Some(contents);
        self.repair();
    }

    /// Writes the file if it is behind, or has been removed.
    pub fn repair(&mut self) {
        let Some(contents) = &self.contents else { return };
        if self.unsaved || !self.path.exists() {
            let written = write(&self.path, contents);
            let logged =
                |error: &_| tracing::debug!("cannot write {}: {error}", self.path.display());
            self.unsaved = written.inspect_err(logged).is_err();
        }
    }
}

fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let new = path.with_extension("json.new");
    let replace = || {
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&new, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&new)))?;
    // The change has been made by now, so a failure here must not be reported as a refusal.
    let _ = File::open(directory).and_then(|directory| directory.sync_all());
    Ok(())
}
