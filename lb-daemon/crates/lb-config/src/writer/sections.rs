//! Each section's keys, less those that have their default. Only what the writer can set is written.

use std::time::Duration;

use ipnet::IpNet;

use super::yaml::{Map, Value, text, word};
use crate::values::{show_duration, show_location};
use lb_core::model::{
    Backend, Bgp, Check, CheckKind, Config, Dns, Neighbor, PeerAsn, PortRange, Route, Service,
    Track, VrrpGroup,
};

fn time(duration: Duration) -> Value {
    word(show_duration(duration))
}

fn network(network: &IpNet) -> Value {
    if network.prefix_len() == network.max_prefix_len() {
        text(network.addr())
    } else {
        text(network)
    }
}

fn one_or_list(mut items: Vec<Value>) -> Value {
    if items.len() == 1 { items.remove(0) } else { Value::List(items) }
}

pub fn top(config: &Config, defaults: Map, services: Vec<Map>) -> Map {
    let (mut map, mut http, usual) = (Map::default(), Map::default(), super::empty());
    if !config.interfaces.is_empty() {
        map.add("interface", one_or_list(config.interfaces.iter().map(text).collect()));
    }
    map.add_unless("vip_gate", config.vip_gate, usual.vip_gate, word);
    http.add_unless("listen", config.http.listen, usual.http.listen, |listen| {
        listen.map_or(word("off"), text)
    });
    http.add_list("admin_from", config.http.admin_from.iter().map(network));
    map.add_map("http", http);
    map.add_map("defaults", defaults);
    map.add("services", Value::List(services.into_iter().map(Value::from).collect()));
    map.add_list("vrrp", config.vrrp.iter().map(|each| group(each, config.interfaces.first())));
    map.add_some("bgp", config.bgp.as_ref().map(bgp));
    map.add_list("routes", config.routes.iter().map(route));
    map.add_some("dns", config.dns.as_ref().map(dns));
    map
}

pub fn service(service: &Service) -> Map {
    let (mut map, usual) = (Map::default(), super::service("", 0));
    map.add("name", text(&service.name));
    map.add_list("vips", service.vips.iter().map(text));
    map.add("port", word(service.ports));
    map.add_some("backend_port", service.backend_port.map(word));
    map.add_unless("forward", service.forward, usual.forward, word);
    map.add_unless("balance", service.balance, usual.balance, word);
    let allow = |allow: &Vec<IpNet>| Value::List(allow.iter().map(network).collect());
    map.add_some("allow", service.allow.as_ref().map(allow));
    map.add_some("min_backends", service.min_backends.map(word));
    map.add_some("monitor_port", service.monitor_port.map(word));
    map.add_unless("idle_timeout", service.idle_timeout, usual.idle_timeout, time);
    map.add_some("slowstart", service.slowstart.map(time));
    map.add_unless("on_down", service.on_down, usual.on_down, word);
    map.add_unless("all_backups", service.all_backups, false, word);
    map.add_unless("log_connections", service.log_connections, false, word);
    map.add_unless("weight", service.weight, usual.weight, word);
    map.add_some("maxconn", service.maxconn.map(word));
    map.add("check", check(&service.check));
    let backends = service.backends.iter().map(|each| backend(each, service));
    map.add("backends", Value::List(backends.collect()));
    map.add_list("exclude", service.exclude.iter().map(network));
    map
}

fn check(check: &Check) -> Value {
    let (mut map, usual) = (Map::default(), super::check(CheckKind::Tcp));
    map.add("type", word(check.kind));
    map.add_some("port", check.port.map(word));
    map.add_unless("path", &check.path, &usual.path, text);
    map.add_some("host", check.host.as_ref().map(text));
    map.add_unless("expect_status", &check.expect_status, &usual.expect_status, |ranges| {
        one_or_list(ranges.iter().map(|&(first, last)| word(PortRange { first, last })).collect())
    });
    map.add_some("expect_body", check.expect_body.as_ref().map(text));
    map.add_unless("verify", check.ca_file.is_some(), false, word);
    map.add_some("ca_file", check.ca_file.as_ref().map(|path| text(path.display())));
    map.add_unless("interval", check.interval, usual.interval, time);
    map.add_unless("down_interval", check.down_interval, check.interval, time);
    map.add_unless("timeout", check.timeout, usual.timeout, time);
    map.add_unless("rise", check.rise, usual.rise, word);
    map.add_unless("fall", check.fall, usual.fall, word);
    map.into()
}

