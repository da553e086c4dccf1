//! Many flows through an XDP program, at the speed of the kernel's own test loop.
//!
//! `BPF_PROG_TEST_RUN` does not restore the packet between repeats. So a harness in front looks at
//! what became of the last packet, writes the next one, and tail-calls the program.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::asm::{Asm, CONTEXT, Helper, If, Op, PACKET, R1, R2, R3, R4, R5, Reg, STATE};
use super::syscall::{Attachment, Map, Program, Verdict};
use crate::host::Host;
use crate::packet::{ACK, Body, CLIENT_ISN, Frame, Mac, Packet, SERVER_ISN, SYN};

/// Numbered flows, from clients in `198.19.0.0/16` or `2001:db8:ffff::/112`.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub client_mac: Mac,
    pub balancer_mac: Mac,
    /// A packet that leaves for this MAC counts as forwarded.
    pub backend_mac: Mac,
    pub vip: SocketAddr,
    /// Flows are dealt to this many ports, from the VIP's upwards.
    pub services: u16,
}

/// One packet of each flow.
#[derive(Clone, Copy)]
pub enum Step {
    /// A client's segment with these flags. Its TCP checksum is not kept right.
    Tcp(u8),
    /// A client's segment that acknowledges more than any before it.
    Data,
    /// The backend's answer to the SYN that NAT has just forwarded.
    SynAck,
    /// The same under `send_proxy: v2`, where NAT has lowered the SYN's sequence number.
    LoweredSynAck,
    /// A client's ACK with no data, which NAT turns into the PROXY header.
    BareAck,
    /// The backend's answer to the header that NAT has just sent, with as many bytes of data.
    HeaderAck,
}

impl Step {
    /// What it takes to put a flow on the fast path under `send_proxy: v2`.
    pub const HANDSHAKE_WITH_HEADER: &[Self] =
        &[Self::Tcp(SYN), Self::LoweredSynAck, Self::BareAck, Self::HeaderAck];

    /// What the balancer sees of a handshake.
    pub fn handshake(nat: bool) -> &'static [Self] {
        if nat {
            &[Self::Tcp(SYN), Self::SynAck, Self::Tcp(ACK)]
        } else {
            &[Self::Tcp(SYN), Self::Tcp(ACK)]
        }
    }
}

const FIRST_CLIENT_PORT: u16 = 1024;

impl Traffic {
    /// The client's and the service's ends of a flow.
    pub fn ends(&self, flow: u32) -> (SocketAddr, SocketAddr) {
        let [_, _, high, low] = flow.to_be_bytes();
        let client: IpAddr = match self.vip {
            SocketAddr::V4(_) => Ipv4Addr::new(198, 19, high, low).into(),
            SocketAddr::V6(_) => {
                Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, flow as u16).into()
            }
        };
        let port = self.vip.port() + (flow % u32::from(self.services)) as u16;
        ((client, FIRST_CLIENT_PORT + (flow >> 16) as u16).into(), (self.vip.ip(), port).into())
    }

    pub fn frame(&self, packet: Packet) -> Vec<u8> {
        Frame::new(self.client_mac, self.balancer_mac, packet).bytes()
    }

    fn address_size(&self) -> usize {
        if self.vip.is_ipv4() { 4 } else { 16 }
    }

    /// Of version 2: a fixed part, two addresses and two ports.
    fn proxy_header_size(&self) -> u32 {
        16 + 2 * self.address_size() as u32 + 4
    }

    /// Where the ports start. The two addresses come just before.
    fn transport(&self) -> usize {
        if self.vip.is_ipv4() { 34 } else { 54 }
    }

    /// Flow 0's packet, with the options that Linux sends. Data makes each step's as long as a SYN.
    fn template(&self, step: Step) -> Vec<u8> {
        const TIMESTAMPS: [u8; 10] = [8, 10, 0, 0, 0, 1, 0, 0, 0, 0];
        let (client, vip) = self.ends(0);
        let flags = if let Step::Tcp(flags) = step { flags } else { ACK };
        let options = if matches!(step, Step::BareAck) {
            // Padding takes the place of the data.
            [&[1, 1][..], &TIMESTAMPS, &[0; 8]].concat()
        } else if flags & SYN == 0 {
            [&[1, 1][..], &TIMESTAMPS].concat()
        } else {
            let [high, low] = if vip.is_ipv4() { 1460_u16 } else { 1440 }.to_be_bytes();
            [&[2, 4, high, low, 4, 2][..], &TIMESTAMPS, &[1, 3, 3, 7]].concat()
        };
        let mut packet = Packet::tcp(client, vip, flags);
        if let Body::Tcp { payload, .. } = &mut packet.body {
            payload.extend(options.iter().chain(&[0; 8]).take(20));
        }
        let mut frame = self.frame(packet);
        frame[self.transport() + 12] = (20 + options.len() as u8) << 2;
        frame
    }
}

