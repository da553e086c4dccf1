//! Writes the log to standard error, and keeps recent events for the status.
//!
//! Lines go through a bounded queue, so a stalled reader never holds up a failover timer.

use std::collections::VecDeque;
use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write as _};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::{Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{self, FormatTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use lb_core::diagnostic::printable;
use lb_core::status::Event;

const EVENTS_KEPT: usize = 100;
const EVENT_CHARS: usize = 2000;
const QUEUED_LINES: usize = 8192;
/// The target of the connection log, which is too busy to be kept as events.
const CONNECTIONS: &str = "connection";
/// Libraries that warn of things which an operator cannot act on, such as a newer kernel's attributes.
const NOISY_TARGETS: [&str; 6] = ["netlink_", "rtnetlink", "rustls", "aya::", "aya_obj", "mio"];

static EVENTS: Mutex<VecDeque<Event>> = Mutex::new(VecDeque::new());
static LOST_LINES: AtomicU64 = AtomicU64::new(0);
static UNWRITTEN_LINES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// `journald` when standard error is the journal, else `terminal`
    Auto,
    Terminal,
    Journald,
    Json,
}

/// Waits briefly, when dropped, for the last lines to be written.
pub struct Flush;

impl Drop for Flush {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        while UNWRITTEN_LINES.load(Ordering::Acquire) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub fn start(format: Format, level: Level) -> anyhow::Result<Flush> {
    let format = match format {
        Format::Auto if stderr_is_journal() => Format::Journald,
        Format::Auto => Format::Terminal,
        chosen => chosen,
    };
    let style = Style {
        format,
        colour: io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none(),
    };
    let (lines, queue) = mpsc::sync_channel(QUEUED_LINES);
    std::thread::Builder::new().name("log".into()).spawn(move || write_lines(&queue, style))?;
    // Events are kept from info up, however quiet the log is.
    let filter = Targets::new().with_default(level.max(Level::INFO));
    // The Kubernetes client logs each failed request, and Fairlead reports each cause once.
    let filter = filter.with_target("kube", LevelFilter::OFF);
    tracing_subscriber::registry().with(Log { style, level, lines }).with(filter).try_init()?;
    Ok(Flush)
}

/// The last lines of level info and above, oldest first.
pub fn recent_events() -> Vec<Event> {
    EVENTS.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
}

fn stderr_is_journal() -> bool {
    let stream = nix::sys::stat::fstat(io::stderr().as_fd())
        .map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

fn write_lines(queue: &Receiver<String>, style: Style) {
    for mut line in queue {
        let lost = LOST_LINES.swap(0, Ordering::Relaxed);
        if lost > 0 {
            let message =
                format!("{lost} log lines were dropped because the log was read too slowly");
            line +=
                &style.line(Level::WARN, module_path!(), &Record { message, ..Record::default() });
        }
        // With standard error gone there is nowhere to say so.
        let _ = io::stderr().write_all(line.as_bytes());
        UNWRITTEN_LINES.fetch_sub(1, Ordering::Release);
    }
}

struct Log {
    style: Style,
    level: Level,
    lines: SyncSender<String>,
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        let mut record = Record::default();
        event.record(&mut record);
        let level = *event.metadata().level();
        let target = record.bridged_target.as_deref().unwrap_or(event.metadata().target());
        if self.level < Level::TRACE
            && NOISY_TARGETS.iter().any(|library| target.starts_with(library))
        {
            return;
        }
        if level <= Level::INFO && target != CONNECTIONS {
            keep_event(level, &record);
        }
        if level <= self.level {
            UNWRITTEN_LINES.fetch_add(1, Ordering::Relaxed);
            if self.lines.try_send(self.style.line(level, target, &record)).is_err() {
                UNWRITTEN_LINES.fetch_sub(1, Ordering::Relaxed);
                LOST_LINES.fetch_add(1, Ordering::Relaxed);
            }
        }
    }
}

fn keep_event(level: Level, record: &Record) {
    let event = Event {
        time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        level: level.as_str().to_lowercase(),
        message: record.text().chars().take(EVENT_CHARS).collect(),
    };
    let mut events = EVENTS.lock().unwrap_or_else(PoisonError::into_inner);
    if events.len() == EVENTS_KEPT {
        events.pop_front();
    }
    events.push_back(event);
}

#[derive(Default)]
struct Record {
    message: String,
    fields: Map<String, Value>,
    /// The target of a record that came through the `log` crate.
    bridged_target: Option<String>,
}

impl Record {
    fn put(&mut self, field: &Field, value: Value) {
        match (field.name(), value) {
            ("message", Value::String(text)) => self.message = text,
            ("log.target", Value::String(text)) => self.bridged_target = Some(text),
            (name, _) if name.starts_with("log.") => {}
            (name, value) => drop(self.fields.insert(name.into(), value)),
        }
    }

    fn text(&self) -> String {
        let mut text = self.message.clone();
        for (name, value) in &self.fields {
            let _ = match value
                .as_str()
                .filter(|word| !word.is_empty() && !word.contains([' ', '"', '=']))
            {
                Some(word) => write!(text, " {name}={word}"),
                None => write!(text, " {name}={value}"),
            };
        }
        printable(text.trim_start()).into_owned()
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.put(field, format!("{value:?}").into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.put(field, value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.put(field, value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.put(field, value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.put(field, value.into());
    }
}

#[derive(Clone, Copy)]
struct Style {
    format: Format,
    colour: bool,
}

impl Style {
    fn line(self, level: Level, target: &str, record: &Record) -> String {
        let mut now = String::new();
        let _ = time::SystemTime.format_time(&mut Writer::new(&mut now));
        let (priority, colour) = match level {
            Level::ERROR => (3, 31),
            Level::WARN => (4, 33),
            Level::INFO => (6, 32),
            _ => (7, 2),
        };
        match self.format {
            // The journal reads the priority from this prefix, and adds the time itself.
            Format::Journald => format!("<{priority}>{}\n", record.text()),
            Format::Json => {
                let level = level.as_str().to_lowercase();
                let mut object = json!({"time": now, "level": level, "target": target, "message": record.message});
                for (name, value) in &record.fields {
                    if object.get(name).is_none() {
                        object[name] = value.clone();
                    }
                }
                format!("{object}\n")
            }
            _ if self.colour => {
                format!("\x1b[2m{now}\x1b[0m \x1b[{colour}m{level:5}\x1b[0m {}\n", record.text())
            }
            _ => format!("{now} {level:5} {}\n", record.text()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(format: Format, emit: impl FnOnce()) -> Vec<String> {
        let (lines, queue) = mpsc::sync_channel(2);
        let log = Log { style: Style { format, colour: false }, level: Level::INFO, lines };
        tracing::subscriber::with_default(tracing_subscriber::registry().with(log), emit);
        queue.try_iter().collect()
    }

    #[test]
    fn control_characters_cannot_forge_a_line() {
        let lines =
            logged(Format::Journald, || tracing::warn!(backend = "a b", "down\n<2>\x1b[2J"));
        assert_eq!(lines, ["<4>down\\n<2>\\u{1b}[2J backend=\"a b\"\n"]);
    }

    #[test]
    fn json_lines_keep_fields_and_their_types() {
        let lines = logged(
            Format::Json,
            || tracing::info!(target: "connection", seconds = 3, level = "x", "a\nb"),
        );
        let line: Value = serde_json::from_str(&lines[0]).unwrap();
        assert_eq!(
            (&line["level"], &line["seconds"], &line["message"]),
            (&json!("info"), &json!(3), &json!("a\nb"))
        );
    }

    #[test]
    fn events_leave_out_connections_and_debug_lines() {
        logged(Format::Terminal, || {
            tracing::info!(target: "connection", "marker connection");
            tracing::debug!("marker debug");
            tracing::info!("marker kept");
        });
        let markers = recent_events()
            .into_iter()
            .map(|event| event.message)
            .filter(|m| m.starts_with("marker"));
        assert_eq!(markers.collect::<Vec<_>>(), ["marker kept"]);
    }

    #[test]
    fn stalled_reader_loses_lines_and_blocks_no_one() {
        let lines = logged(Format::Terminal, || (0..5).for_each(|_| tracing::info!("line")));
        assert_eq!(lines.len(), 2);
        assert!(LOST_LINES.load(Ordering::Relaxed) >= 3);
    }
}
