//! The backstop: plans from scratch, and compares that with the kernel.
//!
//! Dumping a large set is slow, so an audit runs on a thread of its own, and the
//! table may change under it. It only names the scopes that differ.

use std::collections::HashSet;

use sluice_proto::nftables::Operation;

use crate::kernel::{Kernel, ReadError};
use crate::routing::{Routing, Shape, Snapshot};
use crate::table::{Scope, Table, Unit};

/// One true difference is enough to call for a repair.
const MOST_DIFFERENCES: usize = 1000;

pub type Findings = Result<Vec<Scope>, ReadError>;

/// What is known to differ, because a Service is set aside.
#[derive(Debug, Default)]
pub struct Expected {
    pub scopes: HashSet<Scope>,
    pub unused_pools: bool,
}

#[derive(Debug)]
pub struct Audit {
    shapes: Vec<Shape>,
    ports: Vec<Snapshot>,
    expected: Expected,
}

impl Audit {
    /// The kernel must be in step with `routing`.
    pub(super) fn new(routing: &Routing, expected: Expected) -> Self {
        Self {
            shapes: routing.shapes().to_vec(),
            ports: routing.snapshots().collect(),
            expected,
        }
    }

    pub fn run(mut self, kernel: &mut dyn Kernel) -> Findings {
        let mut differing = Vec::new();
        for shape in self.shapes {
            let family = shape.family;
            let found = kernel.table(family)?;
            let ports = self.ports.extract_if(.., |port| port.port.family == family);
            let table = Table::adopt(shape, ports.map(Snapshot::change), &found);
            let mut units = Vec::from_iter(found.wake());
            let leftovers = table.resync(found, &mut |unit| {
                if units.len() < MOST_DIFFERENCES && !self.expected.scopes.contains(&unit.scope) {
                    units.push(unit);
                }
            });
            units.extend(leftovers.delete(self.expected.unused_pools));
            for unit in units {
                if is_needed(kernel, &unit)? {
                    differing.push(unit.scope);
                }
            }
        }
        Ok(differing)
    }
}

/// A dump skips elements when others are deleted meanwhile. A lookup does not.
fn is_needed(kernel: &mut dyn Kernel, unit: &Unit) -> Result<bool, ReadError> {
    for operation in &unit.operations {
        let (set, elements, adding) = match operation {
            Operation::AddElements(set, elements) => (set, elements, true),
            Operation::DeleteElements(set, elements) => (set, elements, false),
            _ => return Ok(true),
        };
        for element in elements {
            if kernel.element(unit.family, &set.name, element)?.is_none() == adding {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
