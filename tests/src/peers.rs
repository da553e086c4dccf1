//! Other people's servers, as backends and as rivals.

use std::fs;
use std::io::{Write, read_to_string};
use std::os::unix::net::UnixStream;

use crate::host::Host;
use crate::process::Process;
use crate::wait::wait_until;

impl Host {
    /// Runs HAProxy in TCP mode. `sections` follow its `global` and `defaults`.
    #[track_caller]
    pub fn haproxy(&self, sections: &str) -> Process {
        let socket = self.dir().join("haproxy.sock");
        let config = format!(
            "global\n  maxconn 4000\n  stats socket {} level admin\n\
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
        let dir = self.dir().display();
        fs::write(self.dir().join("bulk"), vec![0; 1 << 20]).expect("write a file to serve");
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {dir}/nginx-temp;"))
            .concat();
        let config = format!(
            "daemon off; user root; pid {dir}/nginx.pid; error_log stderr;
             worker_processes {workers};
             events {{ worker_connections 16000; }}
             http {{
               {temporary}
               access_log off; sendfile on; keepalive_requests 100000000; keepalive_timeout 1h;
               server {{
                 listen 80 reuseport backlog=4096;
                 location = /bulk {{ root {dir}; }}
                 location / {{ return 200 '{name} $remote_addr:$remote_port $server_addr:80'; }}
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
            name = self.name()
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
