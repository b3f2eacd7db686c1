//! The sweep of one pool, a step at a time.

use std::collections::HashMap;

use sluice_proto::nftables::{Concat, Element, Operation};

use crate::kernel::{CommitError, Kernel, ReadError};
use crate::table::{MEMBERS, Pool, Scope, Unit};

/// A pin that expires meanwhile fails its batch, so batches are small and passes repeat.
const PINS_PER_BATCH: usize = 256;
const PASSES: u32 = 5;

pub enum Step {
    /// There is more to do.
    Deleted(usize),
    Done,
}

pub struct PoolSweep {
    pool: Pool,
    /// What is left of this pass.
    stale: Vec<Element>,
    passes: u32,
    /// Why a batch of this pass failed. It holds up no other.
    failure: Option<CommitError>,
}

impl PoolSweep {
    pub fn new(pool: Pool) -> Self {
        Self {
            pool,
            stale: Vec::new(),
            passes: 0,
            failure: None,
        }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn step(&mut self, kernel: &mut dyn Kernel) -> Result<Step, ReadError> {
        if !self.stale.is_empty() {
            return Ok(Step::Deleted(self.delete_batch(kernel)));
        }
        let failure = self.failure.take();
        if self.passes == PASSES {
            return failure.map_or(Ok(Step::Done), |error| Err(error.into()));
        }
        self.passes += 1;
        self.stale = stale_clients(kernel, &self.pool)?;
        if self.stale.is_empty() {
            return Ok(Step::Done);
        }
        Ok(Step::Deleted(0))
    }

    fn delete_batch(&mut self, kernel: &mut dyn Kernel) -> usize {
        let rest = self.stale.len().saturating_sub(PINS_PER_BATCH);
        let clients = self.stale.split_off(rest);
        let delete = |map| Operation::DeleteElements(map, clients.clone());
        let operations = self.pool.pins().into_iter().map(delete);
        let scope = Scope::Pool(self.pool.clone());
        let unit = Unit::new(self.pool.family(), scope, operations);
        match kernel.commit(unit.as_slice()) {
            Ok(_) => clients.len(),
            Err(error) => {
                self.failure = Some(error);
                0
            }
        }
    }
}

/// Asks the kernel who the members are: by now a later commit may have changed them.
fn stale_clients(kernel: &mut dyn Kernel, pool: &Pool) -> Result<Vec<Element>, ReadError> {
    let family = pool.family();
    let maps = pool.pins();
    let mut parts = HashMap::<Concat, Vec<Concat>>::new();
    for (index, map) in maps.iter().enumerate() {
        kernel.elements(family, &map.name, &mut |pins| {
            for pin in pins {
                let part = pin.data().cloned();
                let parts = parts.entry(pin.key).or_default();
                // A dump may list a pin twice.
                if parts.len() == index {
                    parts.extend(part);
                }
            }
        })?;
    }
    let mut clients = HashMap::<Concat, Vec<Element>>::new();
    for (client, parts) in parts {
        // Half a pin is being written or is expiring, and sends no packet anywhere.
        if parts.len() == maps.len() {
            let endpoint = parts.iter().fold(Concat::default(), Concat::then);
            let pinned = clients.entry(endpoint).or_default();
            pinned.push(Element::new(client));
        }
    }
    let id = pool.id();
    let mut stale = Vec::new();
    for (endpoint, clients) in clients {
        let member = kernel.element(family, &MEMBERS.name, &id.member(&endpoint))?;
        if member.is_none() {
            stale.extend(clients);
        }
    }
    stale.sort_unstable();
    Ok(stale)
}
