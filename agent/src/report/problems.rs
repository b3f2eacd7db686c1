//! Problems that last: each is logged when it begins, and counted until it ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use prometheus::IntGaugeVec;
use sluice_proto::admin::Problem;
use tracing::warn;

use super::Metrics;
use super::metrics::Registry;

#[derive(Clone, Copy, Debug)]
pub enum ProblemKind {
    /// An object that was skipped as a whole.
    Unreadable,
    /// A value that was left out of an object.
    Value,
    /// A frontend that two Services claim.
    Conflict,
    /// A Service whose elements the kernel rejects.
    SetAside,
    /// A port that cannot be listened on.
    Bind,
    /// Something about the node or its neighbours.
    Preflight,
    /// Work in the kernel that keeps failing.
    Kernel,
}

impl ProblemKind {
    const ALL: [Self; 7] = [
        Self::Unreadable,
        Self::Value,
        Self::Conflict,
        Self::SetAside,
        Self::Bind,
        Self::Preflight,
        Self::Kernel,
    ];

    fn label(self) -> &'static str {
        match self {
            Self::Unreadable => "unreadable",
            Self::Value => "value",
            Self::Conflict => "conflict",
            Self::SetAside => "set_aside",
            Self::Bind => "bind",
            Self::Preflight => "preflight",
            Self::Kernel => "kernel",
        }
    }
}

/// Every problem that is going on.
#[derive(Debug)]
pub struct Board {
    gauges: IntGaugeVec,
    /// Several parts of the agent may report the same.
    open: Mutex<BTreeMap<Problem, u32>>,
}

impl Board {
    pub(super) fn new(registry: &Registry) -> Self {
        let help = "Problems that are going on. The log names each.";
        let gauges = registry.gauges("sluice_problems", help, &["kind"]);
        // A series that appears only with its first event is lost to `increase`.
        for kind in ProblemKind::ALL {
            gauges.with_label_values(&[kind.label()]);
        }
        Self {
            gauges,
            open: Mutex::default(),
        }
    }

    /// At most 100. The kinds take turns, so that many of one kind hide no other.
    pub fn list(&self) -> Vec<Problem> {
        const MOST: usize = 100;
        let open = self.open.lock().unwrap();
        let mut kinds = ProblemKind::ALL.map(|kind| {
            let first = Problem {
                kind: kind.label().to_owned(),
                message: String::new(),
            };
            let problems = open.range(first..).map(|(problem, _)| problem);
            problems.take_while(move |problem| problem.kind == kind.label())
        });
        let mut listed = Vec::new();
        for _ in 0..MOST {
            listed.extend(kinds.iter_mut().filter_map(Iterator::next));
        }
        listed.truncate(MOST);
        listed.sort();
        listed.into_iter().map(shorten).collect()
    }

    fn count(&self, kind: ProblemKind, message: String, by: i32) {
        self.gauges
            .with_label_values(&[kind.label()])
            .add(by.into());
        let problem = Problem {
            kind: kind.label().to_owned(),
            message,
        };
        let mut open = self.open.lock().unwrap();
        let reporters = open.remove(&problem).unwrap_or(0).saturating_add_signed(by);
        open.extend((reporters > 0).then_some((problem, reporters)));
    }
}

/// A message may quote a value of any length. The log has it whole.
fn shorten(problem: &Problem) -> Problem {
    const MOST_BYTES: usize = 1000;
    let end = problem.message.floor_char_boundary(MOST_BYTES);
    Problem {
        kind: problem.kind.clone(),
        message: problem.message[..end].to_owned(),
    }
}

/// The problems of one kind that one part of the agent knows of, by their subject.
#[derive(Debug)]
pub struct Problems<K> {
    kind: ProblemKind,
    board: Arc<Board>,
    open: HashMap<K, BTreeSet<String>>,
}

impl<K: Clone + Eq + Hash> Problems<K> {
    pub fn new(metrics: &Metrics, kind: ProblemKind) -> Self {
        Self {
            kind,
            board: metrics.board.clone(),
            open: HashMap::new(),
        }
    }

    /// Replaces a subject's problems. Returns whether any is new.
    pub fn set(&mut self, subject: &K, messages: impl IntoIterator<Item = String>) -> bool {
        let messages: BTreeSet<_> = messages.into_iter().collect();
        if messages.is_empty() && self.open.is_empty() {
            return false;
        }
        let old = self.open.remove(subject).unwrap_or_default();
        for begun in messages.difference(&old) {
            warn!(problem = self.kind.label(), "{begun}");
            self.board.count(self.kind, begun.clone(), 1);
        }
        for ended in old.difference(&messages) {
            self.board.count(self.kind, ended.clone(), -1);
        }
        let any_new = !messages.is_subset(&old);
        if !messages.is_empty() {
            self.open.insert(subject.clone(), messages);
        }
        any_new
    }
}

impl<K> Problems<K> {
    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        let ended = self.open.extract_if(|subject, _| !keep(subject));
        for message in ended.flat_map(|(_, messages)| messages) {
            self.board.count(self.kind, message, -1);
        }
    }
}

impl<K> Drop for Problems<K> {
    fn drop(&mut self) {
        self.retain(|_| false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_problems_of_one_kind_hide_no_other_and_long_ones_are_cut() {
        let metrics = Metrics::new();
        let mut ports = Problems::new(&metrics, ProblemKind::Bind);
        ports.set(&(), (0..300).map(|port| format!("port {port}")));
        let mut values = Problems::new(&metrics, ProblemKind::Value);
        values.set(&(), ["€".repeat(1000)]);

        let listed = metrics.board.list();
        assert_eq!(listed.len(), 100);
        assert_eq!(listed[99].message, "€".repeat(333));
    }
}
