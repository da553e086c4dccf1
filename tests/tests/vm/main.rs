//! Tests of what a build machine may lack or must not suffer: kernel modules, a virtio card and
//! systemd. `cargo xtask vm [FILTER]` runs them in QEMU, and anywhere else they fail.

mod installed;
mod lacking;
mod links;
mod site;
mod slow;
mod tc;
mod tunnels;
mod verifier;
