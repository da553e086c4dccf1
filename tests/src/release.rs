//! Released builds, which the current one must stay compatible with.

use std::path::{Path, PathBuf};
use std::{env, fs};

pub struct Release {
    pub binary: PathBuf,
    /// The files of its commit.
    pub source: PathBuf,
}

/// The binaries that `$FAIRLEAD_RELEASES` lists, each `target/debug/fairlead` under its source.
#[track_caller]
pub fn releases() -> Vec<Release> {
    let list = env::var_os("FAIRLEAD_RELEASES")
        .expect("FAIRLEAD_RELEASES is not set: run `cargo xtask test compat::`, which builds them");
    let release = |binary: PathBuf| {
        assert!(binary.is_file(), "FAIRLEAD_RELEASES names {binary:?}, which is not a file");
        let source = binary.ancestors().nth(3).filter(|it| it.join("Cargo.toml").exists());
        let source = source.expect("a release is target/debug/fairlead under its source");
        Release { source: source.to_owned(), binary }
    };
    env::split_paths(&list).map(release).collect()
}

impl Release {
    /// A file of its commit.
    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.source.join(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// The files of its commit under `dir` with one of these extensions.
    #[track_caller]
    pub fn files(&self, dir: impl AsRef<Path>, extensions: &[&str]) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.source.join(dir)).expect("list a release's directory") {
            let path = entry.expect("list a release's directory").path();
            if path.is_dir() {
                files.extend(self.files(path, extensions));
            } else if extensions.iter().any(|it| path.extension() == Some(it.as_ref())) {
                files.push(path);
            }
        }
        files.sort();
        files
    }
}
