//! What is remembered of each object: its digest and its problems.

use std::collections::HashSet;
use std::sync::Arc;

use super::compare::Digests;
use super::messages::Reading;
use crate::problems::{Board, ProblemKind, Problems};
use crate::routing::ObjectName;

/// A list that is still arriving. It counts only once it is whole.
pub struct List<T> {
    objects: Vec<(ObjectName, Option<T>)>,
    names: HashSet<ObjectName>,
    digests: Digests,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self {
            objects: Vec::new(),
            names: HashSet::new(),
            digests: Digests::default(),
        }
    }
}

impl<T> List<T> {
    pub(super) fn contains(&self, name: &ObjectName) -> bool {
        self.names.contains(name)
    }

    pub(super) fn add(&mut self, reading: Reading<T>, encoded: &[u8]) {
        self.names.insert(reading.name.clone());
        self.digests.put(&reading.name, encoded);
        if let Some(object) = reading.object.transpose() {
            self.objects.push((reading.name, object.ok()));
        }
    }
}

pub struct Objects {
    pub digests: Digests,
    unreadable: Problems<ObjectName>,
    remarks: Problems<ObjectName>,
}

impl Objects {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            digests: Digests::default(),
            unreadable: Problems::new(board, ProblemKind::Unreadable),
            remarks: Problems::new(board, ProblemKind::Value),
        }
    }

    /// Returns whether any remark is new.
    pub fn note_problems<T>(&mut self, kind: &str, reading: &Reading<T>) -> bool {
        let name = &reading.name;
        let reason = reading.object.as_ref().err();
        let skipped = reason.map(|reason| format!("{kind} {name} is skipped: {reason}"));
        self.unreadable.set(name, skipped);
        let remarks = reading.remarks.iter();
        let remarks = remarks.map(|remark| format!("{kind} {name}: {remark}"));
        self.remarks.set(name, remarks)
    }

    pub fn remove(&mut self, name: &ObjectName) {
        self.unreadable.set(name, []);
        self.remarks.set(name, []);
        self.digests.remove(name);
    }

    /// Forgets what the list lacks, and returns what it has.
    pub fn replace<T>(&mut self, list: List<T>) -> Vec<(ObjectName, Option<T>)> {
        self.unreadable.retain(|name| list.names.contains(name));
        self.remarks.retain(|name| list.names.contains(name));
        self.digests = list.digests;
        list.objects
    }
}
