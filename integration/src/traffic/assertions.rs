//! Assertions about what a client finds at every target of a frontend.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use super::flow::{Answer, Outcome};
use super::target::{Frontend, Target};
use crate::network::{Host, Ips};

/// Namespaces pass packets within microseconds, so this much silence is a drop.
const SILENCE: Duration = Duration::from_millis(200);

impl Host {
    /// Asks once on a new flow, which must be answered.
    #[track_caller]
    pub fn answer(&self, target: Target) -> Answer {
        match self.probe(target) {
            Outcome::Answered(answer) => answer,
            outcome => panic!("from {} to {target:?}: {outcome:?}", self.name),
        }
    }

    /// Asserts that new connections are all answered, by each of `backends` and by no other.
    #[track_caller]
    pub fn assert_reaches(&self, frontend: &Frontend, backends: &[&Host]) {
        let expected: BTreeSet<_> = backends.iter().map(|host| host.name.clone()).collect();
        // With n + 1 backends in use, k × (n + 1) draws miss a given one with a chance below e^-k.
        // So a stray backend shows at nearly every target, and bad luck never hides a wanted one.
        let (least, most) = (6 * (backends.len() + 1), 30 * (backends.len() + 1));
        for target in frontend {
            let mut seen = BTreeSet::new();
            for draw in 1..=most {
                seen.insert(self.answer(target).backend);
                if draw >= least && seen.is_superset(&expected) {
                    break;
                }
            }
            assert_eq!(seen, expected, "backends from {} to {target:?}", self.name);
        }
    }

    /// Asserts that new connections are answered, and that backends see them come from `source`.
    #[track_caller]
    pub fn assert_seen_as(&self, frontend: &Frontend, source: Ips) {
        for target in frontend {
            let (seen, expected) = (self.answer(target).source, source.get(target.family()));
            assert_eq!(seen, expected, "source from {} to {target:?}", self.name);
        }
    }

    /// Asserts that new connections are refused, in either way.
    #[track_caller]
    pub fn assert_refused(&self, frontend: &Frontend) {
        for target in frontend {
            let (name, outcome) = (&self.name, self.probe(target));
            assert!(
                outcome.is_refusal(),
                "from {name} to {target:?}: {outcome:?}, not a refusal"
            );
        }
    }

    /// Asserts that new connections get no reply of any kind.
    #[track_caller]
    pub fn assert_dropped(&self, frontend: &Frontend) {
        let outcomes: Vec<_> = thread::scope(|scope| {
            let ask = |target| scope.spawn(move || (target, self.flow(target).ask_within(SILENCE)));
            let probes: Vec<_> = frontend.into_iter().map(ask).collect();
            let outcomes = probes.into_iter().map(|probe| probe.join());
            outcomes.collect::<Result<_, _>>().expect("probes to end")
        });
        for (target, outcome) in outcomes {
            assert_eq!(
                outcome,
                Outcome::Silence,
                "from {} to {target:?}",
                self.name
            );
        }
    }
}
