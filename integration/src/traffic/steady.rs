//! A steady flow of new connections, in the background.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::flow::Outcome;
use super::target::{Frontend, Target};
use crate::network::Host;
use crate::wait::eventually;

/// Leaves the processor to the programs under test.
const PAUSE: Duration = Duration::from_micros(500);

/// What became of some connections.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// By backend.
    pub answered: BTreeMap<String, usize>,
    pub failed: BTreeMap<(Target, Outcome), usize>,
    /// When the last connection of a [`Steady`] that failed began.
    last_failure: Option<Instant>,
}

impl Tally {
    pub fn record(&mut self, target: Target, outcome: Outcome) {
        match outcome {
            Outcome::Answered(answer) => *self.answered.entry(answer.backend).or_default() += 1,
            failure => *self.failed.entry((target, failure)).or_default() += 1,
        }
    }

    pub fn failures(&self) -> usize {
        self.failed.values().sum()
    }

    pub fn total(&self) -> usize {
        self.answered.values().sum::<usize>() + self.failures()
    }

    #[track_caller]
    pub fn assert_no_failures(&self) {
        assert!(self.total() > 0, "no connection was made");
        assert!(self.failed.is_empty(), "connections failed: {self:?}");
    }

    /// Asserts that no connection failed that began more than `limit` after a fault.
    #[track_caller]
    pub fn assert_recovered_within(&self, limit: Duration, fault: Instant) {
        let outage = self.last_failure.map(|last| last.duration_since(fault));
        let outage = outage.unwrap_or_default();
        assert!(
            outage <= limit,
            "connections failed for {outage:?}: {self:?}"
        );
    }
}

/// Connects to each target in turn, one connection at a time, until it is stopped or dropped.
pub struct Steady {
    shared: Arc<Shared>,
    worker: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    tally: Mutex<Tally>,
}

impl Shared {
    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().expect("a sound tally")
    }

    fn record(&self, began: Instant, target: Target, outcome: Outcome) {
        let mut tally = self.tally();
        if outcome.backend().is_none() {
            tally.last_failure = Some(began);
        }
        tally.record(target, outcome);
    }
}

impl Steady {
    pub fn start(client: &Host, frontend: &Frontend) -> Self {
        let shared = Arc::new(Shared::default());
        let (client, targets, state) = (client.clone(), frontend.into_iter(), shared.clone());
        let worker = thread::spawn(move || {
            for target in targets
                .cycle()
                .take_while(|_| !state.stop.load(Ordering::Relaxed))
            {
                let began = Instant::now();
                let outcome = client.probe(target);
                state.record(began, target, outcome);
                thread::sleep(PAUSE);
            }
        });
        Self {
            shared,
            worker: Some(worker),
        }
    }

    /// Waits until `count` more connections have been tried.
    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let goal = self.shared.tally().total() + count;
        eventually("more connections", || self.shared.tally().total() >= goal);
    }

    /// Returns the tally so far, and starts a new one.
    pub fn take(&self) -> Tally {
        mem::take(&mut self.shared.tally())
    }

    pub fn stop(mut self) -> Tally {
        self.shared.stop.store(true, Ordering::Relaxed);
        if let Some(worker) = self.worker.take() {
            worker.join().expect("traffic to last until it is stopped");
        }
        self.take()
    }
}

impl Drop for Steady {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}
