//! The settings of `lo` without which the host would drop the packets that are handed to it there.

use std::fs;

use anyhow::{Context, Result};

use crate::pins::Pins;

/// The source of such a packet is a VIP or a NAT source, which may be local.
const ACCEPT_LOCAL: &str = "lo/accept_local";
/// It may also be a VIP that has moved to a peer, which a strict filter expects on another link.
/// The larger of the two values holds.
const RP_FILTER: &str = "lo/rp_filter";
const ALL_RP_FILTERS: &str = "all/rp_filter";
const STRICT: u32 = 1;
const LOOSE: u32 = 2;

fn path(key: &str) -> String {
    format!("/proc/sys/net/ipv4/conf/{key}")
}

fn read(key: &str) -> Result<u32> {
    let text =
        fs::read_to_string(path(key)).with_context(|| format!("cannot read {}", path(key)))?;
    Ok(text.trim().parse()?)
}

fn write(key: &str, value: u32) -> Result<()> {
    let failed =
        || format!("cannot set {}, which clients and backends on this host need", path(key));
    fs::write(path(key), value.to_string()).with_context(failed)
}

/// Only a connection that outlasts its VIP needs this, so a read-only /proc/sys is no error.
fn must_loosen() -> Result<bool> {
    let is_writable = || fs::File::options().write(true).open(path(RP_FILTER)).is_ok();
    Ok(read(RP_FILTER)?.max(read(ALL_RP_FILTERS)?) == STRICT && is_writable())
}

/// Whether something has changed them, which raises no event that we read.
pub fn needs_repair() -> bool {
    read(ACCEPT_LOCAL).is_ok_and(|value| value == 0) || must_loosen().unwrap_or(false)
}

pub fn prepare(pins: &mut Pins) -> Result<()> {
    if read(ACCEPT_LOCAL)? == 0 {
        pins.meta.set_accept_local = 1;
        pins.store_meta()?;
        write(ACCEPT_LOCAL, 1)?;
    }
    if must_loosen()? {
        pins.meta.earlier_rp_filter = read(RP_FILTER)? + 1;
        pins.store_meta()?;
        write(RP_FILTER, LOOSE)?;
    }
    Ok(())
}

pub fn restore(pins: &Pins) -> Result<()> {
    if let Some(earlier) = pins.meta.earlier_rp_filter.checked_sub(1) {
        let _ = write(RP_FILTER, earlier);
    }
    if pins.meta.set_accept_local != 0 { write(ACCEPT_LOCAL, 0) } else { Ok(()) }
}
