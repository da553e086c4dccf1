//! Tells from a script's command and code whether it watches the proxy.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::Files;
use crate::import::{Import, among};

const MAX_SCRIPT_BYTES: usize = 64 << 10;
const MAX_SCRIPTS: usize = 8;
const PROXIES: [&str; 2] = ["haproxy", "nginx"];
/// They run the program that follows their options.
const LAUNCHERS: &str = "ash bash dash env exec if nice perl python python3 sh sudo then timeout";
/// Their command line shows all that they do.
const TOOLS: &str = "[ [[ arping awk cat curl dig echo exit false fi fping fuser grep ip kill \
    killall lsof nc ncat netstat pgrep pidof ping ping6 pkill ps service sleep socat ss systemctl \
    test true wc wget";
const SOCKET_LISTERS: &str = "fuser lsof netstat ss";
const OWN_NAMES: &str = "localhost 127.0.0.1 0.0.0.0 hostname";

/// What a script has to do with a proxy.
pub enum Concern {
    Nothing,
    Replaced(&'static str),
    /// A port is left to it.
    Kept(&'static str),
    /// Services take its place, and without its file there is no telling whether it has others.
    Unknown(&'static str),
}

/// A command line, with the code of the scripts that it runs.
pub struct Source {
    pub text: String,
    /// A program whose code is not in `text`.
    pub unread: Option<String>,
}

impl Source {
    pub fn read(command: &[String], files: Files) -> Self {
        let line = command.join(" ");
        let mut source = Self { text: line.clone(), unread: None };
        let line = line.replace(">&", ">");
        let mut programs: Vec<_> = line.split([';', '&', '|']).filter_map(own_program).collect();
        // Its path may have a space in it.
        if let Some(first) = command.first().filter(|it| it.starts_with('/') && it.contains(' ')) {
            programs = vec![first];
        }
        for (index, path) in programs.into_iter().enumerate() {
            let may_read = files == Files::Read && index < MAX_SCRIPTS;
            match may_read.then(|| code(Path::new(path))).flatten() {
                Some(code) => source.text += &format!("\n{code}"),
                None => source.unread = Some(path.into()),
            }
        }
        source
    }
}

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or_default()
}

/// The program of one command, unless it is a standard tool.
fn own_program(command: &str) -> Option<&str> {
    let is_program = |word: &&str| {
        !word.starts_with(|c: char| "-!<>".contains(c) || c.is_ascii_digit())
            && !word.contains('=')
            && !word.starts_with("/dev/")
            && !among(base_name(word), LAUNCHERS)
    };
    command.split_whitespace().find(is_program).filter(|word| !among(base_name(word), TOOLS))
}

/// Without its comments, which come in any encoding.
fn code(path: &Path) -> Option<String> {
    (path.is_absolute() && path.is_file()).then_some(())?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(MAX_SCRIPT_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
    (bytes.len() <= MAX_SCRIPT_BYTES && !bytes.contains(&0)).then_some(())?;
    let text = String::from_utf8_lossy(&bytes);
    Some(text.lines().filter(|it| !it.trim_start().starts_with('#')).collect::<Vec<_>>().join("\n"))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').filter(|word| !word.is_empty())
}

/// Many scripts fail over this way, and exit with 0.
pub fn stops_keepalived(text: &str) -> bool {
    text.lines().any(|line| {
        let line = line.replace("keepalived/", "");
        words(&line).any(|word| among(word, "keepalived keepalived.service keepalived.pid"))
            && words(&line).any(|word| among(word, "kill killall pkill stop"))
    })
}

/// Whether it also looks at a link, a route or another host.
pub fn tests_network(text: &str) -> bool {
    let is_tool = |word: &str| {
        let program = if word.starts_with('/') { base_name(word) } else { word };
        among(program, "arping ethtool fping ping ping6")
    };
    text.contains("/sys/class/net")
        || text.split(|c: char| c.is_whitespace() || "(;|&`".contains(c)).any(is_tool)
        || ["ip link", "ip route"].iter().any(|command| text.contains(command))
}

/// The ports that it may test on this host.
fn local_ports(text: &str) -> Vec<u16> {
    let is_local = words(text).any(|word| among(word, OWN_NAMES) || among(word, SOCKET_LISTERS))
        || ["[::1]", " ::1", "/::1"].iter().any(|host| text.contains(host));
    // Smaller numbers are counts and seconds.
    let numbers = words(text).filter_map(|word| word.parse().ok()).filter(|port| *port > 20);
    let urls = text.split([' ', '\t', '\n', '"', '\'']).filter_map(|word| {
        let (scheme, rest) = word.split_once("://").unwrap_or(("", word));
        let is_own = among(rest.split('/').next()?, "localhost 127.0.0.1 [::1]");
        let is_http = scheme == "http" || scheme.is_empty() && rest.contains('/');
        (is_own && (is_http || scheme == "https")).then_some(if is_http { 80 } else { 443 })
    });
    if is_local { numbers.take(64).chain(urls.take(64)).collect() } else { Vec::new() }
}

impl Import<'_> {
    pub(super) fn concern(&self, text: &str) -> Concern {
        let text = text.to_lowercase();
        let was_bound = |port: u16| self.proxy_ports.iter().any(|it| it.contains(port));
        let probes = local_ports(&text).into_iter().any(was_bound);
        let about = self.proxies.iter().filter(|(name, _)| probes || text.contains(name));
        let named = PROXIES.into_iter().find(|name| text.contains(name));
        match (about.max_by_key(|(_, is_kept)| *is_kept), named) {
            (Some((name, true)), _) => Concern::Kept(name),
            (Some((name, false)), _) => Concern::Replaced(name),
            (None, Some(name)) if self.starts_cluster => Concern::Unknown(name),
            (None, None) if probes => Concern::Unknown("the old proxy"),
            // Without its file, every port is left to it.
            (None, Some(name)) => Concern::Kept(name),
            (None, None) => Concern::Nothing,
        }
    }
}
