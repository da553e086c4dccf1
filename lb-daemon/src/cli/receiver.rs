//! `fairlead receiver`.

use anyhow::Result;
use lb_core::model::Config;
use lb_core::topology::Host;
use lb_kernel::receiver;
use rtnetlink::Handle;

use crate::netlink::{Connection, query};

pub fn up(config: &Config, interface: Option<&str>) -> Result<String> {
    with_host(async |handle, host| receiver::up(handle, host, config, interface).await)
}

pub fn down(interface: Option<&str>) -> Result<String> {
    with_host(async |handle, host| receiver::down(handle, host, interface).await)
}

fn with_host(work: impl AsyncFnOnce(&Handle, &Host) -> Result<String>) -> Result<String> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let handle = Connection::default().handle()?;
        work(&handle, &query::host(&handle).await?).await
    })
}
