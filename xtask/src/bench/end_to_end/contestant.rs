//! A client, a balancer and nginx on a bridge of their own.

use std::any::Any;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, bail};
use lb_tests::bpf::{Addresses, address_rewriter, mac_rewriter};
use lb_tests::{Daemon, Family, Host, Lab, Process, Site, wait_until};

use super::service::Service;
use super::{ADDRESS_ONLY, HAPROXY, IN_TC, MAC_ONLY, NFTABLES};
use crate::bench::report::FAIRLEAD;
use crate::bench::testbed::nftables_nat;

#[derive(Clone, Copy)]
pub enum Balancer {
    None,
    /// The ceiling for the direct modes.
    MacOnly,
    /// The ceiling for `nat`, whose replies cross the balancer too.
    AddressOnly,
    Fairlead(&'static str),
    FairleadTc(&'static str),
    /// With `xdp: native`, as on a host that has other services beside the proxy's.
    FairleadXdp(&'static str),
    /// Its backend is prepared as the MAC-only program's is, with no receiver.
    FairleadTextbookDsr,
    Nftables,
    Haproxy,
}

/// Of every link in a contestant's lab.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offloads {
    /// As XDP on veth needs.
    Off,
    Default,
}

pub struct Contestant {
    pub kind: Balancer,
    pub service: Service,
    pub name: String,
    pub target: IpAddr,
    /// What a URL starts with.
    pub origin: String,
    daemon: Option<Daemon>,
    haproxy: Option<Process>,
    _running: Vec<Box<dyn Any>>,
    pub client: Host,
}

impl Contestant {
    pub fn new(kind: Balancer, service: Service, offloads: Offloads) -> Result<Self> {
        let lan = Lab::new().segment(0);
        let [balancer, backend, client] =
            [("balancer", 2), ("backend", 11), ("client", 20)].map(|(name, n)| lan.host(name, n));
        if offloads == Offloads::Default {
            for host in [&balancer, &backend, &client] {
                lan.use_default_offloads(host);
            }
        }
        for host in [&balancer, &client] {
            host.sysctl("net.ipv4.tcp_tw_reuse", "1");
            if matches!(service, Service::Sni { .. }) {
                // The default range has too few ports for the idle connections.
                host.sysctl("net.ipv4.ip_local_port_range", "10000 65535");
            }
        }
        let (vip, server) = (Site::vip(Family::V4), backend.v4());
        let mut running: Vec<Box<dyn Any>> = vec![Box::new(service.start_nginx(&backend))];
        let (mut daemon, mut haproxy) = (None, None);
        let config = |mode| service.fairlead_config(mode, vip, server);
        let hold_vip = || balancer.ip(&format!("address add {vip}/32 dev eth0"));
        let mac = |host: &Host| host.interface(0).mac;
        let name = match kind {
            Balancer::None => "no balancer".to_owned(),
            Balancer::MacOnly => {
                let program = mac_rewriter(ipv4(vip)?, mac(&balancer), mac(&backend))?;
                running.push(Box::new(program.attach(&balancer, "eth0")?));
                backend.hold_on_loopback(vip);
                hold_vip();
                MAC_ONLY.to_owned()
            }
            Balancer::AddressOnly => {
                let front = Addresses { source: ipv4(client.v4())?, destination: ipv4(vip)? };
                let back = Addresses { source: ipv4(balancer.v4())?, destination: ipv4(server)? };
                let program =
                    address_rewriter(mac(&balancer), (mac(&client), front), (mac(&backend), back))?;
                running.push(Box::new(program.attach(&balancer, "eth0")?));
                hold_vip();
                ADDRESS_ONLY.to_owned()
            }
            Balancer::Fairlead(mode) | Balancer::FairleadTc(mode) | Balancer::FairleadXdp(mode) => {
                if !matches!(mode, "nat" | "proxy") {
                    backend.receiver_up(&config(mode));
                }
                let (xdp, suffix) = match kind {
                    Balancer::FairleadTc(_) => ("xdp: off\n", IN_TC),
                    Balancer::FairleadXdp(_) => ("xdp: native\n", ", behind XDP"),
                    _ => ("", ""),
                };
                daemon = Some(Daemon::start(&balancer, &(config(mode) + xdp)));
                format!("{FAIRLEAD} {mode}{suffix}")
            }
            Balancer::FairleadTextbookDsr => {
                backend.hold_on_loopback(vip);
                daemon = Some(Daemon::start(&balancer, &config("dsr")));
                format!("{FAIRLEAD} dsr, VIP on lo")
            }
            Balancer::Nftables => {
                nftables_nat(&balancer, &[server]);
                NFTABLES.to_owned()
            }
            Balancer::Haproxy => {
                hold_vip();
                haproxy = Some(service.start_haproxy(&balancer, vip, server));
                HAPROXY.to_owned()
            }
        };
        let target = if matches!(kind, Balancer::None) { server } else { vip };
        wait_until(&format!("{name} reaches nginx"), || service.ask(&client, target).is_ok());
        let origin = service.publish(&client, target);
        Ok(Self { kind, service, name, target, origin, daemon, haproxy, _running: running, client })
    }

    /// The balancer's, if it has one.
    pub fn process(&self) -> Option<&Process> {
        self.daemon.as_ref().map(|it| &it.process).or(self.haproxy.as_ref())
    }
}

fn ipv4(address: IpAddr) -> Result<Ipv4Addr> {
    let IpAddr::V4(v4) = address else { bail!("{address} is not IPv4") };
    Ok(v4)
}
