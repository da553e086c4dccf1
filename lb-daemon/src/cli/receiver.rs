//! `fairlead receiver`.

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use lb_core::model::{Forward, Protocol};
use lb_kernel::receiver::{self, ClusterView, Receiver, ReceiverStatus};
use serde::Serialize;

use super::args::{Global, Receiver as Command};
use super::table::{self, Tone, joined, paint};
use super::{print, print_json};
use crate::netlink::{Connection, query};
use crate::runtime::logging;

pub fn run(command: Command, global: &Global) -> Result<ExitCode> {
    let _flush = logging::start(global.log_format, global.log_level.into())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(execute(command, global))
}

async fn execute(command: Command, global: &Global) -> Result<ExitCode> {
    let (handle, mut receiver) = (Connection::default().handle()?, Receiver::new(&global.pin_dir));
    let host = query::host(&handle).await?;
    let outcome = match command {
        Command::Up { config, interface } => {
            let config = lb_config::load_for_receiver(&config.path)?.config;
            let mut cluster = ClusterView::default();
            crate::receiver::locate_node(&mut cluster, &handle, &config).await;
            receiver.up(&handle, &host, &config, interface.as_deref(), &cluster).await?
        }
        // Undoing must work even when the file has gone or is broken.
        Command::Down { interface, .. } => {
            receiver.down(&handle, &host, interface.as_deref()).await?
        }
        Command::Run { config, interface, keep } => {
            lb_kernel::limit_free_memory();
            crate::receiver::run(&config.path, interface.as_deref(), &global.pin_dir, keep).await?;
            return Ok(ExitCode::SUCCESS);
        }
        Command::Status { json } => {
            receiver::require_privileges()?;
            let all = receiver::status(&handle, &host).await?;
            return show(&all.into_iter().map(Interface::from).collect::<Vec<_>>(), json);
        }
    };
    print(&format!("{}\n", outcome.trim_end()))?;
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct Interface {
    name: String,
    /// `tcx` or `filter`.
    hook: &'static str,
    services: Vec<Service>,
    /// The ranges of a cluster's pools.
    pools: Vec<String>,
    /// The addresses that Services have outside them.
    outside_pools: Vec<IpAddr>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct Service {
    vip: IpAddr,
    port: String,
    protocol: Protocol,
    forward: Forward,
    arrives_at: IpAddr,
}

impl From<ReceiverStatus> for Interface {
    fn from(status: ReceiverStatus) -> Self {
        let services = status.served.iter().map(|it| Service {
            vip: it.vip,
            port: it.ports.to_string(),
            protocol: it.protocol,
            forward: it.forward,
            arrives_at: it.node,
        });
        Self {
            services: services.collect(),
            pools: status.cluster.pools.iter().map(ToString::to_string).collect(),
            outside_pools: status.cluster.outside_pools.into_iter().collect(),
            name: status.interface,
            hook: if status.has_links { "tcx" } else { "filter" },
            problems: status.problems,
        }
    }
}

fn show(interfaces: &[Interface], json: bool) -> Result<ExitCode> {
    if json {
        print_json(&serde_json::json!({ "interfaces": interfaces }))?;
    } else if interfaces.is_empty() {
        print("The receiver is not up.\n")?;
    } else {
        print(&interfaces.iter().map(describe).collect::<Vec<_>>().join("\n"))?;
    }
    let works = !interfaces.is_empty() && interfaces.iter().all(|it| it.problems.is_empty());
    Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(interface: &Interface) -> String {
    let rows = interface.services.iter().map(|it| {
        let port = format!("{}/{}", it.port, it.protocol);
        [it.vip.to_string(), port, it.forward.to_string(), it.arrives_at.to_string()]
    });
    let line = |label: &str, list: String| match list.is_empty() {
        true => list,
        false => format!("  {label}: {list}\n"),
    };
    let problems = interface.problems.iter();
    format!(
        "The receiver is up on {}:\n{}{}{}{}",
        paint(&interface.name, Tone::Plain),
        table::render("  ", ["VIP", "PORT", "FORWARD", "ARRIVES AT"], rows),
        line("Pools", joined(&interface.pools)),
        line("Services outside the pools", joined(&interface.outside_pools)),
        problems.map(|it| paint(&format!("problem: {it}"), Tone::Bad) + "\n").collect::<String>()
    )
}
