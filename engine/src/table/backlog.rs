//! The units of one scope that could not be written, merged so that they never pile up.

use std::collections::HashSet;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Operation, Set};

use super::diff::{Edit, Net, Scope, Unit, operations};
use super::sets::{Lane, SetId, read_target};
use crate::routing::Target;

#[derive(Debug, Default)]
pub struct Backlog {
    /// The last unit that made a pool's sets and chains.
    create: Vec<Operation>,
    elements: Net<(Set, Element)>,
}

impl Backlog {
    /// A pool's deletion is dropped, since the kernel may never have had the pool.
    pub fn add(&mut self, unit: Unit) {
        if unit.deletes_pool() {
            self.create.clear();
            return;
        }
        let mut create = Vec::new();
        for operation in unit.operations {
            match operation {
                Operation::AddElements(set, elements) => self.record(Edit::Add, &set, elements),
                Operation::DeleteElements(set, elements) => {
                    self.record(Edit::Delete, &set, elements);
                }
                other => create.push(other),
            }
        }
        if !create.is_empty() {
            self.create = create;
        }
    }

    fn record(&mut self, edit: Edit, set: &Set, elements: Vec<Element>) {
        for element in elements {
            self.elements.record(edit, (set.clone(), element));
        }
    }

    pub fn into_unit(self, family: Family, scope: Scope) -> Option<Unit> {
        let edits = self.elements.0.into_iter();
        let edits = edits.map(|((set, element), edit)| (edit, set, element));
        let elements = operations(edits, |set| set);
        Unit::new(family, scope, self.create.into_iter().chain(elements))
    }

    /// The endpoints that outside clients are to get, and do not have in another slot already.
    pub fn new_local_targets(&self, family: Family) -> impl Iterator<Item = Target> {
        let moved: HashSet<_> = self.local_targets(family, Edit::Delete).collect();
        self.local_targets(family, Edit::Add)
            .filter(move |target| !moved.contains(target))
    }

    fn local_targets(&self, family: Family, wanted: Edit) -> impl Iterator<Item = Target> {
        let slots = SetId::Slots(Lane::Local).set();
        let edits = self.elements.0.iter();
        edits
            .filter(move |((set, _), edit)| *set == slots && **edit == wanted)
            .filter_map(move |((_, element), _)| read_target(family, element.data()?))
    }
}
