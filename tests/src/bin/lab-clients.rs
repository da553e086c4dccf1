//! Holds connections for a test that needs more than one process may have open.
//!
//! `lab-clients FROM TO COUNT` opens them and prints their number. Each line on standard input
//! then makes it print how many still work.

use std::net::{IpAddr, SocketAddr};
use std::{env, io};

use anyhow::{Context, Result, bail};
use lb_tests::{Connection, Connections};

fn main() -> Result<()> {
    let [_, from, to, count] = &env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: lab-clients FROM TO COUNT");
    };
    let (from, to): (IpAddr, SocketAddr) = (from.parse()?, to.parse()?);
    let mut held = Connections(Vec::new());
    for number in 0..count.parse::<u16>()? {
        let open = || {
            let mut connection = Connection::between((from, 1024 + number).into(), to)?;
            connection.ask().map(|first| (connection, first))
        };
        held.0.push(open().with_context(|| format!("connection {number}"))?);
    }
    println!("{}", held.count());
    for _ in io::stdin().lines() {
        println!("{}", held.survivors());
    }
    Ok(())
}
