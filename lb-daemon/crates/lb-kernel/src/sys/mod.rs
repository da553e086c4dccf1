//! The system calls that aya and nix do not offer. This is the daemon's only `unsafe`.
#![expect(unsafe_code, reason = "raw system calls")]

pub mod ethtool;
mod map;
pub mod sockets;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

pub use map::{Map, MapShape};

const PIN: i32 = 6;
const OPEN_PIN: i32 = 7;
const TEST_RUN: i32 = 10;
const OPEN_PROGRAM: i32 = 13;
const OPEN_MAP: i32 = 14;
const INFO: i32 = 15;
const QUERY: i32 = 16;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const OPEN_LINK: i32 = 30;
const LINK_DETACH: i32 = 34;

const ATTACH_XDP: u32 = 37;
const ATTACH_TCX_INGRESS: u32 = 46;
const ATTACH_TCX_EGRESS: u32 = 47;

/// `union bpf_attr` as 64-bit words; the kernel reads missing ones as zero.
///
/// # Safety
/// Every address in `words` must be valid for what `command` does with it.
unsafe fn bpf(command: i32, words: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the kernel stays inside `words`, and the caller vouches for the addresses in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, words.as_mut_ptr(), size_of_val(words)) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn open(command: i32, words: &mut [u64]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for both.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, words)?)) }
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

fn number(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

fn address<T: ?Sized>(data: &T) -> u64 {
    std::ptr::from_ref(data).cast::<u8>().expose_provenance() as u64
}

fn address_mut<T: ?Sized>(data: &mut T) -> u64 {
    std::ptr::from_mut(data).cast::<u8>().expose_provenance() as u64
}

/// The first words of an object's description.
fn info<const N: usize>(object: BorrowedFd<'_>) -> io::Result<[u32; N]> {
    let mut info = [0_u32; N];
    // SAFETY: the length is that of `info`, and the addresses and lengths in it are 0.
    unsafe {
        bpf(INFO, &mut [pair(number(object), size_of_val(&info) as u32), address_mut(&mut info)])
    }?;
    Ok(info)
}

/// The id of a program, map or link.
pub fn id(object: BorrowedFd<'_>) -> io::Result<u32> {
    Ok(info::<2>(object)?[1])
}

fn open_program(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: there is no address, and the command returns a descriptor.
    unsafe { open(OPEN_PROGRAM, &mut [id.into()]) }
}

/// Whether this process has `CAP_SYS_ADMIN`, which opening anything by its id needs.
pub fn may_open_by_id() -> bool {
    open_program(0).is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied)
}

/// The name that ends an object's first `N` words.
fn name<const N: usize>(object: BorrowedFd<'_>) -> Option<String> {
    let info = info::<N>(object).ok()?;
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&info[N - 4..])).ok()?;
    Some(name.to_string_lossy().into_owned()).filter(|name| !name.is_empty())
}

/// The name of a loaded program, if it has one and this process may ask for it. aya names none on a
/// kernel without tracepoint programs.
pub fn program_name(id: u32) -> Option<String> {
    name::<20>(open_program(id).ok()?.as_fd())
}

/// The map of this name among those that a loaded program uses, if this process may ask for it.
pub fn map_of_program(id: u32, map: &str) -> Option<OwnedFd> {
    let (program, mut ids) = (open_program(id).ok()?, [0_u32; 64]);
    let mut info = [0, 0, 0, 0, 0, 0, pair(0, ids.len() as u32), address_mut(&mut ids)];
    let described = pair(number(program.as_fd()), size_of_val(&info) as u32);
    // SAFETY: the lengths are those of `info` and of `ids`, the only address in it.
    unsafe { bpf(INFO, &mut [described, address_mut(&mut info)]) }.ok()?;
    // SAFETY: there is no address, and the command returns a descriptor.
    let open_map = |&id: &u32| unsafe { open(OPEN_MAP, &mut [id.into()]) }.ok();
    let mut maps = ids.iter().take_while(|&&id| id != 0).filter_map(open_map);
    maps.find(|it| name::<10>(it.as_fd()).as_deref() == Some(map))
}

