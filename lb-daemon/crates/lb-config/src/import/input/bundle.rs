//! Files that hold other files: a ConfigMap, and what `nginx -T` prints.

use super::format::{DUMP_HEADING, template_mark};
use super::{Format, Input, Origin};
use crate::import::cluster;
use crate::import::document::Item;
use crate::import::report::Report;
use crate::yaml;
use lb_core::limits::{MAX_FILE_BYTES, MAX_IMPORT_FILES};

/// The inputs, with each bundle replaced by the files in it.
pub fn unpack(inputs: &[Input], report: &mut Report) -> Vec<Input> {
    let mut files = Vec::new();
    for input in inputs {
        match input.format {
            Format::Kubernetes => files.extend(config_maps(input, report)),
            Format::NginxDump => files.extend(nginx_dump(input)),
            _ => files.push(input.clone()),
        }
        if files.len() > MAX_IMPORT_FILES {
            report.give_up(&input.place, MAX_IMPORT_FILES, "files");
            return Vec::new();
        }
    }
    // The YAML formats refuse a template only in a value that is read.
    files.retain(|file| {
        matches!(file.format, Format::RoutedLb | Format::InstallConfig)
            || matches!(file.format, Format::ClusterObjects | Format::MetallbConfig)
            || file.format == Format::Unknown && file.origin != Origin::Named
            || file.is_rendered(report)
    });
    files
}

impl Input {
    pub(super) fn is_rendered(&self, report: &mut Report) -> bool {
        let found = self.lines().find_map(|(place, line)| Some((place, template_mark(line)?)));
        let Some((place, mark)) = found else { return true };
        let message = format!("this is a template that was never rendered: the line has `{mark}`");
        report.error(&place, message, "give the file as it is installed on the balancer");
        false
    }
}

fn config_maps(input: &Input, report: &mut Report) -> Vec<Input> {
    let parsed = yaml::parse_all(&input.text, &input.place.file);
    let Ok(documents) = parsed.map_err(|error| report.errors.push(error)) else {
        return Vec::new();
    };
    let (mut files, mut bytes, mut has_objects) = (Vec::new(), 0, false);
    for document in &documents {
        for object in Item::root(input, document).objects() {
            has_objects |= cluster::is_read(&object);
            let is_setting = cluster::takes_key(&object);
            for entry in object.data().iter().filter(|entry| !is_setting(entry.key)) {
                let Some(text) = entry.text() else { continue };
                bytes += text.len();
                if files.len() > MAX_IMPORT_FILES || bytes > MAX_FILE_BYTES {
                    report.give_up(&input.place, MAX_IMPORT_FILES, "files, or 16 MiB in them");
                    return Vec::new();
                }
                let name = format!("{}[{:.253}]", input.place.file, entry.key);
                let (path, origin) = (format!("{:.253}", entry.key).into(), Origin::ConfigMap);
                files.push(Input { path, origin, ..Input::of_text(&name, text) });
            }
        }
    }
    if has_objects {
        files.push(Input { format: Format::ClusterObjects, ..input.clone() });
    } else if files.iter().all(|file| file.format.problem().is_some()) {
        let message = "no key under `data` holds a file of a kind that Fairlead knows";
        let help = "give the ConfigMap that has the whole file, and decode a Secret's base64 first";
        report.error(&input.place, message, help);
    }
    files
}

/// The first file is the main one. Each keeps the line numbers that it has in the dump.
fn nginx_dump(input: &Input) -> Vec<Input> {
    let mut parts: Vec<(&str, usize, String)> = Vec::new();
    for (index, line) in input.text.lines().enumerate() {
        let heading =
            line.strip_prefix(DUMP_HEADING).and_then(|it| it.trim_end().strip_suffix(':'));
        let is_full = parts.len() > MAX_IMPORT_FILES;
        match (heading, parts.last_mut()) {
            (Some(_), _) if is_full => break,
            (Some(path), _) => parts.push((path, index + 1, String::new())),
            // nginx's own messages, where standard error was saved too.
            (None, Some((.., text))) if line.starts_with("nginx: ") => text.push('\n'),
            (None, Some((.., text))) => text.extend([line, "\n"]),
            (None, None) => {}
        }
    }
    let file = |(index, (path, lines_above, text)): (usize, (&str, usize, String))| Input {
        place: input.place.clone(),
        format: if index == 0 { Format::Nginx } else { Format::Unknown },
        text: text.into(),
        path: path.into(),
        origin: Origin::NginxDump,
        lines_above,
    };
    parts.into_iter().enumerate().map(file).collect()
}
