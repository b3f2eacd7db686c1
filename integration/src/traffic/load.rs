//! New connections at a fixed rate, from clients that wait as real ones do.
//!
//! Unlike in [`super::Steady`], one that is slow holds up no other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::flow::Outcome;
use super::target::{Frontend, Protocol, Target};
use crate::network::Host;
use crate::wait::eventually;

/// 100 a second.
const INTERVAL: Duration = Duration::from_millis(10);

/// Long enough for the fourth SYN.
const TCP_PATIENCE: Duration = Duration::from_secs(8);
const UDP_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Attempt {
    pub client: String,
    pub target: Target,
    pub began: Instant,
    pub took: Duration,
    pub outcome: Outcome,
}

/// Takes the clients and their targets in turn, until it is stopped or dropped.
pub struct Load {
    shared: Arc<Shared>,
    worker: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    ended: Mutex<Vec<Attempt>>,
}

impl Shared {
    fn ended(&self) -> MutexGuard<'_, Vec<Attempt>> {
        self.ended.lock().expect("a sound list")
    }

    fn run(&self, paths: &[(Host, Target)]) {
        let mut due = Instant::now();
        thread::scope(|scope| {
            for (client, target) in paths.iter().cycle() {
                if self.stop.load(Ordering::Relaxed) {
                    return;
                }
                scope.spawn(|| {
                    let attempt = client.attempt(*target);
                    self.ended().push(attempt);
                });
                // A machine that has fallen behind does not catch up in a burst.
                due = Instant::now().max(due + INTERVAL);
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        });
    }
}

impl Host {
    /// Asks once on a new flow, and lets TCP repeat its SYN.
    pub fn attempt(&self, target: Target) -> Attempt {
        let mut flow = self.flow(target);
        let began = Instant::now();
        let outcome = match flow.connect_within(TCP_PATIENCE) {
            Err(failure) => failure,
            // Through the relay on localhost, the wait for an endpoint comes after the handshake.
            Ok(()) if target.protocol == Protocol::Tcp => flow.ask_within(TCP_PATIENCE),
            Ok(()) => flow.ask_within(UDP_PATIENCE),
        };
        Attempt {
            client: self.name.clone(),
            target,
            began,
            took: began.elapsed(),
            outcome,
        }
    }
}

impl Attempt {
    pub fn has_failed(&self) -> bool {
        self.outcome.backend().is_none()
    }
}

impl Load {
    pub fn start(paths: &[(&Host, Frontend)]) -> Self {
        let mut targets = Vec::new();
        for &(client, ref frontend) in paths {
            targets.extend(frontend.into_iter().map(|target| (client.clone(), target)));
        }
        let shared = Arc::new(Shared::default());
        let state = shared.clone();
        let worker = Some(thread::spawn(move || state.run(&targets)));
        Self { shared, worker }
    }

    /// Waits until `count` more attempts have ended.
    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let goal = self.shared.ended().len() + count;
        eventually("more connections", || self.shared.ended().len() >= goal);
    }

    /// Waits for those that are under way, and returns all.
    pub fn stop(mut self) -> Vec<Attempt> {
        self.shared.stop.store(true, Ordering::Relaxed);
        if let Some(worker) = self.worker.take() {
            worker.join().expect("traffic to last until it is stopped");
        }
        std::mem::take(&mut self.shared.ended())
    }

    /// Stops, and returns the number of attempts.
    #[track_caller]
    pub fn assert_no_failures(self) -> usize {
        let all = self.stop();
        assert!(!all.is_empty(), "no connection was made");
        let failed = Vec::from_iter(all.iter().filter(|attempt| attempt.has_failed()));
        assert!(
            failed.is_empty(),
            "{} of {} failed: {failed:?}",
            failed.len(),
            all.len()
        );
        all.len()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}
