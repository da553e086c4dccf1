//! The most that a configuration may hold. `docs/configuration.md` lists them.

use std::time::Duration;

pub const MAX_FILE_BYTES: usize = 8 << 20;
pub const MAX_SECRET_BYTES: usize = 4096;
pub const MAX_DEPTH: usize = 32;
/// Keys and values, with every alias written out.
pub const MAX_VALUES: usize = 1_000_000;
pub const MAX_EXPANDED_BYTES: usize = 32 << 20;

pub const MAX_NAME_CHARS: usize = 255;
pub const MAX_SERVICES: usize = 2048;
pub const MAX_SERVICE_BACKENDS: usize = 4096;
pub const MAX_BACKENDS: usize = 30_000;
pub const MAX_VIPS: usize = 2048;
pub const MAX_INTERFACES: usize = 8;
pub const MAX_NAT_SOURCES: usize = 16;
pub const MAX_WEIGHT: u16 = 256;
pub const MAX_IDLE_TIMEOUT: Duration = Duration::from_secs(144 * 3600);
