//! An HTTP server for health checks, which counts them and fails chosen addresses.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use lb_tests::Host;

pub struct CheckServer {
    listener: TcpListener,
    checks: Arc<Mutex<Checks>>,
}

#[derive(Default)]
struct Checks {
    count: u64,
    /// Each failing address, and when it first failed a check.
    failing: HashMap<IpAddr, Option<Instant>>,
}

impl CheckServer {
    pub const PORT: u16 = 1936;

    /// Listens on every IPv4 address of `host`.
    pub fn start(host: &Host) -> Result<Self> {
        let listener = host.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, Self::PORT)))?;
        // The default backlog of 128 would drop the SYNs of a burst of checks.
        socket2::SockRef::from(&listener).listen(4096)?;
        let checks = Arc::default();
        let shared = (listener.try_clone()?, Arc::clone(&checks));
        thread::spawn(move || serve(&shared.0, &shared.1));
        Ok(Self { listener, checks })
    }

    fn checks(&self) -> MutexGuard<'_, Checks> {
        self.checks.lock().expect("the checks")
    }

    pub fn count(&self) -> u64 {
        self.checks().count
    }

    pub fn fail(&self, backend: IpAddr) {
        self.checks().failing.insert(backend, None);
    }

    pub fn first_failure(&self, backend: IpAddr) -> Option<Instant> {
        *self.checks().failing.get(&backend)?
    }
}

impl Drop for CheckServer {
    fn drop(&mut self) {
        // Ends the thread's `accept`.
        let _ = socket2::SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn serve(listener: &TcpListener, checks: &Mutex<Checks>) {
    for mut stream in listener.incoming().map_while(Result::ok) {
        let backend = stream.read(&mut [0; 1024]).and_then(|_| stream.local_addr());
        let mut checks = checks.lock().expect("the checks");
        checks.count += 1;
        let failing = backend.ok().and_then(|local| checks.failing.get_mut(&local.ip()));
        let status = failing.map_or("200 OK", |since| {
            since.get_or_insert_with(Instant::now);
            "500 Failed"
        });
        let reply = format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n");
        let _ = stream.write_all(reply.as_bytes());
    }
}
