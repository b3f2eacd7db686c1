//! Which ports get their slots, when not all fit. That does not depend on the order of events.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::routing::PortId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// The older Service comes first, so a new one takes no other's room.
    pub created: i64,
    pub slots: usize,
}

#[derive(Debug)]
pub struct Budget {
    cap: usize,
    claims: BTreeMap<PortId, Claim>,
    claimed: usize,
    denied: BTreeSet<PortId>,
    is_settled: bool,
}

impl Budget {
    pub fn new(cap: usize) -> Self {
        Self {
            cap,
            claims: BTreeMap::new(),
            claimed: 0,
            denied: BTreeSet::new(),
            is_settled: true,
        }
    }

    pub fn set(&mut self, port: &PortId, claim: Option<Claim>) {
        let before = match claim {
            Some(claim) => self.claims.insert(port.clone(), claim),
            None => self.claims.remove(port),
        };
        self.claimed += claim.map_or(0, |claim| claim.slots);
        self.claimed -= before.map_or(0, |claim| claim.slots);
        self.is_settled &= claim == before;
    }

    /// Returns the ports that have come to be denied, or have ceased to be.
    pub fn settle(&mut self) -> Vec<PortId> {
        if std::mem::replace(&mut self.is_settled, true) {
            return Vec::new();
        }
        let denied = self.beyond_cap();
        let changed = denied.symmetric_difference(&self.denied).cloned().collect();
        self.denied = denied;
        changed
    }

    pub fn denies(&self, port: &PortId) -> bool {
        self.denied.contains(port)
    }

    pub fn claimants(&self) -> impl Iterator<Item = &PortId> {
        self.claims.keys()
    }

    /// A claim that does not fit takes nothing, so a huge one holds up no other.
    fn beyond_cap(&self) -> BTreeSet<PortId> {
        let mut denied = BTreeSet::new();
        if self.claimed <= self.cap {
            return denied;
        }
        let mut room = self.cap;
        let claims = self.claims.iter();
        for (port, claim) in claims.sorted_by_key(|(_, claim)| claim.created) {
            match room.checked_sub(claim.slots) {
                Some(left) => room = left,
                None => drop(denied.insert(port.clone())),
            }
        }
        denied
    }
}
