//! Moves bytes from one socket to another. Small amounts are copied, and bulk is spliced.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::sys::epoll::EpollFlags;
use socket2::Socket;

/// A read that gets all of this is taken for the start of bulk data.
const READ_BYTES: usize = 32 << 10;
const BULK_READ_BYTES: usize = 256 << 10;
const PIPE_BYTES: usize = 512 << 10;
/// For each worker. A stream holds one only while its receiver is full.
pub const MAX_PIPES: usize = 32;
/// One stream's reads before the others have their turn.
const READS_A_TURN: usize = 4;

struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
}

/// What the streams of one worker share.
pub struct Buffers {
    pub bytes: Box<[u8]>,
    /// Otherwise bulk data is copied too.
    pub splices: bool,
    pipes: Vec<Pipe>,
    lent_pipes: usize,
}

impl Buffers {
    pub fn new() -> Self {
        Self {
            bytes: vec![0; BULK_READ_BYTES].into(),
            splices: true,
            pipes: Vec::new(),
            lent_pipes: 0,
        }
    }

    fn lend_pipe(&mut self) -> Option<Pipe> {
        let open = || {
            let (output, input) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
            // A smaller pipe only takes more calls.
            let _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32));
            Some(Pipe { output, input })
        };
        let pipe = self.pipes.pop().or_else(|| (self.lent_pipes < MAX_PIPES).then(open)?)?;
        self.lent_pipes += 1;
        Some(pipe)
    }

    fn return_pipe(&mut self, pipe: Pipe, is_empty: bool) {
        self.lent_pipes -= 1;
        self.pipes.extend(is_empty.then_some(pipe));
    }
}

/// What has been read, and not yet written.
enum Unsent {
    Bytes(Vec<u8>),
    InPipe(Pipe, usize),
}

/// One direction of a connection.
pub struct Stream {
    unsent: Unsent,
    pub may_read: bool,
    /// Otherwise a short read shows that nothing is left, which saves a call.
    reads_until_empty: bool,
    is_bulk: bool,
    /// Its sender will send no more.
    pub has_ended: bool,
    has_passed_end_on: bool,
}

/// The socket that has failed.
#[derive(Clone, Copy)]
pub enum Failure {
    Sender,
    Receiver,
}

/// Before the kernel checksums a spliced segment itself, it copies it, at more than a read's cost.
pub fn is_splicing_faster(interfaces: &[String]) -> bool {
    interfaces.iter().all(|name| lb_kernel::has_checksum_offload(name).unwrap_or(true))
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}

fn move_bytes(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, most, SpliceFFlags::SPLICE_F_NONBLOCK)?)
}

impl Stream {
    pub fn new(unsent: Vec<u8>) -> Self {
        Self {
            unsent: Unsent::Bytes(unsent),
            may_read: false,
            reads_until_empty: false,
            is_bulk: false,
            has_ended: false,
            has_passed_end_on: false,
        }
    }

    /// For an edge-triggered event of its sender.
    pub fn note_event(&mut self, flags: EpollFlags) {
        // The end, an error or urgent data may lie behind a short read.
        let unusual = flags.intersects(!(EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT));
        self.reads_until_empty |= unusual;
        self.may_read |= unusual || flags.contains(EpollFlags::EPOLLIN);
    }

    pub fn unsent_bytes(&self) -> usize {
        match &self.unsent {
            Unsent::Bytes(bytes) => bytes.len(),
            Unsent::InPipe(_, count) => *count,
        }
    }

    fn is_flushed(&self) -> bool {
        self.unsent_bytes() == 0
    }

    pub fn is_finished(&self) -> bool {
        self.has_ended && self.is_flushed()
    }

    /// Whether it has stopped only to give others their turn.
    pub fn has_more(&self) -> bool {
        self.may_read && !self.has_ended && self.is_flushed()
    }

    /// Takes what is unsent, and gives its pipe back.
    pub fn take_unsent(&mut self, buffers: &mut Buffers) -> Vec<u8> {
        match std::mem::replace(&mut self.unsent, Unsent::Bytes(Vec::new())) {
            Unsent::Bytes(bytes) => bytes,
            Unsent::InPipe(pipe, count) => {
                let mut bytes = vec![0; count];
                let is_empty = nix::unistd::read(&pipe.output, &mut bytes) == Ok(count);
                buffers.return_pipe(pipe, is_empty);
                bytes
            }
        }
    }

