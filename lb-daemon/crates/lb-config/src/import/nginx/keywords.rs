//! What becomes of each directive of nginx's stream modules that no other file here carries over.

use crate::import::among;
use crate::import::report::{Findings, Loss, lost, unknown};
use crate::import::tree::Statement;

/// Outside any block, and about the process.
pub const MAIN: &str = "daemon debug_points env error_log events load_module lock_file \
    master_process pcre_jit pid ssl_engine thread_pool timer_resolution user worker_cpu_affinity \
    worker_priority worker_processes worker_rlimit_core worker_rlimit_nofile \
    worker_shutdown_timeout working_directory";
/// Carried over, or with no effect on traffic of their own.
const SETTLED: &str = "access_log allow deny error_log geo geoip_city geoip_country geoip_org \
    js_import js_path js_set js_var limit_conn_dry_run limit_conn_log_level limit_conn_status \
    limit_conn_zone listen log_format map map_hash_bucket_size map_hash_max_size num_map \
    open_log_file_cache preread_buffer_size preread_timeout proxy_buffer_size \
    proxy_connect_timeout proxy_half_close proxy_next_upstream proxy_next_upstream_timeout \
    proxy_next_upstream_tries proxy_pass proxy_protocol_timeout proxy_responses \
    proxy_socket_keepalive proxy_socket_rcvbuf proxy_socket_sndbuf proxy_timeout resolver_timeout \
    server_names_hash_bucket_size server_names_hash_max_size set set_real_ip_from split_clients \
    ssl_preread status_zone tcp_nodelay variables_hash_bucket_size variables_hash_max_size";

pub fn is_known(keyword: &str) -> bool {
    fate(keyword, "").is_ok()
}

pub fn judge(line: &Statement, found: &mut Findings) {
    match fate(line.keyword(), line.value()) {
        Ok(None) => {}
        Ok(Some((loss, consequence))) => {
            found.add(loss, &line.place, lost(line.keyword(), consequence))
        }
        Err(()) => found.add(Loss::Setting, &line.place, unknown(line.keyword(), "nginx")),
    }
}

/// Fails for a directive that is not known.
fn fate(keyword: &str, value: &str) -> Result<Option<(Loss, &'static str)>, ()> {
    Ok(Some(match (keyword, value) {
        ("proxy_protocol" | "proxy_ssl" | "proxy_bind", "off")
        | ("proxy_protocol", "on")
        | ("proxy_requests", "0") => {
            return Ok(None);
        }
        ("proxy_protocol", _) => (Loss::Port, "only `on` and `off` are known"),
        ("proxy_ssl", _) => (Loss::Port, "Fairlead cannot start TLS to the servers"),
        ("server_name", _) => {
            (Loss::Port, "list the names in a `map` of $ssl_preread_server_name, in a copy")
        }
        ("return" | "pass" | "js_access" | "js_filter" | "js_preread", _) => {
            (Loss::Port, "it needs a proxy that reads the connection")
        }
        ("proxy_bind", _) => {
            (Loss::Setting, "backends see another address, and may refuse it; set `nat_sources`")
        }
        ("proxy_requests", _) => (Loss::Harmless, "a client's datagrams stay on one backend"),
        ("health_check" | "health_check_timeout" | "match", _) => {
            (Loss::Setting, "write the service's `check`")
        }
        ("limit_conn" | "proxy_download_rate" | "proxy_upload_rate", _) => {
            (Loss::Harmless, "no client is limited")
        }
        ("resolver", _) => {
            (Loss::Harmless, "host names are looked up through the host's own resolver")
        }
        // TLS is reported where it is turned on.
        _ if keyword.starts_with("ssl_") || keyword.starts_with("proxy_ssl_") => return Ok(None),
        _ => return if among(keyword, SETTLED) { Ok(None) } else { Err(()) },
    }))
}
