//! What the kernel starts with: `init`, and the modules that it takes to read the disks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::kernel::Kernel;
use crate::shell;

pub fn pack(kernel: &Kernel, busybox: &Path, work: &Path) -> Result<PathBuf> {
    let tree = work.join("tree");
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy(busybox, tree.join("busybox"))?;
    fs::write(tree.join("init"), include_str!("init"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let modules = kernel.modules(&["virtio_pci", "virtio_blk", "ext4"])?;
    for (number, module) in modules.iter().enumerate() {
        let name = module.file_prefix().unwrap_or_default().display();
        let copy = File::create(tree.join(format!("modules/{number:02}-{name}.ko")))?;
        let reader = match module.extension().and_then(|it| it.to_str()) {
            Some("xz") => "xzcat",
            Some("zst") => "zstdcat",
            _ => "cat",
        };
        shell::run(Command::new(reader).arg(module).stdout(copy))?;
    }
    let pack = "find . | cpio --quiet -o -H newc -R 0:0 >../initramfs";
    shell::output(Command::new("sh").args(["-c", pack]).current_dir(&tree))?;
    Ok(work.join("initramfs"))
}
