//! An instance's tracked and notified scripts.

use std::time::Duration;

use super::syntax::{self, Statement};
use super::{Instance, number, seconds};
use crate::import::report::Report;
use crate::values::quote;
use lb_core::model::Track;

impl Instance<'_> {
    /// The words of a script, unless it would run with more rights than it had or against a
    /// proxy that is no longer there.
    fn command(
        &self,
        script: &Statement,
        name: &str,
        user: Option<&str>,
        report: &mut Report,
    ) -> Option<Vec<String>> {
        let words = syntax::command(script.value());
        let user = user.or(self.global("script_user").map(Statement::value)).unwrap_or("root");
        let about = format!("{name} {}", script.value()).to_lowercase();
        let cause = match ["haproxy", "nginx"].into_iter().find(|proxy| about.contains(proxy)) {
            Some(proxy) => format!(
                "it is about {proxy}, which Fairlead replaces; a balancer that cannot forward resigns by itself"
            ),
            None if user != "root" => {
                format!("it ran as {}, and would now run as root", quote(user))
            }
            None if words.is_empty() => "it names no program".into(),
            None => return Some(words),
        };
        report.note(&script.place, format!("this script is not carried over: {cause}"));
        None
    }

    pub fn track(&self, tracked: &Statement, report: &mut Report) -> Option<Track> {
        let name = tracked.keyword();
        let defines = |top: &&&Statement| top.keyword() == "vrrp_script" && top.value() == name;
        let Some((block, script)) =
            self.top.iter().find(defines).and_then(|top| Some((top, top.get("script")?)))
        else {
            report.note(
                &tracked.place,
                format!("no vrrp_script is named {}, so nothing is tracked", quote(name)),
            );
            return None;
        };
        let command =
            self.command(script, name, block.get("user").map(Statement::value), report)?;
        let weights = [&tracked.words[1..], block.get("weight").map_or(&[], |line| &line.words)];
        let has = |index: usize, word: &str| weights[index].iter().any(|other| other == word);
        if has(0, "reverse") || has(1, "reverse") && !has(0, "noreverse") && !has(0, "no_reverse") {
            report.note(&tracked.place, "this script is not carried over: there is no `reverse`");
            return None;
        }
        let weight = weights.iter().find(|words| words.len() > 1 && words[0] == "weight");
        let weight = weight.and_then(|words| {
            report.take(&tracked.place, crate::values::number(&words[1], -253..=253))
        });
        let text = "this script is carried over; if it tests the old proxy, or a port on localhost, remove it: only the VIP is served";
        report.note(&script.place, text);

        let mut time = |key| {
            block.get(key).and_then(|line| seconds(line, report)).filter(|time| !time.is_zero())
        };
        let interval = time("interval").unwrap_or(Duration::from_secs(1));
        let timeout = time("timeout").unwrap_or(interval);
        let mut count =
            |key| block.get(key).and_then(|line| number(line, 1..=1000, report)).unwrap_or(1);
        Some(Track {
            command,
            weight: weight.unwrap_or(0),
            interval,
            timeout,
            rise: count("rise"),
            fall: count("fall"),
        })
    }

    pub fn notify(&self, report: &mut Report) -> Option<Vec<String>> {
        let line = self.block.get("notify")?;
        let command = self.command(line, "", line.words.get(2).map(String::as_str), report)?;
        report.note(
            &line.place,
            "the script is told the group's id, where keepalived told it the instance's name",
        );
        Some(command)
    }
}
