//! Totals over all ports, kept up to date one port at a time.

use sluice_proto::netlink::Family;

use super::endpoints::Tally;
use super::{Exposure, Failover, Policy, Route};

/// An endpoint counts once for each port and family that it serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub services: usize,
    pub ready: i32,
    pub draining: i32,
    pub unusable: i32,
    pub ports_on_fallback: i32,
    pub ports_without_endpoints: i32,
    /// Those that observe count too.
    pub ports_with_failover: i32,
    /// Ports with a Local policy whose endpoints are all on other nodes, by family.
    pub internal_without_local: [i32; Family::ALL.len()],
    pub external_without_local: [i32; Family::ALL.len()],
}

impl Sizes {
    /// Adds a port `by` times, which is 1 or -1.
    pub(super) fn count(&mut self, family: Family, route: &Route, tally: Tally, by: i32) {
        let times = |condition: bool| by * i32::from(condition);
        let usable = tally.ready + tally.draining > 0;
        self.ready += by * tally.ready;
        self.draining += by * tally.draining;
        self.unusable += by * tally.unusable;
        self.ports_on_fallback += times(usable && tally.ready == 0);
        self.ports_without_endpoints += times(!usable);
        self.ports_with_failover += times(route.failover != Failover::Disabled);

        let stranded = |policy| policy == Policy::Local && usable && tally.local == 0;
        let exposed = route.frontends.iter().any(|f| f.1 != Exposure::ClusterIp);
        self.internal_without_local[family as usize] += times(stranded(route.internal_policy));
        self.external_without_local[family as usize] +=
            times(exposed && stranded(route.external_policy));
    }
}
