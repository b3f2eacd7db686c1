//! The failures of readiness probes that no change has taken yet.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::clock::seconds;
use crate::cluster::pod::Probe;

/// How long after the last failure that was seen the pod may turn unready, beyond one period.
const PATIENCE_SECONDS: f64 = 10.0;
/// For each pod. Kubelets drop Events long before.
const MOST_FAILURES: usize = 64;

/// When its Event came, and what that said.
pub type Failure = (Timestamp, String);

/// By the pod's UID.
#[derive(Default)]
pub struct Failures(HashMap<String, Vec<Failure>>);

impl Failures {
    pub fn add(&mut self, uid: String, failure: Failure) {
        let failures = self.0.entry(uid).or_default();
        if failures.len() == MOST_FAILURES {
            failures.remove(0);
        }
        failures.push(failure);
    }

    pub fn forget(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    /// Those in a row that have made the pod unready. A success leaves no Event, only a gap.
    pub fn take(&mut self, uid: &str, probe: Option<&Probe>, unready: Timestamp) -> Vec<Failure> {
        let gap = probe.map_or(0.0, Probe::gap_seconds);
        let threshold = probe.map_or(1, |probe| probe.failure_threshold);
        let mut earlier = self.0.remove(uid).unwrap_or_default();
        let mut row = Vec::<Failure>::new();
        for _ in 0..threshold {
            let (next, allowed) = match row.first() {
                Some((next, _)) => (*next, gap),
                None => (unready, gap + PATIENCE_SECONDS),
            };
            match earlier.pop_if(|(at, _)| seconds(*at, next) < allowed) {
                Some(failure) => row.insert(0, failure),
                None => break,
            }
        }
        row
    }
}
