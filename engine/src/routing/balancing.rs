//! Divides pools by hash, weight and slow start. A port that uses none has no state here.
//!
//! A new connection's endpoint is chosen in this order. `selection` decides the first five steps:
//!
//! 1. The traffic policy takes all endpoints, or the node's own.
//! 2. Those that failover has suspended are left out, unless no other serves.
//! 3. Of the rest the ready ones count, or else those that are serving and terminating.
//! 4. Those of weight 0 are left out, unless there is no other.
//! 5. Under the Cluster policy, hints narrow the ready ones. What is left is the pool.
//! 6. With affinity, a client keeps its endpoint for as long as that is in the pool.
//! 7. Any other client is hashed or drawn, in proportion to weight and slow start.

mod budget;
mod ramps;
mod settings;
mod shares;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use sluice_proto::admin::Shortfall;

use self::budget::{Budget, Claim};
use self::ramps::{Ramps, WARM};
pub use self::settings::{BUCKETS, Balance, DEFAULT_WEIGHT, Hash};
pub use self::shares::{Draw, Member, PoolShares, Shares};
use super::ports::Ports;
use super::{Policy, PortChange, PortId, Route};

/// The buckets of all frontends together. Each takes about 100 bytes in the kernel.
const MOST_BUCKETS: usize = 524_288;

/// The same for the slots of pools that are weighted and not hashed, and for those that ramps add.
/// Each has a cap of its own, so that a rollout takes no room from weights or from hashing.
const MOST_WEIGHTED_SLOTS: usize = 262_144;
const MOST_RAMP_SLOTS: usize = 131_072;

#[derive(Debug)]
pub struct Balancing {
    shares: HashMap<PortId, Arc<Shares>>,
    /// The ports whose shares must be derived again, whether or not anything else has changed.
    stale: BTreeSet<PortId>,
    ramps: Ramps,
    buckets: Budget,
    weighted_slots: Budget,
    ramp_slots: Budget,
    kernel_lacks_hash: bool,
}

impl Default for Balancing {
    fn default() -> Self {
        Self {
            shares: HashMap::new(),
            stale: BTreeSet::new(),
            ramps: Ramps::default(),
            buckets: Budget::new(MOST_BUCKETS),
            weighted_slots: Budget::new(MOST_WEIGHTED_SLOTS),
            ramp_slots: Budget::new(MOST_RAMP_SLOTS),
            kernel_lacks_hash: false,
        }
    }
}

impl Balancing {
    pub fn shares(&self, port: &PortId) -> Option<Arc<Shares>> {
        self.shares.get(port).cloned()
    }

    pub fn wants_hashing(&self) -> bool {
        self.buckets.claimants().next().is_some()
    }

    pub fn set_kernel_lacks_hash(&mut self, lacks: bool) {
        if self.kernel_lacks_hash != lacks {
            self.kernel_lacks_hash = lacks;
            self.stale.extend(self.buckets.claimants().cloned());
        }
    }

    pub fn advance(&mut self, now: Instant) {
        self.stale.extend(self.ramps.advance(now));
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.ramps.next_step()
    }

    /// Gives each change its port's shares, and adds a change for each other port that has new ones.
    ///
    /// `changes` are sorted by port, and stay so. `created` tells the age of a port's Service.
    pub fn follow(
        &mut self,
        changes: &mut Vec<PortChange>,
        ports: &Ports,
        created: impl Fn(&PortId) -> i64,
    ) {
        let mut stale = std::mem::take(&mut self.stale);
        for change in changes.iter() {
            self.ramps.note(change);
            if self.shares.contains_key(&change.port) || self.is_uneven(&change.port, ports) {
                stale.insert(change.port.clone());
            }
        }
        if stale.is_empty() {
            return;
        }
        self.share_out_room(&mut stale, ports, created);

        let mut others = Vec::new();
        for port in stale {
            let shares = self.divide_within_room(&port, ports).map(Arc::new);
            let before = match &shares {
                Some(shares) => self.shares.insert(port.clone(), shares.clone()),
                None => self.shares.remove(&port),
            };
            match changes.binary_search_by(|change| change.port.cmp(&port)) {
                Ok(index) => changes[index].shares = shares,
                Err(_) if shares == before => {}
                Err(_) => others.extend(ports.snapshot(&port).map(|snapshot| PortChange {
                    port,
                    route: Some(snapshot.route.clone()),
                    previous: Some(snapshot.route),
                    endpoints: Vec::new(),
                    before: Vec::new(),
                    shares,
                })),
            }
        }
        changes.append(&mut others);
        changes.sort_by(|a, b| a.port.cmp(&b.port));
    }

