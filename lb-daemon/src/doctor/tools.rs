//! Asks the host's own tools, so that doctor sees what an operator would.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::process::{Command, Stdio};

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub fn run(program: &str, arguments: &[&str]) -> Result<String, String> {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| OsString::from("/usr/bin"));
    path.push(":/usr/sbin:/sbin");
    let output = Command::new(program)
        .args(arguments)
        .env("PATH", path)
        .env("LC_ALL", "C")
        .stdin(Stdio::null())
        .output();
    let output = output.map_err(|error| match error.kind() {
        ErrorKind::NotFound => format!("{program} is not installed"),
        _ => format!("cannot run {program}: {error}"),
    })?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr)
            .lines()
            .next()
            .unwrap_or("it failed")
            .into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub fn json<T: DeserializeOwned>(program: &str, arguments: &[&str]) -> Result<T, String> {
    serde_json::from_str(&run(program, arguments)?)
        .map_err(|error| format!("cannot read {program}'s output: {error}"))
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Link {
    pub ifindex: u32,
    pub ifname: String,
    pub flags: Vec<String>,
    pub mtu: u32,
    pub link_type: String,
    pub address: String,
    pub master: Option<String>,
    pub linkinfo: Value,
    pub xdp: Value,
    addr_info: Vec<Value>,
}

impl Link {
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.addr_info.iter().filter_map(|held| {
            format!("{}/{}", held["local"].as_str()?, held["prefixlen"]).parse().ok()
        })
    }

    pub fn mac(&self) -> Option<[u8; 6]> {
        let bytes: Result<Vec<_>, _> =
            self.address.split(':').map(|byte| u8::from_str_radix(byte, 16)).collect();
        bytes.ok()?.try_into().ok()
    }
}

pub fn links() -> Result<Vec<Link>, String> {
    let mut links: Vec<Link> = json("ip", &["-json", "-details", "link", "show"])?;
    for held in json::<Vec<Link>>("ip", &["-json", "address", "show"])? {
        if let Some(link) = links.iter_mut().find(|link| link.ifindex == held.ifindex) {
            link.addr_info = held.addr_info;
        }
    }
    Ok(links)
}

#[derive(Clone, Deserialize)]
pub struct Route {
    pub dev: String,
    pub gateway: Option<IpAddr>,
    pub prefsrc: Option<IpAddr>,
}

pub fn route_to(address: IpAddr) -> Option<Route> {
    json::<Vec<Route>>("ip", &["-json", "route", "get", &address.to_string()]).ok()?.pop()
}
