//! Packs units into batches, and keeps one Service's rejection from holding up the others.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Instant;

use tracing::trace;

use super::set_aside::{SetAside, owner};
use super::state::Counts;
use super::triage::{Blame, Remedy, triage};
use super::turn::Turn;
use crate::kernel::{CommitError, Kernel};
use crate::routing::Routing;
use crate::table::{Pool, Scope, Unit};

/// A large load is committed while it is being planned, so that it is never in memory whole.
const BUFFERED_ELEMENTS: usize = 2048;
/// The first batches of a new table.
const FEWEST_ELEMENTS: usize = 64;
const RETRIES: u32 = 3;

/// What the kernel has acknowledged.
#[derive(Debug)]
pub struct Written {
    /// When the first batch left.
    pub sent: Instant,
    pub batches: u32,
    pub elements: usize,
    /// Every scope whose plan or elements have changed.
    pub scopes: Vec<Scope>,
    /// The pools that may have stale pins.
    pub shrunk_pools: BTreeSet<Pool>,
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.batches, self.elements) {
            (0, _) => f.write_str("nothing"),
            (_, 0) => f.write_str("rules"),
            (_, 1) => f.write_str("1 element"),
            (_, elements) => write!(f, "{elements} elements"),
        }
    }
}

/// One run of units. After a failure it ignores the rest.
pub struct Batches<'a> {
    kernel: &'a mut dyn Kernel,
    routing: &'a Routing,
    counts: &'a mut Counts,
    set_aside: &'a mut SetAside,
    blame: Blame,
    units: Vec<Unit>,
    buffered: usize,
    has_sent: bool,
    starts_small: bool,
    written: Written,
    failure: Option<CommitError>,
}

impl<'a> Batches<'a> {
    pub fn new(turn: &'a mut Turn<'_>, set_aside: &'a mut SetAside, blame: Blame) -> Self {
        Self {
            written: Written {
                sent: turn.kernel.now(),
                batches: 0,
                elements: 0,
                scopes: Vec::new(),
                shrunk_pools: BTreeSet::new(),
            },
            kernel: turn.kernel,
            routing: &turn.desired.routing,
            counts: &mut turn.state.counts,
            set_aside,
            blame,
            units: Vec::new(),
            buffered: 0,
            has_sent: false,
            starts_small: false,
            failure: None,
        }
    }

    pub fn routing(&self) -> &'a Routing {
        self.routing
    }

    /// For empty sets. The kernel doubles a set's hash table only between commits, and inserts
    /// slowly into one that is too small. So each batch adds a small share to what is there.
    pub fn start_small(&mut self) {
        self.starts_small = true;
    }

    fn size(&self) -> usize {
        match self.starts_small {
            true => (self.written.elements / 16).clamp(FEWEST_ELEMENTS, BUFFERED_ELEMENTS),
            false => BUFFERED_ELEMENTS,
        }
    }

    pub fn push(&mut self, unit: Unit) {
        if self.failure.is_some() {
            return;
        }
        self.written.scopes.push(unit.scope.clone());
        // To an audit, a pool's new objects look like leftovers.
        if unit.elements() == 0 {
            self.written.scopes.push(Scope::Table);
        }
        let Some(unit) = self.set_aside.hold_or_return(unit, self.routing) else {
            return;
        };
        self.buffered += unit.elements().max(unit.operations.len());
        self.units.push(unit);
        if self.buffered >= self.size() {
            self.flush();
        }
    }

    /// Ends the batch here.
    pub fn flush(&mut self) {
        let mut units = std::mem::take(&mut self.units);
        self.buffered = 0;
        let mut retries = 0;
        while !units.is_empty() && self.failure.is_none() {
            let Err(error) = self.commit(&mut units) else {
                continue;
            };
            self.counts.commit_errors += 1;
            match triage(&error, self.blame, |scope| {
                owner(scope, self.routing).cloned()
            }) {
                Remedy::Retry if retries < RETRIES => retries += 1,
                Remedy::SetAside(culprits) => {
                    for (service, rejection) in culprits {
                        self.set_aside.add(service, rejection);
                    }
                    let pass = |unit| self.set_aside.hold_or_return(unit, self.routing);
                    units = units.into_iter().filter_map(pass).collect();
                }
                Remedy::Retry | Remedy::ReadBack => self.failure = Some(error),
            }
        }
    }

    /// Also writes what was held for Services that have gone, or are being tried again.
    pub fn finish(mut self) -> Result<Written, CommitError> {
        for unit in self.set_aside.release(self.routing) {
            self.push(unit);
        }
        self.flush();
        if let Some(error) = self.failure {
            return Err(error);
        }
        self.set_aside.end_problems();
        Ok(self.written)
    }

    /// Takes what the kernel has accepted out of `units`.
    fn commit(&mut self, units: &mut Vec<Unit>) -> Result<(), CommitError> {
        if !self.has_sent {
            self.has_sent = true;
            self.written.sent = self.kernel.now();
        }
        let count = self.kernel.commit(units)?;
        self.counts.commits += 1;
        self.written.batches += 1;
        for unit in units.drain(..count) {
            trace!("{} {unit}", unit.family);
            self.counts.elements_written += unit.elements() as u64;
            self.written.elements += unit.elements();
            self.written
                .shrunk_pools
                .extend(unit.shrunk_pool().cloned());
        }
        Ok(())
    }
}
