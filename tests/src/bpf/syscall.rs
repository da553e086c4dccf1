//! The `bpf` system call. Offsets are those of `union bpf_attr` in `linux/bpf.h`.
#![expect(unsafe_code, reason = "the bpf system call has no safe wrapper that loads raw code")]

use std::ffi::CString;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::host::Host;

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_GET_NEXT_KEY: u32 = 4;
const PROG_LOAD: u32 = 5;
const OBJ_GET: u32 = 7;
const PROG_TEST_RUN: u32 = 10;
const PROG_GET_FD_BY_ID: u32 = 13;
const MAP_GET_FD_BY_ID: u32 = 14;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const LINK_CREATE: u32 = 28;
const LINK_DETACH: u32 = 34;

const PROGRAM_TYPE_TC: u32 = 3;
const PROGRAM_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const ATTACH_TYPE_TCX_INGRESS: u32 = 46;
const ATTACH_TYPE_TCX_EGRESS: u32 = 47;

/// The call's argument. It borrows every buffer that it points to.
struct Attr<'a>([u8; 128], PhantomData<&'a [u8]>);

impl<'a> Attr<'a> {
    fn new() -> Self {
        Self([0; 128], PhantomData)
    }

    fn bytes(mut self, at: usize, bytes: &[u8]) -> Self {
        self.0[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }

    fn word(self, at: usize, value: u32) -> Self {
        self.bytes(at, &value.to_ne_bytes())
    }

    fn fd(self, at: usize, fd: &OwnedFd) -> Self {
        self.bytes(at, &fd.as_raw_fd().to_ne_bytes())
    }

    fn input(self, at: usize, buffer: &'a [u8]) -> Self {
        self.bytes(at, &(buffer.as_ptr().expose_provenance() as u64).to_ne_bytes())
    }

    fn output(self, at: usize, buffer: &'a mut [u8]) -> Self {
        self.bytes(at, &(buffer.as_mut_ptr().expose_provenance() as u64).to_ne_bytes())
    }

    fn call(&mut self, command: u32) -> io::Result<RawFd> {
        // SAFETY: every pointer inside is borrowed, and each caller in this file gives the kernel
        // buffers of the sizes that it will use.
        match unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) } {
            ..0 => Err(io::Error::last_os_error()),
            result => Ok(result as RawFd),
        }
    }

    fn open(mut self, command: u32) -> io::Result<OwnedFd> {
        let fd = self.call(command)?;
        // SAFETY: the commands that come here return a new descriptor.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

fn word_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    Attr::new().input(0, path.as_bytes_with_nul()).open(OBJ_GET)
}

fn info(fd: &OwnedFd) -> io::Result<[u8; 256]> {
    let mut info = [0; 256];
    Attr::new().fd(0, fd).word(4, 256).output(8, &mut info).call(OBJ_GET_INFO_BY_FD)?;
    Ok(info)
}

/// Takes a pinned link's program off its hook, as `bpftool link detach` does.
pub fn detach_link(pin: &Path) -> io::Result<()> {
    let link = open_pin(pin)?;
    Attr::new().fd(0, &link).call(LINK_DETACH).map(drop)
}

pub struct Map {
    fd: OwnedFd,
    key_size: usize,
    /// For a per-CPU map, the size of all its values together.
    value_size: usize,
}

impl Map {
    pub const ARRAY: u32 = 2;
    pub const PROGRAM_ARRAY: u32 = 3;
    pub const LRU_HASH: u32 = 9;

    pub fn create(kind: u32, key_size: u32, value_size: u32, entries: u32) -> io::Result<Self> {
        let attr = Attr::new().word(0, kind).word(4, key_size).word(8, value_size);
        Self::describe(attr.word(12, entries).open(MAP_CREATE)?)
    }

    pub fn pinned(path: &Path) -> io::Result<Self> {
        Self::describe(open_pin(path)?)
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        Self::describe(Attr::new().word(0, id).open(MAP_GET_FD_BY_ID)?)
    }

    pub fn id(&self) -> io::Result<u32> {
        Ok(word_at(&info(&self.fd)?, 4))
    }

