//! What becomes of each HAProxy directive that no other file here carries over.

use super::syntax::Line;
use crate::import::among;
use crate::values::quote;

pub const WITHOUT_VALUE: &str = "enabled disabled transparent redispatch default-server stats";

/// Read by the other files of this module.
const CARRIED: &str = "acl balance bind block clitimeout contimeout cookie default-server \
    default_backend disabled dispatch enabled http-check log mode monitor monitor-uri server \
    server-template srvtimeout stats stick tcp-check use_backend";
/// With no effect on traffic, or none of their own.
const HARMLESS: &str = "backlog bind-process clitcpka-cnt clitcpka-idle clitcpka-intvl declare \
    default description error-log-format external-check force-persist fullconn grace guid id \
    ignore-persist load-server-state-from-file log-steps log-tag no redisp redispatch \
    server-state-file-name srvtcpka-cnt srvtcpka-idle srvtcpka-intvl stick-table";
const HTTP_ONLY: &str = "capture compression errorfile errorfiles errorloc errorloc302 errorloc303 \
    http-after-response http-error http-response http-reuse http-send-name-header \
    max-keep-alive-queue reqadd reqdel reqidel rspadd rspdel rspidel rsprep rspirep \
    unique-id-format unique-id-header";
const HTTP_ROUTING: &str = "appsession redirect reqallow reqiallow reqdeny reqideny reqpass \
    reqipass reqrep reqirep reqsetbe reqisetbe reqtarpit reqitarpit rspdeny rspideny use-fcgi-app";
const JUDGED_BELOW: &str = "email-alert filter hash-balance-factor hash-preserve-affinity \
    hash-type http-request log-format log-format-sd maxconn monitor-net option persist \
    quic-initial rate-limit retries retry-on source ssl-f-use tcp-request tcp-response timeout \
    transparent use-server";

const CARRIED_OPTIONS: &str = "allbackups httpchk httplog httpslog tcplog ssl-hello-chk tcp-check \
    external-check ldap-check mysql-check pgsql-check redis-check smtpchk spop-check redispatch";
const HARMLESS_OPTIONS: &str = "abortonclose contstats dontlog-normal dontlognull \
    idle-close-on-response independent-streams log-health-checks log-separate-errors logasap \
    nolinger socket-stats splice-auto splice-request splice-response tcp-smart-accept \
    tcp-smart-connect";
const HTTP_OPTIONS: &str = "accept-invalid-http-request accept-invalid-http-response checkcache \
    disable-h2-upgrade forceclose h1-case-adjust-bogus-client h1-case-adjust-bogus-server \
    http-buffer-request http-ignore-probes http-keep-alive http-no-delay http-pretend-keepalive \
    http-restrict-req-hdr-names http-server-close http-tunnel http-use-htx http-use-proxy-header \
    httpclose prefer-last-server";

/// About the process, or about TLS, which is reported where it is used.
const HARMLESS_GLOBALS: &str = "busy-polling ca-base chroot cluster-secret cpu-map cpu-policy \
    crt-base daemon debug default-path description expose-experimental-directives external-check \
    gid group hard-stop-after insecure-fork-wanted localpeer log-send-hostname log-tag \
    master-worker nbproc nbthread node pidfile presetenv quiet server-state-base \
    server-state-file setenv spread-checks thread-groups uid ulimit-n user zero-warning";

pub fn all() -> impl Iterator<Item = &'static str> {
    let lists = [CARRIED, HARMLESS, HTTP_ONLY, HTTP_ROUTING, JUDGED_BELOW];
    lists.into_iter().flat_map(str::split_ascii_whitespace)
}

pub enum Fate {
    /// Carried over, or of no consequence.
    Settled,
    /// The service works, differently.
    Lost(String),
    /// The service would not work.
    Breaks(String),
}

pub fn lost(what: &str, consequence: &str) -> String {
    format!("`{what}` is not carried over: {consequence}")
}

