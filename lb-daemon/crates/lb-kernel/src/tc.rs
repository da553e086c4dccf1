//! Fairlead's tc filters. They are classic ones: those work on every kernel, are replaced
//! atomically, and stay when the process that added them exits.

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

use crate::sys;

const CLSACT: TcHandle = TcHandle { major: 0xffff, minor: 0xfff1 };
const HANDLE: TcHandle = TcHandle { major: 0, minor: 0x464c };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ingress,
    Egress,
}

/// One of our places on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Of the program, and so of the filter.
    pub name: &'static str,
    pub side: Side,
    pub priority: u16,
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

impl Filter {
    fn message(self, ifindex: u32) -> TcMessage {
        let mut message = TcMessage::with_index(ifindex as i32);
        let minor = if self.side == Side::Ingress { 0xfff2 } else { 0xfff3 };
        (message.header.parent, message.header.handle) = (TcHandle { minor, ..CLSACT }, HANDLE);
        message.header.info =
            u32::from(self.priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }

    /// The id of the program in this place.
    pub async fn program(self, handle: &Handle, ifindex: u32) -> Result<Option<u32>> {
        let ours = |filter: &TcMessage| {
            filter.header.handle == HANDLE && filter.header.info >> 16 == u32::from(self.priority)
        };
        let attributes = filters(handle, ifindex, self.side)
            .await?
            .into_iter()
            .filter(ours)
            .flat_map(|filter| filter.attributes);
        let mut options = attributes.flat_map(|attribute| {
            if let TcAttribute::Options(options) = attribute { options } else { Vec::new() }
        });
        Ok(options.find_map(|option| {
            if let TcOption::Bpf(TcFilterBpfOption::ProgId(id)) = option { Some(id) } else { None }
        }))
    }

    /// Puts `program` in this place, unless it is there.
    pub async fn ensure(
        self,
        handle: &Handle,
        ifindex: u32,
        program: BorrowedFd<'_>,
    ) -> Result<()> {
        let id = sys::id(program).context("cannot read a BPF program's id")?;
        if self.program(handle, ifindex).await? == Some(id) {
            return Ok(());
        }
        ensure_qdisc(handle, ifindex).await?;
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(self.name.into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        let mut message = self.message(ifindex);
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        let added = ask(
            handle,
            RouteNetlinkMessage::NewTrafficFilter(message),
            NLM_F_CREATE | NLM_F_REPLACE,
        )
        .await;
        if added.is_err() {
            let _ = remove_empty_qdisc(handle, ifindex).await;
        }
        naming_module(added, "cls_bpf")
            .with_context(|| format!("cannot add a tc filter at priority {}", self.priority))
    }

    /// Removes the filter, and the qdisc if that leaves it empty. Returns whether there was one.
    pub async fn remove(self, handle: &Handle, ifindex: u32) -> Result<bool> {
        if self.program(handle, ifindex).await?.is_none() {
            return Ok(false);
        }
        ask(handle, RouteNetlinkMessage::DelTrafficFilter(self.message(ifindex)), 0)
            .await
            .context("cannot remove a tc filter")?;
        remove_empty_qdisc(handle, ifindex).await?;
        Ok(true)
    }
}
