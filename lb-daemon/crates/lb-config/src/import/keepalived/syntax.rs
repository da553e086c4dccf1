//! keepalived's words and blocks (keepalived.conf(5)).

use std::collections::HashMap;

use crate::import::Input;
use crate::import::report::{Place, Report};
use crate::values::{Problem, quote};

const MAX_DEPTH: usize = 16;
const MAX_LINE_BYTES: usize = 1 << 14;

#[derive(Debug)]
pub struct Statement {
    pub place: Place,
    /// Never empty.
    pub words: Vec<String>,
    pub block: Vec<Statement>,
}

impl Statement {
    pub fn parts(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }

    pub fn keyword(&self) -> &str {
        &self.words[0]
    }

    /// The word after the keyword, or nothing.
    pub fn value(&self) -> &str {
        self.words.get(1).map_or("", String::as_str)
    }

    /// The last statement of its block that has this keyword.
    pub fn get(&self, keyword: &str) -> Option<&Self> {
        self.block.iter().rfind(|inner| inner.keyword() == keyword)
    }

    /// All that stands in the blocks that have this keyword.
    pub fn within<'a>(&'a self, keyword: &'a str) -> impl Iterator<Item = &'a Self> {
        self.block
            .iter()
            .filter(move |inner| inner.keyword() == keyword)
            .flat_map(|inner| &inner.block)
    }
}

#[derive(PartialEq)]
enum Token {
    Word(String),
    Open,
    Close,
}

fn tokens(line: &str) -> Result<Vec<Token>, Problem> {
    let (mut tokens, mut rest) = (Vec::new(), line.trim_start());
    while let Some(first) = rest.chars().next() {
        let (token, tail) = match first {
            '#' | '!' => break,
            '{' => (Token::Open, &rest[1..]),
            '}' => (Token::Close, &rest[1..]),
            '"' => {
                let mut escaped = false;
                let closes = |c| {
                    let closes = c == '"' && !escaped;
                    escaped = c == '\\' && !escaped;
                    closes
                };
                let (word, tail) = rest[1..].split_once(closes).ok_or_else(|| {
                    Problem::new("a \" quote is never closed", "close it on this line")
                })?;
                (Token::Word(word.into()), tail)
            }
            _ => {
                let end = rest.find(|c: char| c.is_whitespace() || "#!".contains(c));
                let word = &rest[..end.unwrap_or(rest.len())];
                // A brace may touch the name of its block, and may be part of a password.
                let is_password = tokens.first() == Some(&Token::Word("auth_pass".into()));
                let word = if is_password { word } else { word.trim_end_matches(['{', '}']) };
                (Token::Word(word.into()), &rest[word.len()..])
            }
        };
        tokens.push(token);
        rest = tail.trim_start();
    }
    Ok(tokens)
}

/// Applies `@id` conditions and `$NAME=value` parameters, which act on a line before it is read.
struct Preprocessor<'a> {
    id: Option<&'a str>,
    parameters: HashMap<String, String>,
}

impl Preprocessor<'_> {
    fn expand(&mut self, line: &str) -> Result<String, Problem> {
        let mut line = line.trim();
        while let Some(condition) = line.strip_prefix('@') {
            let (name, rest) = condition.split_once(char::is_whitespace).unwrap_or((condition, ""));
            let id = self.id.ok_or_else(|| {
                let help = "add `--name` with the host name that this balancer's @ lines use";
                Problem::new("this line is for some hosts only", help)
            })?;
            let applies = name.strip_prefix('^').map_or(name == id, |name| name != id);
            line = if applies { rest.trim_start() } else { "" };
        }
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let definition = line.strip_prefix('$').and_then(|rest| rest.split_once('='));
        let definition = definition.filter(|(name, _)| name.chars().all(is_name));
        if line.starts_with('~') || definition.is_some() && line.ends_with('\\') {
            let message = "repeated and many-line definitions are not supported";
            return Err(Problem::new(message, "write the lines out in a copy of the file"));
        }
        let mut pieces = definition.map_or(line, |(_, value)| value).split('$');
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let braced = piece.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let (name, rest) = braced
                .unwrap_or(piece.split_at(piece.find(|c| !is_name(c)).unwrap_or(piece.len())));
            match self.parameters.get(name) {
                Some(value) => expanded.extend([value.as_str(), rest]),
                None => expanded.extend(["$", piece]),
            }
            if expanded.len() > MAX_LINE_BYTES {
                return Err(Problem::new(
                    "the line is longer than keepalived allows",
                    "shorten it",
                ));
            }
        }
        let Some((name, _)) = definition else { return Ok(expanded) };
        self.parameters.insert(name.into(), expanded);
        Ok(String::new())
    }
}

/// The file as one block, or `None` once its first fault is reported.
pub fn read(input: &Input, id: Option<&str>, report: &mut Report) -> Option<Statement> {
    let mut preprocessor = Preprocessor { id, parameters: HashMap::new() };
    let mut current =
        Statement { place: input.place.clone(), words: vec!["file".into()], block: Vec::new() };
    let mut outer: Vec<Statement> = Vec::new();
    for (index, line) in input.text.lines().enumerate() {
        let place = input.place.at(index + 1);
        let mut continues = false;
        for token in
            report.take(&place, preprocessor.expand(line).and_then(|line| tokens(&line)))?
        {
            let follows_word = std::mem::replace(&mut continues, matches!(token, Token::Word(_)));
            let stray = |fault: &str| Problem::new(fault, "check the braces above it");
            match (token, current.block.last_mut()) {
                (Token::Word(word), Some(last)) if follows_word => last.words.push(word),
                (Token::Word(word), _) => {
                    current.block.push(Statement {
                        place: place.clone(),
                        words: vec![word],
                        block: Vec::new(),
                    });
                }
                (Token::Open, _) => {
                    let opened = current.block.pop().filter(|_| outer.len() < MAX_DEPTH);
                    let opened =
                        report.take(&place, opened.ok_or_else(|| stray("this { opens nothing")))?;
                    outer.push(std::mem::replace(&mut current, opened));
                }
                (Token::Close, _) => {
                    let parent = report
                        .take(&place, outer.pop().ok_or_else(|| stray("this } closes nothing")))?;
                    let closed = std::mem::replace(&mut current, parent);
                    current.block.push(closed);
                }
            }
        }
    }
    if !outer.is_empty() {
        let message = format!("the block of {} is never closed", quote(current.keyword()));
        report.error(
            &current.place,
            message,
            "add the missing }, and check that the file is whole",
        );
        return None;
    }
    Some(current)
}

/// Splits a script's command line as keepalived does: at spaces, with quotes, and with no shell.
pub fn command(text: &str) -> Vec<String> {
    let (mut words, mut word, mut quoting) = (Vec::new(), None::<String>, None);
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            '\\' => word.get_or_insert_default().extend(chars.next()),
            _ if Some(c) == quoting => quoting = None,
            '\'' | '"' if quoting.is_none() => {
                quoting = Some(c);
                word.get_or_insert_default();
            }
            _ if c.is_whitespace() && quoting.is_none() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    words
}
