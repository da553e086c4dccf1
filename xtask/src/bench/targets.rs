//! What the figures must show. Speed is judged only as a ratio within one run.

use serde::Serialize;

use super::report::{FAIRLEAD, Report, number};
use super::{MODES, control, end_to_end, failover, katran, packet};

#[derive(Serialize)]
pub struct Target {
    pub name: String,
    pub rule: String,
    /// `None` when its section or its rival was not run.
    pub measured: Option<f64>,
    pub met: Option<bool>,
}

fn at_most(name: &str, measured: Option<f64>, limit: f64) -> Target {
    let (rule, met) = (format!("at most {}", number(limit)), measured.map(|it| it <= limit));
    Target { name: name.to_owned(), rule, measured, met }
}

fn at_least(name: &str, measured: Option<f64>, limit: f64) -> Target {
    let (rule, met) = (format!("at least {}", number(limit)), measured.map(|it| it >= limit));
    Target { name: name.to_owned(), rule, measured, met }
}

pub fn evaluate(report: &Report) -> Vec<Target> {
    let median = |work: &str, who: &str| report.find(work, who).map(|it| it.median);
    let worst = |work: &str, who: &str| report.find(work, who).map(|it| it.max);
    let ratio = |ours: Option<f64>, theirs: Option<f64>| Some(ours? / theirs?);
    let mut targets = Vec::new();

    for (work, limit) in [
        ("ipip, IPv4, 1,024 flows", 1.0 / 3.0),
        ("ipip, IPv4, 1,048,576 flows", 2.0 / 3.0),
        ("ipip, IPv4, SYN flood", 2.0 / 3.0),
        ("nat, IPv4, 1,024 flows", 1.0),
    ] {
        let measured = ratio(median(work, FAIRLEAD), median(work, katran::NAME));
        targets.push(at_most(&format!("{work}: time over Katran's"), measured, limit));
    }
    for work in [packet::LOST, packet::FAILED_CONNECTS] {
        let measured = MODES.iter().filter_map(|mode| worst(work, mode)).reduce(f64::max);
        targets.push(at_most(&format!("SYN flood: {work}"), measured, 0.0));
    }
    for mode in MODES {
        let time = |family| median(&format!("{mode}, {family}, 1,024 flows"), FAIRLEAD);
        let name = format!("{mode}, 1,024 flows: IPv6 over IPv4");
        targets.push(at_most(&name, ratio(time("IPv6"), time("IPv4")), 1.5));
    }

    let requests = |who: &str| median(end_to_end::KEPT_ALIVE, who);
    for mode in ["dsr", "nat"] {
        for (rival, limit) in [(end_to_end::HAPROXY, 1.25), (end_to_end::MAC_ONLY, 0.9)] {
            let measured = ratio(requests(&format!("{FAIRLEAD} {mode}")), requests(rival));
            targets.push(at_least(
                &format!("kept-alive requests: {mode} over {rival}"),
                measured,
                limit,
            ));
        }
    }

    for (few, many) in [(10, 100), (100, 1000)] {
        let growth = |work| {
            ratio(median(work, &control::label(many, 10)), median(work, &control::label(few, 10)))
        };
        // "The same" allows a tenth, which is about the noise between rounds.
        for (work, limit) in [
            (packet::PER_PACKET, 1.1),
            (control::RELOAD, 10.0),
            (control::MEMORY, 10.0),
            (control::WRITES, 1.1),
        ] {
            targets.push(at_most(
                &format!("{many} services over {few}: {work}"),
                growth(work),
                limit,
            ));
        }
    }
    let small = control::label(4, 5);
    targets.push(at_most(
        "4 services, 20 backends: MiB resident",
        median(control::MEMORY, &small),
        30.0,
    ));
    targets.push(at_most(
        "4 services, 20 backends: idle % of a core",
        median(control::IDLE, &small),
        2.0,
    ));

    targets.push(at_most("failover: gap in ms", median(failover::GAP, FAIRLEAD), 500.0));
    let survivors = report.find(failover::SURVIVORS, FAIRLEAD).map(|it| it.min);
    targets.push(at_least("failover: % of connections that survive", survivors, 100.0));
    let slowest = worst(failover::SYNC_DELAY, FAIRLEAD);
    targets.push(at_most("sync: ms until the slowest flow is on the peer", slowest, 100.0));
    targets
}
