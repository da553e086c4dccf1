//! Asking a Service. Each kube-proxy takes up a change in its own time, so a state counts as
//! reached only when a whole round of new connections shows it.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use lb_tests::cluster::Pod;
use lb_tests::{Answer, Host, wait_equal, wait_until};

/// Enough that each of three nodes all but certainly gets some.
const ROUND: usize = 40;

/// A client, and where it connects.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    client: &'a Host,
    to: SocketAddr,
    udp: bool,
}

pub fn tcp(client: &Host, to: impl Into<SocketAddr>) -> Path<'_> {
    Path { client, to: to.into(), udp: false }
}

pub fn udp(client: &Host, to: impl Into<SocketAddr>) -> Path<'_> {
    Path { client, to: to.into(), udp: true }
}

impl Path<'_> {
    fn glance(self) -> io::Result<Answer> {
        if !self.udp {
            return self.client.glance(self.to);
        }
        let socket = self.client.udp(self.to)?;
        socket.set_read_timeout(Some(Host::GLANCE))?;
        Host::ask_on(&socket)
    }

    fn describe(self) -> String {
        let protocol = if self.udp { "UDP" } else { "TCP" };
        format!("{protocol} from {} to {}", self.client.name(), self.to)
    }

    /// Waits for a round that is all answered, and whose answers meet `condition`.
    #[track_caller]
    pub fn wait_round(self, what: &str, condition: impl Fn(&[Answer]) -> bool) -> Vec<Answer> {
        let mut last = Vec::new();
        wait_equal(&format!("{} {what}", self.describe()), || {
            let seen = match (0..ROUND).map(|_| self.glance()).collect::<io::Result<Vec<_>>>() {
                Ok(answers) if condition(&answers) => {
                    last = answers;
                    what.to_owned()
                }
                Ok(answers) => format!("{:?}, as in {:?}", answerers(&answers), answers[0]),
                Err(error) => error.to_string(),
            };
            (seen, what.to_owned())
        });
        last
    }

    /// Waits until all of `pods` answer, and no other.
    #[track_caller]
    pub fn wait_served_by<'p>(self, pods: impl IntoIterator<Item = &'p Pod>) -> Vec<Answer> {
        let names: BTreeSet<_> = pods.into_iter().map(Pod::name).collect();
        self.wait_round(&format!("is served by {names:?}"), |round| answerers(round) == names)
    }

    /// Waits until the client is told at once that nothing is there.
    #[track_caller]
    pub fn wait_refused(self) {
        wait_equal(&format!("{} is refused", self.describe()), || {
            (self.glance().map_err(|error| error.kind()), Err(ErrorKind::ConnectionRefused))
        });
    }

    /// Waits until `pods` no longer answer. Another scenario may have been given the address.
    #[track_caller]
    pub fn wait_closed(self, pods: &[Pod]) {
        let reaches =
            || self.glance().is_ok_and(|it| pods.iter().any(|pod| pod.name() == it.backend));
        wait_until(&format!("{} is closed", self.describe()), || (0..3).all(|_| !reaches()));
    }
}

pub fn answerers(answers: &[Answer]) -> BTreeSet<&str> {
    answers.iter().map(|it| it.backend.as_str()).collect()
}

/// Whether every pod saw the client's own address.
pub fn all_saw(answers: &[Answer], client: &Host) -> bool {
    answers.iter().all(|it| [client.v4(), client.v6()].contains(&it.peer.ip()))
}
