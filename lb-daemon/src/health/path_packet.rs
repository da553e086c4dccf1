//! The frame of a path probe: a SYN to the VIP, or a ping for a UDP service, as the datapath would
//! forward it. Its TTL of 1 stops a backend that merely routes from bouncing it back to a balancer.

use std::net::IpAddr;

use etherparse::{EtherType, IpHeaders, IpNumber, PacketBuilder, PacketBuilderStep};
use lb_common::PROBE_PORT;
use lb_core::model::{Protocol, Tunnel};
use lb_core::probe::PathTarget;
use lb_core::topology::Mac;

fn ip(source: IpAddr, destination: IpAddr, ttl: u8) -> Option<PacketBuilderStep<IpHeaders>> {
    match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Some(PacketBuilder::ipv4(from.octets(), to.octets(), ttl))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Some(PacketBuilder::ipv6(from.octets(), to.octets(), ttl))
        }
        _ => None,
    }
}

/// `port` is the source port of a TCP probe.
pub fn frame(target: &PathTarget, port: u16, sequence: u32, reset: bool) -> Option<Vec<u8>> {
    let (header, mut probe) = (ip(target.source, target.vip, 1)?, Vec::new());
    match target.protocol {
        Protocol::Tcp => {
            let segment = header.tcp(port, target.port, sequence, 1024);
            if reset { segment.rst() } else { segment.syn() }.write(&mut probe, &[]).ok()?;
        }
        Protocol::Udp if target.vip.is_ipv4() => {
            header.icmpv4_echo_request(PROBE_PORT, sequence as u16).write(&mut probe, &[]).ok()?
        }
        Protocol::Udp => {
            header.icmpv6_echo_request(PROBE_PORT, sequence as u16).write(&mut probe, &[]).ok()?
        }
    }
    let tunnel = target.forward.tunnel();
    let outermost = if tunnel.is_some() { target.backend } else { target.vip };
    let kind = if outermost.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
    let macs: [Mac; 2] = [target.egress.next_mac?, target.egress.own_mac];
    let mut frame = [macs.as_flattened(), &kind.0.to_be_bytes()].concat();
    let outer = ip(target.tunnel_source, target.backend, 64)?;
    match tunnel {
        Some(Tunnel::Ip) => outer
            .write(
                &mut frame,
                if target.vip.is_ipv4() { IpNumber::IPV4 } else { IpNumber::IPV6 },
                &probe,
            )
            .ok()?,
        Some(Tunnel::Udp) => {
            outer.udp(0xc000 | sequence as u16, target.gue_port).write(&mut frame, &probe).ok()?
        }
        None => frame.extend(probe),
    }
    Some(frame)
}
