//! The endpoints of one port, from all of its slices.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use itertools::Itertools;
use sluice_proto::admin::Reason;

use super::selection::{Candidates, Listing, Selection};
use super::{Location, Membership, Policy, State, Target};

/// Counts of distinct endpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub ready: i32,
    pub draining: i32,
    pub unusable: i32,
    /// Local, and ready or draining.
    pub local: i32,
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

#[derive(Debug, Default)]
pub struct Endpoints {
    /// Sorted, with repeats. A tree would take twice the memory. Shared with any [`Memberships`].
    listings: Arc<Vec<(Target, Listing)>>,
    local_ready: BTreeSet<Target>,
    tally: Tally,
    candidates: Candidates,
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

    /// Those of weight 0 count only if no other node has a better one, so that load balancers leave.
    pub fn local_ready_ips(&self) -> impl Iterator<Item = IpAddr> {
        let is_outweighed = self.candidates.is_local_outweighed();
        let counts =
            move |target: &&Target| !is_outweighed && self.membership(**target).in_local_pool;
        self.local_ready
            .iter()
            .filter(counts)
            .map(|target| target.ip)
    }

    pub fn selection(&self) -> Selection {
        self.candidates.selection()
    }

    pub fn has_weights(&self) -> bool {
        self.candidates.has_weights()
    }

    /// The members of a pool, in order, each with its weight.
    pub fn weights(&self, pool: Policy) -> impl Iterator<Item = (Target, u16)> {
        let selection = self.selection();
        let winners = self.listings.iter().dedup_by(|a, b| a.0 == b.0);
        let members = winners.filter(move |(_, it)| selection.membership(*it).is_in(pool));
        members.map(|&(target, listing)| (target, listing.weight))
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
            self.candidates.count(listing, by);
            let (tally, here) = (&mut self.tally, listing.location == Location::Here);
            match listing.state {
                State::Ready => tally.ready += by,
                State::Draining => tally.draining += by,
                State::Serving | State::Unready | State::Stopped => {
                    tally.unusable += by;
                    continue;
                }
            }
            if here {
                tally.local += by;
            }
            match (here && listing.state == State::Ready, by) {
                (true, 1) => drop(self.local_ready.insert(target)),
                (true, _) => drop(self.local_ready.remove(&target)),
                (false, _) => {}
            }
        }
    }
}
