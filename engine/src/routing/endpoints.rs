//! Which endpoints of a port get new connections.
//!
//! Counts of the endpoints decide the rule, and the rule decides each endpoint
//! alone. So one endpoint's change looks at no other, unless it changes the rule.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use itertools::Itertools;
use sluice_proto::admin::Reason;

use super::{Endpoint, Hint, Location, Membership, Policy, State, Target};

/// What one slice says about an endpoint. Of several listings, the least wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listing {
    state: State,
    location: Location,
    node_hint: Hint,
    zone_hint: Hint,
    /// Failover's word. All listings of an endpoint have the same.
    suspended: bool,
}

impl Listing {
    pub fn new(endpoint: &Endpoint, zone: Option<&String>) -> Self {
        Self {
            state: endpoint.state,
            location: endpoint.location,
            node_hint: endpoint.node_hint,
            zone_hint: match &endpoint.zone_hints {
                None => Hint::Absent,
                Some(zones) if zone.is_some_and(|zone| zones.contains(zone)) => Hint::Us,
                Some(_) => Hint::Others,
            },
            suspended: false,
        }
    }

    fn is_usable(self) -> bool {
        matches!(self.state, State::Ready | State::Draining)
    }
}

/// The rule of each pool. Each falls back on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    cluster: Choice,
    local: Choice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Choice {
    HintedForNode,
    HintedForZone,
    Ready,
    /// A pod that still serves is better than a refusal.
    Draining,
    /// The last resort, so that failover never empties a pool.
    Suspended(State),
}

impl Choice {
    fn takes(self, listing: Listing) -> bool {
        let ready = listing.state == State::Ready;
        match self {
            Self::Suspended(state) => listing.state == state,
            _ if listing.suspended => false,
            Self::HintedForNode => ready && listing.node_hint == Hint::Us,
            Self::HintedForZone => ready && listing.zone_hint == Hint::Us,
            Self::Ready => ready,
            Self::Draining => listing.state == State::Draining,
        }
    }
}

impl Selection {
    fn reason(self, listing: Listing, pool: Policy) -> Reason {
        let taken = self.membership(listing).is_in(pool);
        match (listing.state, taken) {
            (State::Ready, true) => Reason::Ready,
            (_, true) => Reason::Fallback,
            (State::Serving | State::Unready, _) => Reason::NotReady,
            (State::Stopped, _) => Reason::Stopped,
            _ if pool == Policy::Local && listing.location != Location::Here => Reason::NotLocal,
            _ if listing.suspended => Reason::Suspended,
            (State::Draining, _) => Reason::Terminating,
            _ if self.cluster == Choice::HintedForNode => Reason::OtherNode,
            _ => Reason::OtherZone,
        }
    }

    pub fn membership(self, listing: Listing) -> Membership {
        let in_cluster_pool = self.cluster.takes(listing);
        let serves = !matches!(listing.state, State::Unready | State::Stopped);
        Membership {
            in_cluster_pool,
            in_local_pool: listing.location == Location::Here && self.local.takes(listing),
            serving: serves && (in_cluster_pool || !listing.suspended),
            suspended: listing.suspended,
        }
    }
}

/// Counts of distinct endpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub ready: i32,
    pub draining: i32,
    pub unusable: i32,
    /// Local, and ready or draining.
    pub local: i32,
    cluster_pool: Usable,
    local_pool: Usable,
    node_hints: Hints,
    zone_hints: Hints,
}

/// Counts of the endpoints that a pool can choose from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Usable {
    ready: i32,
    draining: i32,
    suspended_ready: i32,
    suspended_draining: i32,
}

impl Usable {
    fn count(&mut self, listing: Listing, by: i32) {
        match (listing.state, listing.suspended) {
            (State::Ready, false) => self.ready += by,
            (State::Ready, true) => self.suspended_ready += by,
            (_, false) => self.draining += by,
            (_, true) => self.suspended_draining += by,
        }
    }

