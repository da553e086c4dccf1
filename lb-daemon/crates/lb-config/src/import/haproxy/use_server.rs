//! `use-server` rules, which give some clients one server of a backend.

use std::collections::{HashMap, HashSet};

use super::acl::{Acls, Condition, Connection};
use super::routing::Obstacle;
use super::server::Server;
use crate::import::report::{Findings, Loss, Report};
use crate::values::quote;
use lb_core::model::Service;

/// Each rule with the index of its server, if it names one.
pub struct UseServer<'a>(Vec<(Condition<'a>, Option<usize>)>);

impl<'a> UseServer<'a> {
    pub fn read(acls: &Acls<'a>, servers: &[Server], report: &mut Report) -> Self {
        let indexes: HashMap<_, _> =
            servers.iter().enumerate().rev().map(|(index, it)| (&it.name, index)).collect();
        let mut rules = Vec::new();
        for line in acls.proxy.own.iter().filter(|line| line.words[0] == "use-server") {
            let (rule, server) = (Condition::read(line, acls, report), indexes.get(&line.words[1]));
            if !report.spend(&line.place, 20 * rule.cost()) {
                break;
            }
            // HAProxy passes over a rule whose server is down.
            if server.is_none_or(|index| !servers[*index].settings.disabled) {
                rules.push((rule, server.copied()));
            }
        }
        Self(rules)
    }

    pub fn conditions(&self) -> impl Iterator<Item = &Condition<'a>> {
        self.0.iter().map(|(condition, _)| condition)
    }

    /// The server of the first rule that holds.
    pub fn choose(&'a self, connection: Connection<'_>) -> Result<Option<usize>, Obstacle<'a>> {
        for (rule, server) in &self.0 {
            let name = &rule.line.words[1];
            match (rule.holds(connection), server) {
                (Some(false), _) => {}
                (Some(true), Some(_)) => return Ok(*server),
                (Some(true), None) if !name.contains('%') => {
                    let cause =
                        format!("`use-server` names {}, which no `server` line has", quote(name));
                    return Err(Obstacle::Other(rule.line.place.clone(), cause));
                }
                _ => return Err(Obstacle::Rule(rule)),
            }
        }
        Ok(None)
    }

    /// The servers of a service. While a `chosen` server is down, HAProxy balances its clients
    /// over the others, so they become its backups.
    pub fn pool(
        &self,
        servers: &[Server],
        chosen: Option<usize>,
        service: &mut Service,
        found: &mut Findings,
    ) -> Vec<Server> {
        // Weight 0 keeps a server for its rule alone.
        let named: HashSet<_> = self.0.iter().filter_map(|(_, server)| *server).collect();
        let is_shared = |(index, server): &(usize, &Server)| {
            Some(*index) != chosen && !(named.contains(index) && server.settings.weight == Some(0))
        };
        let mut others: Vec<_> =
            servers.iter().enumerate().filter(is_shared).map(|(_, it)| it.clone()).collect();
        let Some(mut first) = chosen.map(|index| servers[index].clone()) else { return others };
        (first.settings.weight, first.settings.backup) = (Some(1), false);
        if !first.settings.check && first.settings.track.is_none() {
            return vec![first];
        }
        if others.iter().any(|it| !it.settings.backup && !it.settings.disabled) {
            for backup in others.extract_if(.., |it| it.settings.backup) {
                let text = format!(
                    "this backup is not listed for {}, whose backups are the other servers",
                    quote(&first.name)
                );
                found.add(Loss::Setting, &backup.place, text);
            }
            service.all_backups = true;
        }
        others.iter_mut().for_each(|server| server.settings.backup = true);
        others.insert(0, first);
        others
    }
}
