//! Finds the backends of a cluster's services, most of which share them in a large cluster.

use std::collections::HashMap;

use lb_core::status::{ServiceStatus, Status};

/// The node sets of one status by name, each with the number of services that use it.
pub struct NodeSets<'a>(HashMap<&'a str, (&'a ServiceStatus, u64)>);

impl<'a> NodeSets<'a> {
    pub fn of(status: &'a Status) -> Self {
        // No other service can have port 0.
        let sets = status.services.iter().filter(|service| service.port == "0");
        let mut sets: HashMap<_, _> = sets.map(|set| (set.name.as_str(), (set, 0))).collect();
        for name in status.services.iter().filter_map(|it| it.shares_backends.as_deref()) {
            sets.entry(name).and_modify(|(_, users)| *users += 1);
        }
        Self(sets)
    }

    /// The service that lists the backends of `service`: itself, or its node set.
    pub fn serving(&self, service: &'a ServiceStatus) -> &'a ServiceStatus {
        let set = service.shares_backends.as_deref().and_then(|name| self.0.get(name));
        set.map_or(service, |(set, _)| set)
    }

    /// `None` unless `service` is a node set.
    pub fn users(&self, service: &ServiceStatus) -> Option<u64> {
        self.0.get(service.name.as_str()).map(|(_, users)| *users)
    }
}
