//! The values of `forward`, and all that the daemon needs to know of each.

use std::net::IpAddr;

use lb_common::mode::ForwardingMode::{self, Dsr, Gue4, Gue6, Ipip4, Ipip6, Nat};

use crate::choice::{Choice, choice};

/// How a packet gets to its backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// With new addresses, so that replies come back through the balancer.
    Translated,
    /// With only new MACs, so the backend must be on the same segment.
    Switched,
    Tunnelled(Tunnel),
    /// It does not: the daemon accepts the connection, and opens another.
    Proxied,
}

/// What follows the outer IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tunnel {
    Ip,
    Udp,
}

macro_rules! modes {
    ($($name:ident = $word:literal, $datapath:expr, $delivery:expr;)+) => {
        choice!(Forward { $($name = $word),+ });

        impl Forward {
            /// The datapath's mode for an IPv4 backend, and for an IPv6 one. Under `proxy` it has
            /// only the NAT flows from before a change of mode.
            pub fn datapath_modes(self) -> [ForwardingMode; 2] {
                match self {
                    $(Self::$name => $datapath,)+
                }
            }

            pub fn delivery(self) -> Delivery {
                match self {
                    $(Self::$name => $delivery,)+
                }
            }
        }
    };
}

modes! {
    Nat = "nat", [Nat, Nat], Delivery::Translated;
    Dsr = "dsr", [Dsr, Dsr], Delivery::Switched;
    Ipip = "ipip", [Ipip4, Ipip6], Delivery::Tunnelled(Tunnel::Ip);
    Gue = "gue", [Gue4, Gue6], Delivery::Tunnelled(Tunnel::Udp);
    Proxy = "proxy", [Nat, Nat], Delivery::Proxied;
}

impl Forward {
    pub fn datapath_mode(self, backend: IpAddr) -> ForwardingMode {
        self.datapath_modes()[usize::from(backend.is_ipv6())]
    }

    pub fn of_datapath_mode(mode: ForwardingMode) -> Option<Self> {
        Self::ALL.iter().copied().find(|forward| forward.datapath_modes().contains(&mode))
    }

    /// Whether the backend gets the client's packet unchanged, and replies to the client itself.
    pub fn is_direct(self) -> bool {
        match self.delivery() {
            Delivery::Translated | Delivery::Proxied => false,
            Delivery::Switched | Delivery::Tunnelled(_) => true,
        }
    }

    pub fn is_translated(self) -> bool {
        self.delivery() == Delivery::Translated
    }

    pub fn is_proxied(self) -> bool {
        self.delivery() == Delivery::Proxied
    }

    /// Whether a backend may listen on another port than the VIP's.
    pub fn can_change_port(self) -> bool {
        !self.is_direct()
    }

    pub fn needs_shared_segment(self) -> bool {
        match self.delivery() {
            Delivery::Switched => true,
            Delivery::Translated | Delivery::Tunnelled(_) | Delivery::Proxied => false,
        }
    }

    pub fn tunnel(self) -> Option<Tunnel> {
        match self.delivery() {
            Delivery::Tunnelled(tunnel) => Some(tunnel),
            Delivery::Translated | Delivery::Switched | Delivery::Proxied => None,
        }
    }
}
