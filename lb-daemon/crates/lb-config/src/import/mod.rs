//! Makes a configuration from other tools' files, and reports all that it could not carry over.

mod addresses;
mod document;
mod haproxy;
mod input;
mod install_config;
mod keepalived;
mod report;
mod routed_lb;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::net::IpAddr;

use addresses::Vips;
use input::Format;
pub use input::Input;
use report::{Note, Place, Report};

use crate::writer::{self, ConfigWriter, Printed};
use lb_core::diagnostic::{Diagnostic, Diagnostics};
use lb_core::limits::{MAX_NAME_CHARS, MAX_SERVICES};
use lb_core::model::{Location, Service};

#[derive(Default)]
pub struct Options {
    /// Each with the port that it is for, if not for all.
    pub vips: Vec<(Option<u16>, IpAddr)>,
    pub interfaces: Vec<String>,
    pub name: Option<String>,
}

pub struct Imported {
    pub text: String,
    pub notes: Vec<Note>,
    pub warnings: Vec<Diagnostic>,
}

impl Imported {
    pub fn is_whole(&self) -> bool {
        !self.notes.iter().any(|note| note.left_out)
    }
}

/// The result so far, which each format adds to.
struct Import<'a> {
    writer: ConfigWriter,
    report: Report,
    vips: Vips<'a>,
}

pub fn run(inputs: &[Input], options: &Options) -> Result<Imported, Diagnostics> {
    let mut import = build(inputs, options);
    if !import.report.errors.is_empty() {
        import.report.errors.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        return Err(Diagnostics(import.report.errors));
    }
    let mut notes = import.report.notes;
    notes.sort_by(|a, b| (a.left_out, &a.place).cmp(&(b.left_out, &b.place)));
    let files: Vec<_> = inputs.iter().map(|input| &*input.place.file).collect();
    let heading = &mut import.writer.heading;
    heading.insert(0, format!("Made by `fairlead import` from {}.", files.join(", ")));
    heading.extend(notes.iter().filter(|note| note.left_out).map(Note::to_string));
    let Printed { text, warnings } = import.writer.print()?;
    Ok(Imported { text, notes, warnings })
}

fn build<'a>(inputs: &[Input], options: &'a Options) -> Import<'a> {
    let of = |format| inputs.iter().filter(move |input| input.format == format);
    let mut import = Import {
        writer: ConfigWriter::default(),
        report: Report::default(),
        vips: Vips::new(options),
    };

    keepalived::import(of(Format::Keepalived), options.name.as_deref(), &mut import);
    for extra in
        [Format::InstallConfig, Format::RoutedLb].into_iter().flat_map(|kind| of(kind).skip(1))
    {
        let message = "this is the second file of its kind, and would describe another balancer";
        import.report.error(&extra.place, message, "import each on its own");
    }
    let cluster = of(Format::InstallConfig).next();
    let cluster = cluster.and_then(|input| install_config::read(input, &mut import));
    // A damaged file may be the one that had the VIPs, and asking for them would mislead.
    import.vips.may_ask = import.report.errors.is_empty();
    if let Some(input) = of(Format::RoutedLb).next() {
        routed_lb::import(input, options.name.as_deref(), &mut import);
    }
    haproxy::import(of(Format::Haproxy), &mut import);
    match cluster {
        Some(cluster) if of(Format::Haproxy).chain(of(Format::RoutedLb)).next().is_none() => {
            cluster.start(&mut import);
        }
        Some(cluster) => cluster.complete(&mut import),
        None => {}
    }
    let first = inputs.first().map(|input| input.place.clone()).unwrap_or_default();
    import.choose_interfaces(&first, &options.interfaces);
    import.vips.finish(&first, &mut import.report);
    let (config, report) = (&import.writer.config, &mut import.report);
    let said = !report.errors.is_empty() || report.notes.iter().any(|note| note.left_out);
    if config.services.is_empty() && config.vrrp.is_empty() && !said {
        let help = "give every file of the balancer, and check that each is whole";
        report.error(&first, "there is no service and no VRRP group to import", help);
    }
    import
}