    fn choice(self) -> Choice {
        match self {
            Self { ready: 1.., .. } => Choice::Ready,
            Self { draining: 1.., .. } => Choice::Draining,
            Self {
                suspended_ready: 1..,
                ..
            } => Choice::Suspended(State::Ready),
            Self {
                suspended_draining: 1..,
                ..
            } => Choice::Suspended(State::Draining),
            _ => Choice::Draining,
        }
    }
}

/// Counts of ready endpoints, by their hints of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Hints {
    us: i32,
    absent: i32,
}

impl Hints {
    fn count(&mut self, hint: Hint, suspended: bool, by: i32) {
        match hint {
            Hint::Us if !suspended => self.us += by,
            Hint::Absent => self.absent += by,
            Hint::Us | Hint::Others => {}
        }
    }

    /// Hints count only if every ready endpoint has them, and they leave us one.
    fn apply(self) -> bool {
        self.absent == 0 && self.us > 0
    }
}

/// The membership of each endpoint of a port at one moment. Taking it copies nothing.
#[derive(Debug)]
pub struct Memberships {
    listings: Arc<Vec<(Target, Listing)>>,
    selection: Selection,
}

impl Memberships {
    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.listings.iter().map(|&(target, _)| target).dedup()
    }

    pub fn reason(&self, target: Target, pool: Policy) -> Reason {
        let place = self.listings.partition_point(|(other, _)| *other < target);
        match self.listings.get(place) {
            Some(&(found, listing)) if found == target => self.selection.reason(listing, pool),
            _ => Reason::Removed,
        }
    }

    /// By the API's account, whatever the pools make of them.
    pub fn ready(&self) -> impl Iterator<Item = Target> {
        let ready = self
            .listings
            .iter()
            .filter(|(_, it)| it.state == State::Ready);
        ready.map(|&(target, _)| target).dedup()
    }

    pub fn list(&self) -> Vec<(Target, Membership)> {
        let winners = self.listings.iter().dedup_by(|a, b| a.0 == b.0);
        let mut list = Vec::with_capacity(self.listings.len());
        list.extend(winners.map(|&(target, listing)| (target, self.selection.membership(listing))));
        list
    }
}

/// The endpoints of one port, from all of its slices.
#[derive(Debug, Default)]
pub struct Endpoints {
    /// Sorted, with repeats. A tree would take twice the memory. Shared with any [`Memberships`].
    listings: Arc<Vec<(Target, Listing)>>,
    local_ready: BTreeSet<Target>,
    tally: Tally,
}

impl Endpoints {
    pub fn add(&mut self, target: Target, listing: Listing) {
        self.set_suspended(target, false);
        let before = self.winner(target);
        let place = self
            .listings
            .partition_point(|other| *other < (target, listing));
        Arc::make_mut(&mut self.listings).insert(place, (target, listing));
        self.recount(
            target,
            before,
            Some(before.map_or(listing, |b| b.min(listing))),
        );
    }

    pub fn remove(&mut self, target: Target, listing: Listing) {
        self.set_suspended(target, false);
        let before = self.winner(target);
        if let Ok(place) = self.listings.binary_search(&(target, listing)) {
            Arc::make_mut(&mut self.listings).remove(place);
        }
        self.recount(target, before, self.winner(target));
    }

    /// A suspension lasts only until a slice says anything new of the endpoint.
    pub fn set_suspended(&mut self, target: Target, suspended: bool) {
        let before = self.winner(target);
        if before.is_none_or(|listing| listing.suspended == suspended || !listing.is_usable()) {
            return;
        }
        let first = self.listings.len() - self.from(target).len();
        let listings = Arc::make_mut(&mut self.listings)[first..].iter_mut();
        for (_, listing) in listings.take_while(|(other, _)| *other == target) {
            listing.suspended = suspended;
        }
        self.recount(target, before, self.winner(target));
    }