pub fn fate(line: &Line, speaks_http: bool) -> Fate {
    let parts = line.parts();
    let keyword = parts[0];
    let both = parts[..parts.len().min(2)].join(" ");
    let lost = |what: &str, consequence| Fate::Lost(lost(what, consequence));
    let in_http = |fate| if speaks_http { fate } else { Fate::Settled };
    let untouched = "requests and answers pass unchanged";
    match parts.as_slice() {
        ["option", "forwardfor" | "forwarded" | "originalto", ..] => in_http(lost(
            &both,
            "no header is added; backends see the client's address only with `forward: dsr`, `ipip` or `gue`",
        )),
        ["option", "transparent", ..] | ["transparent", ..] => {
            Fate::Breaks("`transparent` has no fixed backends to forward to".into())
        }
        ["option", "http_proxy", ..] => Fate::Breaks("`option http_proxy` routes by URL".into()),
        ["option", "tcpka" | "clitcpka" | "srvtcpka", ..] => {
            lost(&both, "Fairlead sends no keep-alives, and passes on those of both ends")
        }
        ["option", name, ..] if among(name, HTTP_OPTIONS) => in_http(lost(&both, untouched)),
        ["option", name, ..] if among(name, CARRIED_OPTIONS) || among(name, HARMLESS_OPTIONS) => {
            Fate::Settled
        }
        ["option", ..] => lost(&both, "Fairlead has nothing like it"),
        ["timeout", "client" | "server" | "tunnel" | "check" | "connect", ..] => Fate::Settled,
        ["timeout", "queue", ..] => {
            lost(&both, "there is no queue; at `maxconn` a client's own retries wait")
        }
        ["timeout", "client-fin" | "server-fin", ..] => {
            lost(&both, "a half-closed connection lasts until `idle_timeout`")
        }
        ["timeout", ..] => in_http(lost(&both, "only `idle_timeout` ends a slow request")),
        ["maxconn", ..] => {
            lost(keyword, "only `max_flows` and each backend's `maxconn` limit connections")
        }
        ["retries", "3"] => Fate::Settled,
        ["retries" | "retry-on", ..] => {
            lost(keyword, "a refused connection is tried 3 more times, on other backends")
        }
        ["hash-type" | "hash-balance-factor" | "hash-preserve-affinity", ..] => {
            lost(keyword, "hashing is by Maglev, so clients move once, at the switch")
        }
        ["source", ..] => lost(
            keyword,
            "backends see `nat_sources`, the VIP or this host; `forward: dsr` keeps the client's address",
        ),
        ["log-format" | "log-format-sd", ..] => lost(keyword, "the connection log has one format"),
        ["load-server-state-from-file", "global" | "local"] => lost(
            keyword,
            "repeat any drain or weight that was set at run time with `fairlead backend`",
        ),
        ["email-alert", ..] => lost(keyword, "no mail is sent; alert on /metrics"),
        ["rate-limit", ..] => lost(keyword, "the rate of connections is not limited"),
        ["monitor-net", ..] => lost(keyword, "these clients are balanced like any other"),
        ["filter" | "tcp-response", ..] => lost(keyword, "payloads pass unread"),
        ["use-server" | "persist", ..] => {
            Fate::Breaks(format!("`{keyword}` picks a server by what a connection carries"))
        }
        ["tcp-request", "inspect-delay", ..] => Fate::Settled,
        ["tcp-request", _, action, ..] => rule(keyword, action),
        ["http-request", action, ..] => in_http(rule(keyword, action)),
        _ if among(keyword, HTTP_ONLY) => in_http(lost(keyword, untouched)),
        _ if among(keyword, HTTP_ROUTING) => in_http(Fate::Breaks(format!(
            "`{keyword}` acts on HTTP requests, which Fairlead does not read"
        ))),
        _ => Fate::Settled,
    }
}

fn rule(keyword: &str, action: &str) -> Fate {
    let action = action.split('(').next().unwrap_or_default();
    let redirects = "auth expect-netscaler-cip expect-proxy redirect replace-path replace-pathq \
        replace-uri return set-dst set-dst-port set-method set-path set-pathq set-query set-uri \
        switch-mode use-service";
    if among(action, "accept allow deny reject silent-drop tarpit") {
        Fate::Settled
    } else if among(action, redirects) || action.starts_with("lua.") {
        Fate::Breaks(format!("`{keyword} {action}` needs a proxy that reads the connection"))
    } else {
        Fate::Lost(lost(&format!("{keyword} {action}"), "traffic passes unread and unchanged"))
    }
}

pub fn global(line: &Line) -> Option<String> {
    match line.parts().as_slice() {
        ["log", ..] => Some(lost("log", "Fairlead logs to standard error or the journal")),
        ["stats", "socket", ..] => Some(lost(
            "stats socket",
            "scripts must use `fairlead status`, `fairlead backend` or the API",
        )),
        ["stats", ..] => None,
        ["maxconn", ..] => Some(lost("maxconn", "only `max_flows` limits connections")),
        [word, ..] if word.starts_with("tune.") || word.starts_with("ssl-") => None,
        [word, ..] if !among(word, HARMLESS_GLOBALS) => {
            Some(format!("{} is not carried over: Fairlead has nothing like it", quote(word)))
        }
        _ => None,
    }
}