/// The words of the harness's state.
const STEP: usize = 0;
const FLOW: usize = 8;
const FIRST: usize = 16;
const END: usize = 24;
const FORWARDED: usize = 32;
const ACKNOWLEDGED: usize = 40;

/// What the flows of every harness have acknowledged, so that no run goes back.
static STREAM: AtomicU32 = AtomicU32::new(SERVER_ISN + 2);

pub struct Replay {
    harness: Program,
    state: Map,
    /// The kernel empties a program array that nobody holds open.
    _target: Map,
    first_frame: Vec<u8>,
    ends_with_reply: bool,
}

pub struct Run {
    /// This thread's time on the CPU, which other programs' load does not add to.
    pub cpu: Duration,
    /// Packets that left for the backend's MAC.
    pub forwarded: u64,
    pub last_verdict: Verdict,
}

impl Replay {
    pub fn new(target: &Program, traffic: &Traffic, steps: &[Step]) -> io::Result<Self> {
        // The kernel does not tell whether a program takes fragmented buffers, but refuses a mix.
        Self::build(target, traffic, steps, true)
            .or_else(|_| Self::build(target, traffic, steps, false))
    }

    fn build(target: &Program, traffic: &Traffic, steps: &[Step], frags: bool) -> io::Result<Self> {
        let state = Map::create(Map::ARRAY, 4, 48, 1)?;
        let targets = Map::create(Map::PROGRAM_ARRAY, 4, 4, 1)?;
        targets.set(&[], &target.raw_fd().to_ne_bytes())?;
        let first_frame = traffic.template(steps[0]);
        let length = first_frame.len();

        let mut asm = Asm::new();
        asm.map_value(STATE, &state);
        let mut failures = vec![asm.open_packet(14)];
        let (mac_head, mac_tail) = traffic.backend_mac.split_at(4);
        let elsewhere = [asm.unless_packet_has(0, mac_head), asm.unless_packet_has(4, mac_tail)];
        asm.count(FORWARDED);
        asm.land(elsewhere);

        restore_length(&mut asm, length as i32, steps);
        failures.push(asm.open_packet(length));

        let mut written = Vec::new();
        asm.load(8, R2, STATE, STEP);
        for (number, &step) in steps.iter().enumerate() {
            let later =
                (number + 1 < steps.len()).then(|| asm.jump_if(R2, If::Differs, number as i32));
            match step {
                Step::SynAck => answer_syn(&mut asm, traffic, CLIENT_ISN),
                Step::LoweredSynAck => {
                    answer_syn(&mut asm, traffic, CLIENT_ISN - traffic.proxy_header_size());
                }
                Step::HeaderAck => turn_round(&mut asm, traffic, SERVER_ISN + 1, CLIENT_ISN + 1),
                _ => write_packet(&mut asm, traffic, &traffic.template(step)),
            }
            if matches!(step, Step::Data) {
                asm.load(8, R1, STATE, ACKNOWLEDGED);
                asm.big_endian_32(R1);
                asm.store(4, PACKET, traffic.transport() + 8, R1);
            }
            if later.is_some() {
                asm.count(STEP);
                written.push(asm.jump());
            }
            asm.land(later);
        }
        next_flow(&mut asm);
        asm.land(written);

        asm.op(Op::Move, R1, CONTEXT);
        asm.map(R2, &targets);
        asm.op(Op::Move, R3, 0);
        asm.call(Helper::TailCall);
        asm.land(failures);
        asm.exit(Verdict::Aborted);
        let harness = asm.finish("lab_replay", frags)?;
        let ends_with_reply = matches!(steps, [.., Step::HeaderAck]);
        Ok(Self { harness, state, _target: targets, first_frame, ends_with_reply })
    }

    /// A run of a program that is attached nowhere begins and ends with a pause of some milliseconds,
    /// in which the kernel changes its XDP dispatcher. This attaches the harness to a dead link.
    pub fn keep_ready(&self, host: &Host, link: &str) -> io::Result<Attachment> {
        host.ip(&format!("link add {link} type veth peer name {link}-peer"));
        self.harness.attach(host, link)
    }

    /// Goes round `flows` until it has made `packets`, which seem to arrive on `ifindex` of the
    /// calling thread's namespace. Nothing is sent.
    pub fn run(&self, ifindex: u32, flows: Range<u32>, packets: u32) -> io::Result<Run> {
        let passes = packets / flows.len().max(1) as u32 + 1;
        let acknowledged = STREAM.fetch_add(passes, Ordering::Relaxed);
        let state = [0, flows.start, flows.start, flows.end, 0, acknowledged]
            .map(|word| u64::from(word).to_ne_bytes());
        self.state.set(&[], state.as_flattened())?;
        let now = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        let start = now()?;
        let last_verdict = self.harness.repeat(ifindex, &self.first_frame, packets)?;
        let cpu = now()? - start;
        // The harness sees each packet's fate on its next turn, which the last one lacks.
        let is_sent = matches!(last_verdict, Verdict::Tx | Verdict::Redirect);
        let last = u64::from(is_sent && !self.ends_with_reply);
        Ok(Run { cpu, forwarded: self.state.words(0)?[FORWARDED / 8] + last, last_verdict })
    }
}

