//! Keeps the programs on the listed interfaces and on `lo`. Each has two tc programs, which can do
//! all the forwarding, and a listed interface also has XDP in front of them where that is safe.

mod loopback;
mod offloads;
mod unlisted;
mod xdp;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use lb_core::model::{Config, XdpChoice};
use lb_core::topology::{Link, XdpMode};
use offloads::Offloads;
use rtnetlink::Handle;
pub use unlisted::UnlistedHooks;
use xdp::XdpLinks;

use crate::drivers::DeviceStack;
use crate::pins::Pins;
use crate::programs::Programs;
use crate::sys::ethtool::{LRO, VLAN_STRIPPING};
use crate::tc::{Order, Side, TcHook};

const INGRESS: TcHook = TcHook { name: "fairlead_in", side: Side::Ingress, order: Order::First };
const EGRESS: TcHook = TcHook { name: "fairlead_out", side: Side::Egress, order: Order::First };
const LOOPBACK: [TcHook; 2] =
    [TcHook { name: "fairlead_gue", ..INGRESS }, TcHook { name: "fairlead_local", ..EGRESS }];

pub type Links = BTreeMap<u32, Link>;

/// How a listed interface's packets are balanced.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forwarding {
    /// `None` is tc.
    pub xdp: Option<XdpMode>,
    /// Why it is tc.
    pub reason: Option<String>,
    /// Whether XDP can redirect frames from it and to it.
    redirects: bool,
}

impl Forwarding {
    fn by_tc(reason: String) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }

    pub fn mode_name(&self) -> &'static str {
        match self.xdp {
            Some(XdpMode::Native) => "native",
            Some(XdpMode::Generic) => "generic",
            None => "tc",
        }
    }
}

/// What attaching works with.
pub struct Target<'a> {
    pub pins: &'a mut Pins,
    pub links: &'a Links,
    pub handle: &'a Handle,
}

pub struct Hooks {
    /// The listed interfaces that may have a program of ours.
    attached: BTreeSet<u32>,
    xdp: XdpLinks,
    offloads: Offloads,
    /// By interface index.
    pub forwarding: BTreeMap<u32, Forwarding>,
    /// What works for now, but may lose packets.
    pub warnings: Vec<String>,
}

/// The listed interface, if Fairlead could be attached to it.
pub fn usable<'a>(links: &'a Links, name: &str) -> Result<&'a Link> {
    let Some(link) = links.values().find(|link| link.name == name) else {
        let ethernet = links.values().filter(|link| link.mac.is_some());
        let names: Vec<_> = ethernet.map(|link| link.name.as_str()).collect();
        bail!("interface {name} does not exist; this host has: {}", names.join(", "));
    };
    if link.mac.is_some() { Ok(link) } else { bail!("interface {name} is not Ethernet") }
}

fn loopback_of(links: &Links) -> Option<&Link> {
    links.values().find(|link| link.loopback)
}

/// The mode that the file insists on.
fn forced_mode(choice: XdpChoice) -> Option<XdpMode> {
    match choice {
        XdpChoice::Native => Some(XdpMode::Native),
        XdpChoice::Generic => Some(XdpMode::Generic),
        XdpChoice::Auto | XdpChoice::Off => None,
    }
}

fn only_proxies(config: &Config) -> bool {
    config.kubernetes.is_none()
        && !config.services.is_empty()
        && config.services.iter().all(|service| service.forward.is_proxied())
}

impl Hooks {
    /// `listed` are the last daemon's interfaces. Those with only classic filters have left no pin.
    pub fn adopt(pins: &mut Pins, links: &Links, listed: &[String]) -> Result<Self> {
        let xdp = XdpLinks::adopt(pins, links);
        let by_name = links.values().filter(|it| listed.contains(&it.name)).map(|it| it.index);
        let mut attached: BTreeSet<_> =
            xdp.interfaces().chain(INGRESS.pinned(pins)).chain(by_name).collect();
        attached.retain(|index| !links.get(index).is_some_and(|link| link.loopback));
        let (forwarding, warnings) = Default::default();
        Ok(Self { attached, xdp, offloads: Offloads::open(pins)?, forwarding, warnings })
    }

    fn tc_hooks(&self, links: &Links) -> impl Iterator<Item = (TcHook, u32)> {
        let on_listed = self.attached.iter().flat_map(|&it| [(INGRESS, it), (EGRESS, it)]);
        let loopback = loopback_of(links).map(|it| LOOPBACK.map(|hook| (hook, it.index)));
        on_listed.chain(loopback.into_iter().flatten())
    }

    /// Whether all that changes with no event is as it was left.
    pub fn are_intact(&self, pins: &Pins, links: &Links) -> bool {
        self.xdp.are_attached()
            && self.tc_hooks(links).all(|(hook, ifindex)| !hook.is_detached(pins, ifindex))
            && !loopback::needs_repair()
    }

