//! Keeps the programs on the interfaces: an XDP link and two tc filters on each, and one on `lo`.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use rtnetlink::Handle;

use super::generation::Programs;
use crate::pins::{LINK_PREFIX, Pins};
use crate::sys;
use crate::tc::{Filter, Side};
use lb_core::model::{Config, XdpChoice};
use lb_core::topology::{Host, Link, XdpMode};

const PRIORITY: u16 = 70;
const INGRESS: Filter = Filter { name: "fairlead_in", side: Side::Ingress, priority: PRIORITY };
const EGRESS: Filter = Filter { name: "fairlead_out", side: Side::Egress, priority: PRIORITY };
const LOCAL: Filter = Filter { name: "fairlead_local", ..EGRESS };

/// Packets that are handed to `lo` have a VIP or a NAT source, which is local, as their source.
const ACCEPT_LOCAL: &str = "/proc/sys/net/ipv4/conf/lo/accept_local";

struct Attachment {
    link: OwnedFd,
    mode: XdpMode,
}

/// By interface index.
#[derive(Default)]
pub struct Hooks(BTreeMap<u32, Attachment>);

fn pin_name(ifindex: u32) -> String {
    format!("{LINK_PREFIX}{ifindex}")
}

impl Hooks {
    pub fn adopt(pins: &Pins, host: &Host) -> Self {
        let adopt = |name: String| {
            let ifindex = name.strip_prefix(LINK_PREFIX)?.parse().ok()?;
            let mode = host
                .links
                .get(&ifindex)
                .and_then(|link| link.xdp)
                .map_or(XdpMode::Native, |(mode, _)| mode);
            Some((ifindex, Attachment { link: sys::open_pin(&pins.path(&name)).ok()?, mode }))
        };
        Self(pins.names().into_iter().filter_map(adopt).collect())
    }

    pub fn mode(&self, ifindex: u32) -> Option<XdpMode> {
        self.0.get(&ifindex).map(|attachment| attachment.mode)
    }

    /// Whether every link is still attached, with this program.
    pub fn all_run(&self, program: BorrowedFd<'_>) -> bool {
        self.0.iter().all(|(&ifindex, attachment)| {
            sys::xdp_link_info(attachment.link.as_fd()).is_ok_and(|info| {
                info.ifindex == ifindex && Some(info.program) == sys::id(program).ok()
            })
        })
    }

