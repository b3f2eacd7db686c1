//! Seeded histories of writes and faults, and single stories with tighter bounds.

mod streaming;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;

use super::fake::{Client, Fault, Server, Streaming};
use super::{Cause, Event, Kind, List, Output, Reading, Request, Watcher};
use crate::event::Stamp;
use crate::routing::{Change, ObjectName};

const SECOND: Duration = Duration::from_secs(1);

/// From the last fault until the mirror is right: a hung watch's 150 s, and the longest back-off.
const BOUND: Duration = Duration::from_secs(3 * 60);

/// A restore that no broken watch gives away is found by the periodic comparison.
const BOUND_AFTER_RESTORE: Duration = Duration::from_secs(16 * 60);

struct Bench {
    seed: u64,
    rng: Rng,
    now: Instant,
    server: Server<u32>,
    client: Client<u32>,
    mirror: BTreeMap<ObjectName, u32>,
    lists: usize,
}

impl Drop for Bench {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the history with seed {} failed", self.seed);
        }
    }
}

impl Bench {
    fn new(seed: u64) -> Self {
        let now = Instant::now();
        let mut bench = Self {
            seed,
            rng: Rng::with_seed(seed),
            now,
            server: Server::new("Thing"),
            client: Client::new(seed, now),
            mirror: BTreeMap::new(),
            lists: 0,
        };
        bench.write(10);
        bench.run(SECOND);
        bench
    }

    fn write(&mut self, count: usize) {
        for _ in 0..count {
            let name = ObjectName::new("", &self.rng.char('a'..='h').to_string());
            if self.server.objects().contains_key(&name) && self.rng.u8(..3) == 0 {
                self.server.delete(&name);
            } else {
                self.server.put(name, self.rng.u32(..));
            }
        }
    }

    fn inject(&mut self, fault: Fault) {
        self.server.inject(fault, self.now);
    }

    fn step(&mut self) {
        for (change, _) in self.client.step(&self.server, self.now) {
            self.lists += usize::from(matches!(change, Change::Replace(_)));
            match change {
                Change::Put(name, object) => drop(self.mirror.insert(name, object)),
                Change::Remove(name) => drop(self.mirror.remove(&name)),
                Change::Replace(objects) => {
                    let objects = objects.into_iter();
                    let objects = objects.map(|(name, object)| (name, object.unwrap()));
                    self.mirror = objects.collect();
                }
            }
        }
        let wait = self.client.deadline() - self.now;
        assert!(!wait.is_zero());
        assert!(wait <= 150 * SECOND, "a wait of {wait:?}");
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        let before = self.client.requests;
        self.step();
        while self.now < end {
            self.now = self.client.deadline().min(end);
            self.step();
        }
        // Back-off starts with seven quick attempts. Each may ask for the version first, or list both ways.
        let allowed = 20 + time.as_secs() / 4;
        let made = self.client.requests - before;
        assert!(made as u64 <= allowed, "{made} requests in {time:?}");
    }

    fn history(&mut self, faults: &[Fault]) {
        for _ in 0..self.rng.u8(1..30) {
            if self.rng.u8(..8) == 0 {
                self.server.streaming = self.rng.choice(Streaming::ALL).unwrap();
            }
            match self.rng.u8(..5) {
                0 | 1 => {
                    let count = self.rng.usize(1..6);
                    self.write(count);
                }
                2 => {
                    let fault = faults[self.rng.usize(..faults.len())];
                    self.inject(fault);
                }
                _ => {
                    // From a millisecond to nine minutes, each order of size as often.
                    let longest = 2 << self.rng.u8(..19);
                    let time = Duration::from_millis(self.rng.u64(1..longest));
                    self.run(time);
                }
            }
        }
    }

    #[track_caller]
    fn assert_in_step_after(&mut self, time: Duration) {
        self.run(time);
        assert_eq!(&self.mirror, self.server.objects());
    }

    /// Equal objects may be luck. A watch that works brings the next change at once.
    #[track_caller]
    fn assert_watching(&mut self) {
        self.write(1);
        self.assert_in_step_after(SECOND);
        assert!(self.client.is_current);
    }
}

fn benches(count: u64) -> impl Iterator<Item = Bench> {
    (0..count).map(Bench::new)
}

#[test]
fn the_mirror_is_right_soon_after_any_fault_but_a_restore() {
    let mut faults = Fault::ALL.to_vec();
    faults.retain(|&fault| fault != Fault::Restore);
    for mut bench in benches(1000) {
        bench.history(&faults);
        bench.assert_in_step_after(BOUND);
        bench.assert_watching();
    }
}