/// Makes the descriptor `of` stand for `map`, and closes the map that it stood for.
pub fn replace_map(of: BorrowedFd<'_>, map: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: `of` stays open throughout and is still a map's, so its owner can use and close it.
    let result = unsafe { libc::dup3(map.as_raw_fd(), of.as_raw_fd(), libc::O_CLOEXEC) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn pin(object: BorrowedFd<'_>, path: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path ends with a NUL.
    unsafe { bpf(PIN, &mut [address(path.as_c_str()), number(object).into()]) }.map(drop)
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path ends with a NUL, and the command returns a descriptor.
    unsafe { open(OPEN_PIN, &mut [address(path.as_c_str()), 0]) }
}

/// Unlike aya's `attach`, this never falls back to a kind of attachment that cannot be pinned.
pub fn attach_xdp(program: BorrowedFd<'_>, ifindex: u32, native: bool) -> io::Result<OwnedFd> {
    let flags = if native { 1 << 2 } else { 1 << 1 };
    // SAFETY: there is no address, and the command returns a descriptor.
    unsafe { open(LINK_CREATE, &mut [pair(number(program), ifindex), pair(ATTACH_XDP, flags)]) }
}

fn tcx_hook(ingress: bool) -> u32 {
    if ingress { ATTACH_TCX_INGRESS } else { ATTACH_TCX_EGRESS }
}

pub enum TcxPosition {
    First,
    /// The id of a program.
    After(u32),
    Last,
}

pub fn attach_tcx(
    program: BorrowedFd<'_>,
    ifindex: u32,
    ingress: bool,
    position: TcxPosition,
) -> io::Result<OwnedFd> {
    const BEFORE: u32 = 1 << 3;
    const AFTER: u32 = 1 << 4;
    const BY_ID: u32 = 1 << 5;
    let (flags, other) = match position {
        TcxPosition::First => (BEFORE, 0),
        TcxPosition::After(id) => (AFTER | BY_ID, id),
        TcxPosition::Last => (AFTER, 0),
    };
    let mut words = [pair(number(program), ifindex), pair(tcx_hook(ingress), flags), other.into()];
    // SAFETY: there is no address, and the command returns a descriptor.
    unsafe { open(LINK_CREATE, &mut words) }
}

/// The ids of a tcx program and of its link, which is 0 if it has none.
pub struct TcxEntry {
    pub program: u32,
    pub link: u32,
}

/// In the order in which they run. A kernel before Linux 6.6 says `EINVAL`.
pub fn tcx_entries(ifindex: u32, ingress: bool) -> io::Result<Vec<TcxEntry>> {
    const MOST: usize = 64;
    let (mut programs, mut links) = ([0_u32; MOST], [0_u32; MOST]);
    let (to_programs, to_links) = (address_mut(&mut programs), address_mut(&mut links));
    let mut words =
        [pair(ifindex, tcx_hook(ingress)), 0, to_programs, MOST as u64, 0, to_links, 0, 0];
    // SAFETY: each array has room for the count that is given, and `words` for all that is returned.
    unsafe { bpf(QUERY, &mut words) }?;
    let entries = programs.into_iter().zip(links).take(words[3] as u32 as usize);
    Ok(entries.map(|(program, link)| TcxEntry { program, link }).collect())
}

pub fn open_link(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: there is no address, and the command returns a descriptor.
    unsafe { open(OPEN_LINK, &mut [id.into()]) }
}

/// For an XDP or a tcx link. One that has been detached is on interface 0.
pub fn is_attached(link: BorrowedFd<'_>, ifindex: u32) -> bool {
    info::<5>(link).is_ok_and(|info| info[4] == ifindex)
}

/// The kernel does not trouble the driver if the link has that program already.
pub fn replace_program(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: there is no address.
    unsafe { bpf(LINK_UPDATE, &mut [pair(number(link), number(program)), 0]) }.map(drop)
}

pub fn detach(link: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: there is no address.
    unsafe { bpf(LINK_DETACH, &mut [number(link).into()]) }.map(drop)
}

/// Runs a program once on `frame`, which it may change, and returns its result.
pub fn run_program(program: BorrowedFd<'_>, frame: &mut [u8]) -> io::Result<u32> {
    let (length, data) = (frame.len() as u32, address_mut(frame));
    let mut words = [number(program).into(), pair(length, length), data, data, 0, 0, 0, 0, 0, 0];
    // SAFETY: both lengths are that of `frame`, which the kernel copies before it runs the program.
    unsafe { bpf(TEST_RUN, &mut words) }?;
    Ok((words[0] >> 32) as u32)
}

/// Sends a whole Ethernet frame from a packet socket, by the link with this index.
pub fn send_frame(socket: &OwnedFd, link: u32, frame: &[u8]) -> io::Result<()> {
    let to = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: link as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (data, size) = (frame.as_ptr().cast(), size_of_val(&to) as u32);
    // SAFETY: each length is that of what it goes with.
    let sent = unsafe {
        libc::sendto(socket.as_raw_fd(), data, frame.len(), 0, (&raw const to).cast(), size)
    };
    if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Resets a TCP socket's connection and frees its port, so that the socket can connect again.
pub fn disconnect(socket: BorrowedFd<'_>) -> io::Result<()> {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as u16, sa_data: [0; 14] };
    // SAFETY: the length is that of the address, which the kernel only reads.
    let result = unsafe {
        libc::connect(socket.as_raw_fd(), &raw const nowhere, size_of_val(&nowhere) as u32)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Gives the calling thread the policy `SCHED_BATCH`.
pub fn schedule_as_batch() -> io::Result<()> {
    let priority: libc::c_int = 0;
    // SAFETY: the kernel's `sched_param` is one `int`, which it only reads. musl has only a stub.
    let result = unsafe {
        libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_BATCH, &raw const priority)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Makes glibc give large buffers back when they are freed. By default, after one is freed, each
/// thread's heap keeps up to twice its size for good.
pub fn limit_free_memory() {
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: the function takes integers, and changes only the allocator's tuning.
        unsafe { libc::mallopt(threshold, 512 << 10) };
    }
}

/// Gives freed heap pages back to the kernel, which glibc does by itself only at the heap's end.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the function takes an integer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
