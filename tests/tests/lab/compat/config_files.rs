//! Files that a release read mean the same today. They are only checked, and never run.

use std::fs;
use std::path::Path;
use std::process::Command;

use lb_tests::{Outcome, Release, binary, releases};
use serde_json::Value;
use tempfile::TempDir;

use super::encodings;
use super::schema::differences;

/// Gives files to a release and to the current build, and collects the differences.
pub struct Comparison<'a> {
    release: &'a Release,
    pub dir: TempDir,
    failures: Vec<String>,
}

impl<'a> Comparison<'a> {
    pub fn new(release: &'a Release) -> Self {
        Self { release, dir: tempfile::tempdir().unwrap(), failures: Vec::new() }
    }

    fn run(&self, program: &Path, arguments: &str, file: &[u8]) -> Outcome {
        fs::write(self.dir.path().join("input"), file).unwrap();
        Outcome::of(Command::new(program).current_dir(&self.dir).args(arguments.split_whitespace()))
    }

    fn meaning(&self, program: &Path, file: &[u8]) -> Result<Value, String> {
        let outcome = self.run(program, "check --json -c input", file);
        if !outcome.succeeded() {
            return Err(outcome.stderr);
        }
        Ok(serde_json::from_str(&outcome.stdout).unwrap())
    }

    /// Fails with the release's error if the release does not read its file.
    fn compare_pair(&mut self, name: &str, released: &[u8], current: &[u8]) -> Result<(), String> {
        let is_same_file = released == current;
        let released = self.meaning(&self.release.binary, released)?;
        let found = match self.meaning(&binary(), current) {
            Ok(current) if is_same_file => differences("", &released, &current),
            Ok(current) => differences("", &released, &without_new_proxies(current, &released)),
            Err(error) => vec![error],
        };
        self.failures.extend(found.iter().map(|difference| format!("{name}: {difference}")));
        Ok(())
    }

    /// Fails with the release's error if the release does not read the file.
    pub fn compare(&mut self, name: &str, file: impl AsRef<[u8]>) -> Result<(), String> {
        self.compare_pair(name, file.as_ref(), file.as_ref())
    }

    /// For a command that prints a configuration, and may read the file `input`.
    fn compare_output(&mut self, name: &str, arguments: &str, input: &[u8]) -> Result<(), String> {
        let [released, current] =
            [&self.release.binary, &binary()].map(|program| self.run(program, arguments, input));
        self.compare(name, &released.stdout).map_err(|error| error + &released.stderr)?;
        if released.succeeded() && !current.succeeded() {
            self.failures.push(format!("{name}: {}", current.stderr));
        }
        self.compare_pair(name, released.stdout.as_bytes(), current.stdout.as_bytes())
    }

    #[track_caller]
    pub fn assert_same(self) {
        assert!(self.failures.is_empty(), "{}", self.failures.join("\n"));
    }
}

/// An import now carries over, by `forward: proxy`, some ports that a release left out.
fn without_new_proxies(mut current: Value, released: &Value) -> Value {
    let earlier = released["services"].as_array().unwrap();
    current["services"].as_array_mut().unwrap().retain(|service| {
        service["forward"] != "proxy" || earlier.iter().any(|it| it["name"] == service["name"])
    });
    current
}

#[test]
fn examples_of_the_release_mean_the_same() {
    for release in releases() {
        let mut comparison = Comparison::new(&release);
        for path in release.files("packaging/examples", &["yaml"]) {
            comparison.compare(&path.display().to_string(), release.read(&path)).unwrap();
        }
        // Many of these are fragments, or not configurations at all.
        let mut others = Vec::new();
        for path in release.files("lb-daemon", &["yaml"]) {
            others.push((path.display().to_string(), release.read(&path)));
        }
        for path in release.files("docs", &["md"]).into_iter().chain(["README.md".into()]) {
            for block in release.read(&path).split("```yaml\n").skip(1) {
                let block = block.split("```").next().unwrap();
                others.push((format!("{}:\n{block}", path.display()), block.to_owned()));
            }
        }
        let read = others.iter().filter(|(name, text)| comparison.compare(name, text).is_ok());
        assert!(read.count() >= 5, "the release's own examples were not found");
        comparison.assert_same();
    }
}

const PLAIN: &str = "# Größe ✓ 🛟
interface: eth0
services:
  - name: äpi-🛟
    vips: [198.18.0.100]
    port: 6443
    backends: [198.18.0.11, 198.18.0.12]
";