/// Takes off any tunnel header or PROXY header, given the packet's end in `R2`. A helper is called
/// even if there is none, so that it costs every target alike.
fn restore_length(asm: &mut Asm, length: i32, steps: &[Step]) {
    asm.op(Op::Sub, R2, PACKET);
    asm.op(Op::Move, R1, CONTEXT);
    let resized = if let Some(answer) = steps.iter().position(|it| matches!(it, Step::HeaderAck)) {
        // The PROXY header is at the tail, and stays for its answer, whose IP length includes it.
        asm.load(8, R3, STATE, STEP);
        asm.jump_if(R3, If::Equal, answer as i32)
    } else {
        let is_reset = asm.jump_if(R2, If::Below, length);
        asm.op(Op::Sub, R2, length);
        asm.call(Helper::AdjustHead);
        let resized = asm.jump();
        asm.land([is_reset]);
        resized
    };
    asm.op(Op::Move, R3, R2);
    asm.op(Op::Move, R2, length);
    asm.op(Op::Sub, R2, R3);
    asm.call(Helper::AdjustTail);
    asm.land([resized]);
}

/// Writes the current flow's packet. Each word is stored once and whole, since a load that spans
/// two fresh stores would stall the target as no real packet does.
fn write_packet(asm: &mut Asm, traffic: &Traffic, template: &[u8]) {
    const IPV4_ID: usize = 18;
    let ports = traffic.transport();
    let address_tail = ports - traffic.address_size() - 2;
    let field = |asm: &mut Asm, to: Reg, at: usize| {
        asm.op(Op::Move, to, R5);
        if at == IPV4_ID && traffic.vip.is_ipv4() {
            // Cancels the address's change in the header checksum.
            asm.op(Op::Xor, to, 0xffff);
        } else if at == ports {
            asm.op(Op::ShiftRight, to, 16);
            asm.op(Op::Add, to, i32::from(FIRST_CLIENT_PORT));
        } else if at == ports + 2 {
            asm.op(Op::Modulo, to, i32::from(traffic.services));
            asm.op(Op::Add, to, i32::from(traffic.vip.port()));
        }
        asm.big_endian_16(to);
    };
    let mut fields = vec![address_tail, ports];
    fields.extend(traffic.vip.is_ipv4().then_some(IPV4_ID));
    fields.extend((traffic.services > 1).then_some(ports + 2));
    let mut template = template.to_vec();
    for &at in &fields {
        template[at..at + 2].fill(0);
    }

    asm.load(8, R5, STATE, FLOW);
    let mut at = 0;
    while at < template.len() {
        let room = if at < 14 { 14 } else { template.len() } - at;
        let size = 1 << room.min(8).ilog2();
        asm.constant(R1, &template[at..at + size]);
        for &inside in fields.iter().filter(|inside| (at..at + size).contains(inside)) {
            field(asm, R4, inside);
            asm.op(Op::ShiftLeft, R4, 8 * (inside - at) as i32);
            asm.op(Op::Or, R1, R4);
        }
        asm.store(size, PACKET, at, R1);
        at += size;
    }
}

/// Turns the SYN that has just been forwarded, numbered `sequence`, into its answer.
fn answer_syn(asm: &mut Asm, traffic: &Traffic, sequence: u32) {
    turn_round(asm, traffic, SERVER_ISN, sequence + 1);
    asm.write(traffic.transport() + 12, &[0xa0, SYN | ACK]);
}

/// Turns the segment that has just been forwarded into one from the backend.
fn turn_round(asm: &mut Asm, traffic: &Traffic, sequence: u32, acknowledged: u32) {
    let (ports, size) = (traffic.transport(), traffic.address_size());
    for (start, length, word) in [(0, 6, 2), (ports - 2 * size, size, 4), (ports, 2, 2)] {
        for at in (start..start + length).step_by(word) {
            asm.load(word, R1, PACKET, at);
            asm.load(word, R3, PACKET, at + length);
            asm.store(word, PACKET, at, R3);
            asm.store(word, PACKET, at + length, R1);
        }
    }
    asm.write(ports + 4, [sequence, acknowledged].map(u32::to_be_bytes).as_flattened());
}

fn next_flow(asm: &mut Asm) {
    asm.op(Op::Move, R1, 0);
    asm.store(8, STATE, STEP, R1);
    asm.count(FLOW);
    asm.load(8, R2, STATE, END);
    let within = asm.jump_if(R1, If::Below, R2);
    asm.load(8, R1, STATE, FIRST);
    asm.store(8, STATE, FLOW, R1);
    asm.count(ACKNOWLEDGED);
    asm.land([within]);
}
