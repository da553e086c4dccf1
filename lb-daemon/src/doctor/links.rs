//! Each listed interface: its state, driver, XDP mode, offloads and MTU.

use lb_core::diagnostic::nearest;
use lb_core::model::XdpChoice;
use lb_core::status::InterfaceStatus;
use lb_core::topology::Link;
use lb_kernel::drivers::{DeviceStack, Nic};
use lb_kernel::program_name;

use super::{Findings, Level, Subject, tools};
use crate::netlink::HostView;

const USE_AUTO: &str = "set `xdp: auto`, which forwards from tc where XDP does not fit";

pub fn examine(findings: &mut Findings, subject: &Subject<'_>, host: &HostView) {
    for name in &subject.config.interfaces {
        let Some(link) = host.link(name) else {
            let names =
                || host.links.values().map(|link| link.name.as_str()).filter(|name| *name != "lo");
            let choices = nearest(name, names())
                .map_or_else(|| names().take(12).collect::<Vec<_>>().join(" or "), String::from);
            findings.add(
                Level::Fail,
                "interface",
                format!("there is no interface {name}"),
                format!("set `interface` to {choices}"),
            );
            continue;
        };
        let stack = match DeviceStack::read(link, &host.links) {
            Ok(stack) => stack,
            Err(cause) => {
                findings.add(
                    Level::Skip,
                    "interface",
                    format!("{cause:#}"),
                    "run it again as root",
                );
                continue;
            }
        };
        state(findings, host, link, &stack);
        xdp(findings, subject, link, &stack);
        offloads(findings, subject, link, &stack);
        mtu(findings, subject, link, &stack);
    }
}

fn state(findings: &mut Findings, host: &HostView, link: &Link, stack: &DeviceStack) {
    let name = &link.name;
    let (fault, fix) = if link.mac.is_none() {
        ("is not Ethernet".into(), "list an Ethernet interface".into())
    } else if !link.admin_up {
        ("is down".into(), format!("ip link set {name} up"))
    } else if !link.up {
        ("has no carrier".into(), "check the cable and the switch port".into())
    } else if let Some(master) = link.port_of.map(|index| host.link_name(index)) {
        (
            format!("is a port of {master}"),
            format!("set `interface` to the one that has the host's address, such as {master}"),
        )
    } else {
        let driver = |nic: &Nic| match nic.index == link.index {
            true => nic.driver.clone(),
            false => format!("{} on {}", nic.driver, nic.name),
        };
        let drivers = stack.nics.iter().map(driver).collect::<Vec<_>>().join(" and ");
        return findings.ok("interface", format!("{name} is up, with driver {drivers}"));
    };
    findings.add(Level::Fail, "interface", format!("{name} {fault}"), fix);
}

fn running<'a>(subject: &Subject<'a>, link: &Link) -> Option<&'a InterfaceStatus> {
    subject.status?.interfaces.iter().find(|interface| interface.name == link.name)
}

fn xdp(findings: &mut Findings, subject: &Subject<'_>, link: &Link, stack: &DeviceStack) {
    let (name, choice) = (&link.name, subject.config.xdp);
    let attached = link.xdp.map(|(_, id)| program_name(id).unwrap_or_else(|| "unnamed".into()));
    let is_left =
        subject.has_pins || attached.as_ref().is_some_and(|it| it.starts_with("fairlead"));
    let is_forced = matches!(choice, XdpChoice::Native | XdpChoice::Generic);
    let hazard =
        if choice == XdpChoice::Generic { stack.generic_hazard() } else { stack.native_hazard() };
    let (level, message, fix) = match (running(subject, link), attached, hazard) {
        (Some(it), ..) if it.xdp == "detached" => {
            (Level::Fail, format!("{name} is detached"), "see the daemon's problems above")
        }
        (Some(InterfaceStatus { reason: Some(reason), .. }), ..) => {
            return findings.ok("xdp", format!("{name} forwards from tc, as {reason}"));
        }
        (None, ..) if is_left && subject.status.is_none() => (
            Level::Warn,
            format!(
                "{name} forwards with a program that a daemon left, and nothing checks its backends"
            ),
            "start the daemon, which adopts it; a stop then removes it",
        ),
        (None, Some(program), _) if choice != XdpChoice::Off => (
            if is_forced { Level::Fail } else { Level::Warn },
            format!("another program, {program}, holds the XDP hook of {name}"),
            "stop the software that attached it, or let `xdp: auto` forward from tc, which is slower",
        ),
        (.., Some(hazard)) if is_forced => {
            (Level::Warn, format!("{choice} XDP does not fit {name}, as {hazard}"), USE_AUTO)
        }
        (Some(it), ..) => return findings.ok("xdp", format!("{name} runs {} XDP", it.xdp)),
        (None, _, hazard) => {
            let unknown = stack.nics.iter().find(|nic| !nic.is_known_to_have_xdp());
            let message = match (choice, hazard, unknown) {
                (XdpChoice::Off, ..) => format!("{name} will forward from tc"),
                (XdpChoice::Auto, Some(hazard), _) => {
                    format!("{name} will forward from tc, as {hazard}")
                }
                (XdpChoice::Auto, _, Some(Nic { driver, .. })) => {
                    format!("{name} will forward from tc, unless {driver} has native XDP")
                }
                _ => format!("the XDP hook of {name} is free"),
            };
            return findings.ok("xdp", message);
        }
    };
    findings.add(level, "xdp", message, fix);
}

