//! `cargo xtask demo`: a small OpenShift site in network namespaces, and a tour of what it does.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use lb_tests::{Connections, Daemon, Family, Host, PATIENCE, Site, binary, tally, wait_until};

use crate::{demo_kubernetes, setup, shell};

#[derive(clap::Args)]
pub struct Options {
    /// Leave the lab up to play in, until Ctrl-C
    #[arg(long)]
    keep: bool,
    /// Show a Kubernetes Service of type LoadBalancer instead
    #[arg(long)]
    kubernetes: bool,
}

/// Name, port and mode.
const SERVICES: [(&str, u16, &str); 4] = [
    ("api", 6443, "nat"),
    ("machine-config", 22623, "nat"),
    ("ingress-https", 443, "dsr"),
    ("ingress-http", 80, "ipip"),
];
const REQUESTS: usize = 60;
const HELD_A_PORT: usize = 25;

const MAP: &str = "\
client ────── router ──┬── balancer  198.18.0.2   ┐ share the VIP
198.18.1.20            ├── standby   198.18.0.3   ┘ 198.18.0.100
                       ├── b1        198.18.0.11  ┐
                       ├── b2        198.18.0.12  │ serve HTTP and TLS
                       └── b3        198.18.0.13  ┘";

const SHARED_CONFIG: &str = "\
interface: eth0
defaults:
  vips: [198.18.0.100]
  check: {type: https, path: /readyz, interval: 300ms, rise: 2, fall: 2}
  backends:
    - {name: b1, address: 198.18.0.11}
    - {name: b2, address: 198.18.0.12}
    - {name: b3, address: 198.18.0.13}
services:
";

fn services_config() -> String {
    let line =
        |(name, port, mode)| format!("  - {{name: {name}, port: {port}, forward: {mode}}}\n");
    format!("{SHARED_CONFIG}{}", SERVICES.map(line).concat())
}

fn config(priority: u8, peer: &Host) -> String {
    format!(
        "{}vrrp:\n  - {{id: 51, version: 3, vips: [198.18.0.100], priority: {priority}, interval: 100ms}}\n\
         sync: {{peers: [{}], key: only-for-the-demo}}",
        services_config(),
        peer.v4()
    )
}

fn vip(port: u16) -> SocketAddr {
    (Site::vip(Family::V4), port).into()
}

pub fn run(options: &Options) -> Result<()> {
    let prepare = || {
        let to_play_with: &[_] = if options.keep { &[setup::tool("curl", "curl")] } else { &[] };
        setup::install(&[setup::LAB, to_play_with])?;
        shell::build_daemon(false)
    };
    if options.kubernetes {
        setup::continue_with_cluster(prepare)?;
        return demo_kubernetes::run(options.keep);
    }
    shell::continue_as_root(prepare)?;

    let mut demo = Demo::start()?;
    demo.show_spread()?;
    demo.fail_a_backend()?;
    demo.fail_the_balancer()?;
    if options.keep {
        demo.invite();
        loop {
            thread::park();
        }
    }
    for daemon in [&mut demo.standby, &mut demo.master] {
        ensure!(daemon.stop().success(), "a daemon did not stop cleanly:\n{}", daemon.log());
    }
    drop(demo);
    heading("Done");
    say("The lab is gone. `cargo xtask demo --keep` leaves it up for you to play in.");
    Ok(())
}

struct Demo {
    master: Daemon,
    standby: Daemon,
    site: Site,
}

impl Demo {
    fn start() -> Result<Self> {
        heading("1. A lab of network namespaces, with no link to this machine's network");
        let site = Site::new();
        let second = site.neighbour("standby", 3);
        say(MAP);

        heading("2. Fairlead on both balancers, from one file each");
        let file = config(150, &second);
        say(&paint(DIM, &file));
        for backend in &site.backends {
            backend.host.receiver_up(&services_config());
        }
        let master = Daemon::start(&site.balancer, &file);
        let standby = Daemon::start(&second, &config(100, &site.balancer));
        let demo = Self { master, standby, site };
        demo.settle();
        let status = demo.master.status();
        let mode = status["interfaces"][0]["xdp"].as_str().context("the status has no XDP mode")?;
        println!();
        say(
            "`fairlead receiver up` has prepared the backends for dsr and ipip; nat needs nothing.",
        );
        good(&format!("The XDP program is attached in {mode} mode, and every backend is up."));
        Ok(demo)
    }

    fn settle(&self) {
        self.master.wait_serving();
        self.standby.wait_backends_up();
        self.standby.wait_status("the standby is in sync", |status| {
            status["sync"][0]["state"] == "synced" && !status.has_vip(vip(0).ip())
        });
    }

    fn show_spread(&self) -> Result<()> {
        heading(&format!("3. {REQUESTS} requests to each port of the VIP"));
        self.send_requests()
    }

