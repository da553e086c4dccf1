//! What `ethtool` reads and sets of a device.

use std::ffi::CStr;
use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

const GET_DRIVER: u32 = 0x03;
const GET_TX_CHECKSUM: u32 = 0x16;
const GET_FLAGS: u32 = 0x25;
const SET_FLAGS: u32 = 0x26;

/// `rxvlan`: the card takes VLAN tags out of the frames that it receives.
pub const VLAN_STRIPPING: u32 = 1 << 8;
/// `lro`: the card merges segments, and does not say how to split them again.
pub const LRO: u32 = 1 << 15;

/// The size of `struct ethtool_drvinfo`, which is the largest that these commands use.
type Words = [u32; 49];

fn ask(device: &str, command: u32, value: u32) -> io::Result<Words> {
    let mut words: Words = [0; _];
    (words[0], words[1]) = (command, value);
    let mut name = [0; libc::IFNAMSIZ];
    let room = name[..libc::IFNAMSIZ - 1].iter_mut();
    room.zip(device.bytes()).for_each(|(to, from)| *to = from as libc::c_char);
    let data = libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() };
    let mut request = libc::ifreq { ifr_name: name, ifr_ifru: data };
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    // SAFETY: the request points to `words`, which is as large as any of the commands above needs.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } {
        0.. => Ok(words),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn driver(device: &str) -> io::Result<String> {
    let words = ask(device, GET_DRIVER, 0)?;
    let name = CStr::from_bytes_until_nul(bytemuck::cast_slice(&words[1..]));
    Ok(name.map_err(io::Error::other)?.to_string_lossy().into())
}

pub fn has_checksum_offload(device: &str) -> io::Result<bool> {
    Ok(ask(device, GET_TX_CHECKSUM, 0)?[1] != 0)
}

/// [`VLAN_STRIPPING`], [`LRO`] and others.
pub fn flags(device: &str) -> io::Result<u32> {
    Ok(ask(device, GET_FLAGS, 0)?[1])
}

pub fn set_flag(device: &str, flag: u32, on: bool) -> io::Result<()> {
    let others = flags(device)? & !flag;
    ask(device, SET_FLAGS, if on { others | flag } else { others }).map(drop)
}
