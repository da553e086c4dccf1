//! The configuration with every default filled in, in the file's own keys.

use serde_json::{Value, json};

use super::HIDDEN;
use super::values::{show_duration, show_location};
use lb_core::model::{Bgp, Check, Config, Neighbor, PeerAsn, Secret, Service, Track, VrrpGroup};

pub fn to_json(config: &Config) -> Value {
    let routes = config.routes.iter().map(|route| {
        json!({
            "vip": route.vip, "to": route.to, "via": route.via, "interface": route.interface,
            "table": route.table, "metric": route.metric,
        })
    });
    json!({
        "version": 1,
        "interface": config.interfaces,
        "xdp": config.xdp,
        "vip_gate": config.vip_gate,
        "nat_sources": config.nat_sources,
        "gue_port": config.gue_port,
        "max_flows": config.max_flows,
        "http": {
            "listen": config.http.listen.map_or("off".into(), |address| address.to_string()),
            "token": hidden(config.http.token.as_ref()),
            "admin_from": config.http.admin_from,
            "hosts": config.http.hosts,
        },
        "services": config.services.iter().map(|each| service(config, each)).collect::<Value>(),
        "vrrp": config.vrrp.iter().map(group).collect::<Value>(),
        "bgp": config.bgp.as_ref().map(bgp),
        "routes": routes.collect::<Value>(),
        "sync": config.sync.as_ref().map(|sync| json!({"peers": sync.peers, "port": sync.port, "key": HIDDEN})),
        "dns": config.dns.as_ref().map(super::dns::to_json),
    })
}

fn hidden(secret: Option<&Secret>) -> Option<&'static str> {
    secret.map(|_| HIDDEN)
}

fn range(first: u16, last: u16) -> Value {
    if first == last { json!(first) } else { json!(format!("{first}-{last}")) }
}

fn service(config: &Config, service: &Service) -> Value {
    let only_port = (service.ports.first == service.ports.last).then_some(service.ports.first);
    let mut needs = service.vips.iter().map(|vip| service.min_backends_on(config.placement(*vip)));
    // Null when the default differs from one of its VIPs to another.
    let min_backends = needs.next().filter(|first| needs.all(|other| other == *first));
    let backends = service.backends.iter().map(|backend| {
        json!({
            "name": backend.name,
            "address": show_location(&backend.location),
            "port": backend.port.or(only_port),
            "weight": backend.weight,
            "maxconn": backend.maxconn.map_or(service.maxconn.map(|_| json!("none")), |limit| Some(json!(limit))),
            "backup": backend.backup,
        })
    });
    let backend_port = service.backend_port.or(only_port);
    let one_port =
        service.backends.iter().all(|backend| backend.port.or(only_port) == backend_port);
    json!({
        "name": service.name,
        "vips": service.vips,
        "port": range(service.ports.first, service.ports.last),
        "protocol": service.protocol,
        "forward": service.forward,
        "balance": service.balance,
        "backend_port": backend_port,
        "allow": service.allow.as_ref().map_or(json!(["0.0.0.0/0", "::/0"]), |allow| json!(allow)),
        "min_backends": min_backends,
        "monitor_port": service.monitor_port,
        "idle_timeout": show_duration(service.idle_timeout),
        "slowstart": service.slowstart.map(show_duration),
        "on_down": service.on_down,
        "all_backups": service.all_backups,
        "log_connections": service.log_connections,
        "weight": service.weight,
        "maxconn": service.maxconn,
        "check": check(&service.check, backend_port.filter(|_| one_port)),
        "backends": backends.collect::<Value>(),
        "exclude": service.exclude,
    })
}

fn check(check: &Check, backend_port: Option<u16>) -> Value {
    json!({
        "type": check.kind,
        "port": check.port.or(backend_port),
        "path": check.path,
        "host": check.host,
        "expect_status": check.expect_status.iter().map(|(first, last)| range(*first, *last)).collect::<Value>(),
        "expect_body": check.expect_body,
        "verify": check.ca_file.is_some(),
        "ca_file": check.ca_file.as_ref().map(|path| path.to_string_lossy()),
        "interval": show_duration(check.interval),
        "down_interval": show_duration(check.down_interval),
        "timeout": show_duration(check.timeout),
        "rise": check.rise,
        "fall": check.fall,
    })
}

fn group(group: &VrrpGroup) -> Value {
    let track = |track: &Track| {
        json!({
            "command": track.command, "weight": track.weight, "interval": show_duration(track.interval),
            "timeout": show_duration(track.timeout), "rise": track.rise, "fall": track.fall,
        })
    };
    json!({
        "id": group.id,
        "vips": group.vips,
        "interface": group.interface,
        "version": group.version,
        "priority": group.priority,
        "preempt": group.preempt,
        "interval": show_duration(group.interval),
        "peers": group.peers,
        "password": hidden(group.password.as_ref()),
        "track": group.track.iter().map(track).collect::<Value>(),
        "notify": group.notify,
    })
}

fn bgp(bgp: &Bgp) -> Value {
    let Some(speaker) = &bgp.speaker else {
        return json!({"external": true, "reply_via_gateway": bgp.reply_via_gateway});
    };
    json!({
        "external": false,
        "reply_via_gateway": bgp.reply_via_gateway,
        "asn": speaker.asn,
        "router_id": speaker.router_id,
        "hold_time": show_duration(speaker.hold_time),
        "graceful_restart": speaker.graceful_restart.map_or("off".into(), show_duration),
        "communities": speaker.communities.iter().map(|c| format!("{}:{}", c >> 16, c & 0xffff)).collect::<Value>(),
        "med": speaker.med,
        "local_pref": speaker.local_pref,
        "neighbors": speaker.neighbors.iter().map(neighbor).collect::<Value>(),
    })
}

fn neighbor(neighbor: &Neighbor) -> Value {
    let bfd = neighbor
        .bfd
        .map(|bfd| json!({"interval": show_duration(bfd.interval), "multiplier": bfd.multiplier}));
    json!({
        "address": neighbor.address,
        "port": neighbor.port,
        "asn": match neighbor.asn {
            PeerAsn::External => json!("external"),
            PeerAsn::Internal => json!("internal"),
            PeerAsn::Number(number) => json!(number),
        },
        "password": hidden(neighbor.password.as_ref()),
        "bfd": bfd.unwrap_or(json!(false)),
    })
}