    fn send_requests(&self) -> Result<()> {
        let backends = self.site.backends.iter().map(|it| format!("{:15}", it.name()));
        say(&paint(DIM, &format!("{:18}{}they see", "", backends.collect::<String>())));
        for (_, port, mode) in SERVICES {
            let (scheme, ask): (_, fn(&Host, SocketAddr) -> _) =
                if port == 80 { ("HTTP", Host::ask) } else { ("TLS", Host::ask_tls) };
            let answers = (0..REQUESTS).map(|_| ask(&self.site.client, vip(port)));
            let answers = answers.collect::<io::Result<Vec<_>>>();
            let answers = answers.with_context(|| format!("a request to port {port} failed"))?;
            let is_client = answers.iter().all(|it| it.peer.ip() == self.site.client.v4());
            let seen =
                if is_client { "the client".to_owned() } else { answers[0].peer.ip().to_string() };
            let spread = tally(answers.into_iter().map(|it| it.backend));
            let bars = self
                .site
                .backends
                .iter()
                .map(|it| bar(spread.get(it.name()).copied().unwrap_or(0)));
            say(&format!("{port:>5} {scheme:5}{mode:7}{}{seen}", bars.collect::<String>()));
        }
        Ok(())
    }

    /// Opens connections to every port, and keeps them.
    fn hold(&self) -> Connections {
        let held = SERVICES
            .iter()
            .flat_map(|&(_, port, _)| self.site.client.hold(vip(port), HELD_A_PORT).0);
        Connections(held.collect())
    }

    fn fail_a_backend(&self) -> Result<()> {
        heading("4. b2 starts to fail /readyz, as an API server does before it stops");
        let mut on_b2 = self.hold().take("b2");
        let failed = Instant::now();
        self.site.backends[1].set_ready(false);
        let statuses = SERVICES.map(|(name, ..)| self.master.wait_state(name, "b2", "down"));
        let reason = statuses[0].backend("api", "b2")["reason"].as_str().unwrap_or_default();
        let seconds = failed.elapsed().as_secs_f64();
        say(&format!(
            "After {seconds:.1} s Fairlead has it down: \"{reason}\". New requests avoid it:\n"
        ));
        self.send_requests()?;
        println!();
        report_survivors(&mut on_b2, "that b2 already had")?;
        self.site.backends[1].set_ready(true);
        self.settle();
        Ok(())
    }

    fn fail_the_balancer(&self) -> Result<()> {
        heading("5. b2 is back. Now the balancer's cable is pulled");
        let mut held = self.hold();
        wait_until("the standby knows every connection", || {
            let status = self.standby.status();
            SERVICES.iter().all(|(name, ..)| status.flows(name) >= HELD_A_PORT as u64)
        });
        self.site.lan.cut(&self.site.balancer);
        let cut = Instant::now();
        let served =
            || self.site.client.connect_within(vip(6443), Duration::from_millis(10))?.ask();
        while served().is_err() {
            ensure!(cut.elapsed() < PATIENCE, "the standby did not take over");
        }
        good(&format!(
            "The standby has the VIP, and answers after {} ms.",
            cut.elapsed().as_millis()
        ));
        report_survivors(&mut held, "that were open through the old balancer")
    }

    fn invite(&self) {
        self.site.lan.reconnect(&self.site.balancer);
        self.settle();
        heading("The cable is back in, and the lab is yours. In another terminal:");
        // A user who began as root may have no sudo.
        let (sudo, edit) = match env::var_os("SUDO_USER") {
            Some(_) => ("sudo ", "sudoedit"),
            None => ("", "${EDITOR:-vi}"),
        };
        let client = format!("{sudo}ip netns exec {}", self.site.client.namespace());
        let (program, socket) = (binary(), self.master.host.admin_socket());
        let alias =
            format!("alias fairlead='{sudo}{} --socket {}'", program.display(), socket.display());
        let file = self.master.host.dir().join("fairlead.yaml");
        for line in [
            &format!("{client} curl http://198.18.0.100/"),
            &format!("{client} curl -k https://198.18.0.100:6443/"),
            &alias,
            "fairlead status",
            "fairlead backend drain ingress-http b1",
            "fairlead backend enable ingress-http b1",
            "fairlead flows",
            "fairlead trace 198.18.1.20 198.18.0.100:80",
            &format!("{edit} {} && fairlead reload", file.display()),
        ] {
            say(line);
        }
        println!();
        say("Ctrl-C here removes it all.");
    }
}

pub fn report_survivors(held: &mut Connections, which: &str) -> Result<()> {
    let (count, survivors) = (held.count(), held.survivors());
    ensure!(survivors == count, "only {survivors} of the {count} connections {which} still work");
    good(&format!("{survivors} of the {count} connections {which} still work."));
    Ok(())
}

const BOLD: u8 = 1;
pub const DIM: u8 = 2;
const GREEN: u8 = 32;
const CYAN: u8 = 36;

pub fn paint(colour: u8, text: &str) -> String {
    if io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none() {
        format!("\x1b[{colour}m{text}\x1b[0m")
    } else {
        text.to_owned()
    }
}

pub fn heading(text: &str) {
    println!("\n{}\n", paint(BOLD, text));
}

pub fn say(text: &str) {
    for line in text.split('\n') {
        println!("{}", format!("   {line}").trim_end());
    }
}

pub fn good(text: &str) {
    say(&format!("{} {text}", paint(GREEN, "✓")));
}

/// A count and its bar, 15 columns wide.
pub fn bar(count: usize) -> String {
    let blocks = "█".repeat(count.div_ceil(4).min(11));
    format!("{count:<3}{}", paint(CYAN, &format!("{blocks:12}")))
}
