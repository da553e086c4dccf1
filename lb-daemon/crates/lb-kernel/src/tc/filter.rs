//! Classic tc filters. They work on every kernel, are replaced atomically, and stay when the process
//! that added them exits.

use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt};
use rtnetlink::Handle;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcOption,
};

use super::{Order, Side, TcHook};
use crate::sys;

const CLSACT: TcHandle = TcHandle { major: 0xffff, minor: 0xfff1 };
const FIRST_HANDLE: u32 = 0x464c;
const ALL_PROTOCOLS: u16 = (libc::ETH_P_ALL as u16).to_be();

/// A filter of any software's, as the kernel lists it.
#[derive(Clone, Debug, Default)]
struct Filter {
    priority: u16,
    handle: u32,
    /// Whether a filter of ours can have the same priority. The newer one then runs first.
    shares_priority: bool,
    name: Option<String>,
    program: Option<u32>,
}

impl Filter {
    /// `None` for a filter that no packet meets first, or for the heading of a priority's filters.
    fn parse(message: TcMessage) -> Option<Self> {
        let is_bpf = message.attributes.contains(&TcAttribute::Kind("bpf".into()));
        let mut filter = Self {
            priority: (message.header.info >> 16) as u16,
            handle: message.header.handle.into(),
            shares_priority: is_bpf && message.header.info as u16 == ALL_PROTOCOLS,
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                TcAttribute::Chain(1..) => return None,
                TcAttribute::Options(options) => options.into_iter().for_each(|it| filter.note(it)),
                _ => {}
            }
        }
        (filter.handle != 0).then_some(filter)
    }

    fn note(&mut self, option: TcOption) {
        match option {
            TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => self.program = Some(id),
            TcOption::Bpf(TcFilterBpfOption::ProgName(name)) => self.name = Some(name),
            _ => {}
        }
    }

    fn describe(&self) -> String {
        format!("a tc filter at priority {}", self.priority)
    }

    fn is(&self, hook: TcHook) -> bool {
        self.name.as_deref() == Some(hook.name)
    }
}

async fn filters(handle: &Handle, ifindex: u32, side: Side) -> Result<Vec<TcMessage>> {
    let request = handle.traffic_filter(ifindex as i32).get();
    let request = if side == Side::Ingress { request.ingress() } else { request.egress() };
    request.execute().try_collect().await.context("cannot list the tc filters")
}

async fn ask(handle: &Handle, message: RouteNetlinkMessage, flags: u16) -> std::io::Result<()> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
    let mut answers = handle.clone().request(request).map_err(std::io::Error::other)?;
    while let Some(answer) = answers.next().await {
        if let NetlinkPayload::Error(error) = answer.payload
            && error.code.is_some()
        {
            return Err(error.to_io());
        }
    }
    Ok(())
}

fn qdisc(ifindex: u32) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex as i32);
    (message.header.parent, message.header.handle) = (CLSACT, TcHandle { minor: 0, ..CLSACT });
    message.attributes.push(TcAttribute::Kind("clsact".into()));
    message
}

async fn ensure_qdisc(handle: &Handle, ifindex: u32) -> Result<()> {
    match ask(
        handle,
        RouteNetlinkMessage::NewQueueDiscipline(qdisc(ifindex)),
        NLM_F_CREATE | NLM_F_EXCL,
    )
    .await
    {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
            let all: Vec<_> = handle.qdisc().get().execute().try_collect().await?;
            let old_kind = TcAttribute::Kind("ingress".into());
            if all.iter().any(|qdisc| {
                qdisc.header.index == ifindex as i32 && qdisc.attributes.contains(&old_kind)
            }) {
                bail!(
                    "it has an `ingress` qdisc, which has no egress hook: move its filters to a `clsact` qdisc"
                );
            }
            Ok(())
        }
        result => naming_module(result, "sch_ingress").context("cannot add a clsact qdisc"),
    }
}