    pub fn set_unsent(&mut self, bytes: Vec<u8>) {
        self.unsent = Unsent::Bytes(bytes);
    }

    /// Returns how many bytes are in `buffer`.
    pub fn read(&mut self, mut from: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        let count = unless_blocked(from.read(buffer))?;
        self.has_ended = count == Some(0);
        self.may_read = count.is_some_and(|it| it == buffer.len() || self.reads_until_empty);
        Ok(count.unwrap_or(0))
    }

    /// Moves what it can, and adds the bytes that it reads to `moved`.
    pub fn relay(
        &mut self,
        (from, to): (&Socket, &Socket),
        buffers: &mut Buffers,
        moved: &mut usize,
    ) -> Result<(), Failure> {
        self.flush(to, buffers).map_err(|_| Failure::Receiver)?;
        for _ in 0..READS_A_TURN {
            if !self.has_more() {
                break;
            }
            *moved += match (self.is_bulk && buffers.splices).then(|| buffers.lend_pipe()).flatten()
            {
                Some(pipe) => self.splice((from, to), pipe, buffers)?,
                None => self.copy((from, to), &mut buffers.bytes)?,
            };
        }
        Ok(())
    }

    /// Half-closes the receiver once it has everything.
    pub fn pass_end_on(&mut self, to: &Socket) {
        if self.is_finished() && !std::mem::replace(&mut self.has_passed_end_on, true) {
            // A failure has an event of its own.
            let _ = to.shutdown(Shutdown::Write);
        }
    }

    fn copy(
        &mut self,
        (from, mut to): (&Socket, &Socket),
        buffer: &mut [u8],
    ) -> Result<usize, Failure> {
        // A full receiver leaves the read here, so it stays small beside what the kernel holds.
        let share = if self.is_bulk { to.send_buffer_size().unwrap_or(0) / 4 } else { 0 };
        let buffer = &mut buffer[..share.clamp(READ_BYTES, BULK_READ_BYTES)];
        let count = self.read(from, buffer).map_err(|_| Failure::Sender)?;
        if count != 0 {
            self.is_bulk = count >= READ_BYTES;
            let sent = unless_blocked(to.write(&buffer[..count])).map_err(|_| Failure::Receiver)?;
            self.set_unsent(buffer[sent.unwrap_or(0)..count].to_vec());
        }
        Ok(count)
    }

    fn splice(
        &mut self,
        (from, to): (&Socket, &Socket),
        pipe: Pipe,
        buffers: &mut Buffers,
    ) -> Result<usize, Failure> {
        let read = unless_blocked(move_bytes(from, &pipe.input, PIPE_BYTES));
        let Ok(Some(count @ 1..)) = read else {
            buffers.return_pipe(pipe, true);
            // Only an ordinary read tells the end from urgent data, which stops a splice too.
            self.may_read = self.reads_until_empty || matches!(read, Ok(Some(_)));
            self.is_bulk &= !self.may_read;
            return read.map(|_| 0).map_err(|_| Failure::Sender);
        };
        (self.unsent, self.is_bulk) = (Unsent::InPipe(pipe, count), count >= READ_BYTES / 8);
        self.flush(to, buffers).map_err(|_| Failure::Receiver)?;
        Ok(count)
    }

    /// A short write means that the socket is full, so an event follows.
    fn flush(&mut self, mut to: &Socket, buffers: &mut Buffers) -> io::Result<()> {
        match &mut self.unsent {
            Unsent::Bytes(bytes) if bytes.is_empty() => {}
            Unsent::Bytes(bytes) => {
                let sent = unless_blocked(to.write(bytes))?;
                *bytes = bytes[sent.unwrap_or(0)..].to_vec();
            }
            Unsent::InPipe(pipe, count) => {
                while *count != 0
                    && let Some(sent @ 1..) = unless_blocked(move_bytes(&pipe.output, to, *count))?
                {
                    *count -= sent;
                }
                if *count == 0
                    && let Unsent::InPipe(pipe, _) =
                        std::mem::replace(&mut self.unsent, Unsent::Bytes(Vec::new()))
                {
                    buffers.return_pipe(pipe, true);
                }
            }
        }
        Ok(())
    }
}