    /// The listed interface, if Fairlead could be attached to it.
    pub fn usable<'a>(&self, host: &'a Host, name: &str) -> Result<&'a Link> {
        let Some(link) = host.link(name) else {
            let names: Vec<_> = host
                .links
                .values()
                .filter(|link| link.mac.is_some())
                .map(|link| link.name.as_str())
                .collect();
            bail!("interface {name} does not exist; this host has: {}", names.join(", "));
        };
        match link.xdp {
            _ if link.mac.is_none() => bail!("interface {name} is not Ethernet"),
            Some((_, id)) if !self.0.contains_key(&link.index) => {
                Err(taken(name, &format!(" (id {id})")))
            }
            _ => Ok(link),
        }
    }

    /// Moves the attached links to a new program at once. `ensure` reports and retries a failure.
    pub fn switch(&self, programs: &Programs) {
        for attachment in self.0.values() {
            let _ = sys::replace_program(attachment.link.as_fd(), programs.xdp.as_fd());
        }
    }

    /// Attaches or replaces what is missing or old, and returns what could not be done.
    pub async fn ensure(
        &mut self,
        pins: &mut Pins,
        programs: &Programs,
        config: &Config,
        host: &Host,
        handle: &Handle,
    ) -> Vec<anyhow::Error> {
        let mut failures = Vec::new();
        let listed: Vec<_> = config
            .interfaces
            .iter()
            .filter_map(|name| host.link(name))
            .map(|link| link.index)
            .collect();
        for ifindex in
            self.0.keys().copied().filter(|ifindex| !listed.contains(ifindex)).collect::<Vec<_>>()
        {
            failures.extend(self.release(pins, ifindex, host, handle).await.err());
        }
        for name in &config.interfaces {
            let attach = async {
                let link = self.usable(host, name)?;
                self.ensure_xdp(pins, link, config.xdp, programs.xdp.as_fd())?;
                for (filter, program) in [(INGRESS, &programs.ingress), (EGRESS, &programs.egress)]
                {
                    filter
                        .ensure(handle, link.index, program.as_fd())
                        .await
                        .with_context(|| format!("interface {name}"))?;
                }
                Ok(())
            };
            failures.extend(attach.await.err());
        }
        if let Some(loopback) = host.loopback().filter(|_| !self.0.is_empty()) {
            let local = LOCAL.ensure(handle, loopback.index, programs.local.as_fd()).await;
            failures.extend(local.and_then(|()| accept_local(pins)).context("interface lo").err());
        }
        failures
    }

    fn ensure_xdp(
        &mut self,
        pins: &mut Pins,
        link: &Link,
        choice: XdpChoice,
        program: BorrowedFd<'_>,
    ) -> Result<()> {
        let modes: &[_] = match choice {
            XdpChoice::Auto => &[XdpMode::Native, XdpMode::Generic],
            XdpChoice::Native => &[XdpMode::Native],
            XdpChoice::Generic => &[XdpMode::Generic],
        };
        let (name, pin) = (&link.name, pin_name(link.index));
        if let Some(attachment) = self.0.get(&link.index) {
            let unread = || format!("cannot read the XDP link on {name}");
            let info = sys::xdp_link_info(attachment.link.as_fd()).with_context(unread)?;
            if info.ifindex == link.index && modes.contains(&attachment.mode) {
                if info.program != sys::id(program).with_context(unread)? {
                    sys::replace_program(attachment.link.as_fd(), program)
                        .with_context(|| format!("cannot replace the XDP program on {name}"))?;
                }
                return Ok(());
            }
            if info.ifindex != link.index {
                tracing::warn!("{name}: something else detached the XDP program");
            }
            self.detach(pins, link.index);
        }
        let mut refusal = None;
        for &mode in modes {
            let flags = if mode == XdpMode::Native { 1 << 2 } else { 1 << 1 };
            match sys::attach_xdp(program, link.index, flags) {
                Ok(attached) => {
                    pins.hold(&pin, attached.as_fd()).context("cannot pin the XDP link")?;
                    self.0.insert(link.index, Attachment { link: attached, mode });
                    match refusal {
                        Some(error) => tracing::warn!(
                            "{name}: its driver refused native XDP ({error}), so using generic XDP, which is slower"
                        ),
                        None => tracing::info!("{name}: XDP attached in {} mode", mode_name(mode)),
                    }
                    return Ok(());
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EEXIST)) => {
                    return Err(taken(name, ""));
                }
                Err(error) => refusal = Some(error),
            }
        }
        let advice = if choice == XdpChoice::Native {
            "\n  help: `xdp: auto` falls back to generic XDP"
        } else {
            ""
        };
        bail!(
            "cannot attach XDP to {name}: {}{advice}",
            refusal.map(|error| error.to_string()).unwrap_or_default()
        )
    }

    fn detach(&mut self, pins: &mut Pins, ifindex: u32) {
        if let Some(attachment) = self.0.remove(&ifindex) {
            // Closing alone detaches a moment later, and only if nobody else holds the link.
            let _ = sys::detach(attachment.link.as_fd());
            pins.release(&pin_name(ifindex));
        }
    }

    async fn release(
        &mut self,
        pins: &mut Pins,
        ifindex: u32,
        host: &Host,
        handle: &Handle,
    ) -> Result<()> {
        if host.links.contains_key(&ifindex) {
            INGRESS.remove(handle, ifindex).await?;
            EGRESS.remove(handle, ifindex).await?;
        }
        self.detach(pins, ifindex);
        Ok(())
    }

    pub async fn remove_all(
        &mut self,
        pins: &mut Pins,
        host: &Host,
        handle: &Handle,
    ) -> Result<()> {
        let mut result = Ok(());
        for ifindex in self.0.keys().copied().collect::<Vec<_>>() {
            result = result.and(self.release(pins, ifindex, host, handle).await);
            self.detach(pins, ifindex);
        }
        if let Some(loopback) = host.loopback() {
            result = result.and(LOCAL.remove(handle, loopback.index).await.map(drop));
        }
        if pins.meta.set_accept_local != 0 {
            result = result.and(
                fs::write(ACCEPT_LOCAL, "0")
                    .with_context(|| format!("cannot write {ACCEPT_LOCAL}")),
            );
        }
        result
    }
}

pub fn mode_name(mode: XdpMode) -> &'static str {
    if mode == XdpMode::Native { "native" } else { "generic" }
}

fn taken(name: &str, id: &str) -> anyhow::Error {
    anyhow!(
        "interface {name} already has another XDP program{id}, which Fairlead never replaces\n  \
         help: `ip link show {name}` names it; stop whatever attached it"
    )
}

fn accept_local(pins: &mut Pins) -> Result<()> {
    let failed =
        || format!("cannot set {ACCEPT_LOCAL}, which clients and backends on this host need");
    if fs::read_to_string(ACCEPT_LOCAL).with_context(failed)?.trim() == "0" {
        pins.meta.set_accept_local = 1;
        pins.store_meta()?;
        fs::write(ACCEPT_LOCAL, "1").with_context(failed)?;
    }
    Ok(())
}