#[test]
fn the_mirror_is_right_one_period_after_any_fault() {
    let mut faults = Fault::ALL.to_vec();
    faults.extend([Fault::Restore; 3]);
    for mut bench in benches(1000) {
        bench.history(&faults);
        bench.assert_in_step_after(BOUND_AFTER_RESTORE);
        bench.assert_watching();
    }
}

#[test]
fn a_watch_that_can_resume_costs_no_list() {
    for mut bench in benches(200) {
        bench.history(&[Fault::Break, Fault::Outage, Fault::Throttle]);
        bench.assert_in_step_after(BOUND_AFTER_RESTORE);
        assert_eq!(bench.lists, 1);
    }
}

#[test]
fn a_version_that_has_gone_back_is_found_at_once() {
    for mut bench in benches(20) {
        // This uses up the comparison that a break is allowed.
        bench.inject(Fault::Break);
        bench.run(30 * SECOND);
        bench.inject(Fault::Restore);
        bench.assert_in_step_after(SECOND);
    }
}

#[test]
fn versions_that_were_used_again_are_found_soon_after_the_break() {
    for mut bench in benches(20) {
        bench.inject(Fault::Restore);
        bench.write(6);
        bench.assert_in_step_after(5 * SECOND);
    }
}

#[test]
fn a_410_brings_one_list_and_is_no_failure() {
    for mut bench in benches(20) {
        bench.run(30 * SECOND);
        bench.inject(Fault::Compact);
        bench.write(3);
        bench.step();
        assert!(bench.client.is_current);
        bench.assert_in_step_after(SECOND);
        assert_eq!(bench.lists, 2);
    }
}

#[test]
fn watches_that_end_at_once_do_not_count_as_current() {
    for mut bench in benches(20) {
        bench.inject(Fault::ShortWatches);
        bench.run(5 * SECOND);
        assert!(!bench.client.is_current);
    }
}

/// For what the fake's interface does not show.
fn watcher(period: Duration, now: Instant) -> Watcher<u32> {
    let kind = Kind {
        name: "Thing",
        plural: "things",
        optional: true,
    };
    Watcher::new(kind, period, &Arc::default(), Rng::with_seed(0), now)
}

fn outputs(watcher: &mut Watcher<u32>) -> String {
    let outputs: Vec<_> = std::iter::from_fn(|| watcher.output()).collect();
    format!("{outputs:?}")
}

fn object(name: &str, object: Result<Option<u32>, String>) -> Event<u32> {
    let reading = Reading {
        name: ObjectName::new("", name),
        version: "2".to_owned(),
        object,
        remarks: Vec::new(),
        warning: None,
        trigger: None,
    };
    Event::Object(reading, Bytes::new())
}

fn stamp(now: Instant) -> Stamp {
    Stamp {
        received: now,
        decoded: now,
        trigger: None,
    }
}

fn watching(period: Duration, now: Instant) -> Watcher<u32> {
    let mut watcher = watcher(period, now);
    watcher.take_list(List::default(), "1".to_owned(), now);
    outputs(&mut watcher);
    assert!(matches!(watcher.request(now), Request::Watch(..)));
    watcher.note_open(now);
    watcher
}

#[test]
fn an_optional_api_is_absent_only_if_it_was_never_listed() {
    let now = Instant::now();
    let mut new = watcher(900 * SECOND, now);
    new.fail(Cause::Refused(404, None), String::new(), now);
    assert_eq!(outputs(&mut new), "[Absent, Change(Replace([]), None)]");
    assert!(matches!(new.request(now), Request::Wait(until) if until == now + 300 * SECOND));

    let mut listed = watching(900 * SECOND, now);
    listed.fail(Cause::Refused(404, None), String::new(), now);
    assert_eq!(outputs(&mut listed), "[Failed]");
}

#[test]
fn a_change_is_sent_before_it_is_hashed() {
    let now = Instant::now();
    let mut watcher = watching(900 * SECOND, now);
    watcher.take_event(object("a", Ok(Some(7))), stamp(now));
    assert!(matches!(watcher.output(), Some(Output::Change(..))));
    assert_eq!(watcher.objects.digests.count(), 0);
    outputs(&mut watcher);
    assert_eq!(watcher.objects.digests.count(), 1);
}

#[test]
fn frequent_comparisons_do_not_keep_a_hung_watch_open() {
    let start = Instant::now();
    let mut watcher = watching(30 * SECOND, start);
    let mut comparisons = 0;
    while let Some(now) = watcher.deadline() {
        assert!(now - start <= 150 * SECOND);
        if let Some(comparison) = watcher.wake(now) {
            comparisons += 1;
            watcher.take_comparison(Ok(comparison), now);
        }
    }
    assert!(comparisons >= 3);
    assert_eq!(outputs(&mut watcher), "[Current, Failed]");
}
