//! What each event did to each Service, for the admin API's journal.

use std::collections::VecDeque;
use std::time::Instant;

use sluice_proto::admin::Reason;

use crate::event::Origin;
use crate::failover::Suspension;
use crate::routing::{ObjectName, Policy, PortChange, PortId, Routing, Target};

pub const MOST_MOVES: usize = 100;

/// As many as a journal keeps.
pub const MOST_ENTRIES: usize = 2048;

/// An endpoint that enters or leaves a pool.
#[derive(Debug)]
pub struct Move {
    pub port: PortId,
    pub target: Target,
    pub pool: Policy,
    pub reason: Reason,
}

#[derive(Debug)]
pub struct Entry {
    pub service: ObjectName,
    pub origin: Option<Origin>,
    pub received: Instant,
    /// The event changed an element.
    pub wrote: bool,
    pub rerouted: bool,
    /// The kernel did not take the change.
    pub set_aside: bool,
    pub moves: Vec<Move>,
    pub omitted_moves: usize,
    /// The one that begins or ends with this entry.
    pub suspension: Option<Box<Suspension>>,
}

impl Entry {
    /// `changes` are those of `service`.
    pub fn new(
        service: ObjectName,
        changes: &[PortChange],
        routing: &Routing,
        origin: Option<Origin>,
        received: Instant,
        wrote: bool,
    ) -> Self {
        let mut moves = Vec::new();
        let mut omitted_moves = 0;
        for change in changes {
            for (target, pool) in change.moves() {
                if moves.len() == MOST_MOVES {
                    omitted_moves += 1;
                    continue;
                }
                moves.push(Move {
                    port: change.port.clone(),
                    target,
                    pool,
                    reason: routing.reason(&change.port, target, pool),
                });
            }
        }
        moves.shrink_to_fit();
        Self {
            service,
            origin,
            received,
            wrote,
            rerouted: changes.iter().any(PortChange::is_rerouted),
            set_aside: false,
            moves,
            omitted_moves,
            suspension: None,
        }
    }

    pub fn is_of_same_event(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.origin.as_ref().map(|it| &it.version));
        let is_update = self.suspension.is_none() && other.suspension.is_none();
        is_update && self.received == other.received && ours == theirs
    }

    /// Adds what a later step of the same event did.
    pub fn absorb(&mut self, mut later: Self) {
        self.wrote |= later.wrote;
        self.rerouted |= later.rerouted;
        let kept = later.moves.len().min(MOST_MOVES - self.moves.len());
        self.omitted_moves += later.omitted_moves + later.moves.len() - kept;
        self.moves.extend(later.moves.drain(..kept));
    }
}

/// The entries of one commit.
#[derive(Debug, Default)]
pub struct Entries {
    /// How many came before the newest, and were not kept.
    pub dropped: u64,
    pub newest: VecDeque<Entry>,
}

impl Entries {
    pub fn push(&mut self, entry: Entry) {
        if self.newest.len() == MOST_ENTRIES {
            self.newest.pop_front();
            self.dropped += 1;
        }
        self.newest.push_back(entry);
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::routing::fixtures::*;

    fn entry(before: &str, after: &str) -> Entry {
        let mut routing = routing();
        routing.apply(put_service("web", service("10.96.0.1")));
        routing.apply(put_slice("s", slice("web", before)));
        let changes = routing.apply(put_slice("s", slice("web", after)));
        Entry::new(name("web"), &changes, &routing, None, Instant::now(), true)
    }

    #[test]
    fn each_move_has_its_reason() {
        for (before, after, expected) in [
            ("1", "1, 2, 3 unready", "10.1.0.2 Ready"),
            ("1, 2", "1", "10.1.0.2 Removed"),
            ("1, 2", "1, 2 unready", "10.1.0.2 NotReady"),
            ("1, 2", "1, 2 draining", "10.1.0.2 Terminating"),
            (
                "1, 2 draining",
                "1 stopped, 2 draining",
                "10.1.0.1 Stopped, 10.1.0.2 Fallback",
            ),
            ("1", "1 draining", ""),
            (
                "1 east, 2 west, 3",
                "1 east, 2 west",
                "10.1.0.2 OtherZone, 10.1.0.3 Removed",
            ),
            ("1, 2", "1 for-us, 2 for-others", "10.1.0.2 OtherNode"),
        ] {
            let moves = entry(before, after).moves;
            let moves = moves
                .iter()
                .map(|m| format!("{} {:?}", m.target.ip, m.reason));
            assert_eq!(
                moves.format(", ").to_string(),
                expected,
                "{before} to {after}"
            );
        }
    }

    #[test]
    fn a_large_change_is_cut_short_and_says_so() {
        let entry = entry("", &(1..=250).join(", "));
        assert_eq!((entry.moves.len(), entry.omitted_moves), (100, 150));
    }
}
