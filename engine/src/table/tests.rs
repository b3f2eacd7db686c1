mod diffs;
mod histories;

use itertools::Itertools;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::Operation;

use super::{Diff, Table, Unit};
use crate::kernel::fake::Tables;
use crate::routing::{Routing, Update};

/// Routing, one family's table, and what the kernel would hold.
struct Bench {
    routing: Routing,
    table: Table,
    kernel: Tables,
}

impl Bench {
    fn new(routing: Routing, family: Family) -> Self {
        let mut kernel = Tables::default();
        let (table, _) = resync(&routing, family, &mut kernel);
        Self {
            routing,
            table,
            kernel,
        }
    }

    /// Commits the updates as one batch, and returns it.
    fn apply(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<Unit> {
        let (family, mut batch, mut units) = (self.table.family(), Diff::default(), Vec::new());
        for update in updates {
            let mut diff = Diff::default();
            for change in self
                .routing
                .apply(update)
                .iter()
                .filter(|c| c.port.family == family)
            {
                self.table.apply(change, &mut diff);
            }
            batch.merge(diff);
        }
        batch.write(family, &mut |unit| units.push(unit));
        units.extend(self.table.reshape(&self.routing.shapes()[family as usize]));
        commit(&mut self.kernel, &units);
        units
    }

    /// Starts over on top of what the kernel holds, and returns what that writes.
    fn restart(&mut self) -> Vec<Unit> {
        let units;
        (self.table, units) = resync(&self.routing, self.table.family(), &mut self.kernel);
        units
    }
}

fn resync(routing: &Routing, family: Family, kernel: &mut Tables) -> (Table, Vec<Unit>) {
    let (found, mut units) = (kernel.found(family), Vec::new());
    let shape = routing.shapes()[family as usize].clone();
    let table = Table::adopt(shape, routing.everything(), &found);
    let leftovers = table.resync(found, &mut |unit| units.push(unit));
    units.extend(leftovers.delete(false));
    commit(kernel, &units);
    (table, units)
}

/// Stricter than the kernel: a needless write fails too.
fn commit(kernel: &mut Tables, units: &[Unit]) {
    for unit in units {
        for operation in &unit.operations {
            assert_needed(kernel, unit.family, operation);
            let alone = Unit::new(unit.family, unit.scope.clone(), [operation.clone()]);
            kernel.commit(alone.as_slice()).unwrap();
        }
    }
}

fn assert_needed(kernel: &Tables, family: Family, operation: &Operation) {
    match operation {
        Operation::AddElements(set, elements) => {
            assert!(elements.iter().map(|element| &element.key).all_unique());
            for element in elements {
                assert_eq!(kernel.element(family, &set.name, element), None);
            }
        }
        Operation::DeleteElements(set, elements) => {
            for element in elements {
                assert_eq!(kernel.element(family, &set.name, element), Some(element));
            }
        }
        _ => {}
    }
}

fn text(units: &[Unit]) -> String {
    units.iter().map(ToString::to_string).collect()
}
