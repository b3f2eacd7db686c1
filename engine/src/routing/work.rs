//! How much work a change is, and what it leaves alone.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};

use super::{Addresses, Endpoints, Exposure, Frontend, Policy, PortChange, Route};

/// The least that a pool with weights has.
const WEIGHTED_SLOTS: usize = 1024;

/// Writing one element takes as long as looking at so many endpoints or frontends.
const LOOKS: usize = 16;

impl PortChange {
    /// An estimate, in elements written. `compared` endpoints were looked at to find the change.
    pub(super) fn work(&self, endpoints: &Endpoints, compared: usize) -> usize {
        let Some(route) = self.route.as_ref().or(self.previous.as_ref()) else {
            return 1;
        };
        let tally = endpoints.tally();
        let members = (tally.ready + tally.draining).unsigned_abs() as usize;
        let mut slots = members.max(route.balance.buckets_of(Policy::Cluster) as usize);
        if endpoints.has_weights() || !route.balance.slow_start.is_zero() {
            slots = slots.max(WEIGHTED_SLOTS);
        }
        let frontends = route.frontends.len();
        let slots_of_one = (slots / members.max(1)).max(1);
        let mut work = 1 + (compared + frontends) / LOOKS;
        work += self.before.len() * slots_of_one * frontends;
        if self.is_rerouted() {
            for route in self.differing_routes().iter().flatten() {
                work += route.frontends.len() * (slots + 2);
            }
        }
        work
    }

    /// The previous route and the new one, without the frontends that the change leaves alone.
    ///
    /// One of those stays for each exposure, so that the routes use the pools that the whole ones do.
    pub fn differing_routes(&self) -> [Option<Arc<Route>>; 2] {
        let (Some(old), Some(new)) = (&self.previous, &self.route) else {
            return [self.previous.clone(), self.route.clone()];
        };
        if old.with_only(Vec::new()) != new.with_only(Vec::new()) {
            return [self.previous.clone(), self.route.clone()];
        }
        let mut of_old = Vec::new();
        let mut of_new = Vec::new();
        let mut exposures = BTreeSet::new();
        for pair in old.frontends.iter().merge_join_by(&new.frontends, Ord::cmp) {
            if let EitherOrBoth::Both((_, exposure), _) = pair
                && !exposures.insert(exposure)
            {
                continue;
            }
            let (in_old, in_new) = pair.left_and_right();
            of_old.extend(in_old);
            of_new.extend(in_new);
        }
        [old.with_only(of_old), new.with_only(of_new)].map(|route| Some(Arc::new(route)))
    }
}

impl Addresses {
    /// Without the NodePort addresses that both have. One stays, as having none is a case of its own.
    pub(super) fn differing_from(&self, other: &Self) -> Self {
        let is_common = |ip: &IpAddr| other.node_ports.binary_search(ip).is_ok();
        let first = self.node_ports.iter().copied().find(is_common);
        let mut differing = self.clone();
        differing
            .node_ports
            .retain(|ip| !is_common(ip) || Some(*ip) == first);
        differing
    }
}

impl Route {
    pub fn with_only(&self, frontends: Vec<(Frontend, Exposure)>) -> Self {
        Self {
            frontends,
            localhost: Box::default(),
            conflicts: Vec::new(),
            omitted: Box::default(),
            ..self.clone()
        }
    }
}