    /// The endpoints that are ready or draining, and not suspended.
    pub fn usable(&self) -> impl Iterator<Item = (Target, Location)> {
        let winners = self.listings.iter().dedup_by(|a, b| a.0 == b.0);
        let usable = winners.filter(|(_, listing)| listing.is_usable() && !listing.suspended);
        usable.map(|&(target, listing)| (target, listing.location))
    }

    pub fn location(&self, target: Target) -> Option<Location> {
        Some(self.winner(target)?.location)
    }

    /// Makes room for a slice's endpoints, and gives back what a larger Service once took.
    pub fn expect(&mut self, more: usize) {
        let listings = Arc::make_mut(&mut self.listings);
        listings.shrink_to(2 * (listings.len() + more));
        listings.reserve(more);
    }

    pub fn is_empty(&self) -> bool {
        self.listings.is_empty()
    }

    pub fn tally(&self) -> Tally {
        self.tally
    }

    pub fn local_ready_ips(&self) -> impl Iterator<Item = IpAddr> {
        let is_in_pool = |target: &&Target| self.membership(**target).in_local_pool;
        self.local_ready
            .iter()
            .filter(is_in_pool)
            .map(|target| target.ip)
    }

    pub fn selection(&self) -> Selection {
        let cluster = match self.tally.cluster_pool.choice() {
            Choice::Ready if self.tally.node_hints.apply() => Choice::HintedForNode,
            Choice::Ready if self.tally.zone_hints.apply() => Choice::HintedForZone,
            choice => choice,
        };
        let local = self.tally.local_pool.choice();
        Selection { cluster, local }
    }

    pub fn reason(&self, target: Target, pool: Policy) -> Reason {
        let reason = |listing| self.selection().reason(listing, pool);
        self.winner(target).map_or(Reason::Removed, reason)
    }

    pub fn membership(&self, target: Target) -> Membership {
        let membership = |listing| self.selection().membership(listing);
        self.winner(target).map(membership).unwrap_or_default()
    }

    /// The endpoints at one address.
    pub fn at(&self, ip: IpAddr) -> impl Iterator<Item = Target> {
        let targets = self
            .from(Target { ip, port: 0 })
            .iter()
            .map(|&(target, _)| target);
        targets.take_while(move |target| target.ip == ip).dedup()
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.listings.iter().map(|&(target, _)| target).dedup()
    }

    pub fn memberships(&self) -> Memberships {
        Memberships {
            listings: self.listings.clone(),
            selection: self.selection(),
        }
    }

    /// The listing that counts.
    pub fn winner(&self, target: Target) -> Option<Listing> {
        let &(found, listing) = self.from(target).first()?;
        (found == target).then_some(listing)
    }

    fn from(&self, target: Target) -> &[(Target, Listing)] {
        &self.listings[self.listings.partition_point(|(other, _)| *other < target)..]
    }

    fn recount(&mut self, target: Target, before: Option<Listing>, after: Option<Listing>) {
        for (listing, by) in [(before, -1), (after, 1)] {
            let Some(listing) = listing else { continue };
            let (tally, here) = (&mut self.tally, listing.location == Location::Here);
            match listing.state {
                State::Ready => {
                    tally.ready += by;
                    tally
                        .node_hints
                        .count(listing.node_hint, listing.suspended, by);
                    tally
                        .zone_hints
                        .count(listing.zone_hint, listing.suspended, by);
                }
                State::Draining => tally.draining += by,
                State::Serving | State::Unready | State::Stopped => {
                    tally.unusable += by;
                    continue;
                }
            }
            tally.cluster_pool.count(listing, by);
            if here {
                tally.local += by;
                tally.local_pool.count(listing, by);
            }
            match (here && listing.state == State::Ready, by) {
                (true, 1) => drop(self.local_ready.insert(target)),
                (true, _) => drop(self.local_ready.remove(&target)),
                (false, _) => {}
            }
        }
    }
}