impl Import<'_> {
    fn choose_interfaces(&mut self, place: &Place, given: &[String]) {
        let config = &mut self.writer.config;
        let on_one = config.vrrp.windows(2).all(|pair| pair[0].interface == pair[1].interface);
        for group in config.vrrp.iter_mut().filter(|group| !given.contains(&group.interface)) {
            if let Some(first) = given.first().filter(|_| on_one || group.interface.is_empty()) {
                let text =
                    format!("VRRP group {} runs on {first}, as `--interface` says", group.id);
                self.report.note(place, text);
                group.interface.clone_from(first);
            }
        }
        let mut seen = HashSet::new();
        let named = given.iter().chain(config.vrrp.iter().map(|group| &group.interface));
        config.interfaces = named.filter(|name| seen.insert(*name)).cloned().collect();
        let needed = !config.services.is_empty() || self.vips.is_asking();
        let lacking =
            needed && config.interfaces.is_empty() || config.interfaces.contains(&String::new());
        if lacking && self.vips.may_ask && self.report.errors.is_empty() {
            let help = "add `--interface NAME`, as `ip link` shows it on the balancer";
            self.report.error(
                place,
                "the files do not say which interface traffic arrives on",
                help,
            );
        }
    }

    /// Adds the service under a name of its own, which it returns, or says why it cannot work.
    fn add_service(&mut self, place: &Place, mut service: Service) -> Option<String> {
        let services = &self.writer.config.services;
        if services.len() >= MAX_SERVICES {
            let message = format!("there are more than the limit of {MAX_SERVICES} services");
            let file = Place { line: None, ..place.clone() };
            self.report.error(&file, message, "split them between balancers");
            return None;
        }
        let fault = clash(&service, services)
            .or_else(|| crosses_families(&service))
            .or_else(|| writer::fault(|config| config.services.push(service.clone())));
        if let Some(fault) = fault {
            self.report.leave_out(place, format!("port {}: {fault}", service.ports));
            return None;
        }
        service.name =
            unique(&service.name, |name| services.iter().any(|other| other.name == name));
        self.writer.comment_on(&service.name, "name", format!("From {place}."));
        let name = service.name.clone();
        self.writer.config.services.push(service);
        Some(name)
    }
}

fn clash(service: &Service, others: &[Service]) -> Option<String> {
    let overlaps = |other: &&Service| {
        other.ports.first <= service.ports.last
            && service.ports.first <= other.ports.last
            && other.vips.iter().any(|vip| service.vips.contains(vip))
    };
    others.iter().find(overlaps).map(|other| {
        format!("service \"{}\" has port {} on the same VIP already", other.name, other.ports)
    })
}

fn crosses_families(service: &Service) -> Option<String> {
    let serves = |location: &Location| match location {
        Location::Address(address) => {
            service.vips.iter().any(|vip| vip.is_ipv4() == address.is_ipv4())
        }
        _ => true,
    };
    let backends = &service.backends;
    (!backends.is_empty() && !backends.iter().any(|backend| serves(&backend.location)))
        .then(|| "`nat` cannot join a VIP of one family to backends of the other".into())
}

/// `wanted`, with a number after it if it is taken.
fn unique(wanted: &str, taken: impl Fn(&str) -> bool) -> String {
    let mut name = wanted.to_owned();
    for number in 2.. {
        if !taken(&name) {
            break;
        }
        name = format!("{wanted}-{number}");
    }
    name
}

/// Other tools allow more in a name than we do.
fn tidy_name(name: &str) -> String {
    let keep = |c| if c == '@' || lb_core::diagnostic::is_unprintable(c) { '_' } else { c };
    let name: String = name.trim().chars().take(MAX_NAME_CHARS - 32).map(keep).collect();
    if name.trim_matches(['.', ' ']).is_empty() { "unnamed".into() } else { name.trim().into() }
}

/// Whether `word` is in a list that is written with spaces between its words.
fn among(word: &str, list: &str) -> bool {
    list.split_ascii_whitespace().any(|known| known == word)
}
