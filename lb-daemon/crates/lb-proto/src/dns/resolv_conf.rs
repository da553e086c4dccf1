//! The resolvers that `resolv.conf` names.

use std::net::SocketAddr;

pub fn nameservers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| *word == "nameserver")?;
        Some(SocketAddr::new(words.next()?.parse().ok()?, 53))
    };
    resolv_conf.lines().filter_map(server).collect()
}
