//! Disk images. Each kernel that can boot a cloud machine reads ext4 from a virtio disk.

use std::path::Path;

use anyhow::Result;

use crate::shell;

/// The options of `mke2fs`, before the directory and the image. A guest's writes are thrown away,
/// so it needs no journal.
pub const FORMAT: [&str; 8] = ["-q", "-t", "ext4", "-O", "^has_journal", "-T", "default", "-d"];
/// The file is sparse.
pub const SIZE: &str = "8G";

/// Makes an image of what `directory` holds.
pub fn make(directory: &Path, image: &Path) -> Result<()> {
    shell::output(shell::system("mke2fs").args(FORMAT).args([directory, image]).arg(SIZE)).map(drop)
}
