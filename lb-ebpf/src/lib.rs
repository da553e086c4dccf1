//! What the balancer and the receiver share: packet access, parsing and rewriting.
#![no_std]
#![feature(asm_experimental_arch)]

pub mod frame;
pub mod machine;
pub mod mss;
pub mod options;
pub mod parse;
pub mod socket;
pub mod translate;
pub mod tunnel;
pub mod wire;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a program that can panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
