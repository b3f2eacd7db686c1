//! Problems that last: each is logged when it begins, and counted until it ends.

use std::collections::HashMap;
use std::hash::Hash;

use prometheus::IntGauge;
use tracing::warn;

use super::Metrics;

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
    pub(super) const ALL: [Self; 7] = [
        Self::Unreadable,
        Self::Value,
        Self::Conflict,
        Self::SetAside,
        Self::Bind,
        Self::Preflight,
        Self::Kernel,
    ];

    pub(super) fn label(self) -> &'static str {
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

/// The problems of one kind that one part of the agent knows of, by their subject.
#[derive(Debug)]
pub struct Problems<K> {
    kind: ProblemKind,
    gauge: IntGauge,
    open: HashMap<K, Vec<String>>,
}

impl<K: Clone + Eq + Hash> Problems<K> {
    pub fn new(metrics: &Metrics, kind: ProblemKind) -> Self {
        Self {
            kind,
            gauge: metrics.problems.with_label_values(&[kind.label()]),
            open: HashMap::new(),
        }
    }

    /// Replaces a subject's problems. Returns whether any is new.
    pub fn set(&mut self, subject: &K, messages: impl IntoIterator<Item = String>) -> bool {
        let messages: Vec<_> = messages.into_iter().collect();
        if messages.is_empty() && self.open.is_empty() {
            return false;
        }
        let old = self.open.remove(subject).unwrap_or_default();
        let mut new = false;
        for message in messages.iter().filter(|message| !old.contains(message)) {
            warn!(problem = self.kind.label(), "{message}");
            new = true;
        }
        self.gauge.add(count(&messages) - count(&old));
        if !messages.is_empty() {
            self.open.insert(subject.clone(), messages);
        }
        new
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        for (_, ended) in self.open.extract_if(|subject, _| !keep(subject)) {
            self.gauge.sub(count(&ended));
        }
    }
}

impl<K> Drop for Problems<K> {
    fn drop(&mut self) {
        self.gauge.sub(self.open.values().map(|m| count(m)).sum());
    }
}

fn count(messages: &[String]) -> i64 {
    messages.len().try_into().unwrap_or(i64::MAX)
}
