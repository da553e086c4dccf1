//! The last good answer for each host name, kept so that a restart needs no working DNS.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::state_file::StateFile;

const VERSION: u32 = 1;

pub type Answers = BTreeMap<String, Vec<IpAddr>>;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    names: Answers,
}

pub fn decode(bytes: &[u8]) -> Option<Answers> {
    let stored: Stored = serde_json::from_str(&lb_config::file::decode(bytes).ok()?).ok()?;
    (stored.version == VERSION).then_some(stored.names)
}

pub fn encode(names: Answers) -> Vec<u8> {
    serde_json::to_vec(&Stored { version: VERSION, names }).expect("every key is a string")
}

/// Only a cache: a file that cannot be read or written costs one look-up, so neither is an error.
pub fn open(state_dir: &Path) -> (Answers, StateFile) {
    let path = state_dir.join("names.json");
    let stored = fs::read(&path).map_or(Some(Answers::new()), |bytes| decode(&bytes));
    if stored.is_none() {
        let path = path.display();
        tracing::warn!("{path} is damaged or of a later version, so host names wait for DNS");
    }
    let names = stored.unwrap_or_default();
    let contents = (!names.is_empty()).then(|| encode(names.clone()));
    (names, StateFile::new(path, contents))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_the_first_release_opens_and_a_torn_one_is_empty() {
        let dir = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"names":{"master-0":["198.18.0.11"]}}"#;
        let answers = Answers::from([("master-0".into(), vec!["198.18.0.11".parse().unwrap()])]);
        open(dir.path()).1.replace(encode(answers.clone())).unwrap();
        assert_eq!(fs::read_to_string(dir.path().join("names.json")).unwrap(), text);
        assert_eq!(open(dir.path()).0, answers);
        fs::write(dir.path().join("names.json"), &text[..20]).unwrap();
        assert_eq!(open(dir.path()).0, Answers::new());
    }
}
