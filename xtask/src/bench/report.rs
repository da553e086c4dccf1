//! The figures of one run.

use std::io::{self, IsTerminal};
use std::{env, fs, thread};

use clap::ValueEnum;
use serde::Serialize;

use super::Section;
use super::targets::Target;

pub const FAIRLEAD: &str = "Fairlead";

#[derive(Serialize)]
pub struct Report {
    /// Of this document's layout.
    version: u32,
    command: String,
    pub machine: String,
    short: bool,
    pub figures: Vec<Figure>,
    pub targets: Vec<Target>,
    #[serde(skip)]
    section: Section,
}

#[derive(Serialize)]
pub struct Figure {
    pub section: Section,
    pub work: String,
    pub contestant: String,
    pub unit: &'static str,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    samples: Vec<f64>,
    #[serde(skip_serializing_if = "String::is_empty")]
    note: String,
}

impl Report {
    pub fn new(short: bool) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let machine = format!(
            "{} CPUs ({}), Linux {}",
            thread::available_parallelism().map_or(1, usize::from),
            model.map_or(env::consts::ARCH, |(_, model)| model),
            read("/proc/sys/kernel/osrelease").trim()
        );
        println!("{machine}\nEach figure is a median, with the range of its rounds.");
        let command = format!("cargo xtask {}", env::args().skip(1).collect::<Vec<_>>().join(" "));
        let (figures, targets) = (Vec::new(), Vec::new());
        Self { version: 1, command, machine, short, figures, targets, section: Section::Packet }
    }

    pub fn begin(&mut self, section: Section) {
        self.section = section;
        let title = section.to_possible_value().and_then(|value| value.get_help().cloned());
        progress("");
        println!("\n{}", title.unwrap_or_default());
    }

    pub fn add(&mut self, work: &str, contestant: &str, unit: &'static str, samples: Vec<f64>) {
        self.add_noted(work, contestant, unit, samples, String::new());
    }

    pub fn add_noted(
        &mut self,
        work: &str,
        contestant: &str,
        unit: &'static str,
        samples: Vec<f64>,
        note: String,
    ) {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let (min, max) = (sorted[0], sorted[sorted.len() - 1]);
        let median = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        let repeated = self.figures.last().is_some_and(|last| last.work == work);
        let shown = if repeated { "" } else { work };
        let range = format!("{} to {}", number(min), number(max));
        progress("");
        let line = format!(
            "  {shown:36} {contestant:26} {:>9} {unit:11} {range:20} {note}",
            number(median)
        );
        println!("{}", line.trim_end());
        let (section, work, contestant) = (self.section, work.to_owned(), contestant.to_owned());
        self.figures.push(Figure {
            section,
            work,
            contestant,
            unit,
            median,
            min,
            max,
            samples,
            note,
        });
    }

    pub fn find(&self, work: &str, contestant: &str) -> Option<&Figure> {
        self.figures.iter().find(|it| it.work == work && it.contestant == contestant)
    }

    pub fn print_targets(&self) {
        println!("\nTargets");
        for Target { name, rule, measured, met } in &self.targets {
            let verdict = met.map_or("not run", |met| if met { "met" } else { "MISSED" });
            let measured = measured.map(number).unwrap_or_default();
            println!("  {verdict:8} {name:66} {measured:>7}  {rule}");
        }
        if self.short {
            println!("  A short pass is too brief, and its daemon too slow, for these to count.");
        }
    }
}

/// About three significant digits, with thousands set apart.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 100.0 || value.fract() == 0.0 => thousands(value.round() as i64),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub fn thousands(value: impl Into<i64>) -> String {
    match value.into() {
        small @ -999..=999 => small.to_string(),
        large => format!("{},{:03}", thousands(large / 1000), large.abs() % 1000),
    }
}

/// Says what is being done, on a line that the next output replaces.
pub fn progress(doing: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K  {doing}\r");
    }
}

/// Measures each contestant once a round, each round starting with the next of them, so that a
/// slow spell of the machine falls on all alike. Returns the samples by contestant.
pub fn alternate<C, S>(
    work: &str,
    rounds: u32,
    contestants: &[C],
    mut measure: impl FnMut(&C, u32) -> anyhow::Result<S>,
) -> anyhow::Result<Vec<Vec<S>>> {
    let mut samples: Vec<_> = contestants.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds {
        progress(&format!("{work}: round {} of {rounds}", round + 1));
        for turn in 0..contestants.len() {
            let index = (turn + round as usize) % contestants.len();
            samples[index].push(measure(&contestants[index], round)?);
        }
    }
    Ok(samples)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_about_three_digits() {
        let shown = [0.126, 12.34, 123.4, 1_048_576.0, 7.0, -1_002.0].map(number);
        assert_eq!(shown, ["0.13", "12.3", "123", "1,048,576", "7", "-1,002"]);
    }

    #[test]
    fn each_round_starts_with_the_next_contestant() {
        let mut order = String::new();
        let samples = alternate("", 2, &['a', 'b', 'c'], |&name, round| {
            order.push(name);
            Ok((name, round))
        });
        assert_eq!(order, "abcbca");
        assert_eq!(samples.unwrap()[0], [('a', 0), ('a', 1)]);
    }
}
