//! What the figures must show. Speed is judged only as a ratio within one run.

use lb_tests::Family;
use serde::Serialize;

use super::builds::of_other_build;
use super::report::{FAIRLEAD, Report, number};
use super::usage::MEBIBYTE;
use super::{
    MODES, Section, checks, control, end_to_end, failover, flood, katran, kubernetes, packet,
    proxy, rate, stress,
};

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

/// A figure that was refused misses its target.
fn figure_at_most(report: &Report, work: &str, contestant: &str, limit: f64) -> Target {
    let measured = report.find(work, contestant).map(|it| it.median);
    let mut target = at_most(&format!("{contestant}: {work}"), measured, limit);
    if report.was_refused(work, contestant) {
        target.met = Some(false);
    }
    target
}

fn at_scale(report: &Report) -> Vec<Target> {
    let mut targets = Vec::from(
        [
            (control::LOADS, control::label(1000, 3), 0.0),
            (control::MEMORY_WITH_MAPS, control::label(1000, 3), 80.0),
            (control::MEMORY_WITH_MAPS, control::label(control::MOST_SERVICES, 3), 500.0),
            (control::SHARED_CHECKS, control::label(100, 3), 3.0),
            (stress::ROUTE_CHANGES, stress::label(stress::BACKENDS), 5.0),
        ]
        .map(|(work, contestant, limit)| figure_at_most(report, work, &contestant, limit)),
    );
    let reaction = |services| report.find(control::REACTION, &control::label(services, 10));
    let growth = reaction(1000).zip(reaction(10)).map(|(many, few)| many.median / few.median);
    targets.push(at_most(&format!("1000 services over 10: {}", control::REACTION), growth, 2.0));
    targets
}

fn of_cluster(report: &Report) -> Vec<Target> {
    use kubernetes::{FAILED_REQUESTS, FIRST_ANSWER, GAP, IDLE, MEMORY, SURVIVORS, WRITES};
    let answers = [1, kubernetes::MANY_SERVICES]
        .map(|count| figure_at_most(report, FIRST_ANSWER, &kubernetes::label(count), 1000.0));
    let updates = kubernetes::POLICIES.map(|it| figure_at_most(report, FAILED_REQUESTS, it, 0.0));
    let others = [(GAP, 1000.0), (MEMORY, 1e9 / MEBIBYTE), (IDLE, 25.0), (WRITES, 0.0)]
        .map(|(work, limit)| figure_at_most(report, work, FAIRLEAD, limit));
    let survivors = report.find(SURVIVORS, FAIRLEAD).map(|it| it.min);
    let survivors = at_least(&format!("% of {SURVIVORS}"), survivors, 100.0);
    answers.into_iter().chain(updates).chain(others).chain([survivors]).collect()
}

fn per_packet(report: &Report) -> Vec<Target> {
    use packet::{CORES, FEW_BACKENDS, FLOOD, HANDSHAKE, SERVICES, SPREAD_FLOWS};
    let (few, many) = (packet::flows(1 << 10), packet::flows(1 << 20));
    let over = |work: &str, one: &str, other: &str| report.ratio(work, one, other);
    let mut targets = Vec::new();
    let mut times_katran = |mode, family, work: &str, least| {
        let work = packet::name(mode, family, work);
        let measured = over(&work, katran::NAME, FAIRLEAD);
        targets.push(at_least(&format!("{work}: times Katran's speed"), measured, least));
    };
    times_katran("ipip", Family::V4, FEW_BACKENDS, 5.0);
    for family in Family::BOTH {
        for mode in MODES {
            let works = match mode {
                "nat" => &[(&*few, 1.0), (HANDSHAKE, 1.5), (FLOOD, 0.5)][..],
                _ => &[(&*few, 5.0), (&many, 5.0), (HANDSHAKE, 2.0), (FLOOD, 5.0)],
            };
            // The other modes and IPv6 follow within a fifth.
            let leads = family == Family::V4 && matches!(mode, "ipip" | "nat");
            for &(work, least) in works {
                times_katran(mode, family, work, if leads { least } else { least * 0.8 });
            }
        }
    }
    let [least, .., most] = SERVICES.map(|services| control::label(services, 3));
    for work in SPREAD_FLOWS.map(packet::flows) {
        let name = format!("{work}: time with {most} over {least}");
        targets.push(at_most(&name, over(&work, &most, &least), 1.1));
    }
    for mode in ["ipip", "nat"] {
        for work in [&few, &many, HANDSHAKE, FLOOD].map(|work| format!("{mode}, {work}")) {
            let name = format!("{work}: time on two cores over one");
            targets.push(at_most(&name, over(&work, CORES[1], CORES[0]), 1.1));
        }
    }
    targets
}

fn of_proxy(report: &Report) -> Vec<Target> {
    use end_to_end::{HAPROXY, IN_TC};
    let [without, with] = packet::HEADER_MODES.map(|mode| format!("{FAIRLEAD} {mode}"));
    let mut targets = Vec::new();
    for family in Family::BOTH {
        for flows in [1 << 10, 1 << 20].map(packet::flows) {
            let work = packet::name(packet::HEADER, family, &flows);
            let measured = report.ratio(&work, &with, &without);
            targets.push(at_most(
                &format!("{work}: time with send_proxy over without"),
                measured,
                1.05,
            ));
        }
    }
    let proxy = format!("{FAIRLEAD} proxy");
    for (work, ours, least) in [
        (proxy::HEADER_KEPT_ALIVE, &without, 1.4),
        (proxy::KEPT_ALIVE, &proxy, 1.0),
        (proxy::NEW, &proxy, 1.0),
        (proxy::BULK, &proxy, 1.0),
        (proxy::BULK_OFFLOADED, &format!("{proxy}{IN_TC}"), 1.0),
    ] {
        let measured = report.ratio(work, ours, HAPROXY);
        targets.push(at_least(&format!("{work}: over HAProxy"), measured, least));
    }
    let work = proxy::memory::resident(proxy::memory::CONNECTIONS);
    let measured = report.ratio(&work, &proxy, HAPROXY);
    targets.push(at_most(&format!("{work}: over HAProxy's"), measured, 1.0));
    targets
}