    /// Whether another tcx program has come before one of ours.
    pub fn are_overtaken(&self, pins: &Pins, links: &Links) -> bool {
        self.tc_hooks(links).any(|(hook, ifindex)| hook.is_overtaken(pins, ifindex))
    }

    /// Does what may refuse a file: attaches to the interfaces that are new, and tries an XDP mode
    /// that `is_new_choice` there or everywhere. Returns the new interfaces' indexes.
    pub async fn add_new(
        &mut self,
        target: &mut Target<'_>,
        programs: &Programs,
        config: &Config,
        is_new_choice: bool,
    ) -> Result<Vec<u32>> {
        let mut added = Vec::new();
        for link in config.interfaces.iter().flat_map(|name| usable(target.links, name)) {
            let is_new = self.attached.insert(link.index);
            let mut outcome = Ok(());
            if is_new {
                added.push(link.index);
                outcome = self.ensure_tc(target, programs, link).await;
            }
            if let Some(mode) = forced_mode(config.xdp).filter(|_| is_new || is_new_choice) {
                outcome = outcome.and_then(|()| self.insist(target, programs, link, mode));
            }
            if let Err(error) = outcome {
                self.release_all(target, added).await;
                return Err(error);
            }
        }
        Ok(added)
    }

    fn insist(
        &mut self,
        target: &mut Target<'_>,
        programs: &Programs,
        link: &Link,
        mode: XdpMode,
    ) -> Result<()> {
        let stack = DeviceStack::read(link, target.links)?;
        stack.nics.iter().try_for_each(|nic| self.offloads.turn_off(nic, LRO))?;
        let refusal = self.xdp.ensure(target.pins, link, &stack, mode, programs.entry.as_fd())?;
        refusal.map_or(Ok(()), |refusal| {
            let help = "`xdp: auto` forwards from tc where XDP cannot be used";
            Err(anyhow!("cannot attach XDP to {}: {refusal}\n  help: {help}", link.name))
        })
    }

    /// Attaches or replaces what is missing or old, and returns what could not be done.
    pub async fn ensure(
        &mut self,
        target: &mut Target<'_>,
        programs: &Programs,
        config: &Config,
    ) -> Vec<anyhow::Error> {
        let (mut failures, mut offloads) = (Vec::new(), BTreeMap::new());
        let (before, warned) =
            (std::mem::take(&mut self.forwarding), std::mem::take(&mut self.warnings));
        for name in &config.interfaces {
            let attach = async {
                let link = usable(target.links, name)?;
                self.attached.insert(link.index);
                let tc = self.ensure_tc(target, programs, link).await;
                let xdp = self.ensure_xdp(target, programs, link, config, &mut offloads);
                let earlier = before.get(&link.index);
                // A failure to look is no reason to give up the VIPs.
                let mut now = xdp.as_ref().ok().or(earlier).cloned();
                if tc.is_err() && INGRESS.is_missing(target.pins, target.handle, link.index).await {
                    now.take_if(|it| it.xdp.is_none());
                }
                if let Some(now) = now {
                    log_change(name, earlier, &now);
                    self.forwarding.insert(link.index, now);
                }
                tc.and(xdp.map(drop))
            };
            failures.extend(attach.await.err());
        }
        let is_listed = |ifindex: &&u32| {
            target.links.get(ifindex).is_some_and(|link| config.interfaces.contains(&link.name))
        };
        let unlisted = self.attached.iter().filter(|it| !is_listed(it)).copied().collect();
        failures.extend(self.release_all(target, unlisted).await);
        if failures.is_empty() {
            failures.extend(self.offloads.restore(&offloads, target.links).err());
        }
        if let Some(link) = loopback_of(target.links).filter(|_| !self.attached.is_empty()) {
            let hooks = LOOPBACK.into_iter().zip([&programs.gue, &programs.ingress]);
            failures.extend(self.ensure_hooks(target, link, hooks).await.err());
            failures.extend(loopback::prepare(target.pins).context("interface lo").err());
        }
        for warning in self.warnings.iter().filter(|it| !warned.contains(it)) {
            tracing::warn!("{warning}");
        }
        failures
    }

    async fn ensure_tc(
        &mut self,
        target: &mut Target<'_>,
        programs: &Programs,
        link: &Link,
    ) -> Result<()> {
        let hooks = [(INGRESS, &programs.ingress), (EGRESS, &programs.egress)];
        self.ensure_hooks(target, link, hooks).await
    }

    async fn ensure_hooks(
        &mut self,
        target: &mut Target<'_>,
        link: &Link,
        hooks: impl IntoIterator<Item = (TcHook, &OwnedFd)>,
    ) -> Result<()> {
        for (hook, program) in hooks {
            let placed =
                hook.ensure_pinned(target.pins, target.handle, link.index, program.as_fd());
            let ahead = placed.await.with_context(|| format!("interface {}", link.name))?;
            self.warnings.extend(ahead.map(|it| format!("interface {}: {it}", link.name)));
        }
        Ok(())
    }

