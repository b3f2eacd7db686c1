//! A bounded ring of recent changes. Readers take copies, so a slow one only misses entries.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use itertools::Itertools;
use jiff::Timestamp;
use sluice_engine::journal::{Entries, Entry, MOST_ENTRIES, MOST_MOVES};
use sluice_proto::admin as api;
use tokio::sync::Notify;

/// The ring's size, where an entry weighs 4 and each of its moves 1. That is under 1 MiB.
const CAPACITY: usize = 4 * MOST_ENTRIES;

/// What a reader takes at once, by weight. That is all that it keeps alive if it stalls.
const PORTION: usize = 128;
const _: () = assert!(PORTION >= 4 + MOST_MOVES, "a portion holds any entry");

#[derive(Debug)]
pub struct Record {
    pub sequence: u64,
    pub entry: Entry,
    pub received: Timestamp,
    /// `None` if the Service is set aside.
    pub took: Option<Duration>,
}

impl Record {
    fn weight(&self) -> usize {
        4 + self.entry.moves.len()
    }
}

#[derive(Debug, Default)]
struct Ring {
    entries: VecDeque<Arc<Record>>,
    weight: usize,
    next: u64,
}

#[derive(Debug)]
pub struct Journal {
    ring: Mutex<Ring>,
    pub grown: Notify,
    pub started: Timestamp,
}

/// What a reader has not seen yet.
pub struct Unread {
    pub missed: u64,
    pub entries: Vec<Arc<Record>>,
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
    /// Records changes that the kernel has just acknowledged.
    pub fn record(&self, entries: Entries) {
        if entries.newest.is_empty() {
            return;
        }
        let now = Instant::now();
        let wall = Timestamp::now();
        let mut ring = self.ring.lock().unwrap();
        if entries.dropped > 0 {
            *ring = Ring {
                next: ring.next + entries.dropped,
                ..Ring::default()
            };
        }
        for entry in entries.newest {
            let took = now - entry.received;
            let record = Record {
                sequence: ring.next,
                received: wall - took,
                took: (!entry.set_aside).then_some(took),
                entry,
            };
            ring.weight += record.weight();
            ring.entries.push_back(Arc::new(record));
            ring.next += 1;
            while ring.weight > CAPACITY
                && let Some(oldest) = ring.entries.pop_front()
            {
                ring.weight -= oldest.weight();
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
            weight += entry.weight();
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
        let timed = entries.filter(|record| record.entry.wrote && record.entry.origin.is_some());
        let mut times = timed.filter_map(|record| record.took).collect_vec();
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

#[cfg(test)]
mod tests {
    use super::*;

    fn entry() -> Entry {
        Entry {
            service: sluice_engine::routing::fixtures::name("web"),
            origin: None,
            received: Instant::now(),
            wrote: true,
            rerouted: false,
            set_aside: false,
            moves: Vec::new(),
            omitted_moves: 0,
            suspension: None,
        }
    }

    #[test]
    fn a_reader_that_falls_behind_learns_how_much_it_missed() {
        let journal = Journal::default();
        let record = |count, dropped| {
            let newest = (0..count).map(|_| entry()).collect();
            journal.record(Entries { dropped, newest });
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
