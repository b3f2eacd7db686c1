//! A bounded ring of recent changes. Readers take copies, so a slow one only misses entries.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use itertools::Itertools;
use jiff::Timestamp;
use sluice_engine::event::Origin;
use sluice_engine::routing::{ObjectName, Policy, PortChange, PortId, Routing, Target};
use sluice_proto::admin::{self as api, Reason};
use tokio::sync::Notify;

use super::view;

const MOST_MOVES: usize = 100;

/// The ring's size, where an entry weighs 4 and each of its moves 1. That is under 1 MiB.
const CAPACITY: usize = 8192;

/// What a reader takes at once, by weight. That is all that it keeps alive if it stalls.
const PORTION: usize = 128;
const _: () = assert!(PORTION >= 4 + MOST_MOVES, "a portion holds any entry");

#[derive(Debug)]
struct Move {
    port: PortId,
    target: Target,
    pool: Policy,
    reason: Reason,
}

/// What one event does to one Service, before the commit.
#[derive(Debug)]
pub struct Draft {
    pub service: ObjectName,
    origin: Option<Origin>,
    received: Instant,
    wrote: bool,
    rerouted: bool,
    moves: Vec<Move>,
    omitted: usize,
}

impl Draft {
    /// As many as can be of use: more would not fit into the ring.
    pub const MOST: usize = CAPACITY / 4;

    /// `changes` are those of one Service, and there is at least one.
    pub fn new(
        changes: &[PortChange],
        routing: &Routing,
        (origin, received, wrote): (Option<Origin>, Instant, bool),
    ) -> Self {
        let mut moves = changes.iter().flat_map(|change| {
            change
                .moves()
                .map(move |(target, pool)| (&change.port, target, pool))
        });
        let listed = moves
            .by_ref()
            .take(MOST_MOVES)
            .map(|(port, target, pool)| Move {
                port: port.clone(),
                target,
                pool,
                reason: routing.reason(port, target, pool),
            });
        let mut listed: Vec<_> = listed.collect();
        listed.shrink_to_fit();
        Self {
            service: changes[0].port.service.clone(),
            origin,
            received,
            wrote,
            rerouted: changes.iter().any(PortChange::is_rerouted),
            moves: listed,
            omitted: moves.count(),
        }
    }

    fn weight(&self) -> usize {
        4 + self.moves.len()
    }
}

#[derive(Debug)]
pub struct Entry {
    sequence: u64,
    draft: Draft,
    received: Timestamp,
    /// `None` if the Service is set aside.
    took: Option<Duration>,
}

#[derive(Debug, Default)]
struct Ring {
    entries: VecDeque<Arc<Entry>>,
    weight: usize,
    next: u64,
}

#[derive(Debug)]
pub struct Journal {
    ring: Mutex<Ring>,
    pub(super) grown: Notify,
    pub(super) started: Timestamp,
}

/// What a reader has not seen yet.
pub struct Unread {
    pub missed: u64,
    pub entries: Vec<Arc<Entry>>,
    pub next: u64,
}

impl Default for Journal {
    fn default() -> Self {
        Self {
            ring: Mutex::default(),
            grown: Notify::new(),
            started: Timestamp::now(),
        }
    }
}

impl Journal {
    /// Records changes that the kernel has just acknowledged, after `dropped` that were not kept.
    pub fn record(
        &self,
        drafts: VecDeque<Draft>,
        dropped: u64,
        is_aside: impl Fn(&ObjectName) -> bool,
    ) {
        if drafts.is_empty() {
            return;
        }
        let (now, wall) = (Instant::now(), Timestamp::now());
        let mut ring = self.ring.lock().unwrap();
        if dropped > 0 {
            (ring.entries, ring.weight, ring.next) = (VecDeque::new(), 0, ring.next + dropped);
        }
        for draft in drafts {
            let took = now - draft.received;
            ring.weight += draft.weight();
            let entry = Entry {
                sequence: ring.next,
                received: wall - took,
                took: (!is_aside(&draft.service)).then_some(took),
                draft,
            };
            ring.entries.push_back(Arc::new(entry));
            ring.next += 1;
            while ring.weight > CAPACITY
                && let Some(oldest) = ring.entries.pop_front()
            {
                ring.weight -= oldest.draft.weight();
            }
        }
        drop(ring);
        self.grown.notify_waiters();
    }

