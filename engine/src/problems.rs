//! Problems that last: each is logged when it begins, and counted until it ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::error::Error;
use std::hash::Hash;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use sluice_proto::admin::Problem;
use tracing::warn;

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
    pub const ALL: [Self; 7] = [
        Self::Unreadable,
        Self::Value,
        Self::Conflict,
        Self::SetAside,
        Self::Bind,
        Self::Preflight,
        Self::Kernel,
    ];

    pub fn label(self) -> &'static str {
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
#[derive(Debug, Default)]
pub struct Board {
    counts: [AtomicI64; ProblemKind::ALL.len()],
    /// Several parts of the agent may report the same.
    open: Mutex<BTreeMap<Problem, u32>>,
}

impl Board {
    pub fn count(&self, kind: ProblemKind) -> i64 {
        self.counts[kind as usize].load(Ordering::SeqCst)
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

    fn add(&self, kind: ProblemKind, message: String, by: i32) {
        let problem = Problem {
            kind: kind.label().to_owned(),
            message,
        };
        let mut open = self.open.lock().unwrap();
        let reporters = open.remove(&problem).unwrap_or(0).saturating_add_signed(by);
        if reporters > 0 {
            open.insert(problem, reporters);
        }
        self.counts[kind as usize].fetch_add(by.into(), Ordering::SeqCst);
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
    pub fn new(board: &Arc<Board>, kind: ProblemKind) -> Self {
        Self {
            kind,
            board: board.clone(),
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
            self.board.add(self.kind, begun.clone(), 1);
        }
        for ended in old.difference(&messages) {
            self.board.add(self.kind, ended.clone(), -1);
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
            self.board.add(self.kind, message, -1);
        }
    }
}

impl<K> Drop for Problems<K> {
    fn drop(&mut self) {
        self.retain(|_| false);
    }
}

/// An error and its causes, on one line.
pub fn describe(error: &dyn Error) -> String {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    let mut line = causes.next().map(ToString::to_string).unwrap_or_default();
    for cause in causes.map(ToString::to_string) {
        // Some libraries already quote their source.
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_problems_of_one_kind_hide_no_other_and_long_ones_are_cut() {
        let board = Arc::default();
        let mut ports = Problems::new(&board, ProblemKind::Bind);
        ports.set(&(), (0..300).map(|port| format!("port {port}")));
        let mut values = Problems::new(&board, ProblemKind::Value);
        values.set(&(), ["€".repeat(1000)]);

        let listed = board.list();
        assert_eq!(listed.len(), 100);
        assert_eq!(listed[99].message, "€".repeat(333));
    }
}
