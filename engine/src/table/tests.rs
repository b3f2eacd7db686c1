mod diffs;
mod histories;

use sluice_proto::netlink::Family;

use super::fake::Fake;
use super::{Diff, Table, Unit};
use crate::routing::{Routing, Update};

/// Routing, one family's table, and what the kernel would hold.
struct Bench {
    routing: Routing,
    table: Table,
    kernel: Fake,
}

impl Bench {
    fn new(routing: Routing, family: Family) -> Self {
        let mut kernel = Fake::new(family);
        let (table, _) = resync(&routing, &mut kernel);
        Self {
            routing,
            table,
            kernel,
        }
    }

    /// Commits the updates as one batch, and returns it.
    fn apply(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<Unit> {
        let (family, mut batch, mut units) = (self.kernel.family, Diff::default(), Vec::new());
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
        units.iter().for_each(|unit| self.kernel.commit(unit));
        units
    }

    /// Starts over on top of what the kernel holds, and returns what that writes.
    fn restart(&mut self) -> Vec<Unit> {
        let units;
        (self.table, units) = resync(&self.routing, &mut self.kernel);
        units
    }
}

fn resync(routing: &Routing, kernel: &mut Fake) -> (Table, Vec<Unit>) {
    let (found, mut units) = (kernel.found(), Vec::new());
    let shape = routing.shapes()[kernel.family as usize].clone();
    let table = Table::adopt(shape, routing.everything(), &found);
    let leftovers = table.resync(found, &mut |unit| units.push(unit));
    units.extend(leftovers);
    units.iter().for_each(|unit| kernel.commit(unit));
    (table, units)
}

fn text(units: &[Unit]) -> String {
    units.iter().map(ToString::to_string).collect()
}