    pub fn next(&self) -> u64 {
        self.ring.lock().unwrap().next
    }

    /// A portion of the entries from `since` on, or else from the oldest, and before `end`.
    pub fn read(&self, since: Option<u64>, end: u64) -> Unread {
        let ring = self.ring.lock().unwrap();
        let first = ring.next - ring.entries.len() as u64;
        let since = since.unwrap_or(first);
        let start = since.clamp(first, ring.next);
        let seen = usize::try_from(start - first).expect("no more than the ring holds");
        let mut entries = Vec::new();
        let mut weight = 0;
        for entry in ring.entries.range(seen..) {
            weight += entry.draft.weight();
            if weight > PORTION || entry.sequence >= end {
                break;
            }
            entries.push(entry.clone());
        }
        Unread {
            missed: first.saturating_sub(since),
            next: start + entries.len() as u64,
            entries,
        }
    }

    pub fn latency(&self) -> Option<api::Latency> {
        let ring = self.ring.lock().unwrap();
        let entries = ring.entries.iter();
        let timed = entries.filter(|entry| entry.draft.wrote && entry.draft.origin.is_some());
        let mut times = timed.filter_map(|entry| entry.took).collect_vec();
        drop(ring);
        times.sort();
        let percentile = |percent: usize| {
            let rank = (times.len() * percent).div_ceil(100).checked_sub(1)?;
            Some(times[rank].as_secs_f64())
        };
        Some(api::Latency {
            samples: times.len(),
            p50_seconds: percentile(50)?,
            p90_seconds: percentile(90)?,
            p99_seconds: percentile(99)?,
        })
    }
}

impl Entry {
    pub fn service(&self) -> &ObjectName {
        &self.draft.service
    }

    pub fn to_api(&self) -> api::Entry {
        let draft = &self.draft;
        let moves = draft.moves.iter().map(|step| api::Move {
            port: view::port(&step.port),
            address: step.target.into(),
            pool: view::pool(step.pool),
            entered: step.reason.gets_traffic(),
            reason: step.reason,
        });
        api::Entry {
            sequence: self.sequence,
            service: draft.service.to_string(),
            object: draft.origin.as_ref().map(|origin| api::Object {
                kind: origin.kind.to_owned(),
                name: origin.name.to_string(),
                resource_version: origin.version.clone(),
                deleted: origin.deleted,
            }),
            received: self.received,
            applied: self.took.map(|took| self.received + took),
            wrote: draft.wrote,
            rerouted: draft.rerouted,
            moves: moves.collect(),
            omitted_moves: draft.omitted,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sluice_engine::routing::fixtures::*;

    fn draft(before: &str, after: &str) -> Draft {
        let mut routing = routing();
        routing.apply(put_service("web", service("10.96.0.1")));
        routing.apply(put_slice("s", slice("web", before)));
        let changes = routing.apply(put_slice("s", slice("web", after)));
        Draft::new(&changes, &routing, (None, Instant::now(), true))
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
            let moves = draft(before, after).moves;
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
        let draft = draft("", &(1..=250).join(", "));
        assert_eq!((draft.moves.len(), draft.omitted), (100, 150));
    }

    #[test]
    fn a_reader_that_falls_behind_learns_how_much_it_missed() {
        let journal = Journal::default();
        let record = |count, dropped| {
            journal.record(
                (0..count).map(|_| draft("1", "1 draining")).collect(),
                dropped,
                |_| false,
            );
        };
        let read = |since| {
            let unread = journal.read(since, u64::MAX);
            (unread.missed, unread.entries.len(), unread.next)
        };
        record(3, 0);
        assert_eq!(read(Some(1)), (0, 2, 3));
        assert_eq!(read(Some(9)), (0, 0, 3));
        assert_eq!(journal.read(None, 2).next, 2);
        record(2048, 0);
        assert_eq!(read(Some(1)), (2, 32, 35));
        assert_eq!(read(None), (0, 32, 35));
        assert_eq!(read(Some(2040)), (0, 11, 2051));
        record(1, 5);
        assert_eq!(read(Some(2051)), (5, 1, 2057));
    }
}
