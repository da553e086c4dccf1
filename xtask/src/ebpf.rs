//! `cargo xtask build-ebpf`: compiles the committed BPF objects, with a toolchain of its own.

#[path = "../../lb-ebpf/sources.rs"]
mod sources;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use crate::{setup, shell};

/// Another compiler or linker would give other instructions.
const RUST: &str = "1.95.0";
const LINKER: &str = "0.13.0";
const LLVM: &str = "/usr/lib/llvm-22/bin";
const OBJECTS: [&str; 2] = ["balancer", "receiver"];
const TARGET: &str = "bpfel-unknown-none";

pub fn build(check: bool) -> Result<()> {
    let toolchain = Toolchain::install()?;
    shell::run(&mut toolchain.cargo("build")?)?;
    for name in OBJECTS {
        let built = build_dir()?.join(TARGET).join("release").join(name);
        let stripped = built.with_extension("o");
        shell::run(
            Command::new(Path::new(LLVM).join("llvm-objcopy"))
                .arg("--strip-debug")
                .arg(&built)
                .arg(&stripped),
        )?;
        let committed = shell::workspace().join(format!("lb-ebpf/object/{name}.o"));
        if check {
            ensure!(
                functions(&stripped)? == functions(&committed)?,
                "{} is not what its sources compile to: run `cargo xtask build-ebpf`",
                committed.display()
            );
        } else {
            fs::write(committed, fs::read(stripped)?)?;
        }
    }
    if check {
        eprintln!("The committed BPF objects match their sources.");
    } else {
        fs::write(
            shell::workspace().join(sources::STORED),
            sources::digest(shell::workspace())? + "\n",
        )?;
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    shell::run(&mut shell::cargo("fmt --check --manifest-path lb-ebpf/Cargo.toml"))?;
    shell::run(Toolchain::install()?.cargo("clippy")?.args(["--", "-D", "warnings"]))
}

fn build_dir() -> Result<PathBuf> {
    Ok(shell::target_dir()?.join("ebpf"))
}

/// Each function's instructions. Names, order and what the loader fills in are left out, as they
/// follow the directory that the compiler ran in.
fn functions(path: &Path) -> Result<Vec<Vec<u8>>> {
    const CALL: u8 = 0x85;
    const LOAD_ADDRESS: u8 = 0x18;
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let file = object::File::parse(bytes.as_slice())?;
    let mut functions = Vec::new();
    for section in file.sections().filter(|section| section.kind() == SectionKind::Text) {
        let mut code = section.data()?.to_vec();
        let relocated: Vec<_> = section.relocations().map(|(offset, _)| offset as usize).collect();
        for (index, instruction) in code.chunks_exact_mut(8).enumerate() {
            let calls_subprogram = instruction[0] == CALL && instruction[1] != 0;
            if calls_subprogram
                || instruction[0] == LOAD_ADDRESS && relocated.contains(&(index * 8))
            {
                instruction[4..].fill(0);
            }
        }
        for symbol in file.symbols() {
            if symbol.kind() == SymbolKind::Text && symbol.section_index() == Some(section.index())
            {
                functions
                    .push(code[symbol.address() as usize..][..symbol.size() as usize].to_vec());
            }
        }
    }
    ensure!(!functions.is_empty(), "{} holds no program", path.display());
    functions.sort();
    Ok(functions)
}

struct Toolchain {
    sysroot: PathBuf,
    /// The source of `core`, which is compiled for BPF too.
    library: PathBuf,
    linker_dir: PathBuf,
}

impl Toolchain {
    fn install() -> Result<Self> {
        setup::install(&[&[setup::tool("llvm-22", "/usr/lib/llvm-22/bin/llvm-objcopy")]])?;
        let sysroot = compiler()?;
        Ok(Self { library: library(&sysroot)?, linker_dir: linker()?, sysroot })
    }

    fn cargo(&self, task: &str) -> Result<Command> {
        let mut path = env::join_paths([&self.sysroot.join("bin"), &self.linker_dir])?;
        path.push(":");
        path.push(shell::search_path());
        // BTF names source files, and must not name the directories of whoever built it.
        let home = env::var_os("CARGO_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cargo")));
        let registries =
            fs::read_dir(home.context("there is no home directory")?.join("registry/src"))?;
        let mut places: Vec<_> =
            registries.filter_map(|entry| Some((entry.ok()?.path(), "crates"))).collect();
        places.extend([(shell::workspace().to_owned(), "."), (self.library.clone(), "rust")]);
        let mut flags =
            ["-Cdebuginfo=2", "-Clink-arg=--btf", "-Ctarget-cpu=v3"].map(String::from).to_vec();
        flags.extend(
            places.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())),
        );

        let mut command = Command::new(self.sysroot.join("bin/cargo"));
        command
            .current_dir(shell::workspace().join("lb-ebpf"))
            .args([
                task,
                "--release",
                "--locked",
                "--target",
                TARGET,
                "-Zbuild-std=core",
                "--target-dir",
            ])
            .arg(build_dir()?)
            .env("PATH", path)
            .env("RUSTC", self.sysroot.join("bin/rustc"))
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        Ok(command)
    }
}

fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn compiler() -> Result<PathBuf> {
    let is_right =
        output("rustc", &["--version"]).is_some_and(|line| line.split(' ').nth(1) == Some(RUST));
    let sysroot = if is_right {
        output("rustc", &["--print", "sysroot"])
    } else {
        eprintln!("Installing Rust {RUST} with rustup, beside your own.");
        let install = [
            "toolchain",
            "install",
            RUST,
            "--profile",
            "minimal",
            "--component",
            "rust-src,clippy",
        ];
        shell::run(Command::new("rustup").args(install))
            .with_context(|| format!("the BPF objects need Rust {RUST}"))?;
        output("rustup", &["run", RUST, "rustc", "--print", "sysroot"])
    };
    Ok(sysroot.context("rustc does not say where it is installed")?.into())
}

fn library(sysroot: &Path) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let fetched = setup::cache_dir()?.join(format!("rust-src-{RUST}"));
    let find = || {
        [sysroot, &fetched]
            .map(|root| root.join(LIBRARY))
            .into_iter()
            .find(|dir| dir.join("Cargo.lock").exists())
    };
    if find().is_none() {
        eprintln!("Installing the source of Rust's core library with rustup.");
        let toolchain = sysroot.file_name().unwrap_or_default().to_string_lossy();
        output("rustup", &["component", "add", "rust-src", "--toolchain", &toolchain]);
    }
    if find().is_none() {
        eprintln!(
            "rustup could not, so installing it from conda-forge into {}.",
            fetched.display()
        );
        let create = [
            "create",
            "--yes",
            "--quiet",
            "--no-deps",
            "--override-channels",
            "-c",
            "conda-forge",
            "--prefix",
        ];
        shell::run(
            Command::new("micromamba").args(create).arg(&fetched).arg(format!("rust-src={RUST}")),
        )?;
    }
    find().context("the source of Rust's core library is missing: `rustup component add rust-src`")
}

fn linker() -> Result<PathBuf> {
    let root = setup::cache_dir()?.join(format!("bpf-linker-{LINKER}"));
    if !root.join("bin/bpf-linker").exists() {
        setup::install(&[&[
            setup::tool("llvm-22-dev", "/usr/lib/llvm-22/lib/libLLVMCore.a"),
            setup::tool("libpolly-22-dev", "/usr/lib/llvm-22/lib/libPolly.a"),
            setup::tool("libzstd-dev", "/usr/include/zstd.h"),
        ]])?;
        eprintln!("Installing bpf-linker {LINKER} into {}.", root.display());
        let install = format!(
            "install bpf-linker --version {LINKER} --locked --no-default-features --features llvm-22 --root"
        );
        let path = format!("{LLVM}:{}", shell::search_path().display());
        shell::run(shell::cargo(&install).arg(&root).env("PATH", path))?;
    }
    Ok(root.join("bin"))
}