    /// Also notes in `offloads` what must stay off, by the index of each card.
    fn ensure_xdp(
        &mut self,
        target: &mut Target<'_>,
        programs: &Programs,
        link: &Link,
        config: &Config,
        offloads: &mut BTreeMap<u32, u32>,
    ) -> Result<Forwarding> {
        let choice = config.xdp;
        let (stack, forced) = (DeviceStack::read(link, target.links)?, forced_mode(choice));
        let mode = forced.unwrap_or(XdpMode::Native);
        let mut obstacle = match choice {
            XdpChoice::Off => Some("the configuration says `xdp: off`".into()),
            // XDP would only pass each packet on. One that is attached stays, as a card may stop
            // its link for the change.
            XdpChoice::Auto
                if only_proxies(config) && self.xdp.interfaces().all(|it| it != link.index) =>
            {
                Some("every service has `forward: proxy`".into())
            }
            XdpChoice::Auto => stack.native_hazard(),
            XdpChoice::Native | XdpChoice::Generic => None,
        };
        obstacle = obstacle.or_else(|| self.xdp.refusal(link.index, mode, &stack));
        let unwanted =
            if obstacle.is_none() && stack.has_vlans { LRO | VLAN_STRIPPING } else { LRO };
        for nic in &stack.nics {
            *offloads.entry(nic.index).or_default() |= unwanted;
            self.offloads.turn_off(nic, unwanted)?;
        }
        let is_native = mode == XdpMode::Native;
        let hidden_tags = DeviceStack::read(link, target.links)?.hidden_tags(!is_native);
        let hazard =
            hidden_tags.or(if is_native { stack.native_hazard() } else { stack.generic_hazard() });
        obstacle = obstacle.or(hazard.clone().filter(|_| forced.is_none()));
        if obstacle.is_none() {
            obstacle = self.xdp.ensure(target.pins, link, &stack, mode, programs.entry.as_fd())?;
        }
        let name = &link.name;
        self.warnings.extend(match (forced, &obstacle, hazard) {
            (Some(_), Some(why), _) => {
                Some(format!("interface {name} forwards from tc despite `xdp: {choice}`: {why}"))
            }
            (Some(_), None, Some(why)) => Some(format!(
                "`xdp: {choice}` may lose packets on {name}, as {why}: use `xdp: auto`"
            )),
            _ => None,
        });
        let Some(reason) = obstacle else {
            let redirects = !is_native || stack.redirects();
            return Ok(Forwarding { xdp: Some(mode), reason: None, redirects });
        };
        self.xdp.detach(target.pins, link.index);
        Ok(Forwarding::by_tc(reason))
    }

    pub fn redirects(&self, ifindex: u32) -> bool {
        self.forwarding.get(&ifindex).is_some_and(|it| it.redirects)
    }

    /// Detaches XDP even where a filter cannot be removed, and returns the first such failure.
    pub async fn release_all(
        &mut self,
        target: &mut Target<'_>,
        interfaces: Vec<u32>,
    ) -> Option<anyhow::Error> {
        let mut failure = None;
        for ifindex in interfaces {
            self.xdp.detach(target.pins, ifindex);
            let removed = remove_hooks(target, [INGRESS, EGRESS], ifindex).await;
            if removed.is_ok() {
                self.attached.remove(&ifindex);
            }
            failure = failure.or(removed.err());
        }
        failure
    }

    pub async fn remove_all(&mut self, target: &mut Target<'_>) -> Result<()> {
        let attached = self.attached.iter().copied().collect();
        let mut result = self.release_all(target, attached).await.map_or(Ok(()), Err);
        if let Some(loopback) = loopback_of(target.links) {
            result = result.and(remove_hooks(target, LOOPBACK, loopback.index).await);
        }
        let restored = self.offloads.restore(&BTreeMap::new(), target.links);
        result.and(restored).and(loopback::restore(target.pins))
    }
}

async fn remove_hooks(target: &mut Target<'_>, hooks: [TcHook; 2], ifindex: u32) -> Result<()> {
    for hook in hooks {
        hook.release_link(target.pins, ifindex);
    }
    for hook in hooks.into_iter().filter(|_| target.links.contains_key(&ifindex)) {
        hook.remove_filter(target.handle, ifindex).await?;
    }
    Ok(())
}

fn log_change(name: &str, before: Option<&Forwarding>, now: &Forwarding) {
    match &now.reason {
        _ if before == Some(now) => {}
        Some(reason) => tracing::info!("{name}: forwarding from tc, as {reason}"),
        None => tracing::info!("{name}: XDP attached in {} mode", now.mode_name()),
    }
}
