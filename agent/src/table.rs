//! Decides what the kernel should hold: routes in, elements to write out.
//!
//! The rules never change with Services, only set elements do. The one
//! exception is affinity, which has objects for each pool.

mod affinity;
mod diff;
#[cfg(test)]
mod fake;
mod found;
mod port;
mod resync;
mod rules;
pub mod sets;
mod slots;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::Name;

pub use affinity::Pool;
use diff::Edit;
pub use diff::{Diff, Scope, Unit};
pub use found::Found;
use port::{Port, Shared};
pub use resync::sample;

use crate::routing::{PortChange, PortId, Shape};

/// The table's name, in each family.
pub const NAME: Name = Name::fixed("sluice");

/// One family's table, as it will be once every [`Diff`] has been committed.
#[derive(Debug)]
pub struct Table {
    shape: Shape,
    /// Boxed, because up to half of a map's room is empty.
    ports: HashMap<PortId, Box<Port>>,
    /// How many owners each shared element has.
    owners: HashMap<Shared, u32>,
}

impl Table {
    /// Plans from scratch. Each endpoint keeps the slot that it has in `found`.
    pub fn adopt(shape: Shape, ports: impl Iterator<Item = PortChange>, found: &Found) -> Self {
        let mut table = Self {
            shape,
            ports: HashMap::new(),
            owners: HashMap::new(),
        };
        for change in ports.filter(|change| change.port.family == found.family()) {
            let Some(route) = change.route else { continue };
            let port = Port::adopt(route, &change.endpoints, found);
            for shared in port.shared() {
                *table.owners.entry(shared).or_default() += 1;
            }
            table.ports.insert(change.port, Box::new(port));
        }
        table
    }

    pub fn family(&self) -> Family {
        self.shape.family
    }

    pub fn apply(&mut self, change: &PortChange, diff: &mut Diff) {
        let id = &change.port;
        if change.is_rerouted() {
            // What the two routes have in common cancels out in the diff.
            let port = self.ports.remove(id).map(|port| *port);
            if let Some(port) = &port {
                self.record(id, port, Edit::Delete, diff);
            }
            let Some(route) = &change.route else { return };
            let port = Port::rerouted(port, route.clone());
            self.record(id, &port, Edit::Add, diff);
            self.ports.insert(id.clone(), Box::new(port));
        }
        let Some(port) = self.ports.get_mut(id) else {
            return;
        };
        port.update(id, &change.endpoints, diff);
        for &(target, standing) in &change.endpoints {
            if let Some(edit) = port.set_hairpin(target, standing.hairpin) {
                share(&mut self.owners, Shared::Hairpin(target.ip), edit, diff);
            }
        }
    }

    /// Rewrites the chains that differ under a new shape.
    pub fn reshape(&mut self, shape: &Shape) -> Option<Unit> {
        if self.shape == *shape {
            return None;
        }
        let old = rules::chains(&std::mem::replace(&mut self.shape, shape.clone()));
        let changed = rules::chains(shape).into_iter();
        let changed = changed.filter(|chain| !old.contains(chain));
        Unit::new(shape.family, Scope::Table, changed.flat_map(rules::refill))
    }

    /// A warning, if a port has more endpoints than slots.
    pub fn overflow(&self, id: &PortId) -> Option<String> {
        let (service, limit) = (&id.service, self.ports.get(id)?.exceeded_limit()?);
        Some(format!(
            "Service {service} has more endpoints than slots: only {limit} get traffic"
        ))
    }

    /// Every pool that has affinity.
    pub fn pools(&self) -> impl Iterator<Item = Pool> {
        let pools = self.ports.iter().flat_map(|(id, port)| port.pools(id));
        pools.map(|(pool, _)| pool)
    }

    fn record(&mut self, id: &PortId, port: &Port, edit: Edit, diff: &mut Diff) {
        for (pool, timeout) in port.pools(id) {
            diff.pool(edit, pool, timeout);
        }
        port.elements(id, edit, diff);
        for shared in port.shared() {
            share(&mut self.owners, shared, edit, diff);
        }
    }
}

/// A shared element comes with its first owner and goes with its last.
fn share(owners: &mut HashMap<Shared, u32>, shared: Shared, edit: Edit, diff: &mut Diff) {
    match (owners.entry(shared), edit) {
        (Entry::Occupied(mut owners), Edit::Add) => *owners.get_mut() += 1,
        (Entry::Occupied(mut owners), Edit::Delete) if *owners.get() > 1 => *owners.get_mut() -= 1,
        (Entry::Occupied(last), Edit::Delete) => last.remove_entry().0.record(edit, diff),
        (Entry::Vacant(first), _) => {
            first.insert(1);
            shared.record(edit, diff);
        }
    }
}
