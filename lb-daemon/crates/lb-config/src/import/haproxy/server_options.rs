//! What becomes of the server options that no setting of a service stands for.

use super::header;
use super::keywords::OTHER_SOURCE;
use super::server::Scope;
use crate::import::among;
use crate::import::report::{Loss, lost};
use crate::values::{Problem, quote};

/// Only of use with a setting that is reported, or about HAProxy's own connections.
const HARMLESS_VALUES: &str = "agent-addr agent-inter agent-port agent-send alpn cc \
    check-pool-conn-name ciphersuites client-sigalgs crl-file curves error-limit guid id \
    idle-ping init-state ktls log-bufsize log-proto max-reuse npn on-error pool-conn-name \
    pool-low-conn pool-max-conn pool-purge-delay quic-cc-algo resolve-opts shard \
    sigalgs sni ssl-min-ver ws";
/// Each may have `no-` before it.
pub const HARMLESS_FLAGS: &str = "allow-0rtt check-reuse-pool force-tlsv12 force-tlsv13 \
    non-stick renegotiate sni-auto ssl-reuse sslv3 stick strict-maxconn tfo tls-tickets tlsv10 \
    tlsv11 tlsv13";
pub const OLD_TLS: &str = "checks speak TLS 1.2 and 1.3, so this one only connects";

/// For an option with a value that nothing in a service stands for.
pub fn flaw(word: &str, value: &str) -> Result<Option<(Scope, Loss, String)>, Problem> {
    const HTTP_1: &str = "checks speak HTTP/1.1, so this one only connects";
    let is_modern = |list: &str| {
        ["GCM", "CHACHA", "HIGH", "ALL", "DEFAULT", "PROFILE"].iter().any(|it| list.contains(it))
    };
    let (scope, loss, consequence) = match word {
        "proto" | "redir" | "socks4" | "namespace" | "tcp-md5sig" => {
            let cause = format!("a server's `{word}` needs a proxy that makes its own connections");
            return Ok(Some((Scope::Always, Loss::Port, cause)));
        }
        "check-proto" if value != "h1" => (Scope::Check, Loss::Setting, HTTP_1),
        "check-alpn" if !value.contains("http/1") => (Scope::TlsCheck, Loss::Setting, HTTP_1),
        "ssl-max-ver" if !among(value, "TLSv1.2 TLSv1.3") => {
            (Scope::TlsCheck, Loss::Setting, OLD_TLS)
        }
        "ciphers" if is_modern(value) => {
            (Scope::TlsCheck, Loss::Harmless, "checks offer ECDHE with AES-GCM or ChaCha20")
        }
        "ciphers" => (
            Scope::TlsCheck,
            Loss::Setting,
            "checks offer none of these, so this one only connects",
        ),
        "crt" => (
            Scope::TlsCheck,
            Loss::Setting,
            "checks have no certificate, so this one only connects",
        ),
        "healthcheck" => (Scope::Check, Loss::Setting, "the check only connects"),
        "from" => (Scope::Always, Loss::Port, "write the settings that it inherits out in a copy"),
        "on-marked-up" => {
            (Scope::Always, Loss::Setting, "a backup keeps its connections when the others return")
        }
        "source" | "usesrc" | "interface" => (Scope::Always, Loss::Setting, OTHER_SOURCE),
        "init-addr" if value.contains(['.', ':']) => {
            (Scope::Always, Loss::Harmless, "the server is down until its name resolves")
        }
        "minconn" | "maxqueue" => {
            (Scope::Always, Loss::Harmless, "`maxconn` is fixed, and there is no queue")
        }
        "observe" => (Scope::Always, Loss::Harmless, "only checks mark a server down"),
        "resolve-prefer" | "resolve-net" => {
            (Scope::Always, Loss::Harmless, "every address of the name is a backend")
        }
        "tcp-ut" | "hash-key" => (Scope::Always, Loss::Harmless, "Fairlead has nothing like it"),
        "check-proto" | "check-alpn" | "ssl-max-ver" | "init-addr" => return Ok(None),
        _ if among(word, HARMLESS_VALUES) => return Ok(None),
        _ if word == "proxy-v2-options" || word.starts_with("set-proxy-v2-tlv-fmt(") => {
            let (loss, text) = header::without_fields(word, value);
            return Ok(Some((Scope::HeaderV2, loss, text)));
        }
        _ => {
            let help = "correct it, or remove it in a copy of the file";
            return Err(Problem::new(format!("{} is not a server option", quote(word)), help));
        }
    };
    Ok(Some((scope, loss, lost(word, consequence))))
}
