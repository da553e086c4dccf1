//! Aligned columns, and the short forms of numbers and times that go in them.

use std::io::{self, IsTerminal};

use lb_core::diagnostic::printable;
use lb_core::model::{Forward, SendProxy};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Notice,
    Bad,
    Strong,
    Faint,
}

/// Escapes `text`, and colours it when standard output is a terminal.
pub fn paint(text: &str, tone: Tone) -> String {
    let code = match tone {
        Tone::Plain => return printable(text).into(),
        Tone::Good => 32,
        Tone::Notice => 33,
        Tone::Bad => 31,
        Tone::Strong => 1,
        Tone::Faint => 2,
    };
    let colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    if colour { format!("\x1b[{code}m{}\x1b[0m", printable(text)) } else { printable(text).into() }
}

/// The tone of a state word, whatever it is the state of.
fn tone_of(state: &str) -> Tone {
    match state {
        "up" | "present" | "master" | "established" | "synced" | "native" => Tone::Good,
        "down" | "fault" | "detached" => Tone::Bad,
        "backup" | "closed" | "tc" | "-" => Tone::Plain,
        _ => Tone::Notice,
    }
}

/// A heading that starts with `>` is aligned to the right, and one that starts with `*` holds state words.
pub fn render<const N: usize>(
    indent: &str,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let escaped = rows.into_iter().map(|row| row.map(|cell| printable(&cell).into_owned()));
    let rows: Vec<_> = [headings.map(|heading| heading.trim_start_matches(['>', '*']).to_owned())]
        .into_iter()
        .chain(escaped)
        .collect();
    if rows.len() == 1 {
        return String::new();
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut out = String::new();
    for (index, row) in rows.iter().enumerate() {
        let mut line = String::from(indent);
        for ((cell, heading), width) in row.iter().zip(headings).zip(widths) {
            let tone = match index {
                0 => Tone::Faint,
                _ if heading.starts_with('*') => tone_of(cell),
                _ => Tone::Plain,
            };
            let (text, gap) = (paint(cell, tone), " ".repeat(width - cell.chars().count()));
            line += &if heading.starts_with('>') {
                format!("{gap}{text}  ")
            } else {
                format!("{text}{gap}  ")
            };
        }
        out += line.trim_end();
        out.push('\n');
    }
    out
}

pub fn age(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        3600..86400 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d{:02}h", seconds / 86400, seconds % 86400 / 3600),
    }
}

pub fn mode_text(forward: Forward, header: Option<SendProxy>) -> String {
    header.map_or(forward.to_string(), |version| format!("{forward} with PROXY {version}"))
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