    /// The maps in an array of maps or a hash of maps. Any other kind has none.
    pub fn inner_map_ids(&self) -> io::Result<Vec<u32>> {
        const OUTER_KINDS: [u32; 2] = [12, 13];
        let (mut ids, mut last) = (Vec::new(), None::<Vec<u8>>);
        if !OUTER_KINDS.contains(&word_at(&info(&self.fd)?, 0)) {
            return Ok(ids);
        }
        let found = |outcome: io::Result<RawFd>| match outcome {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|_| true),
        };
        loop {
            let (mut key, mut id) = (vec![0; self.key_size], [0; 4]);
            let next = last.iter().fold(Attr::new().fd(0, &self.fd), |it, last| it.input(8, last));
            if !found(next.output(16, &mut key).call(MAP_GET_NEXT_KEY))? {
                return Ok(ids);
            }
            let look_up = Attr::new().fd(0, &self.fd).input(8, &key);
            if found(look_up.output(16, &mut id).call(MAP_LOOKUP_ELEM))? {
                ids.push(u32::from_ne_bytes(id));
            }
            last = Some(key);
        }
    }

    fn describe(fd: OwnedFd) -> io::Result<Self> {
        const PER_CPU_KINDS: [u32; 3] = [5, 6, 10];
        let info = info(&fd)?;
        let mut value_size = word_at(&info, 12) as usize;
        if PER_CPU_KINDS.contains(&word_at(&info, 0)) {
            let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
            value_size = value_size.next_multiple_of(8) * cpus;
        }
        Ok(Self { fd, key_size: word_at(&info, 8) as usize, value_size })
    }

    pub fn raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// A short key or value is padded with zeros.
    pub fn set(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let (key, value) = (padded(key, self.key_size), padded(value, self.value_size));
        Attr::new().fd(0, &self.fd).input(8, &key).input(16, &value).call(MAP_UPDATE_ELEM)?;
        Ok(())
    }

    /// Makes `program` the first entry of an array of programs.
    pub fn set_program(&self, program: &Program) -> io::Result<()> {
        self.set(&[], &program.raw_fd().to_ne_bytes())
    }

    /// An array's element, as 64-bit words.
    pub fn words(&self, index: u32) -> io::Result<Vec<u64>> {
        let key = padded(&index.to_ne_bytes(), self.key_size);
        let mut value = vec![0; self.value_size];
        Attr::new().fd(0, &self.fd).input(8, &key).output(16, &mut value).call(MAP_LOOKUP_ELEM)?;
        Ok(value.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }
}

fn padded(bytes: &[u8], size: usize) -> Vec<u8> {
    assert!(bytes.len() <= size, "{} bytes do not fit in {size}", bytes.len());
    let mut padded = bytes.to_vec();
    padded.resize(size, 0);
    padded
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Aborted,
    Drop,
    Pass,
    Tx,
    Redirect,
}

impl Verdict {
    fn of(code: u32) -> Self {
        let all = [Self::Aborted, Self::Drop, Self::Pass, Self::Tx, Self::Redirect];
        all.get(code as usize).copied().unwrap_or(Self::Aborted)
    }
}

pub(super) enum Kind {
    /// `frags` is `BPF_F_XDP_HAS_FRAGS`, on which programs that call one another must agree.
    Xdp {
        frags: bool,
    },
    Tc,
}

/// A program in the kernel.
pub struct Program(OwnedFd);

