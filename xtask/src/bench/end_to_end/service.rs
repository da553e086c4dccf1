//! What a contestant serves, as each balancer, nginx and the client must be told.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use lb_tests::{Connection, Host, Process};

const NGINX_WORKERS: usize = 2;
/// Nothing listens here, so a connection that is given to the wrong service fails.
const DEAD_END: u16 = 9;
const OTHER_NAME: &str = "other.lab.test";

#[derive(Clone, Copy)]
pub enum Service {
    Http,
    /// HTTP, behind version 2 of the PROXY header.
    ProxyHeader,
    /// HTTPS, to one of two named services and a default, with room for this many connections.
    Sni {
        connections: usize,
    },
}

impl Service {
    pub(super) fn start_nginx(self, backend: &Host) -> Process {
        let Self::Sni { connections } = self else { return backend.nginx(NGINX_WORKERS) };
        // A worker that is nearly full closes idle connections.
        let workers = connections.div_ceil(Host::NGINX_WORKER_CONNECTIONS * 3 / 4);
        backend.nginx_with_tls(workers.max(NGINX_WORKERS))
    }

    pub(super) fn fairlead_config(self, mode: &str, vip: IpAddr, server: IpAddr) -> String {
        let services = match self {
            Self::Http => vec!["name: web, port: 80".to_owned()],
            Self::ProxyHeader => {
                vec!["name: web, port: 80, backend_port: 8080, send_proxy: v2".to_owned()]
            }
            Self::Sni { .. } => {
                let dead_end =
                    format!("port: 443, backend_port: {DEAD_END}, check: {{type: none}}");
                vec![
                    format!("name: other, server_names: [{OTHER_NAME}], {dead_end}"),
                    format!("name: web, server_names: [{}], port: 443", Host::TLS_NAME),
                    format!("name: rest, {dead_end}"),
                ]
            }
        };
        let line = |keys| {
            format!("  - {{{keys}, vips: [{vip}], forward: {mode}, backends: [{server}]}}\n")
        };
        format!("interface: eth0\nservices:\n{}", services.iter().map(line).collect::<String>())
    }

    pub(super) fn start_haproxy(self, balancer: &Host, vip: IpAddr, server: IpAddr) -> Process {
        let sections = self.haproxy_config(vip, server);
        let Self::Sni { connections } = self else { return balancer.haproxy(&sections) };
        // HAProxy's tables grow with `maxconn`, so it gets little more than it needs.
        balancer.haproxy_with_maxconn(connections + 100, &sections)
    }

    fn haproxy_config(self, vip: IpAddr, server: IpAddr) -> String {
        let listen = format!("listen web\n bind {vip}:80\n option splice-auto\n server b {server}");
        match self {
            Self::Http => format!("{listen}:80"),
            Self::ProxyHeader => format!("{listen}:8080 send-proxy-v2"),
            Self::Sni { .. } => format!(
                "frontend tls
                   bind {vip}:443
                   option splice-auto
                   tcp-request inspect-delay 5s
                   tcp-request content accept if {{ req.ssl_hello_type 1 }}
                   use_backend other if {{ req.ssl_sni -i {OTHER_NAME} }}
                   use_backend web if {{ req.ssl_sni -i {name} }}
                   default_backend rest
                 backend other\n server b {server}:{DEAD_END}
                 backend web\n option splice-auto\n server b {server}:443
                 backend rest\n server b {server}:{DEAD_END}",
                name = Host::TLS_NAME
            ),
        }
    }

    /// Returns the start of a URL for `target`. wrk sends the URL's host as SNI, so that is a name,
    /// which the client is made to resolve.
    pub(super) fn publish(self, client: &Host, target: IpAddr) -> String {
        let Self::Sni { .. } = self else { return format!("http://{target}") };
        client.write("hosts", format!("{target} {}\n", Host::TLS_NAME));
        format!("https://{}", Host::TLS_NAME)
    }

    /// Opens a connection, and gets one answer from nginx.
    pub fn ask(self, client: &Host, target: IpAddr) -> Result<Connection> {
        let mut connection = match self {
            Self::Http | Self::ProxyHeader => client.connect((target, 80))?,
            Self::Sni { .. } => client.connect((target, 443))?.tls()?,
        };
        let answer = connection.ask()?;
        let knows_client = answer.peer == connection.local_addr();
        ensure!(knows_client || !matches!(self, Self::ProxyHeader), "a wrong header: {answer:?}");
        Ok(connection)
    }
}
