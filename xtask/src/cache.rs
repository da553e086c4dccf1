//! Directories that are made once, and kept for later runs.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::setup;

pub fn dir() -> Result<PathBuf> {
    let dir = setup::cache_dir()?.join("vm");
    fs::create_dir_all(&dir)?;
    Ok(dir)
}

/// Keeps other threads and other checkouts out of `name`, until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(dir()?.join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// The directory that `make` filled, now or in an earlier run with the same `recipe`.
pub fn entry(
    name: &str,
    recipe: impl Hash,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let entry = dir()?.join(format!("{name}-{:08x}", hasher.finish() as u32));
    let complete = entry.join("complete");
    let _lock = lock(name)?;
    if !complete.exists() {
        eprintln!("Unpacking {name} into {}", entry.display());
        if entry.exists() {
            fs::remove_dir_all(&entry)?;
        }
        fs::create_dir(&entry)?;
        make(&entry)?;
        fs::write(complete, "")?;
    }
    Ok(entry)
}
