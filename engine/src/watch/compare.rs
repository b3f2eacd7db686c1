//! Compares what the agent has been told with a fresh list.
//!
//! A restored etcd uses the same versions again for other changes. Once it has passed the agent's
//! version, the API server resumes a watch from there without an error, and only a list can tell.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::{Duration, Instant};

use crate::routing::ObjectName;

/// In the long run, periodic comparisons read at most one object in this time.
const TIME_PER_OBJECT: Duration = Duration::from_millis(250);

/// Versions are decimal numbers without leading zeros.
pub fn is_older(version: &str, than: &str) -> bool {
    (version.len(), version) < (than.len(), than)
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// For each object, the hashes of its name and of its encoding.
#[derive(Clone, Debug, Default)]
pub struct Digests(HashMap<u64, u64>);

impl Digests {
    pub fn put(&mut self, name: &ObjectName, encoded: &[u8]) {
        self.0.insert(hash(name), hash(encoded));
    }

    pub fn remove(&mut self, name: &ObjectName) {
        self.0.remove(&hash(name));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// The watch goes on during the list, so the list is compared with the state at its start.
#[derive(Debug)]
pub struct Comparison {
    version: String,
    unlisted: Digests,
    differs: bool,
}

impl Comparison {
    pub fn new(known: Digests, version: String) -> Self {
        Self {
            version,
            unlisted: known,
            differs: false,
        }
    }

    pub fn see_object(&mut self, name: &ObjectName, version: &str, encoded: &[u8]) {
        let known = self.unlisted.0.remove(&hash(name));
        // The watch brings what is newer.
        if !is_older(&self.version, version) {
            self.differs |= known != Some(hash(encoded));
        }
    }

    pub fn see_list_version(&mut self, version: &str) {
        self.differs |= is_older(version, &self.version);
    }

    /// An object that the list lacks is in order if the watch has since removed or changed it.
    pub fn differs(&self, now: &Digests) -> bool {
        let mut unlisted = self.unlisted.0.iter();
        self.differs || unlisted.any(|(name, digest)| now.0.get(name) == Some(digest))
    }
}

/// When to compare. Each `chance` is between 0 and 1, and keeps a cluster's nodes out of step.
#[derive(Debug)]
pub struct Schedule {
    /// `configSyncPeriod`.
    shortest_period: Duration,
    /// The time that one list is worth.
    cost: Duration,
    last: Option<Instant>,
    pub due: Instant,
}

impl Schedule {
    pub fn new(shortest_period: Duration, now: Instant) -> Self {
        Self {
            shortest_period,
            cost: Duration::ZERO,
            last: None,
            due: now + shortest_period,
        }
    }

    fn period(&self) -> Duration {
        self.shortest_period.max(self.cost)
    }

    pub fn note_list(&mut self, now: Instant, objects: usize, chance: f64) {
        self.cost = TIME_PER_OBJECT * u32::try_from(objects).unwrap_or(u32::MAX);
        self.due = now + self.period().mul_f64(1.0 - chance / 4.0);
    }

    pub fn note_comparison(&mut self, now: Instant, objects: usize, chance: f64) {
        self.last = Some(now);
        self.note_list(now, objects, chance);
    }

    pub fn note_failure(&mut self, now: Instant) {
        self.due = now + self.period() / 15;
    }

    /// A restore restarts the API server, which breaks every node's watches at once. So does a
    /// load balancer, again and again.
    pub fn note_break(&mut self, now: Instant, chance: f64) {
        let spread = Duration::from_secs(1) + self.cost / 10;
        let soon = now + spread.mul_f64(chance);
        let allowed = self.last.map_or(now, |last| last + self.period() / 3);
        self.due = self.due.min(soon.max(allowed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is an object: a letter for its name, its version, and a letter for its content.
    fn objects(words: &str) -> impl Iterator<Item = (ObjectName, &str, &[u8])> {
        words.split_whitespace().map(|word| {
            let version = word.trim_matches(char::is_alphabetic);
            (ObjectName::new("", &word[..1]), version, word.as_bytes())
        })
    }

    fn digests(words: &str) -> Digests {
        let mut digests = Digests::default();
        for (name, _, encoded) in objects(words) {
            digests.put(&name, encoded);
        }
        digests
    }

    #[test]
    fn only_what_the_watch_will_not_bring_is_a_difference() {
        const KNOWN: &str = "a5x b9x";
        for (story, listed, version, known_by_the_end, differs) in [
            ("the same", KNOWN, "9", KNOWN, false),
            ("changed since", "a5x b10y c11x", "12", KNOWN, false),
            ("deleted before the list", "a5x", "12", "a5x", false),
            ("deleted during the list", KNOWN, "12", "a5x", false),
            ("a lost change", "a5x b7x", "12", KNOWN, true),
            ("a version used again", "a5x b9y", "12", KNOWN, true),
            ("a lost creation", "a5x", "12", KNOWN, true),
            ("a lost deletion", "a5x b9x c2x", "12", KNOWN, true),
            ("gone back", KNOWN, "8", KNOWN, true),
        ] {
            let mut comparison = Comparison::new(digests(KNOWN), "9".to_owned());
            for (name, version, encoded) in objects(listed) {
                comparison.see_object(&name, version, encoded);
            }
            comparison.see_list_version(version);
            let found = comparison.differs(&digests(known_by_the_end));
            assert_eq!(found, differs, "{story}");
        }
    }

    #[test]
    fn comparisons_grow_rarer_with_the_cluster_and_breaks_cannot_multiply_them() {
        let start = Instant::now();
        for (objects, period, after_a_break) in [(40, 900, 2), (36_000, 9000, 901)] {
            let mut schedule = Schedule::new(Duration::from_secs(900), start);
            let due = |schedule: &Schedule| (schedule.due - start).as_secs();
            schedule.note_list(start, objects, 0.0);
            assert_eq!(due(&schedule), period);
            schedule.note_break(start, 1.0);
            assert_eq!(due(&schedule), after_a_break);
            schedule.note_comparison(start, objects, 0.0);
            schedule.note_break(start, 1.0);
            assert_eq!(due(&schedule), period / 3);
        }
    }
}
