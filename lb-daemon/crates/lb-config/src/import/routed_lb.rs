//! The variables of ansible-role-routed-lb, read as the HAProxy and FRR files that they stand for.

use std::net::IpAddr;
use std::time::Duration;

use super::document::{self, Item};
use super::haproxy::{self, Line};
use super::report::Report;
use super::{Import, Input, among, tidy_name};
use crate::values::{self, Problem};
use crate::writer;
use lb_core::model::{Bfd, Bgp, Neighbor, PeerAsn, Secret, Speaker, VipGate};

const CONFIG_KEYS: &str = "bgp_asn bgp_neighbors services strict_vips haproxy_stats";
const SERVICE_KEYS: &str = "name vips min_backends healthcheck balance frontend_port \
    haproxy_monitor_port backend_opts backend_port backend_hosts";
/// RFC 8326.
const GRACEFUL_SHUTDOWN: u32 = 0xffff_0000;

pub fn import(input: &Input, name: Option<&str>, import: &mut Import<'_>) {
    let Some(tree) = document::parse(input, &mut import.report) else { return };
    let root = Item::root(input, &tree);
    let Some(config) = choose(&root, name, &mut import.report) else { return };
    note_unknown(&config, CONFIG_KEYS, &mut import.report);
    let services = config.get("services").items();
    if services.is_empty() {
        import.report.error(&config.place, "`services` is missing", "check the indentation");
    }
    let routed = services.iter().any(|service| !service.get("vips").items().is_empty());
    services.iter().for_each(|service| import_service(service, routed, import));

    let report = &mut import.report;
    let stats = root.search("haproxy_stats");
    if stats.iter().all(|item| item.optional(report, values::flag) != Some(false)) {
        import.writer.config.http.listen = Some(([0, 0, 0, 0], 8404).into());
    }
    let neighbors = config.get("bgp_neighbors");
    if !routed {
        if !neighbors.items().is_empty() {
            report.note(
                &neighbors.place,
                "with no `vips` the role starts no BGP, so none is imported",
            );
        }
        return;
    }
    let text = "the role's ports were open on the host's own addresses too, and now only on `vips`";
    report.note(&config.get("services").place, text);
    if config.get("strict_vips").optional(report, values::flag) == Some(true) {
        import.writer.config.vip_gate = VipGate::All;
    }
    let speaker = speaker(&config, report);
    let comment = match &speaker {
        Some(_) => {
            "As the role sets up FRR. It marks every route 65535:0 (graceful shutdown); remove that once no balancer runs the role."
        }
        None => "The role has no neighbours here: it holds healthy VIPs on lo, as this does.",
    };
    import.writer.comment("bgp", comment);
    import.writer.config.bgp = Some(Bgp { speaker, reply_via_gateway: true });
}

fn choose<'a>(root: &Item<'a>, name: Option<&str>, report: &mut Report) -> Option<Item<'a>> {
    let Some(configs) = root.search("configs").pop().filter(|found| !found.entries().is_empty())
    else {
        report.error(&root.place, "there is nothing under `configs`", "check the indentation");
        return None;
    };
    let all = configs.entries();
    let chosen = root.search("config").pop().and_then(|item| item.text());
    let name = name.or(chosen).or((all.len() == 1).then(|| all[0].key));
    let found = all.iter().rfind(|config| Some(config.key) == name);
    if found.is_none() {
        let message = name.map_or("the file has several configurations".into(), |name| {
            format!("no configuration is named {}", values::quote(name))
        });
        let names: Vec<_> = all.iter().map(|config| config.key).collect();
        report.error(
            &configs.place,
            message,
            format!("add `--name` with one of {}", names.join(", ")),
        );
    }
    found.cloned()
}

fn note_unknown(item: &Item<'_>, known: &str, report: &mut Report) {
    for entry in item.entries().iter().filter(|entry| !among(entry.key, known)) {
        let text =
            format!("the role does not read {}, and it is not imported", values::quote(entry.key));
        report.note(&entry.place, text);
    }
}

