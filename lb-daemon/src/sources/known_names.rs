//! The last good answer for each host name, kept so that a restart needs no working DNS.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

pub type Answers = BTreeMap<String, Vec<IpAddr>>;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    names: Answers,
}

/// Only a cache: a file that cannot be read or written costs one look-up, so neither is an error.
pub struct KnownNames {
    path: PathBuf,
    stored: Answers,
    /// The file is behind.
    unsaved: bool,
}

pub fn decode(bytes: &[u8]) -> Option<Answers> {
    let stored: Stored = serde_json::from_str(&lb_config::file::decode(bytes).ok()?).ok()?;
    (stored.version == VERSION).then_some(stored.names)
}

impl KnownNames {
    pub fn open(state_dir: &Path) -> Self {
        let path = state_dir.join("names.json");
        let stored = fs::read(&path).map_or(Some(Answers::new()), |bytes| decode(&bytes));
        if stored.is_none() {
            let path = path.display();
            tracing::warn!("{path} is damaged or of a later version, so host names wait for DNS");
        }
        Self { path, stored: stored.unwrap_or_default(), unsaved: false }
    }

    pub fn load(&self) -> Answers {
        self.stored.clone()
    }

    pub fn store(&mut self, names: Answers) {
        self.unsaved |= names != self.stored;
        self.stored = names;
        self.save();
    }

    /// Brings the file up to date, if an earlier write failed.
    pub fn save(&mut self) {
        if !self.unsaved {
            return;
        }
        let stored = Stored { version: VERSION, names: self.load() };
        let new = self.path.with_extension("new");
        let write = || {
            fs::create_dir_all(self.path.parent().unwrap_or(Path::new(".")))?;
            fs::write(&new, serde_json::to_vec(&stored)?)?;
            fs::rename(&new, &self.path)
        };
        match write() {
            Ok(()) => self.unsaved = false,
            Err(error) => tracing::debug!("cannot write {}: {error}", self.path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_the_first_release_opens_and_a_torn_one_is_empty() {
        let dir = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"names":{"master-0":["198.18.0.11"]}}"#;
        let answers = Answers::from([("master-0".into(), vec!["198.18.0.11".parse().unwrap()])]);
        KnownNames::open(dir.path()).store(answers.clone());
        assert_eq!(fs::read_to_string(dir.path().join("names.json")).unwrap(), text);
        assert_eq!(KnownNames::open(dir.path()).load(), answers);
        fs::write(dir.path().join("names.json"), &text[..20]).unwrap();
        assert_eq!(KnownNames::open(dir.path()).load(), Answers::new());
    }
}
