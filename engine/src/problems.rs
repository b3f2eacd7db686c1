//! Problems that last: each is logged when it begins, and counted until it ends.

use std::collections::btree_map::Entry;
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

/// The end of a message that many problems share. When it changes, none of them begins anew.
#[derive(Clone, Debug, Default)]
pub struct Reason(Arc<Mutex<String>>);

impl Reason {
    pub fn set(&self, text: String) {
        *self.0.lock().unwrap() = text;
    }
}

fn explained(message: &str, reason: Option<&Reason>) -> String {
    match reason {
        Some(reason) => format!("{message}: {}", reason.0.lock().unwrap()),
        None => message.to_owned(),
    }
}

#[derive(Debug, Default)]
struct Open {
    /// Several parts of the agent may report the same.
    reporters: u32,
    reason: Option<Reason>,
}

/// Every problem that is going on.
#[derive(Debug, Default)]
pub struct Board {
    counts: [AtomicI64; ProblemKind::ALL.len()],
    open: Mutex<BTreeMap<Problem, Open>>,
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
            let problems = open.range(problem(kind, String::new())..);
            problems.take_while(move |(problem, _)| problem.kind == kind.label())
        });
        let mut listed = Vec::new();
        for _ in 0..MOST {
            listed.extend(kinds.iter_mut().filter_map(Iterator::next));
        }
        listed.truncate(MOST);
        listed.sort_by_key(|&(problem, _)| problem);
        let shown = |(problem, open): (&Problem, &Open)| Problem {
            kind: problem.kind.clone(),
            message: shorten(&explained(&problem.message, open.reason.as_ref())),
        };
        listed.into_iter().map(shown).collect()
    }

    fn begin(&self, kind: ProblemKind, message: String, reason: Option<Reason>) {
        let mut open = self.open.lock().unwrap();
        let open = open.entry(problem(kind, message)).or_default();
        open.reporters += 1;
        open.reason = reason;
        self.counts[kind as usize].fetch_add(1, Ordering::SeqCst);
    }

    fn end(&self, kind: ProblemKind, message: String) {
        let mut open = self.open.lock().unwrap();
        if let Entry::Occupied(mut entry) = open.entry(problem(kind, message)) {
            entry.get_mut().reporters -= 1;
            if entry.get().reporters == 0 {
                entry.remove();
            }
        }
        self.counts[kind as usize].fetch_sub(1, Ordering::SeqCst);
    }
}

fn problem(kind: ProblemKind, message: String) -> Problem {
    Problem {
        kind: kind.label().to_owned(),
        message,
    }
}

/// A message may quote a value of any length. The log has it whole.
fn shorten(message: &str) -> String {
    const MOST_BYTES: usize = 1000;
    message[..message.floor_char_boundary(MOST_BYTES)].to_owned()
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
        self.set_with_reasons(subject, messages.into_iter().map(|message| (message, None)))
    }

    /// The same, for messages that may end in a reason which they share with others.
    pub fn set_with_reasons(
        &mut self,
        subject: &K,
        problems: impl IntoIterator<Item = (String, Option<Reason>)>,
    ) -> bool {
        let problems: BTreeMap<_, _> = problems.into_iter().collect();
        if problems.is_empty() && self.open.is_empty() {
            return false;
        }
        let mut ended = self.open.remove(subject).unwrap_or_default();
        let mut any_new = false;
        for (message, reason) in &problems {
            if !ended.remove(message) {
                let line = explained(message, reason.as_ref());
                warn!(problem = self.kind.label(), "{line}");
                self.board.begin(self.kind, message.clone(), reason.clone());
                any_new = true;
            }
        }
        for message in ended {
            self.board.end(self.kind, message);
        }
        if !problems.is_empty() {
            let messages = problems.into_keys().collect();
            self.open.insert(subject.clone(), messages);
        }
        any_new
    }
}

impl<K> Problems<K> {
    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        let ended = self.open.extract_if(|subject, _| !keep(subject));
        for message in ended.flat_map(|(_, messages)| messages) {
            self.board.end(self.kind, message);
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
