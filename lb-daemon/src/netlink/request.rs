//! Sends one netlink request and collects its answers.

use std::io;

use futures_util::StreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage as Message;

const DUMP_ATTEMPTS: usize = 4;

pub struct Dump<T> {
    pub entries: Vec<T>,
    /// A change interrupted every attempt, so an entry may be missing.
    pub interrupted: bool,
}

/// Lists a kernel table, keeping only what `parse` returns.
pub async fn dump<T>(
    handle: &Handle,
    message: Message,
    parse: impl Fn(Message) -> Option<T>,
) -> io::Result<Dump<T>> {
    let mut dump = Dump { entries: Vec::new(), interrupted: true };
    for _ in 0..DUMP_ATTEMPTS {
        dump.entries.clear();
        let keep = |answer| dump.entries.extend(parse(answer));
        let flags = send(handle, message.clone(), NLM_F_DUMP, keep).await?;
        dump.interrupted = flags & NLM_F_DUMP_INTR != 0;
        if !dump.interrupted {
            break;
        }
    }
    Ok(dump)
}

pub async fn acknowledged(handle: &Handle, message: Message, flags: u16) -> io::Result<()> {
    send(handle, message, NLM_F_ACK | flags, drop).await.map(drop)
}

/// Returns the flags of all the answers together.
async fn send(
    handle: &Handle,
    message: Message,
    flags: u16,
    mut visit: impl FnMut(Message),
) -> io::Result<u16> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | flags;
    let mut answers = handle.clone().request(request).map_err(io::Error::other)?;
    let mut seen = 0;
    while let Some(answer) = answers.next().await {
        seen |= answer.header.flags;
        match answer.payload {
            NetlinkPayload::InnerMessage(message) => visit(message),
            NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
            _ => {}
        }
    }
    Ok(seen)
}