async fn remove_empty_qdisc(handle: &Handle, ifindex: u32) -> Result<()> {
    if filters(handle, ifindex, Side::Ingress).await?.is_empty()
        && filters(handle, ifindex, Side::Egress).await?.is_empty()
    {
        ask(handle, RouteNetlinkMessage::DelQueueDiscipline(qdisc(ifindex)), 0)
            .await
            .context("cannot remove the clsact qdisc")?;
    }
    Ok(())
}

/// The kernel answers "no such file" for a kind of qdisc or filter that it cannot load.
fn naming_module(result: std::io::Result<()>, module: &str) -> Result<()> {
    match result {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            bail!("this kernel lacks the module {module}")
        }
        result => Ok(result?),
    }
}

/// In the order in which they run.
async fn list(handle: &Handle, ifindex: u32, side: Side) -> Result<Vec<Filter>> {
    Ok(filters(handle, ifindex, side).await?.into_iter().filter_map(Filter::parse).collect())
}

fn message(side: Side, ifindex: u32, filter: &Filter) -> TcMessage {
    let mut message = TcMessage::with_index(ifindex as i32);
    let minor = if side == Side::Ingress { 0xfff2 } else { 0xfff3 };
    message.header.parent = TcHandle { minor, ..CLSACT };
    message.header.handle = filter.handle.into();
    message.header.info = u32::from(filter.priority) << 16 | u32::from(ALL_PROTOCOLS);
    message.attributes.push(TcAttribute::Kind("bpf".into()));
    message
}

fn rival(hook: TcHook, present: &[Filter]) -> Option<&Filter> {
    let is_balancers = |name: &str| name.starts_with("fairlead") && !name.contains("_rx_");
    present.iter().take_while(|it| !it.is(hook)).find(|it| match hook.order {
        Order::First => true,
        Order::AfterBalancer => !it.name.as_deref().is_some_and(is_balancers),
        Order::Last => false,
    })
}

/// Where the hook's filter belongs among `present`, and any filter that it cannot get ahead of.
fn place(hook: TcHook, present: &[Filter]) -> (Filter, Option<&Filter>) {
    // These leave the first priorities to other software, and room between our own filters.
    let (usual, lead) = match hook.order {
        Order::First => (70, 2),
        Order::AfterBalancer => (71, 1),
        Order::Last => (72, 0),
    };
    let ours = present.iter().find(|it| it.is(hook));
    let rival = rival(hook, present);
    let priority = rival.map_or(usual, |it| it.priority.saturating_sub(lead).clamp(1, usual));
    let unbeaten =
        rival.filter(|it| it.priority < priority || it.priority == priority && !it.shares_priority);
    if let Some(ours) = ours.filter(|_| rival.is_none() || unbeaten.is_some()) {
        return (ours.clone(), unbeaten);
    }
    let is_open = |at: &u16| present.iter().all(|it| it.priority != *at || it.shares_priority);
    let priority = (priority..=u16::MAX).find(is_open).unwrap_or(priority);
    let is_free =
        |handle: &u32| present.iter().all(|it| (it.priority, it.handle) != (priority, *handle));
    let handle = (FIRST_HANDLE..).find(is_free).unwrap_or(FIRST_HANDLE);
    (Filter { priority, handle, ..Filter::default() }, unbeaten)
}

/// The id of the program in the hook's filter.
pub async fn program(hook: TcHook, handle: &Handle, ifindex: u32) -> Result<Option<u32>> {
    let present = list(handle, ifindex, hook.side).await?;
    Ok(present.iter().find(|it| it.is(hook)).and_then(|it| it.program))
}

/// Puts `program` in the hook's filter, and names a filter that stays ahead of it.
pub async fn ensure(
    hook: TcHook,
    handle: &Handle,
    ifindex: u32,
    program: BorrowedFd<'_>,
) -> Result<Option<String>> {
    let id = sys::id(program).context("cannot read a BPF program's id")?;
    let present = list(handle, ifindex, hook.side).await?;
    let (filter, unbeaten) = place(hook, &present);
    if filter.program != Some(id) {
        add(hook, handle, ifindex, &filter, program).await?;
    }
    // Only now, so that no packet meets neither.
    let is_old = |it: &&Filter| (it.priority, it.handle) != (filter.priority, filter.handle);
    for old in present.iter().filter(|it| it.is(hook)).filter(is_old) {
        delete(hook.side, handle, ifindex, old).await?;
    }
    Ok(unbeaten.map(Filter::describe))
}

