//! What is valid, but wrong in front of a Kubernetes or OpenShift cluster, or behind its routers.
//!
//! A service is known by the port of its backends, since the VIP's port can be anything.

mod pools;

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Duration;

use crate::values::{show_duration, show_location};
use lb_core::diagnostic::{Diagnostic, Severity};
use lb_core::model::{CheckKind, Config, Service, VipGate};

pub const API_PORT: u16 = 6443;
pub const MACHINE_CONFIG_PORT: u16 = 22623;

/// OpenShift's limit on how far a pool may lag behind `/readyz`.
const READYZ_LIMIT: Duration = Duration::from_secs(30);
const LONGEST_WATCH: Duration = Duration::from_secs(3600);

/// The key, the fault and the cure.
type Lint = (&'static str, String, String);

pub fn on(config: &Config, file: &str) -> Vec<Diagnostic> {
    let placement = config.placements();
    let has_say = |service: &Service, vip| service.min_backends_on(placement(vip)) > 0;
    let mut api_vips = HashSet::new();
    for api in config.services.iter().filter(|service| is_api(service)) {
        api_vips.extend(api.vips.iter().copied().filter(|vip| has_say(api, *vip)));
    }
    let gate = |service: &Service| {
        let mut vips = service.vips.iter().copied();
        let vip = vips.find(|vip| api_vips.contains(vip) && has_say(service, *vip))?;
        Some(say_in_api_vip(config.vip_gate, vip))
    };
    let mut found = Vec::new();
    for (index, service) in config.services.iter().enumerate() {
        let lints = if is_api(service) {
            vec![readiness(service), speed(service), idle(service), bootstrap(service)]
        } else if is_machine_config(service) {
            vec![exposure(service), bootstrap(service), gate(service)]
        } else {
            vec![gate(service).filter(|_| config.vip_gate == VipGate::All)]
        };
        found.extend(lints.into_iter().flatten().map(|(key, fault, help)| Diagnostic {
            severity: Severity::Warning,
            message: format!("service \"{}\": {fault}", service.name),
            file: file.into(),
            key: format!("services[{index}].{key}"),
            line: None,
            help,
        }));
    }
    found.extend(bfd_with_graceful_restart(config, file));
    found.extend(pools::on(config, file));
    found
}

/// Our BFD shares its fate with BGP, so RFC 5882, section 4.3.2, lets graceful restart overrule it.
fn bfd_with_graceful_restart(config: &Config, file: &str) -> Option<Diagnostic> {
    let speaker = config.bgp.as_ref()?.speaker.as_ref()?;
    let time = show_duration(speaker.graceful_restart?);
    speaker.neighbors.iter().find(|neighbor| neighbor.bfd.is_some())?;
    let message = format!(
        "with both BFD and graceful restart, a router that follows RFC 5882, as Junos does, keeps a dead balancer's routes for {time}"
    );
    let help = "set `graceful_restart: off`, so that BFD withdraws the routes at once";
    Some(Diagnostic {
        severity: Severity::Warning,
        key: "bgp.graceful_restart".into(),
        ..Diagnostic::error(file, message, help)
    })
}

fn reaches(service: &Service, port: u16) -> bool {
    let usual = service.backend_port.or(service.ports.single());
    match service.backends.as_slice() {
        [] => usual == Some(port),
        backends => backends.iter().any(|backend| backend.port.or(usual) == Some(port)),
    }
}

pub fn is_api(service: &Service) -> bool {
    reaches(service, API_PORT)
}

pub fn is_machine_config(service: &Service) -> bool {
    reaches(service, MACHINE_CONFIG_PORT)
}

fn readiness(Service { check, .. }: &Service) -> Option<Lint> {
    let asks_readyz = check.path.split('?').next() == Some("/readyz")
        && match check.kind {
            CheckKind::Https => true,
            CheckKind::Http => check.port.is_some_and(|port| port != API_PORT),
            _ => false,
        };
    if !asks_readyz {
        let fault = "the check is not HTTPS /readyz, so an API server that is starting or stopping gets requests";
        return Some(("check", fault.into(), "use `check: {type: https, path: /readyz}`".into()));
    }
    // A failing /readyz lists each part that passes as "ok".
    check.expect_status.iter().any(|(first, last)| (*first..=*last).contains(&500)).then(|| {
        let fault =
            "the check accepts status 500, and a failing /readyz has \"ok\" in its body too";
        ("check", fault.into(), "set `expect_status: 200`".into())
    })
}

fn speed(Service { check, .. }: &Service) -> Option<Lint> {
    let to_drop = (check.interval + check.timeout) * check.fall;
    let to_add = check.down_interval + check.interval * (check.rise - 1);
    let (lag, change) = if to_drop >= to_add { (to_drop, "drop") } else { (to_add, "add") };
    (lag > READYZ_LIMIT && check.kind != CheckKind::None).then(|| {
        let lag = show_duration(lag);
        let fault =
            format!("the check can take {lag} to {change} an API server, and the limit is 30s");
        ("check", fault, "remove `interval`, `timeout`, `rise` and `fall`: the defaults fit".into())
    })
}

fn idle(service: &Service) -> Option<Lint> {
    (service.idle_timeout < LONGEST_WATCH).then(|| {
        let time = show_duration(service.idle_timeout);
        let fault = format!("an idle_timeout of {time} cuts quiet watches, `logs -f` and `exec`");
        ("idle_timeout", fault, "remove it: the default is 4h".into())
    })
}

fn bootstrap(service: &Service) -> Option<Lint> {
    let found = service.backends.iter().find(|backend| {
        let host = show_location(&backend.location);
        let label = host.split('.').next().unwrap_or_default();
        !backend.backup && format!("{} {label}", backend.name).to_lowercase().contains("bootstrap")
    });
    found.filter(|_| service.backends.len() > 1).map(|backend| {
        let fault = format!(
            "{} is not a backup, so it still gets requests once the masters are up",
            backend.name
        );
        ("backends", fault, "give it `backup: true`, and remove it after the install".into())
    })
}

fn exposure(service: &Service) -> Option<Lint> {
    let open =
        service.allow.as_ref().is_none_or(|allow| allow.iter().any(|net| net.prefix_len() == 0));
    open.then(|| {
        let fault = "22623 is open to all, and hands out node credentials; the host's firewall never sees it";
        ("allow", fault.into(), "set `allow` to the machine network".into())
    })
}

/// For a service that has a say in the API's VIP.
fn say_in_api_vip(gate: VipGate, vip: IpAddr) -> Lint {
    let fault = match gate {
        VipGate::Any => format!("a healthy 22623 keeps {vip} announced while its API is dead"),
        VipGate::All => {
            format!("the API's VIP {vip} waits for this service, which can deadlock an install")
        }
    };
    ("min_backends", fault, "set `min_backends: 0`".into())
}
