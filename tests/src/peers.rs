//! Other people's servers, as backends and as rivals.

use std::fs;
use std::io::{Write, read_to_string};
use std::os::unix::net::UnixStream;

use rcgen::{CertificateParams, DnType, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256};

use crate::host::Host;
use crate::process::Process;
use crate::tls::{SERVER_NAME, TLS};
use crate::wait::wait_until;

impl Host {
    /// The name in the certificate of [`Self::nginx_with_tls`], which [`crate::Connection::tls`] sends.
    pub const TLS_NAME: &str = SERVER_NAME;
    /// The most connections that one of nginx's workers holds.
    pub const NGINX_WORKER_CONNECTIONS: usize = 16_000;

    /// Runs HAProxy in TCP mode. `sections` follow its `global` and `defaults`.
    #[track_caller]
    pub fn haproxy(&self, sections: &str) -> Process {
        self.haproxy_with_maxconn(4000, sections)
    }

    /// Like [`Self::haproxy`], which ignores a global `maxconn` in `sections`.
    #[track_caller]
    pub fn haproxy_with_maxconn(&self, maxconn: usize, sections: &str) -> Process {
        let socket = self.dir().join("haproxy.sock");
        let config = format!(
            "global\n  maxconn {maxconn}\n  stats socket {} level admin\n\
             defaults\n  mode tcp\n  timeout connect 5s\n  timeout client 1h\n  timeout server 1h\n\
             {sections}\n",
            socket.display()
        );
        let file = self.write("haproxy.cfg", config);
        let mut process = self.spawn(self.command("haproxy").args(["-db", "-f"]).arg(file));
        wait_until("HAProxy answers", || {
            assert!(process.is_running(), "HAProxy exited");
            !self.ask_haproxy("show info").is_empty()
        });
        process
    }

    /// Sends a command to HAProxy's socket. The answer is empty if it is not there.
    pub fn ask_haproxy(&self, command: &str) -> String {
        let ask = || {
            let mut socket = UnixStream::connect(self.dir().join("haproxy.sock"))?;
            socket.write_all(format!("{command}\n").as_bytes())?;
            read_to_string(socket)
        };
        ask().unwrap_or_default()
    }

    /// Runs nginx on port 80 of every address. `/bulk` is a megabyte, and any other path gives an
    /// [`crate::Answer`] over IPv4. Port 8080 takes the PROXY header, and answers in both families.
    #[track_caller]
    pub fn nginx(&self, workers: usize) -> Process {
        self.nginx_with(workers, "")
    }

    /// Like [`Self::nginx`], with the cheapest TLS on port 443: version 1.2 resumes a session with no
    /// key exchange, and tickets need no cache that the workers share.
    #[track_caller]
    pub fn nginx_with_tls(&self, workers: usize) -> Process {
        let (pem, key_pem) = cheap_certificate().expect("make a certificate");
        let directives = format!(
            "listen 443 ssl reuseport backlog=4096;
             ssl_certificate {}; ssl_certificate_key {};
             ssl_protocols TLSv1.2; ssl_ciphers ECDHE-ECDSA-AES128-GCM-SHA256;
             ssl_ecdh_curve X25519:prime256v1; ssl_session_tickets on;",
            self.write("nginx.pem", pem).display(),
            self.write("nginx.key", key_pem).display()
        );
        self.nginx_with(workers, &directives)
    }

    /// `directives` go in the server of port 80.
    #[track_caller]
    fn nginx_with(&self, workers: usize, directives: &str) -> Process {
        let dir = self.dir().display();
        fs::write(self.dir().join("bulk"), vec![0; 1 << 20]).expect("write a file to serve");
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {dir}/nginx-temp;"))
            .concat();
        let config = format!(
            "daemon off; user root; pid {dir}/nginx.pid; error_log stderr;
             worker_processes {workers};
             events {{ worker_connections {connections}; }}
             http {{
               {temporary}
               access_log off; sendfile on; keepalive_requests 100000000; keepalive_timeout 1h;
               server {{
                 listen 80 reuseport backlog=4096;
                 {directives}
                 location = /bulk {{ root {dir}; }}
                 location / {{ return 200 '{name} $remote_addr:$remote_port $server_addr:$server_port'; }}
               }}
               map $proxy_protocol_addr $ends {{
                 ~: '[$proxy_protocol_addr]:$proxy_protocol_port [$proxy_protocol_server_addr]';
                 default '$proxy_protocol_addr:$proxy_protocol_port $proxy_protocol_server_addr';
               }}
               server {{
                 listen [::]:8080 ipv6only=off proxy_protocol reuseport backlog=4096;
                 location = /bulk {{ root {dir}; }}
                 location / {{ return 200 '{name} $ends:$proxy_protocol_server_port'; }}
               }}
             }}",
            name = self.name(),
            connections = Self::NGINX_WORKER_CONNECTIONS
        );
        let file = self.write("nginx.conf", config);
        let mut process = self.spawn(self.command("nginx").args(["-e", "stderr", "-c"]).arg(file));
        wait_until("nginx answers", || {
            assert!(process.is_running(), "nginx exited");
            self.ask(([127, 0, 0, 1], 80)).is_ok()
        });
        process
    }
}

/// A P-256 certificate and its key, signed by the one that the lab's clients trust. That one is
/// P-384, which takes OpenSSL milliseconds a handshake.
fn cheap_certificate() -> Result<(String, String), rcgen::Error> {
    let issuer = Issuer::new(CertificateParams::default(), KeyPair::from_pem(&TLS.key_pem)?);
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::new([SERVER_NAME.to_owned()])?;
    params.distinguished_name.push(DnType::CommonName, SERVER_NAME);
    Ok((params.signed_by(&key, &issuer)?.pem(), key.serialize_pem()))
}
