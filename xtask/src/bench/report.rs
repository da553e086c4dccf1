//! The figures of one run.

use std::io::{self, IsTerminal};
use std::{env, fs, thread};

use clap::ValueEnum;
use serde::Serialize;

use super::Section;
use super::builds::Refused;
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
    pub refusals: Vec<Refusal>,
    pub targets: Vec<Target>,
    #[serde(skip)]
    section: Section,
    #[serde(skip)]
    last_work: String,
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

/// A figure that is missing because the binary would not take its configuration.
#[derive(Serialize)]
pub struct Refusal {
    section: Section,
    work: String,
    contestant: String,
    reason: String,
}

/// A figure's name, its unit, and how to read it from a sample.
pub type Reading<S> = (&'static str, &'static str, fn(&S) -> f64);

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
        Self {
            version: 1,
            command,
            machine,
            short,
            figures: Vec::new(),
            refusals: Vec::new(),
            targets: Vec::new(),
            section: Section::Packet,
            last_work: String::new(),
        }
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
        let min = samples.iter().copied().fold(f64::INFINITY, f64::min);
        let max = samples.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let median = median(&samples);
        let range = format!("{} to {}", number(min), number(max));
        self.print(work, contestant, &format!("{:>9} {unit:11} {range:20} {note}", number(median)));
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

    /// Adds each reading of each contestant. One that was refused in any round gets no figure.
    pub fn add_readings<S>(
        &mut self,
        readings: &[Reading<S>],
        contestants: impl Iterator<Item = (String, Vec<Result<S, Refused>>)>,
    ) {
        let contestants: Vec<(_, Result<Vec<_>, _>)> =
            contestants.map(|(name, rounds)| (name, rounds.into_iter().collect())).collect();
        for (work, unit, read) in readings {
            for (name, samples) in &contestants {
                match samples {
                    Ok(samples) => self.add(work, name, unit, samples.iter().map(read).collect()),
                    Err(Refused(reason)) => self.add_refusal(work, name, reason),
                }
            }
        }
    }

    fn add_refusal(&mut self, work: &str, contestant: &str, reason: &str) {
        self.print(work, contestant, &format!("{:>9} {reason}", "refused"));
        let [work, contestant, reason] = [work, contestant, reason].map(str::to_owned);
        self.refusals.push(Refusal { section: self.section, work, contestant, reason });
    }

    fn print(&mut self, work: &str, contestant: &str, result: &str) {
        let shown = if self.last_work == work { "" } else { work };
        progress("");
        println!("  {shown:36} {contestant:34} {}", result.trim_end());
        work.clone_into(&mut self.last_work);
    }

    pub fn was_refused(&self, work: &str, contestant: &str) -> bool {
        self.refusals.iter().any(|it| it.work == work && it.contestant == contestant)
    }

    pub fn find(&self, work: &str, contestant: &str) -> Option<&Figure> {
        self.figures.iter().find(|it| it.work == work && it.contestant == contestant)
    }

    /// One contestant's median over another's.
    pub fn ratio(&self, work: &str, one: &str, other: &str) -> Option<f64> {
        Some(self.find(work, one)?.median / self.find(work, other)?.median)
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

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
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
    fn contestant_refused_in_any_round_gets_a_refusal_and_no_figure() {
        let mut report = Report::new(true);
        let rounds = [vec![Ok(1.0), Ok(3.0)], vec![Ok(1.0), Err(Refused("too many".into()))]];
        let names = ["new", "old"].map(String::from).into_iter();
        report.add_readings(&[("start", "ms", |&time| time)], names.zip(rounds));
        assert_eq!(report.find("start", "new").map(|it| it.median), Some(2.0));
        assert!(!report.was_refused("start", "new"));
        assert!(report.was_refused("start", "old") && report.find("start", "old").is_none());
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
