//! The units of one scope that could not be written, merged so that they never pile up.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use itertools::Itertools;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Operation, Set};

use super::diff::{Edit, Net, Scope, Unit, operations};
use super::sets::{Lane, SetId, read_target};
use crate::routing::{PoolShares, Target};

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

    /// For the backlog of a frontend, with the shares of its Local pool if that has any.
    pub fn unwritten(&self, family: Family, shares: Option<&PoolShares>) -> Unwritten {
        let has = |edit, id| self.edits(edit, id).next().is_some();
        let has_class = |edit| {
            let mut classes = Lane::Local.classes();
            classes.any(|class| has(edit, SetId::Upto(Lane::Local, class)))
        };
        let targets = |edit| {
            let slots = self.edits(edit, SetId::Slots(Lane::Local));
            slots.filter_map(move |slot| read_target(family, slot.data()?))
        };
        let mut planned = HashMap::<Target, u32>::new();
        if let Some(shares) = shares {
            planned.extend(
                shares
                    .members
                    .iter()
                    .map(|it| it.target)
                    .zip(shares.counts()),
            );
        }
        // An endpoint that only changes its slots, or gains some, is there already.
        let mut added = targets(Edit::Add).counts();
        added.retain(|target, count| *count >= planned.get(target).map_or(1, |&it| it as usize));
        let mut ips: HashSet<_> = added.keys().map(|target| target.ip).collect();
        for target in targets(Edit::Delete) {
            ips.remove(&target.ip);
        }
        Unwritten {
            all: has(Edit::Add, SetId::Frontends)
                || (has_class(Edit::Add) && !has_class(Edit::Delete)),
            ips,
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