/// Names a filter that runs before the hook's, and should not.
pub async fn intruder(hook: TcHook, handle: &Handle, ifindex: u32) -> Result<Option<String>> {
    Ok(rival(hook, &list(handle, ifindex, hook.side).await?).map(Filter::describe))
}

async fn add(
    hook: TcHook,
    handle: &Handle,
    ifindex: u32,
    filter: &Filter,
    program: BorrowedFd<'_>,
) -> Result<()> {
    ensure_qdisc(handle, ifindex).await?;
    let options = [
        TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
        TcFilterBpfOption::ProgName(hook.name.into()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    let mut message = message(hook.side, ifindex, filter);
    message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
    let request = RouteNetlinkMessage::NewTrafficFilter(message);
    let added = ask(handle, request, NLM_F_CREATE | NLM_F_REPLACE).await;
    if added.is_err() {
        let _ = remove_empty_qdisc(handle, ifindex).await;
    }
    naming_module(added, "cls_bpf")
        .with_context(|| format!("cannot add a tc filter at priority {}", filter.priority))
}

async fn delete(side: Side, handle: &Handle, ifindex: u32, filter: &Filter) -> Result<()> {
    let request = RouteNetlinkMessage::DelTrafficFilter(message(side, ifindex, filter));
    ask(handle, request, 0).await.context("cannot remove a tc filter")
}

pub async fn remove(hook: TcHook, handle: &Handle, ifindex: u32) -> Result<bool> {
    let mut ours = list(handle, ifindex, hook.side).await?;
    ours.retain(|it| it.is(hook));
    for filter in &ours {
        delete(hook.side, handle, ifindex, filter).await?;
        remove_empty_qdisc(handle, ifindex).await?;
    }
    Ok(!ours.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BALANCER: TcHook =
        TcHook { name: "fairlead_in", side: Side::Ingress, order: Order::First };
    const RECEIVER: TcHook =
        TcHook { name: "fairlead_rx_in", order: Order::AfterBalancer, ..BALANCER };

    fn bpf(name: &str, priority: u16, handle: u32) -> Filter {
        let name = Some(name.into());
        Filter { priority, handle, shares_priority: true, name, program: None }
    }

    #[test]
    fn filter_goes_ahead_of_other_softwares_and_the_receivers_stays_behind_the_balancers() {
        let (ours, cilium) = (|at| bpf("fairlead_in", at, 0x464c), bpf("cil_from_netdev", 1, 1));
        let flower = |priority| Filter { priority, handle: 1, ..Filter::default() };
        for (hook, present, expected) in [
            (BALANCER, vec![], (70, 0x464c, None)),
            (BALANCER, vec![flower(49152)], (70, 0x464c, None)),
            (BALANCER, vec![flower(10), ours(70)], (8, 0x464c, None)),
            (BALANCER, vec![cilium.clone(), ours(70)], (1, 0x464c, None)),
            (BALANCER, vec![cilium.clone(), ours(1)], (1, 0x464d, None)),
            (BALANCER, vec![ours(1), cilium.clone()], (1, 0x464c, None)),
            (BALANCER, vec![bpf("fairlead_rx_in", 1, 0x464d), ours(1)], (1, 0x464e, None)),
            (BALANCER, vec![flower(1), flower(2)], (3, 0x464c, Some(1))),
            (BALANCER, vec![flower(1), ours(70)], (70, 0x464c, Some(1))),
            (RECEIVER, vec![ours(70)], (71, 0x464c, None)),
            (RECEIVER, vec![ours(8), flower(10)], (9, 0x464c, None)),
            (RECEIVER, vec![ours(1), cilium.clone()], (1, 0x464d, None)),
        ] {
            let (filter, unbeaten) = place(hook, &present);
            let placed = (filter.priority, filter.handle, unbeaten.map(|it| it.priority));
            assert_eq!(placed, expected, "{} among {present:?}", hook.name);
        }
    }
}
