//! The frontends whose flows need a look.

use std::collections::{BTreeMap, HashSet};

use sluice_proto::conntrack::Filter;
use sluice_proto::netlink::Protocol;

use crate::routing::{Frontend, PortChange, Target};

#[derive(Clone, Debug, Default)]
pub struct Suspects {
    /// Those of UDP, and those with a new route.
    pub(super) urgent: HashSet<Frontend>,
    /// Those of TCP and SCTP that have lost an endpoint, or are gone. Only attempts to connect
    /// are at stake, and those are repeated after seconds.
    pub(super) deferred: HashSet<Frontend>,
    /// Endpoints that are known to be gone, so that even their established connections are stale.
    /// Their frontends are deferred.
    pub(super) dead: HashSet<(Frontend, Target)>,
}

impl Suspects {
    pub fn note(&mut self, change: &PortChange) {
        if change.loses_endpoint() {
            for &(frontend, _) in change.previous.iter().flat_map(|route| &route.frontends) {
                self.note_gone(frontend);
            }
        }
        if change.is_rerouted() {
            let [old, new] = change.differing_routes();
            for &(frontend, _) in old.iter().flat_map(|route| &route.frontends) {
                self.note_gone(frontend);
            }
            for &(frontend, _) in new.iter().flat_map(|route| &route.frontends) {
                self.note_rerouted(frontend);
            }
        }
    }

    pub fn note_rerouted(&mut self, frontend: Frontend) {
        self.urgent.insert(frontend);
    }

    /// The frontend may be gone, or one of its endpoints.
    pub fn note_gone(&mut self, frontend: Frontend) {
        match frontend.protocol {
            Protocol::Udp => self.urgent.insert(frontend),
            _ => self.deferred.insert(frontend),
        };
    }

    pub fn note_dead(&mut self, frontend: Frontend, target: Target) {
        self.deferred.insert(frontend);
        self.dead.insert((frontend, target));
    }

    pub fn merge(&mut self, other: Self) {
        self.urgent.extend(other.urgent);
        self.deferred.extend(other.deferred);
        self.dead.extend(other.dead);
    }

    pub fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.deferred.is_empty()
    }
}

/// The dumps that cover these frontends: one for each family and protocol, those of UDP first.
pub fn filters(frontends: &HashSet<Frontend>, dead: &HashSet<(Frontend, Target)>) -> Vec<Filter> {
    let with_dead: HashSet<_> = dead.iter().map(|(frontend, _)| frontend).collect();
    let mut filters = BTreeMap::new();
    for frontend in frontends {
        let is_udp = frontend.protocol == Protocol::Udp;
        let order = (!is_udp, frontend.family(), frontend.protocol);
        let filter = filters.entry(order).or_insert(Filter {
            family: frontend.family(),
            protocol: frontend.protocol,
            port: Some(frontend.port),
            unreplied_only: !is_udp,
        });
        filter.unreplied_only &= !with_dead.contains(frontend);
        if filter.port != Some(frontend.port) {
            filter.port = None;
        }
    }
    filters.into_values().collect()
}