/// Empty without `--against`.
fn against_other_build(report: &Report) -> Vec<Target> {
    let compared = report.figures.iter().filter_map(|ours| {
        let limit = match ours.section {
            // "No slower" allows a twentieth for noise.
            Section::Packet | Section::Services => 1.05,
            // This one holds against a release that loads its programs to add a service.
            _ if ours.work == control::ADD_SERVICE
                && ours.contestant == control::label(1000, 3) =>
            {
                0.1
            }
            _ => return None,
        };
        let theirs = report.find(&ours.work, &of_other_build(&ours.contestant))?;
        let name = format!("{}: {} over the other build", ours.work, ours.contestant);
        Some(at_most(&name, Some(ours.median / theirs.median), limit))
    });
    compared.collect()
}

pub fn evaluate(report: &Report) -> Vec<Target> {
    let median = |work: &str, who: &str| report.find(work, who).map(|it| it.median);
    let worst = |work: &str, who: &str| report.find(work, who).map(|it| it.max);
    let ratio = |ours: Option<f64>, theirs: Option<f64>| Some(ours? / theirs?);
    let mut targets = Vec::new();

    targets.extend(per_packet(report));
    for work in [flood::LOST, flood::FAILED_CONNECTS, flood::SLOW_CONNECTS] {
        let measured = MODES.iter().filter_map(|mode| worst(work, mode)).reduce(f64::max);
        targets.push(at_most(&format!("SYN flood: {work}"), measured, 0.0));
    }

    let [dsr, nat] = ["dsr", "nat"].map(|mode| format!("{FAIRLEAD} {mode}"));
    let in_tc = format!("{nat}{}", end_to_end::IN_TC);
    for (work, ours, rival, limit) in [
        (end_to_end::KEPT_ALIVE, &dsr, end_to_end::HAPROXY, 1.25),
        (end_to_end::KEPT_ALIVE, &dsr, end_to_end::MAC_ONLY, 0.9),
        (end_to_end::KEPT_ALIVE, &nat, end_to_end::HAPROXY, 1.5),
        // "As fast" allows a twentieth for noise.
        (end_to_end::KEPT_ALIVE, &nat, end_to_end::ADDRESS_ONLY, 0.95),
        (end_to_end::BULK, &nat, end_to_end::ADDRESS_ONLY, 1.0),
        (end_to_end::BULK_OFFLOADED, &in_tc, end_to_end::HAPROXY, 1.0),
        (end_to_end::NEW, &nat, end_to_end::ADDRESS_ONLY, 0.9),
    ] {
        let name = format!("{work}:{} over {rival}", ours.trim_start_matches(FAIRLEAD));
        targets.push(at_least(&name, ratio(median(work, ours), median(work, rival)), limit));
    }
    let paced = |work| median(work, &nat).zip(median(work, end_to_end::HAPROXY));
    let p99 = paced(end_to_end::PACED_P99).map(|(ours, theirs)| ours / theirs);
    targets.push(at_most(&format!("{}: nat over HAProxy", end_to_end::PACED_P99), p99, 1.0));
    // The latencies compare only if both kept up.
    let held = paced(end_to_end::RATE_HELD).map(|(ours, theirs)| ours.min(theirs));
    targets.push(at_least("% of that rate held by both nat and HAProxy", held, 99.0));

    for work in
        rate::CORES.into_iter().chain([end_to_end::KEPT_ALIVE, end_to_end::NEW, end_to_end::BULK])
    {
        let measured = ratio(median(work, &in_tc), median(work, end_to_end::NFTABLES));
        targets.push(at_least(&format!("{work}: nat in tc over nftables NAT"), measured, 1.0));
    }

    for (few, many) in [(10, 100), (100, 1000)] {
        let growth = |work| {
            ratio(median(work, &control::label(many, 10)), median(work, &control::label(few, 10)))
        };
        // "The same" allows a tenth, which is about the noise between rounds.
        for (work, limit) in
            [(control::RELOAD, 10.0), (control::MEMORY, 10.0), (control::WRITES, 1.1)]
        {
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

    for work in [checks::START, checks::IDLE] {
        let measured = ratio(median(work, FAIRLEAD), median(work, end_to_end::HAPROXY));
        targets.push(at_most(&format!("{work}: over HAProxy's"), measured, 1.0));
    }

    targets.extend(of_proxy(report));
    targets.extend(at_scale(report));
    targets.extend(of_cluster(report));
    targets.extend(against_other_build(report));

    targets.push(at_most("failover: gap in ms", median(failover::GAP, FAIRLEAD), 500.0));
    let survivors = report.find(failover::SURVIVORS, FAIRLEAD).map(|it| it.min);
    targets.push(at_least("failover: % of connections that survive", survivors, 100.0));
    let slowest = worst(failover::SYNC_DELAY, FAIRLEAD);
    targets.push(at_most("sync: ms until the slowest flow is on the peer", slowest, 100.0));
    targets
}