#[test]
fn every_encoding_and_line_ending_is_still_read() {
    for release in releases() {
        let mut comparison = Comparison::new(&release);
        for (name, bytes) in encodings(PLAIN) {
            comparison.compare(&name, bytes).unwrap();
        }
        for (name, bytes) in encodings("\n sixteen characters \n") {
            fs::write(comparison.dir.path().join("key"), bytes).unwrap();
            let file = format!("{PLAIN}sync: {{peers: 198.18.0.3, key_file: key}}");
            comparison.compare(&format!("a key in {name}"), file).unwrap();
        }
        comparison.assert_same();
    }
}

#[test]
fn every_spelling_of_a_value_is_still_read() {
    let service_keys = [
        "forward: NAT\n    balance: RoundRobin\n    protocol: Tcp",
        "all_backups: Yes\n    log_connections: off",
        "idle_timeout: 3H 60 min\n    slowstart: 1.5s",
        "idle_timeout: 1d\n    slowstart: 1m30s\n    check: {interval: 500 ms}",
        "check:\n    slowstart: ''\n    exclude: ~\nvrrp:\nbgp:\nsync:\nhttp:\ndefaults:\ndns:",
        "weight: '7'\n    maxconn: \"9\"\n    allow: 198.18.0.7",
        "check: {type: HTTP, expect_status: '200', expect_body: 1.10, path: '/a%20b?c=d'}",
        "maxconn: none\n    slowstart: off\ndefaults: {maxconn: 5, slowstart: 9s, check: {rise: 1}}",
        "allow: [0.0.0.0/0, '::/0']\ndefaults: {allow: 198.18.0.0/24}",
        "weight: 1\nhttp: off",
        "weight: 1\nhttp: {listen: off, token: 0123}",
        "weight: 1\nvrrp: {id: 1, vips: 198.18.0.100/24, notify: /bin/true}",
        "weight: 1\nbgp: {asn: 64512, graceful_restart: off, neighbors: {address: 198.18.0.1}}",
    ];
    let mut files: Vec<_> = service_keys.map(|keys| format!("{PLAIN}    {keys}\n")).into();
    files.extend(
        ["0x10", "1.10", "1e3", "0123", "True", "+1"].map(|it| PLAIN.replace("äpi-🛟", it)),
    );
    files.extend([
        format!("%YAML 1.1\n---\n{PLAIN}...\n---\n# nothing\n"),
        format!("\u{feff}\u{feff}{PLAIN}"),
        PLAIN.replace("[198.18.0.100]", "198.18.0.100/32"),
        PLAIN.replace("198.18.0.11", "Master-1.Lab.Test."),
        PLAIN.replace("6443", "6443-6443"),
        PLAIN
            .replace("    port: 6443", "    <<: [*a, *b]")
            .replace("services:", "x-a: &a {port: 6443}\nx-b: &b {port: 1, name: b}\nservices:"),
    ]);
    for release in releases() {
        let mut comparison = Comparison::new(&release);
        let refused: Vec<_> =
            files.iter().filter_map(|file| comparison.compare(file, file).err()).collect();
        assert!(refused.is_empty(), "the release does not read these: {refused:#?}");
        comparison.assert_same();
    }
}

#[test]
fn init_and_import_give_what_they_gave() {
    let nodes = "--interface eth0 --vip 198.18.0.100 --master 198.18.0.11 --worker 198.18.0.21";
    let commands = [
        format!("init kubeadm {nodes} --port 8443 --bgp-asn 64512 --bgp-neighbor 198.18.0.1"),
        format!(
            "init openshift {nodes} --ingress-vip 198.18.0.101 --ingress-forward dsr \
             --bootstrap 198.18.0.10 --vrrp-id 51 --vrrp-peer 198.18.0.3 --domain ocp.lab.test"
        ),
    ];
    for release in releases() {
        let mut comparison = Comparison::new(&release);
        for command in &commands {
            comparison.compare_output(command, command, b"").unwrap();
        }
        let mut imported = 0;
        for path in release.files("lb-daemon", &["cfg", "conf", "yml", "yaml"]) {
            // These releases exited 0 on a script that they could not read, and dropped the watcher
            // of a HAProxy that was staying. Both results were wrong.
            let text = release.read(&path).replace("/usr/local/bin/uplink-ok", "/bin/ping");
            let text = text.replace("        chk_haproxy\n", "");
            for (form, bytes) in encodings(&text).into_iter().take(6) {
                let name = format!("{} in {form}", path.display());
                let commands = ["", "--vip 198.18.0.100"]
                    .map(|vip| format!("import input --interface eth0 {vip}"));
                let mut attempts = commands.iter();
                imported += u32::from(
                    attempts
                        .any(|command| comparison.compare_output(&name, command, &bytes).is_ok()),
                );
            }
        }
        assert!(imported >= 4 * 6, "only {imported} of the release's fixtures were imported");
        comparison.assert_same();
    }
}