fn import_service(service: &Item<'_>, routed: bool, import: &mut Import<'_>) {
    let report = &mut import.report;
    note_unknown(service, SERVICE_KEYS, report);
    let vips = service.get("vips").items();
    let vips: Vec<_> =
        vips.iter().filter_map(|vip| vip.optional(report, values::routable)).collect();
    let needed = service.get("min_backends");
    let count = needed.optional(report, |text| values::number(text, 0..=4096_u32));
    let monitor = service.get("haproxy_monitor_port").optional(report, values::port);
    let Some(lines) = as_haproxy(service, &vips, report) else { return };

    let before = import.writer.config.services.len();
    haproxy::import_lines(lines, import);
    for added in &mut import.writer.config.services[before..] {
        added.monitor_port = monitor;
        // Without `vips` it only decides the monitor's answer, which is 503 with none up anyway.
        added.min_backends = count.filter(|count| routed || *count > 1);
        if count == Some(0) && routed {
            let text = "0 made the role keep the VIP always; here the VIP's other services decide";
            import.report.note(&needed.place, text);
        }
    }
}

/// The section that the role's template would write, with each line placed at its variable.
fn as_haproxy(service: &Item<'_>, vips: &[IpAddr], report: &mut Report) -> Option<Vec<Line>> {
    let line = |item: &Item<'_>, words: &[&str], more: &[String]| Line {
        place: item.place.clone(),
        words: words.iter().map(|word| word.to_string()).chain(more.iter().cloned()).collect(),
    };
    let name = service.get("name").required(report, |text| Ok(tidy_name(text)));
    let port = service.get("frontend_port").required(report, values::port);
    let backend_port = service.get("backend_port").required(report, values::port);
    let (name, port, backend_port) = (name?, port?, backend_port?);

    let mut lines = vec![line(service, &["listen", &name], &[])];
    lines.push(line(service, &["timeout", "tunnel", "2m"], &[]));
    let binds: Vec<_> = vips.iter().map(|vip| format!("{vip}:{port}")).collect();
    let bind = if binds.is_empty() { format!(":::{port}") } else { binds.join(",") };
    lines.push(line(&service.get("frontend_port"), &["bind", &bind], &[]));
    let keywords =
        [("healthcheck", "option"), ("balance", "balance"), ("backend_opts", "default-server")];
    for (key, keyword) in keywords {
        let item = service.get(key);
        lines.extend(
            item.optional(report, haproxy::words).map(|words| line(&item, &[keyword], &words)),
        );
    }
    for host in service.get("backend_hosts").items() {
        note_unknown(&host, "name ip", report);
        let name = host.get("name").required(report, Ok);
        let address = host.get("ip").required(report, Ok);
        let server = |(name, address)| {
            line(&host, &["server", name, &format!("{address}:{backend_port}")], &[])
        };
        lines.extend(name.zip(address).map(server));
    }
    Some(lines)
}

fn asn(text: &str) -> Result<u32, Problem> {
    values::number(text, 1..=u32::MAX - 1)
}

fn speaker(config: &Item<'_>, report: &mut Report) -> Option<Speaker> {
    let listed = config.get("bgp_neighbors").items();
    if listed.is_empty() {
        return None;
    }
    let neighbor = |item: &Item<'_>| {
        note_unknown(item, "ip password remote_as", report);
        let asn = item.get("remote_as").optional(report, |text| match text {
            "external" => Ok(PeerAsn::External),
            "internal" => Ok(PeerAsn::Internal),
            _ => asn(text).map(PeerAsn::Number),
        });
        let password = item.get("password").optional(report, |text| Ok(Secret::new(text)));
        if password.is_some() {
            report.note(
                &item.get("password").place,
                "the result holds this password: keep it private",
            );
        }
        Some(Neighbor {
            asn: asn.unwrap_or(PeerAsn::External),
            password,
            bfd: Some(Bfd { interval: Duration::from_millis(500), multiplier: 10 }),
            ..writer::neighbor(item.get("ip").required(report, values::peer)?)
        })
    };
    let neighbors = listed.iter().filter_map(neighbor).collect();
    Some(Speaker {
        neighbors,
        hold_time: Duration::from_secs(180),
        graceful_restart: None,
        communities: vec![GRACEFUL_SHUTDOWN],
        ..writer::speaker(config.get("bgp_asn").required(report, asn)?)
    })
}
