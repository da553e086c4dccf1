//! One emulated machine. It sees `/usr` and its kernel's modules, read-only, and no network: its
//! two cards are joined to each other.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::kernel::Kernel;
use crate::shell;

/// What the guest's script prints last, if all went well.
pub const PASSED: &str = "Every test passed.";
const TIME_LIMIT: &str = "20m";

/// With programs always at the same addresses, QEMU translates each only once.
const COMMAND_LINE: &str = "console=ttyS0 quiet loglevel=3 panic=-1 oops=panic norandmaps \
                            mitigations=off init_on_alloc=0 cryptomgr.notests fairlead.guest";
const MACHINE: &str = "-accel tcg -m 1536 -nodefaults -display none -serial stdio -no-reboot \
    -nic none -netdev hubport,id=near,hubid=0 -netdev hubport,id=far,hubid=0 \
    -device virtio-net-pci,netdev=near,romfile= -device virtio-net-pci,netdev=far,romfile=";

/// Boots `kernel`, shows its console, and fails unless `payload`'s script passes.
pub fn run(kernel: &Kernel, busybox: &Path, payload: &Path, work: &Path) -> Result<()> {
    pack_initramfs(kernel, busybox, payload, work)?;
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", TIME_LIMIT, "qemu-system-x86_64"]).args(MACHINE.split_whitespace());
    qemu.arg("-kernel").arg(kernel.image()).arg("-initrd").arg(work.join("initramfs"));
    qemu.args(["-append", COMMAND_LINE]);
    for (tag, path) in [("usr", Path::new("/usr")), ("modules", &kernel.root.join("lib/modules"))] {
        let path = path.display().to_string().replace(',', ",,");
        qemu.arg("-virtfs").arg(format!(
            "local,path={path},mount_tag={tag},security_model=none,readonly=on,multidevs=remap"
        ));
    }
    let (console, writer) = std::io::pipe()?;
    qemu.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = qemu.spawn().context("cannot start QEMU")?;
    drop(qemu);

    let (started, mut passed) = (Instant::now(), false);
    for line in BufReader::new(console).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        if !line.is_empty() && !line.ends_with("hub 0 is not connected to host network") {
            println!("{} {:3}s: {line}", kernel.release, started.elapsed().as_secs());
        }
    }
    let status = child.wait()?;
    ensure!(status.code() != Some(124), "Linux {} was stopped after {TIME_LIMIT}", kernel.release);
    ensure!(passed && status.success(), "Linux {} failed", kernel.release);
    Ok(())
}

fn pack_initramfs(kernel: &Kernel, busybox: &Path, payload: &Path, work: &Path) -> Result<()> {
    let tree = work.join("tree");
    fs::create_dir_all(tree.join("modules"))?;
    fs::create_dir(tree.join("payload"))?;
    fs::copy(busybox, tree.join("busybox"))?;
    fs::write(tree.join("init"), include_str!("init"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    let modules = kernel.modules(&["virtio_pci", "9pnet_virtio", "9p", "overlay"])?;
    for (number, module) in modules.iter().enumerate() {
        fs::copy(module, tree.join(format!("modules/{number:02}")))?;
    }
    for file in fs::read_dir(payload)? {
        let file = file?;
        fs::hard_link(file.path(), tree.join("payload").join(file.file_name()))?;
    }
    let pack = "find . | ./busybox cpio -o -H newc -R 0:0 >../initramfs";
    shell::output(Command::new("sh").args(["-c", pack]).current_dir(&tree))?;
    Ok(fs::remove_dir_all(tree)?)
}
