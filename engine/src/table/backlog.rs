//! The units of one scope that could not be written, merged so that they never pile up.

use std::collections::HashSet;
use std::net::IpAddr;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Operation, Set};

use super::diff::{Edit, Net, Scope, Unit, operations};
use super::sets::{Lane, SetId, read_target};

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

    /// For the backlog of a frontend.
    pub fn unwritten(&self, family: Family) -> Unwritten {
        let has = |edit, id| self.edits(edit, id).next().is_some();
        let has_class = |edit| {
            let mut classes = Lane::Local.classes();
            classes.any(|class| has(edit, SetId::Upto(Lane::Local, class)))
        };
        let ips = |edit| -> HashSet<IpAddr> {
            let slots = self.edits(edit, SetId::Slots(Lane::Local));
            let targets = slots.filter_map(|slot| read_target(family, slot.data()?));
            targets.map(|target| target.ip).collect()
        };
        Unwritten {
            all: has(Edit::Add, SetId::Frontends)
                || (has_class(Edit::Add) && !has_class(Edit::Delete)),
            // An endpoint that only changes its slot is there already.
            ips: &ips(Edit::Add) - &ips(Edit::Delete),
        }
    }

    fn edits(&self, wanted: Edit, id: SetId) -> impl Iterator<Item = &Element> {
        let name = id.set().name;
        let edits = self.elements.0.iter();
        edits
            .filter(move |((set, _), edit)| **edit == wanted && set.name == name)
            .map(|((_, element), _)| element)
    }
}

/// The local endpoints that a frontend's outside clients should reach, and do not yet.
#[derive(Debug, Default)]
pub struct Unwritten {
    all: bool,
    ips: HashSet<IpAddr>,
}

impl Unwritten {
    pub fn has(&self, ip: IpAddr) -> bool {
        self.all || self.ips.contains(&ip)
    }
}
