//! Finds or makes the VRRP group that each layer-2 pool follows.

use std::time::Duration;

use super::{Announcement, SourcePool};
use crate::import::Import;
use crate::values::quote;
use crate::writer;
use lb_core::model::VrrpGroup;

const USUAL_ID: u8 = 51;
/// As the Helm chart has it.
const INTERVAL: Duration = Duration::from_millis(100);

/// A group's id for each pool, or `None` if it is routed.
pub fn choose_groups(pools: &[SourcePool], import: &mut Import<'_>) -> Vec<Option<u8>> {
    let choose = |each: &SourcePool| {
        let Announcement::Layer2 { interface } = &each.announcement else { return None };
        let groups = &import.writer.config.vrrp;
        import.report.spend(&each.place, groups.len().pow(2)).then_some(())?;
        existing(each, interface.as_ref(), import).or_else(|| add(each, interface.as_ref(), import))
    };
    pools.iter().map(choose).collect()
}

fn existing(each: &SourcePool, interface: Option<&String>, import: &mut Import<'_>) -> Option<u8> {
    let (groups, asked) = (&import.writer.config.vrrp, import.options.vrrp_id);
    let is_made = |group: &VrrpGroup| group.vips.is_empty();
    let fits = |group: &&VrrpGroup| {
        let is_there = match interface {
            Some(name) => group.interface == *name,
            None => !is_made(group) || group.interface == usual_interface(import),
        };
        // A pool names its group by the id alone.
        let is_unique = groups.iter().filter(|other| other.id == group.id).count() == 1;
        is_there && is_unique && (is_made(group) || asked.is_none_or(|id| id == group.id))
    };
    let is_near = |group: &VrrpGroup| {
        let starts = || each.pool.addresses.iter().map(|range| range.first);
        group.vips.iter().any(|vip| starts().any(|start| vip.net.contains(&start)))
    };
    let group = groups.iter().filter(fits).min_by_key(|group| !is_near(group))?;
    if !is_made(group) {
        let text = format!(
            "pool {} follows keepalived's group {}, and is served only while the master runs Fairlead; `--vrrp-id` can give it another",
            quote(&each.pool.name),
            group.id
        );
        import.report.note(&each.place, text);
    }
    Some(group.id)
}

/// Empty leaves the choice to the daemon.
fn usual_interface<'a>(import: &'a Import<'_>) -> &'a str {
    let kept = import.writer.config.vrrp.iter().find(|group| !group.vips.is_empty());
    let name = import.options.interfaces.first().or(kept.map(|group| &group.interface));
    name.map_or("", String::as_str)
}

fn add(each: &SourcePool, interface: Option<&String>, import: &mut Import<'_>) -> Option<u8> {
    let (groups, asked) = (&import.writer.config.vrrp, import.options.vrrp_id);
    let mut ids = (asked.unwrap_or(USUAL_ID)..=u8::MAX).chain(1..u8::MAX);
    let Some(id) = ids.find(|id| groups.iter().all(|group| group.id != *id)) else {
        import.report.give_up(&each.place, u8::MAX.into(), "VRRP groups");
        return None;
    };
    let group = writer::group(id, interface.map_or(usual_interface(import), String::as_str));
    if groups.is_empty() {
        let text =
            "Every balancer can use this file. Add `sync` to keep connections through a failover.";
        import.writer.comment("vrrp", text);
    }
    import.writer.config.vrrp.push(VrrpGroup {
        version: 3,
        interval: INTERVAL,
        preempt: false,
        ..group
    });
    if asked != Some(id) {
        let text = format!(
            "pool {} follows a new VRRP group, {id}; if the segment has that id already, give another with `--vrrp-id`",
            quote(&each.pool.name)
        );
        import.report.note(&each.place, text);
    }
    if let Some(name) = interface.filter(|_| import.options.interfaces.is_empty()) {
        let text = format!("if the nodes are not reached by {name}, list their interface too");
        import.report.note(&each.place, text);
    }
    Some(id)
}