/// Keeps a program on an interface.
pub struct Attachment(#[expect(dead_code, reason = "closing it detaches the program")] OwnedFd);

impl Program {
    pub fn pinned(path: &Path) -> io::Result<Self> {
        open_pin(path).map(Self)
    }

    pub(super) fn load(name: &str, code: &[u8], kind: Kind) -> io::Result<Self> {
        let (kind, hook, frags) = match kind {
            Kind::Xdp { frags } => (PROGRAM_TYPE_XDP, ATTACH_TYPE_XDP, frags),
            Kind::Tc => (PROGRAM_TYPE_TC, 0, false),
        };
        let mut log = vec![0; 1 << 18];
        let attr = Attr::new().word(0, kind).word(4, (code.len() / 8) as u32);
        let attr = attr.input(8, code).input(16, b"Dual MIT/GPL\0");
        let attr = attr.word(24, 1).word(28, log.len() as u32).output(32, &mut log);
        let attr = attr.word(44, u32::from(frags) << 5).bytes(48, name.as_bytes());
        attr.word(68, hook).open(PROG_LOAD).map(Self).map_err(|error| {
            let log = String::from_utf8_lossy(&log);
            io::Error::other(format!("{name}: {error}\n{}", log.trim_end_matches('\0')))
        })
    }

    pub(super) fn raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn id(&self) -> io::Result<u32> {
        Ok(word_at(&info(&self.0)?, 4))
    }

    pub fn with_id(id: u32) -> io::Result<Self> {
        Attr::new().word(0, id).open(PROG_GET_FD_BY_ID).map(Self)
    }

    /// The maps that it uses.
    pub fn map_ids(&self) -> io::Result<Vec<u32>> {
        let count = word_at(&info(&self.0)?, 52);
        let mut ids = vec![0; 4 * count as usize];
        // A `bpf_prog_info` that points to room for the ids.
        let mut request = Attr::new().word(52, count).output(56, &mut ids);
        let attr = Attr::new().fd(0, &self.0).word(4, request.0.len() as u32);
        attr.output(8, &mut request.0).call(OBJ_GET_INFO_BY_FD)?;
        Ok(ids.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }

    /// How many instructions the verifier went through. Its limit is a million.
    pub fn verified_instructions(&self) -> io::Result<u32> {
        Ok(word_at(&info(&self.0)?, 216))
    }

    /// Attaches it in native mode.
    pub fn attach(&self, host: &Host, interface: &str) -> io::Result<Attachment> {
        const NATIVE: u32 = 4;
        let attr = Attr::new().fd(0, &self.0).word(4, host.ifindex(interface));
        host.enter(|| attr.word(8, ATTACH_TYPE_XDP).word(12, NATIVE).open(LINK_CREATE))
            .map(Attachment)
    }

    pub fn attach_tcx_first(
        &self,
        host: &Host,
        interface: &str,
        ingress: bool,
    ) -> io::Result<Attachment> {
        const BEFORE: u32 = 1 << 3;
        let hook = if ingress { ATTACH_TYPE_TCX_INGRESS } else { ATTACH_TYPE_TCX_EGRESS };
        let attr = Attr::new().fd(0, &self.0).word(4, host.ifindex(interface));
        host.enter(|| attr.word(8, hook).word(12, BEFORE).open(LINK_CREATE)).map(Attachment)
    }

    /// Runs it on a frame that seems to arrive on `ifindex` of the calling thread's namespace.
    /// Nothing is sent.
    pub fn run(&self, ifindex: u32, frame: &[u8]) -> io::Result<(Verdict, Vec<u8>)> {
        // Metadata dirties the headroom, so a header byte that the program leaves unwritten shows.
        self.run_after(&[0xa5; 32], ifindex, frame)
    }

    pub fn run_without_metadata(
        &self,
        ifindex: u32,
        frame: &[u8],
    ) -> io::Result<(Verdict, Vec<u8>)> {
        self.run_after(&[], ifindex, frame)
    }

    fn run_after(
        &self,
        metadata: &[u8],
        ifindex: u32,
        frame: &[u8],
    ) -> io::Result<(Verdict, Vec<u8>)> {
        let input = [metadata, frame].concat();
        let context = context(ifindex, metadata.len(), input.len());
        let mut output = vec![0; input.len() + 2048];
        let attr = self.test(&input, &context).word(12, output.len() as u32);
        let mut attr = attr.output(24, &mut output);
        attr.call(PROG_TEST_RUN)?;
        let (verdict, length) = (word_at(&attr.0, 4), word_at(&attr.0, 12));
        Ok((Verdict::of(verdict), output[metadata.len()..length as usize].to_vec()))
    }

    /// Runs it `times` times on one buffer, and returns the last verdict.
    pub(super) fn repeat(&self, ifindex: u32, frame: &[u8], times: u32) -> io::Result<Verdict> {
        let context = context(ifindex, 0, frame.len());
        let mut attr = self.test(frame, &context).word(32, times);
        // Any signal cuts the kernel's loop short, even the end of another thread's child.
        let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let outcome = attr.call(PROG_TEST_RUN);
        before.thread_set_mask()?;
        outcome?;
        Ok(Verdict::of(word_at(&attr.0, 4)))
    }

    fn test<'a>(&self, data: &'a [u8], context: &'a [u8]) -> Attr<'a> {
        let attr = Attr::new().fd(0, &self.0).word(8, data.len() as u32).input(16, data);
        attr.word(40, context.len() as u32).input(48, context)
    }
}

/// A `struct xdp_md`.
fn context(ifindex: u32, start: usize, end: usize) -> Vec<u8> {
    [start as u32, end as u32, 0, ifindex, 0, 0].map(u32::to_ne_bytes).concat()
}