fn backend(backend: &Backend, service: &Service) -> Value {
    let (mut map, address) = (Map::default(), show_location(&backend.location));
    map.add_unless("name", &backend.name, &address, text);
    map.add("address", text(&address));
    map.add_some("port", backend.port.filter(|_| backend.port != service.backend_port).map(word));
    map.add_unless("weight", backend.weight, service.weight, word);
    map.add_unless("maxconn", backend.maxconn, service.maxconn, |limit| {
        limit.map_or(word("none"), word)
    });
    map.add_unless("backup", backend.backup, false, word);
    if map.0.len() == 1 { text(address) } else { map.into() }
}

fn group(group: &VrrpGroup, first_interface: Option<&String>) -> Value {
    let (mut map, usual) = (Map::default(), super::group(0, ""));
    map.add("id", word(group.id));
    map.add_list("vips", group.vips.iter().map(network));
    if Some(&group.interface) != first_interface {
        map.add("interface", text(&group.interface));
    }
    map.add("version", word(group.version));
    map.add("priority", word(group.priority));
    map.add_unless("preempt", group.preempt, usual.preempt, word);
    map.add_unless("interval", group.interval, usual.interval, time);
    map.add_list("peers", group.peers.iter().map(text));
    map.add_some("password", group.password.as_ref().map(|secret| text(secret.expose())));
    map.add_list("track", group.track.iter().map(track));
    map.add_list("notify", group.notify.iter().map(text));
    map.into()
}

fn track(track: &Track) -> Value {
    let mut map = Map::default();
    map.add_list("command", track.command.iter().map(text));
    map.add_unless("weight", track.weight, 0, word);
    map.add_unless("interval", track.interval, Duration::from_secs(1), time);
    map.add_unless("timeout", track.timeout, track.interval, time);
    map.add_unless("rise", track.rise, 1, word);
    map.add_unless("fall", track.fall, 1, word);
    map.into()
}

fn bgp(bgp: &Bgp) -> Value {
    let (mut map, usual) = (Map::default(), super::speaker(0));
    map.add_unless("external", bgp.speaker.is_none(), false, word);
    if let Some(speaker) = &bgp.speaker {
        map.add("asn", word(speaker.asn));
        map.add_unless("hold_time", speaker.hold_time, usual.hold_time, time);
        map.add_unless(
            "graceful_restart",
            speaker.graceful_restart,
            usual.graceful_restart,
            |wait| wait.map_or(word("off"), time),
        );
        let community = |value: &u32| text(format!("{}:{}", value >> 16, value & 0xffff));
        map.add_list("communities", speaker.communities.iter().map(community));
        map.add_list("neighbors", speaker.neighbors.iter().map(neighbor));
    }
    map.add_unless("reply_via_gateway", bgp.reply_via_gateway, false, word);
    map.into()
}

fn neighbor(neighbor: &Neighbor) -> Value {
    let mut map = Map::default();
    map.add("address", text(neighbor.address));
    match neighbor.asn {
        PeerAsn::External => {}
        PeerAsn::Internal => map.add("asn", word("internal")),
        PeerAsn::Number(number) => map.add("asn", word(number)),
    }
    map.add_some("password", neighbor.password.as_ref().map(|secret| text(secret.expose())));
    if let Some(bfd) = neighbor.bfd {
        let mut timers = Map::default();
        timers.add("interval", time(bfd.interval));
        timers.add("multiplier", word(bfd.multiplier));
        map.add_map("bfd", timers);
    }
    map.into()
}

fn route(route: &Route) -> Value {
    let mut map = Map::default();
    map.add("vip", text(route.vip));
    map.add("to", text(route.to));
    map.add_some("via", route.via.map(text));
    map.add_some("interface", route.interface.as_ref().map(text));
    map.add_unless("table", route.table, libc::RT_TABLE_MAIN.into(), word);
    map.add_some("metric", route.metric.map(word));
    map.into()
}

fn dns(dns: &Dns) -> Value {
    let (mut map, mut records) = (Map::default(), Map::default());
    map.add("listen", one_or_list(dns.listen.iter().map(text).collect()));
    map.add("domain", text(&dns.domain));
    for (name, addresses) in &dns.records {
        records.add(name, one_or_list(addresses.iter().map(text).collect()));
    }
    map.add_map("records", records);
    map.add_list("upstreams", dns.upstreams.iter().flatten().map(text));
    map.add_list("allow", dns.allow.iter().flatten().map(network));
    map.into()
}
