//! Passwords, tokens and keys, given under `KEY` or in the file that `KEY_file` names.

use schemars::{Schema, SchemaGenerator};

use super::{Form, Syntax, text};
use crate::file;
use crate::reader::{Field, Files, Table};
use crate::values::Problem;
use lb_core::limits::MAX_SECRET_BYTES;
use lb_core::model::Secret;

/// What stands for a secret in output.
pub const HIDDEN: &str = "<hidden>";

pub trait SecretRule {
    /// The problem must not quote the secret.
    fn problem(secret: &str) -> Option<Problem>;
}

pub struct Hidden<R>(R);

impl<R: SecretRule> Syntax for Hidden<R> {
    type Value = Secret;
    type Context = ();
    type Shown = String;

    fn read(table: &Table<'_>, key: &str, (): &()) -> Option<Secret> {
        let file_key = format!("{key}_file");
        let (text, field) = match (table.get(key), table.get(&file_key)) {
            (None, None) => return None,
            (Some(_), Some(file)) => {
                file.error(format!("both `{key}` and `{file_key}` are given"), "keep one of them");
                return None;
            }
            (Some(field), None) => (field.verbatim()?.to_owned(), field),
            (None, Some(file)) if file.reader.files == Files::Skip => return Some(Secret::new("")),
            (None, Some(file)) => (read_file(&file)?, file),
        };
        if text == HIDDEN {
            field.error(
                format!("{key} is the placeholder that `check --json` prints"),
                "put the real secret back",
            );
        } else if let Some(problem) = R::problem(&text) {
            field.error(format!("{key} {}", problem.message), problem.help);
        }
        Some(Secret::new(text))
    }

    fn show(secret: &Secret, (): &(), form: Form) -> String {
        match form {
            Form::Full => HIDDEN.into(),
            Form::Brief => secret.expose().into(),
        }
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        text()
    }
}

fn read_file(field: &Field<'_>) -> Option<String> {
    let path = field.path()?;
    let cause = match file::read_text(&path, MAX_SECRET_BYTES) {
        Ok(text) => match text.trim() {
            "" => "it is empty".into(),
            secret => return Some(secret.into()),
        },
        Err(problem) => problem.message,
    };
    field.error(
        format!("cannot use {}: {cause}", path.display()),
        "name a readable file that holds only the secret",
    );
    None
}
