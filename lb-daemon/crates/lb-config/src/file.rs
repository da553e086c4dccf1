//! Reads files as editors save them.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::values::Problem;

pub fn read_text(path: &Path, limit: usize) -> Result<String, Problem> {
    let mut bytes = Vec::new();
    let read = OpenOptions::new()
        .read(true)
        .open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    if let Err(error) = read {
        let help = match error.kind() {
            ErrorKind::PermissionDenied => "run this as a user who may read it",
            _ => "check the path; `-c FILE` names another configuration",
        };
        return Err(Problem::new(error.to_string(), help));
    }
    if bytes.len() > limit {
        return Err(too_big(limit));
    }
    decode(&bytes)
}

pub fn too_big(limit: usize) -> Problem {
    let size =
        if limit >= 1 << 20 { format!("{} MiB", limit >> 20) } else { format!("{limit} bytes") };
    Problem::new(
        format!("it is larger than the limit of {size}"),
        "check that this is the right file",
    )
}

pub fn decode(bytes: &[u8]) -> Result<String, Problem> {
    let help = "save the file as UTF-8";
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok()
            .filter(|_| rest.is_empty())
            .ok_or_else(|| Problem::new("it is damaged UTF-16", help))
    };
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Problem::new("it is UTF-32", help));
        }
        [0xff, 0xfe, ..] | [1..=0x7f, 0, _, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, _, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.into()).map_err(|error| {
            let good = &bytes[..error.utf8_error().valid_up_to()];
            let line = good.split(|byte| *byte == b'\n').count();
            Problem::new(format!("line {line} is not UTF-8"), help)
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').into())
}
