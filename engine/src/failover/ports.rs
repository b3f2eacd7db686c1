//! The ports that use failover: which list an endpoint, and whether the node's probes reach theirs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use sluice_proto::netlink::Protocol;

use super::probes::{Probe, Probes};
use super::{Notice, controls};
use crate::routing::{Failover, Location, PortChange, PortId, Routing, Target};

/// When all of a port's endpoints on other nodes are silent, they may be lost, or a policy may
/// drop the node's probes. Only an earlier probe can tell, so each TCP port gets one this often.
const BETWEEN_TESTS: Duration = Duration::from_secs(60);

/// Longer than that, and the time that the API takes to notice a lost node.
const REACH_LASTS: Duration = Duration::from_secs(180);

const MOST_TESTS_AT_ONCE: usize = 16;

/// When an endpoint last answered a probe.
#[derive(Default)]
struct Reach {
    here: Option<Instant>,
    elsewhere: Option<Instant>,
    next_test: Option<Instant>,
}

#[derive(Default)]
pub struct Ports {
    ports: BTreeMap<Arc<PortId>, Reach>,
    /// By [`Reach::next_test`].
    tests: BTreeSet<(Instant, Arc<PortId>)>,
    /// The endpoints that serve by the API's account. `None` is only the lower bound of a search.
    listings: BTreeSet<(Target, Option<Arc<PortId>>)>,
}

impl Ports {
    /// Returns whether a test of the port's reach has become due.
    pub fn note(&mut self, change: &PortChange, routing: &Routing, now: Instant) -> bool {
        let known = self
            .ports
            .get_key_value(&change.port)
            .map(|(id, _)| id.clone());
        let id = known.unwrap_or_else(|| Arc::new(change.port.clone()));
        let [before, mode] = change.failover();
        let mut targets = Vec::from_iter(change.endpoints.iter().map(|&(target, _)| target));
        if before != mode {
            targets.extend(
                routing
                    .endpoints(&id)
                    .into_iter()
                    .flat_map(|all| all.targets()),
            );
        }
        let mut has_grown = false;
        for target in targets {
            let listing = (target, Some(id.clone()));
            if mode != Failover::Disabled && routing.membership(&id, target).serves_by_api() {
                has_grown |= self.listings.insert(listing);
            } else {
                self.listings.remove(&listing);
            }
        }
        if mode == Failover::Disabled {
            self.schedule(&id, None);
            self.ports.remove(&id);
            return false;
        }
        let is_tcp = id.name.protocol == Protocol::Tcp;
        let reach = self.ports.entry(id.clone()).or_default();
        let is_due = is_tcp && has_grown && !is_recent(reach.elsewhere, now);
        if is_due {
            self.schedule(&id, Some(now));
        }
        is_due
    }

    pub fn lists(&self, port: &PortId, target: Target) -> bool {
        self.of(target).any(|id| **id == *port)
    }

    /// The ports that a notice may be about. Those with failover enabled come first.
    pub fn of_notice(&self, notice: &Notice, routing: &Routing) -> Vec<PortId> {
        let fits = |id: &PortId| match notice.frontend {
            Some(frontend) => routing.owner(frontend) == Some(id),
            None => id.name.protocol == notice.protocol,
        };
        let ports = self.of(notice.endpoint).filter(|id| fits(id));
        let mode = |id: &PortId| Reverse(routing.route(id).map(|route| route.failover));
        ports
            .map(|id| PortId::clone(id))
            .sorted_by_key(mode)
            .collect()
    }

    pub fn note_reached(&mut self, target: Target, routing: &Routing, now: Instant) {
        for id in Vec::from_iter(self.of(target).cloned()) {
            let is_here = controls::is_here(&id, target, routing);
            let reach = self.ports.entry(id).or_default();
            match is_here {
                true => reach.here = Some(now),
                false => reach.elsewhere = Some(now),
            }
        }
    }

    /// Whether a probe has lately reached an endpoint that vouches for one here, or for one elsewhere.
    pub fn was_reached(
        &self,
        port: &PortId,
        is_here: bool,
        routing: &Routing,
        now: Instant,
    ) -> bool {
        let probed = match port.name.protocol {
            Protocol::Tcp => vec![port.clone()],
            Protocol::Udp | Protocol::Sctp => routing.tcp_ports_beside(port).collect(),
        };
        let mut reaches = probed.iter().filter_map(|id| self.ports.get(id));
        reaches
            .any(|reach| is_recent(reach.elsewhere, now) || is_here && is_recent(reach.here, now))
    }

    /// Probes one endpoint of each port that is due, and returns when the next is.
    pub fn test_reach(
        &mut self,
        probes: &mut Probes,
        routing: &Routing,
        now: Instant,
    ) -> Option<Instant> {
        let due = self.tests.iter().take_while(|(due, _)| *due <= now);
        for (_, id) in Vec::from_iter(due.take(MOST_TESTS_AT_ONCE).cloned()) {
            self.schedule(&id, Some(now + BETWEEN_TESTS));
            // Each node and each test draws another, so that no pod gets the probes of all nodes.
            let seed = (routing.node_ips(), probes.count());
            let draw = |target| BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, target));
            let usable = routing
                .endpoints(&id)
                .into_iter()
                .flat_map(|all| all.usable());
            let chosen =
                usable.min_by_key(|&(target, place)| (place == Location::Here, draw(target)));
            if let Some((target, _)) = chosen {
                probes.start(Probe::tcp(target));
            }
        }
        self.tests.first().map(|&(due, _)| due)
    }

    fn schedule(&mut self, id: &Arc<PortId>, test: Option<Instant>) {
        let Some(reach) = self.ports.get_mut(id) else {
            return;
        };
        if let Some(earlier) = std::mem::replace(&mut reach.next_test, test) {
            self.tests.remove(&(earlier, id.clone()));
        }
        self.tests.extend(test.map(|due| (due, id.clone())));
    }

    fn of(&self, target: Target) -> impl Iterator<Item = &Arc<PortId>> {
        let listings = self.listings.range((target, None)..);
        listings.map_while(move |(other, id)| id.as_ref().filter(|_| *other == target))
    }
}

fn is_recent(at: Option<Instant>, now: Instant) -> bool {
    at.is_some_and(|at| now < at + REACH_LASTS)
}
