//! The difference between two states of the table, and the operations that make it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use itertools::Itertools;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Operation, Set};

use super::sets::{SetId, target_key};
use super::{MEMBERS, Pool};
use crate::routing::{Frontend, Target};

/// What a group of operations is about.
///
/// Written in this order, a frontend's dependencies precede it, and its
/// cluster IP does not refuse clients before the ports of the same step are served.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    /// The rules, or something that no Service accounts for.
    Table,
    Pool(Pool),
    Frontend(Frontend),
    ClusterIp(IpAddr),
}

/// Operations that must be committed together. A batch may end after any unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub family: Family,
    pub scope: Scope,
    /// Never empty.
    pub operations: Vec<Operation>,
}

impl Unit {
    pub fn new(
        family: Family,
        scope: Scope,
        operations: impl IntoIterator<Item = Operation>,
    ) -> Option<Self> {
        let operations: Vec<_> = operations.into_iter().collect();
        (!operations.is_empty()).then_some(Self {
            family,
            scope,
            operations,
        })
    }

    pub fn deletes_pool(&self) -> bool {
        let deletes_set = |operation| matches!(operation, &Operation::DeleteSet(_));
        matches!(self.scope, Scope::Pool(_)) && self.operations.iter().any(deletes_set)
    }

    /// The pool that loses a member, and so may have stale pins.
    pub fn shrunk_pool(&self) -> Option<&Pool> {
        let deletes = |operation| matches!(operation, &Operation::DeleteElements(..));
        match &self.scope {
            Scope::Pool(pool) if self.operations.iter().any(deletes) => Some(pool),
            _ => None,
        }
    }

    /// The number of elements that it adds or deletes.
    pub fn elements(&self) -> usize {
        let count = |operation: &Operation| match operation {
            Operation::AddElements(_, list) | Operation::DeleteElements(_, list) => list.len(),
            _ => 0,
        };
        self.operations.iter().map(count).sum()
    }
}

/// In the manner of `nft`, a line for each element.
impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut operations = self.operations.iter();
        operations.try_for_each(|operation| operation.display(self.family).fmt(f))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Edit {
    Delete,
    Add,
}

/// Edits, of which an addition and a deletion of the same thing cancel.
///
/// So a batch never names an element more often than it must, however many
/// events went into it.
#[derive(Debug)]
pub(super) struct Net<T>(pub BTreeMap<T, Edit>);

impl<T> Default for Net<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord> Net<T> {
    pub fn record(&mut self, edit: Edit, thing: T) {
        match self.0.entry(thing) {
            Entry::Vacant(entry) => drop(entry.insert(edit)),
            Entry::Occupied(entry) if *entry.get() != edit => drop(entry.remove()),
            Entry::Occupied(_) => {}
        }
    }

    fn merge(&mut self, later: Self) {
        if self.0.is_empty() {
            *self = later;
        } else {
            for (thing, edit) in later.0 {
                self.record(edit, thing);
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Diff {
    pools: Net<(Pool, Duration)>,
    members: Net<(Pool, Element)>,
    elements: Net<(Scope, SetId, Element)>,
}

impl Diff {
    pub(super) fn pool(&mut self, edit: Edit, pool: Pool, timeout: Duration) {
        self.pools.record(edit, (pool, timeout));
    }

    pub(super) fn member(&mut self, edit: Edit, pool: &Pool, target: Target) {
        self.member_element(edit, pool, pool.id().member(&target_key(target)));
    }

    pub(super) fn member_element(&mut self, edit: Edit, pool: &Pool, element: Element) {
        self.members.record(edit, (pool.clone(), element));
    }

    pub(super) fn element(&mut self, edit: Edit, scope: Scope, set: SetId, element: Element) {
        self.elements.record(edit, (scope, set, element));
    }

    /// Deletes an element that the kernel has, unless the plan adds the same.
    pub fn found(&mut self, scope: Scope, set: SetId, element: Element) {
        self.element(Edit::Delete, scope, set, element);
    }

    /// Without the members of pools.
    pub(super) fn into_elements(self) -> impl Iterator<Item = (Scope, SetId, Element)> {
        self.elements.0.into_keys()
    }

    pub fn is_empty(&self) -> bool {
        self.pools.0.is_empty() && self.members.0.is_empty() && self.elements.0.is_empty()
    }

    pub fn merge(&mut self, later: Self) {
        self.pools.merge(later.pools);
        self.members.merge(later.members);
        self.elements.merge(later.elements);
    }

    /// Hands out the operations, in an order in which they can be written.
    pub fn write(self, family: Family, to: &mut impl FnMut(Unit)) {
        let mut emit = |scope, operations| Unit::new(family, scope, operations).map(&mut *to);
        let mut retired = Vec::new();
        for (pool, edits) in &self.pools.0.into_iter().chunk_by(|((p, _), _)| p.clone()) {
            match edits.max_by_key(|(_, edit)| *edit) {
                Some(((_, timeout), Edit::Add)) => {
                    emit(Scope::Pool(pool.clone()), pool.create(timeout));
                }
                _ => retired.push(pool),
            }
        }
        for (pool, edits) in &self.members.0.into_iter().chunk_by(|((p, _), _)| p.clone()) {
            let edits = edits.map(|((_, element), edit)| (edit, (), element));
            let operations = operations(edits, |()| MEMBERS);
            emit(Scope::Pool(pool), operations);
        }
        let elements = self.elements.0.into_iter();
        for (scope, edits) in &elements.chunk_by(|((scope, ..), _)| scope.clone()) {
            let edits = edits.map(|((_, set, element), edit)| (edit, set, element));
            emit(scope, operations(edits, SetId::set));
        }
        // Last, because a chain cannot go while a map jumps to it.
        for pool in retired {
            emit(Scope::Pool(pool.clone()), pool.delete());
        }
    }
}

/// Deletions come first: they free the keys of the elements that are replaced.
pub(super) fn operations<S: Ord>(
    edits: impl Iterator<Item = (Edit, S, Element)>,
    set: impl Fn(S) -> Set,
) -> Vec<Operation> {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (edit, id, element) in edits {
        lists.entry((edit, id)).or_default().push(element);
    }
    let operation = |((edit, id), elements)| match edit {
        Edit::Delete => Operation::DeleteElements(set(id), elements),
        Edit::Add => Operation::AddElements(set(id), elements),
    };
    lists.into_iter().map(operation).collect()
}
