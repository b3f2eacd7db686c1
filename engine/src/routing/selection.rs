//! Which endpoints of a port get new connections.
//!
//! Counts of the endpoints decide the rule, and the rule decides each endpoint
//! alone. So one endpoint's change looks at no other, unless it changes the rule.

use sluice_proto::admin::Reason;

use super::{DEFAULT_WEIGHT, Endpoint, Hint, Location, Membership, Policy, State};

/// What one slice says about an endpoint. Of several listings, the least wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listing {
    pub state: State,
    pub weight: u16,
    pub location: Location,
    node_hint: Hint,
    zone_hint: Hint,
    /// Failover's word. All listings of an endpoint have the same.
    pub suspended: bool,
}

impl Listing {
    pub fn new(endpoint: &Endpoint, zone: Option<&String>) -> Self {
        Self {
            state: endpoint.state,
            weight: endpoint.weight,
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

    pub fn is_usable(self) -> bool {
        self.rank().is_some()
    }

    fn rank(self) -> Option<Rank> {
        let draining = match self.state {
            State::Ready => false,
            State::Draining => true,
            State::Serving | State::Unready | State::Stopped => return None,
        };
        Some(Rank {
            suspended: self.suspended,
            draining,
            zero_weight: self.weight == 0,
        })
    }

    fn wants_traffic(self) -> bool {
        self.state == State::Ready && self.weight > 0
    }
}

/// A pool takes the endpoints of the least rank that it has. So none of these ever empties it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Rank {
    suspended: bool,
    draining: bool,
    zero_weight: bool,
}

/// Counts of endpoints, from the least rank to the greatest.
#[derive(Clone, Copy, Debug, Default)]
struct Ranks([i32; 8]);

impl Ranks {
    fn count(&mut self, rank: Rank, by: i32) {
        let bits = [rank.suspended, rank.draining, rank.zero_weight];
        let index = bits.into_iter().fold(0, |n, bit| 2 * n + usize::from(bit));
        self.0[index] += by;
    }

    fn least(self) -> Rank {
        let index = self.0.iter().position(|&count| count > 0).unwrap_or(0);
        Rank {
            suspended: index & 4 != 0,
            draining: index & 2 != 0,
            zero_weight: index & 1 != 0,
        }
    }
}

/// The rule of each pool. Each falls back on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    cluster: Rank,
    /// The hints that narrow the Cluster pool.
    hints: Option<HintKind>,
    local: Rank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HintKind {
    Node,
    Zone,
}

impl Selection {
    pub fn reason(self, listing: Listing, pool: Policy) -> Reason {
        let taken = self.membership(listing).is_in(pool);
        let rank = match pool {
            Policy::Cluster => self.cluster,
            Policy::Local => self.local,
        };
        match (listing.state, taken) {
            (State::Ready, true) => Reason::Ready,
            (_, true) => Reason::Fallback,
            (State::Serving | State::Unready, _) => Reason::NotReady,
            (State::Stopped, _) => Reason::Stopped,
            _ if pool == Policy::Local && listing.location != Location::Here => Reason::NotLocal,
            _ if listing.suspended => Reason::Suspended,
            (State::Draining, _) if !rank.draining => Reason::Terminating,
            _ if listing.rank() != Some(rank) => Reason::ZeroWeight,
            _ if self.hints == Some(HintKind::Node) => Reason::OtherNode,
            _ => Reason::OtherZone,
        }
    }

    pub fn membership(self, listing: Listing) -> Membership {
        let is_meant_for_us = match self.hints {
            None => true,
            Some(HintKind::Node) => listing.node_hint == Hint::Us,
            Some(HintKind::Zone) => listing.zone_hint == Hint::Us,
        };
        let in_cluster_pool = listing.rank() == Some(self.cluster) && is_meant_for_us;
        let serves = !matches!(listing.state, State::Unready | State::Stopped);
        Membership {
            in_cluster_pool,
            in_local_pool: listing.location == Location::Here && listing.rank() == Some(self.local),
            serving: serves && (in_cluster_pool || !listing.suspended),
            suspended: listing.suspended,
            wants_traffic: listing.wants_traffic(),
        }
    }
}

/// Counts of the endpoints that are ready or draining. They decide the rules.
#[derive(Debug, Default)]
pub struct Candidates {
    cluster: Ranks,
    local: Ranks,
    node_hints: Hints,
    zone_hints: Hints,
    /// Those whose weight is not the default.
    weighted: i32,
    /// Those of the least rank that are known to be on other nodes.
    best_elsewhere: i32,
}

impl Candidates {
    pub fn count(&mut self, listing: Listing, by: i32) {
        let Some(rank) = listing.rank() else { return };
        self.cluster.count(rank, by);
        if listing.location == Location::Here {
            self.local.count(rank, by);
        }
        if listing.location == Location::Elsewhere && rank == Rank::default() {
            self.best_elsewhere += by;
        }
        if !rank.draining {
            self.node_hints.count(listing.node_hint, rank, by);
            self.zone_hints.count(listing.zone_hint, rank, by);
        }
        if listing.weight != DEFAULT_WEIGHT {
            self.weighted += by;
        }
    }

    pub fn has_weights(&self) -> bool {
        self.weighted > 0
    }

    /// Whether the node's own endpoints have weight 0, and another node has a ready one with more.
    pub fn is_local_outweighed(&self) -> bool {
        self.local.least().zero_weight && self.best_elsewhere > 0
    }

    pub fn selection(&self) -> Selection {
        let cluster = self.cluster.least();
        let hints = match cluster {
            rank if self.node_hints.apply(rank) => Some(HintKind::Node),
            rank if self.zone_hints.apply(rank) => Some(HintKind::Zone),
            _ => None,
        };
        Selection {
            cluster,
            hints,
            local: self.local.least(),
        }
    }
}

/// Counts of ready endpoints, by their hints of one kind: of those with a weight, and without.
#[derive(Clone, Copy, Debug, Default)]
struct Hints {
    /// Those that are suspended do not count.
    us: [i32; 2],
    absent: [i32; 2],
}

impl Hints {
    fn count(&mut self, hint: Hint, rank: Rank, by: i32) {
        let index = usize::from(rank.zero_weight);
        match hint {
            Hint::Us if !rank.suspended => self.us[index] += by,
            Hint::Absent => self.absent[index] += by,
            Hint::Us | Hint::Others => {}
        }
    }

    /// Hints count only if every ready endpoint has them, and they leave us one.
    fn apply(self, rank: Rank) -> bool {
        let index = usize::from(rank.zero_weight);
        self.absent[index] == 0 && self.us[index] > 0
    }
}
