//! Which clients a proxy's rules let in.

use std::net::IpAddr;

use ipnet::IpNet;

use super::acl::{Acls, Condition, Connection, Test, merge};
use super::syntax::Line;
use crate::import::clients;
use crate::import::report::Report;

/// The steps that [`sources`] takes.
pub fn cost<'a, 'b: 'a>(conditions: impl Iterator<Item = &'a Condition<'b>>) -> usize {
    let add = |(steps, networks): (usize, usize), condition: &Condition<'_>| {
        (steps + condition.cost(), networks + condition.networks())
    };
    let (steps, networks) = conditions.fold((0, 0), add);
    (steps + 40).saturating_mul(2 * networks + 2)
}

/// The clients that `admits` lets in, given that only `conditions` tell clients apart.
pub fn sources<'a, 'b: 'a, E>(
    conditions: impl Iterator<Item = &'a Condition<'b>>,
    admits: impl Fn(IpAddr) -> Result<bool, E>,
) -> Result<Vec<IpNet>, E> {
    let mentioned: Vec<_> = conditions
        .flat_map(Condition::tests)
        .flat_map(|test| if let Test::Source(nets) = test { &nets[..] } else { &[] })
        .collect();
    clients::admitted(&mentioned, admits)
}

/// A proxy's rules that accept or refuse, each with its stage and whether it accepts.
pub struct Access<'a>(Vec<(&'a str, bool, Condition<'a>)>);

impl<'a> Access<'a> {
    pub fn read(acls: &Acls<'a>, report: &mut Report) -> Self {
        let (mut rules, speaks_http) = (Vec::new(), acls.proxy.mode() == "http");
        let is_rule =
            |line: &&Line| matches!(&*line.words[0], "tcp-request" | "http-request" | "block");
        for line in acls.proxy.lines().filter(is_rule) {
            let (stage, action) = match *line.parts().as_slice() {
                ["tcp-request", stage, action, ..] => (stage, action),
                ["http-request", action, ..] if speaks_http => ("http", action),
                ["block", ..] if speaks_http => ("block", "deny"),
                _ => continue,
            };
            let accepts = ["accept", "allow"].contains(&action);
            if accepts || ["reject", "deny", "silent-drop", "tarpit"].contains(&action) {
                let condition = Condition::read(line, acls, report);
                if !report.spend(&line.place, 20 * condition.cost() + 10 * condition.networks()) {
                    return Self(Vec::new());
                }
                rules.push((stage, accepts, condition));
            }
        }
        // A long list of clients, one rule for each, becomes one rule.
        let mut joined: Vec<(&str, bool, Condition<'_>)> = Vec::new();
        let mut rules = rules.into_iter().peekable();
        while let Some((stage, accepts, mut condition)) = rules.next() {
            if let Some(mut nets) = condition.only_sources().map(<[IpNet]>::to_vec) {
                while let Some((.., next)) = rules.next_if(|next| {
                    (next.0, next.1) == (stage, accepts) && next.2.only_sources().is_some()
                }) {
                    nets.extend(next.only_sources().unwrap_or_default());
                }
                condition.alternatives[0][0].tests = merge(vec![Test::Source(nets)]);
            }
            joined.push((stage, accepts, condition));
        }
        Self(joined)
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition<'a>> {
        self.0.iter().map(|(_, _, condition)| condition)
    }

    /// In each stage the first rule that holds decides. The error is a rule that cannot be judged.
    pub fn admits(&self, connection: Connection<'_>) -> Result<bool, &Condition<'a>> {
        for stage in ["connection", "session", "content", "block", "http"] {
            let mut may_have_accepted = None;
            for (_, accepts, condition) in self.0.iter().filter(|(other, ..)| *other == stage) {
                match (condition.holds(connection), accepts) {
                    (Some(false), _) => {}
                    (Some(true), true) => break,
                    (None, true) => may_have_accepted = Some(condition),
                    (Some(true), false) => return may_have_accepted.map_or(Ok(false), Err),
                    (None, false) => return Err(condition),
                }
            }
        }
        Ok(true)
    }
}