    /// Renews the claims of the stale ports, and adds the ports that gain or lose their room by it.
    fn share_out_room(
        &mut self,
        stale: &mut BTreeSet<PortId>,
        ports: &Ports,
        created: impl Fn(&PortId) -> i64,
    ) {
        let claim = |port: &PortId, slots: usize| {
            (slots > 0).then(|| Claim {
                created: created(port),
                slots,
            })
        };
        for port in stale.iter() {
            // It ignores the endpoints, so that scaling one Service moves no client of another.
            let buckets = |route: &Route| slots_of(route, |pool| route.balance.buckets_of(pool));
            let slots = ports.route(port).map_or(0, buckets);
            self.buckets.set(port, claim(port, slots));
        }
        stale.extend(self.buckets.settle());

        for port in stale.iter() {
            let warm = self.count_weighted_slots(port, ports, None);
            let ramping = match self.ramps.has(port) {
                true => self.count_weighted_slots(port, ports, Some(&self.ramps)),
                false => warm,
            };
            self.weighted_slots.set(port, claim(port, warm));
            self.ramp_slots
                .set(port, claim(port, ramping.saturating_sub(warm)));
        }
        stale.extend(self.weighted_slots.settle());
        stale.extend(self.ramp_slots.settle());
    }

    fn count_weighted_slots(&self, port: &PortId, ports: &Ports, ramps: Option<&Ramps>) -> usize {
        let divided = ports.route(port).zip(self.divide(port, ports, ramps));
        divided.map_or(0, |(route, shares)| {
            slots_of(route, |pool| shares.of(pool).weighted_slots())
        })
    }

    fn divide_within_room(&self, port: &PortId, ports: &Ports) -> Option<Shares> {
        let shortfall = if self.weighted_slots.denies(port) {
            Shortfall::NoRoomForWeights
        } else if self.ramp_slots.denies(port) {
            Shortfall::NoRoomForSlowStart
        } else {
            return self.divide(port, ports, Some(&self.ramps));
        };
        let mut shares = self.divide(port, ports, None)?;
        shares.fall_short(shortfall);
        Some(shares)
    }

    fn is_uneven(&self, port: &PortId, ports: &Ports) -> bool {
        let hashes = |route: &Route| route.balance.hash.is_some();
        ports.route(port).is_some_and(hashes)
            || ports.endpoints(port).is_some_and(|all| all.has_weights())
            || self.ramps.has(port)
    }

    /// Without `ramps`, every endpoint counts as warm.
    fn divide(&self, port: &PortId, ports: &Ports, ramps: Option<&Ramps>) -> Option<Shares> {
        if !self.is_uneven(port, ports) {
            return None;
        }
        let (route, endpoints) = (ports.route(port)?, ports.endpoints(port)?);
        let shortfall = match route.balance.hash {
            Some(_) if self.kernel_lacks_hash => Some(Shortfall::KernelLacksHash),
            Some(_) if self.buckets.denies(port) => Some(Shortfall::NoRoomForBuckets),
            _ => None,
        };
        let mut shares = Shares::default();
        for pool in route.pools() {
            let members = endpoints.weights(pool).map(|(target, weight)| Member {
                target,
                weight,
                warmth: ramps.map_or(WARM, |ramps| ramps.warmth(port, target)),
            });
            *shares.of_mut(pool) =
                PoolShares::new(members.collect(), pool, route.balance, shortfall);
        }
        Some(shares)
    }
}

/// Each frontend has its own copy of a pool's slots.
fn slots_of(route: &Route, of_pool: impl Fn(Policy) -> u32) -> usize {
    let mut slots = 0;
    for &(_, exposure) in &route.frontends {
        let (main, outside) = route.pools_of(exposure);
        slots += (of_pool(main) + outside.map_or(0, &of_pool)) as usize;
    }
    slots
}
