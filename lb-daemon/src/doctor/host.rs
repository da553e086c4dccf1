//! The host's links, addresses and routes, read through `netlink` for checks that are not async.

use std::net::IpAddr;

use lb_core::topology::Host;
use rtnetlink::Handle;
use tokio::runtime::{Builder, Runtime};

use crate::netlink::{self, HostView, query};

pub struct HostReader {
    pub view: HostView,
    runtime: Runtime,
    handle: Handle,
}

impl HostReader {
    pub fn open() -> anyhow::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.block_on(async { netlink::Connection::default().handle() })?;
        let view = runtime.block_on(query::interfaces(&handle))?;
        Ok(Self { view, runtime, handle })
    }

    pub fn topology(&self) -> anyhow::Result<Host> {
        self.runtime.block_on(query::host(&self.handle))
    }

    pub fn route_to(
        &self,
        address: IpAddr,
    ) -> Result<Option<query::KernelRoute>, query::Unanswered> {
        self.runtime.block_on(query::route(&self.handle, address))
    }
}