fn offloads(findings: &mut Findings, subject: &Subject<'_>, link: &Link, stack: &DeviceStack) {
    let (before, running) = (findings.0.len(), running(subject, link));
    for Nic { name, driver, has_lro, .. } in &stack.nics {
        if *has_lro && running.is_some() {
            let message = format!("{name} merges packets by LRO, which cannot be undone");
            findings.add(Level::Warn, "offloads", message, format!("ethtool -K {name} lro off"));
        } else if *has_lro {
            findings.ok("offloads", format!("{name} has LRO on, which the daemon turns off"));
        }
        let is_native = running.is_some_and(|it| it.xdp == "native");
        if driver == "veth" && is_native && has_lost_xdp_frames(name) {
            let message =
                format!("{name} is a veth whose peer has refused frames that XDP forwarded");
            let fix = "ethtool -K PEER gro on, for this one's peer, or set `xdp: off`";
            findings.add(Level::Warn, "offloads", message, fix);
        }
    }
    if findings.0.len() == before {
        findings.ok("offloads", format!("none of {}'s is in the way", link.name));
    }
}

fn has_lost_xdp_frames(veth: &str) -> bool {
    let statistics = tools::run("ethtool", &["--statistics", veth]).unwrap_or_default();
    let total = |counter: &str| -> u64 {
        let values = statistics.lines().filter_map(|line| line.split_once(counter));
        values.filter_map(|(_, value)| value.trim().parse::<u64>().ok()).sum()
    };
    total("_xdp_tx_errors:") > total("_xdp_tx:")
}

fn mtu(findings: &mut Findings, subject: &Subject<'_>, link: &Link, stack: &DeviceStack) {
    let Link { name, mtu, .. } = link;
    let config = subject.config;
    let seeks_native = matches!(config.xdp, XdpChoice::Auto | XdpChoice::Native)
        && running(subject, link).is_none_or(|it| it.xdp != "native");
    let limits = stack.nics.iter().filter_map(|nic| Some((nic.limit_below(*mtu)?, &nic.driver)));
    let at_limit = |(limit, _): &(u32, _)| DeviceStack { mtu: *limit, ..stack.clone() };
    let limit = limits.min().filter(|it| seeks_native && at_limit(it).native_hazard().is_none());
    let tunnels = config.services.iter().any(|service| service.forward.tunnel().is_some());
    if let Some((limit, driver)) = limit {
        let message =
            format!("{name} has MTU {mtu}, and {driver} is sure of native XDP only up to {limit}");
        let fix = format!("lower it to {limit}, or accept tc, which is slower");
        findings.add(Level::Warn, "mtu", message, fix);
    } else if *mtu < 1500 {
        let message = format!(
            "{name} has MTU {mtu}, so clients' full-size packets depend on ICMP getting through"
        );
        findings.add(
            Level::Warn,
            "mtu",
            message,
            format!("ip link set {name} mtu 1500, if the network allows it"),
        );
    } else if tunnels && *mtu < 1548 {
        findings.ok(
            "mtu",
            format!("{name} has MTU {mtu}; the receiver clamps TCP's segments to fit the tunnel"),
        );
    } else {
        findings.ok("mtu", format!("{name} has MTU {mtu}"));
    }
}
