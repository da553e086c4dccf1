//! `fairlead import`.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;

use super::init::flag;
use super::{note, print};
use lb_config::import::{self, Input, Options};
use lb_config::values::{self, Problem};
use lb_core::diagnostic::{Diagnostic, Diagnostics};
use lb_core::limits::MAX_FILE_BYTES;

#[derive(Args)]
#[command(after_help = "What is not carried over is reported on standard error. The exit status \
    is 1 if a service had to be left out; the rest is still printed.")]
pub struct Import {
    /// haproxy.cfg, keepalived.conf, routed-lb variables or install-config.yaml; - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The VIP of each wildcard bind, or of the one on PORT
    #[arg(long, value_name = "[PORT=]ADDRESS", value_delimiter = ',', value_parser = flag(vip))]
    vip: Vec<(Option<u16>, IpAddr)>,
    /// The interface that traffic arrives on [default: keepalived's]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = flag(values::interface))]
    interface: Vec<String>,
    /// Which routed-lb configuration, or whose @ lines in keepalived.conf
    #[arg(long)]
    name: Option<String>,
}

fn vip(text: &str) -> Result<(Option<u16>, IpAddr), Problem> {
    Ok(match text.split_once('=') {
        Some((port, address)) => (Some(values::port(port)?), values::routable(address)?),
        None => (None, values::routable(text)?),
    })
}

fn read(path: &Path) -> Result<Input, Diagnostics> {
    let name = path.to_string_lossy();
    let source: std::io::Result<Box<dyn Read>> = match &*name {
        "-" => Ok(Box::new(std::io::stdin())),
        _ => File::open(path).map(|file| Box::new(file) as _),
    };
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            let help = "check the path, and that you may read it";
            Diagnostic::error(&name, format!("cannot read the file: {error}"), help)
        })?;
    Ok(Input::new(&name, &bytes)?)
}

pub fn run(Import { files, vip, interface, name }: Import) -> anyhow::Result<ExitCode> {
    let inputs: Vec<_> = files.iter().map(|path| read(path)).collect::<Result<_, _>>()?;
    let imported = import::run(&inputs, &Options { vips: vip, interfaces: interface, name })?;
    print(&imported.text)?;
    imported.notes.iter().for_each(|each| note(&each.to_string()));
    imported.warnings.iter().for_each(|warning| note(&format!("\n{warning}")));
    if imported.is_whole() {
        return Ok(ExitCode::SUCCESS);
    }
    note("\nerror: the configuration is valid, but lacks what is marked `left out` above");
    Ok(ExitCode::FAILURE)
}
