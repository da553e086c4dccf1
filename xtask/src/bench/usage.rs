//! What a daemon costs, as the kernel reports it. Nothing here depends on the maps' layouts.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lb_tests::bpf::{Map, Program};
use lb_tests::{Daemon, Process};
use nix::time::ClockId;
use nix::unistd::{Pid, SysconfVar, sysconf};

/// The pins that `max_flows` sizes.
const FLOW_TABLE: [&str; 3] = ["flow_index", "flow_records", "nat_cells"];

pub const MEBIBYTE: f64 = (1 << 20) as f64;

/// The first number after `key` in a file of `/proc`.
fn number_after(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

fn status_bytes(process: &Process, key: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid()))?;
    Ok(number_after(&status, key).with_context(|| format!("no {key}"))? as f64 * 1024.0)
}

pub fn resident_bytes(process: &Process) -> Result<f64> {
    status_bytes(process, "VmRSS:")
}

/// The most that was resident at any moment of `work`.
pub fn peak_resident_bytes(daemon: &Daemon, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    const RESET_PEAK: &str = "5";
    fs::write(format!("/proc/{}/clear_refs", daemon.process.pid()), RESET_PEAK)?;
    work()?;
    status_bytes(&daemon.process, "VmHWM:")
}

/// The CPU time that all of the daemon's threads use during `work`.
pub fn cpu_time(daemon: &Daemon, work: impl FnOnce()) -> Result<Duration> {
    let before = cpu_time_so_far(daemon.process.pid())?;
    work();
    Ok(cpu_time_so_far(daemon.process.pid())?.saturating_sub(before))
}

/// Of all of a process's threads.
pub fn cpu_time_so_far(pid: u32) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed()))?.now()?.into())
}

/// The CPU time so far of every thread of a process and of its descendants, living or reaped.
pub fn cpu_time_with_descendants(process: &Process) -> Result<Duration> {
    let ticks_a_second = sysconf(SysconfVar::CLK_TCK)?.context("no clock tick")? as u32;
    // Each process's id, its parent's, and the ticks of the children that it has reaped.
    let read = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let after_name = stat.rsplit_once(')')?.1;
        let field = |number: usize| after_name.split_whitespace().nth(number - 3)?.parse().ok();
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        Some((pid, field(4)?, field(16)? + field(17)?))
    };
    let all: Vec<(u32, u32, u32)> = fs::read_dir("/proc")?.flatten().filter_map(read).collect();
    let mut family: Vec<_> = all.iter().filter(|(pid, ..)| *pid == process.pid()).collect();
    ensure!(!family.is_empty(), "the process has ended:\n{}", process.log());
    let mut total = Duration::ZERO;
    while let Some(&(pid, _, reaped)) = family.pop() {
        total += cpu_time_so_far(pid)? + Duration::from_secs(reaped.into()) / ticks_a_second;
        family.extend(all.iter().filter(|(_, parent, _)| *parent == pid));
    }
    Ok(total)
}

fn ids_of_descriptors(daemon: &Daemon, key: &str) -> Result<BTreeSet<u32>> {
    let descriptors = fs::read_dir(format!("/proc/{}/fdinfo", daemon.process.pid()))?;
    // The sockets of checks close while the directory is being read.
    let texts = descriptors.flatten().filter_map(|file| fs::read_to_string(file.path()).ok());
    Ok(texts.filter_map(|text| number_after(&text, key)?.try_into().ok()).collect())
}

/// The programs that the daemon holds or has pinned. Each load gives a program a new id.
pub fn program_ids(daemon: &Daemon) -> Result<BTreeSet<u32>> {
    let mut ids = ids_of_descriptors(daemon, "prog_id:")?;
    ids.insert(daemon.program().id()?);
    Ok(ids)
}

/// The locked memory of every map but the flow table: the maps that the daemon holds, those that
/// its programs use, and the inner maps of either, for which it need keep no descriptor.
pub fn map_bytes(daemon: &Daemon) -> Result<f64> {
    let mut ids = ids_of_descriptors(daemon, "map_id:")?;
    for program in program_ids(daemon)? {
        ids.extend(Program::with_id(program)?.map_ids()?);
    }
    for outer in ids.clone() {
        ids.extend(Map::with_id(outer)?.inner_map_ids()?);
    }
    for name in FLOW_TABLE {
        let pin = daemon.host.pin_dir().join(name);
        let map = Map::pinned(&pin).with_context(|| format!("cannot open {}", pin.display()))?;
        ensure!(ids.remove(&map.id()?), "{name} is not among the daemon's maps");
    }
    ids.into_iter().map(|id| locked_bytes(&Map::with_id(id)?)).sum()
}

pub fn flow_table_bytes(daemon: &Daemon) -> Result<f64> {
    let pins = FLOW_TABLE.map(|name| daemon.host.pin_dir().join(name));
    pins.iter().map(|pin| locked_bytes(&Map::pinned(pin)?)).sum()
}

fn locked_bytes(map: &Map) -> Result<f64> {
    let text = fs::read_to_string(format!("/proc/self/fdinfo/{}", map.raw_fd()))?;
    Ok(number_after(&text, "memlock:").context("a map has no memlock")? as f64)
}
