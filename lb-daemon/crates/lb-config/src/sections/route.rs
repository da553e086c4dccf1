//! The `routes` section.

use crate::reader::Table;
use crate::syntax::*;
use lb_core::model::Route;

const MAIN_TABLE: u32 = 254;

section! {
    #[schemars(rename = "route")]
    RouteSection(route: Route, _parent: ()) {
        /// The route exists while this VIP is present.
        vip => vip: RoutableAddress = NO_ADDRESS, required "198.18.0.100";
        /// A network.
        to => to: Network, required "198.19.0.0/24";
        /// A gateway.
        via => via: Optional<PeerAddress>;
        /// An interface.
        interface => interface: Optional<Interface>;
        /// The routing table; 254 is the main one.
        table => table: Number<u32, 1, U32_MAX> = MAIN_TABLE;
        /// Default: the kernel's.
        metric => metric: Optional<Number<u32, 0, U32_MAX>>;
    }
    validate validate
}

fn validate(table: &Table<'_>, route: Route, (): &(), complete: bool) -> Option<Route> {
    if table.get("via").is_none() && table.get("interface").is_none() {
        table.own.error("the route leads nowhere", "add `via`, `interface` or both");
    }
    if !complete {
        return None;
    }
    if let Some(via) = route.via.filter(|via| via.is_ipv4() != route.to.addr().is_ipv4()) {
        table.at("via").error(
            format!("gateway {via} is not of the same family as {}", route.to),
            "use a gateway that is",
        );
    }
    Some(route)
}
