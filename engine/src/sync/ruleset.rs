//! The one owner of what the kernel has: the planned tables, less the edits that are yet to
//! be committed, less those that are held for Services that are set aside.

use std::sync::Arc;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::Element;
use tracing::warn;

use super::batches::{Batches, Written};
use super::set_aside::SetAside;
use super::triage::Blame;
use super::turn::Turn;
use crate::kernel::{CommitError, Kernel, ReadError};
use crate::problems::{Board, ProblemKind, Problems};
use crate::routing::{PortChange, PortId, Routing};
use crate::table::{Damage, Diff, Found, Leftovers, Scope, Table};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the table")]
    Read(#[from] ReadError),
    #[error("cannot write the table (`sluice --check` tests this kernel)")]
    Write(#[from] CommitError),
}

pub struct Resynced {
    pub written: Written,
    /// The kernel may have more than the plan: another program's commit, or leftovers.
    pub needs_audit: bool,
}

pub struct Ruleset {
    /// One for each family. Empty while the kernel's state is unknown.
    tables: Vec<Table>,
    diffs: [Diff; Family::ALL.len()],
    set_aside: SetAside,
    overflows: Problems<PortId>,
}

pub fn read(kernel: &mut dyn Kernel, routing: &Routing) -> Result<Vec<Found>, ReadError> {
    routing
        .families()
        .map(|family| kernel.survey(family))
        .collect()
}

/// Dumps the tables of which [`read`] may have missed a part.
pub fn complete(found: &mut [Found], kernel: &mut dyn Kernel) -> Result<(), ReadError> {
    for found in found.iter_mut().filter(|found| found.is_partial) {
        let family = found.family();
        // Two large tables are never in memory together.
        *found = Found::absent(family);
        *found = kernel.table(family)?;
    }
    Ok(())
}

impl Ruleset {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            tables: Vec::new(),
            diffs: Default::default(),
            set_aside: SetAside::new(board),
            overflows: Problems::new(board, ProblemKind::Value),
        }
    }

    pub fn is_known(&self) -> bool {
        !self.tables.is_empty()
    }

    pub fn forget(&mut self) {
        self.tables.clear();
        self.diffs = Default::default();
    }

    pub fn set_aside(&self) -> &SetAside {
        &self.set_aside
    }

    /// Plans one update's changes for the next commit. Returns whether any element changes.
    pub fn plan(&mut self, changes: &[PortChange]) -> bool {
        if !self.is_known() {
            // There is no telling which elements would have changed.
            return !changes.is_empty();
        }
        let mut is_effective = false;
        for table in &mut self.tables {
            let family = table.family();
            let mut diff = Diff::default();
            for change in changes.iter().filter(|change| change.port.family == family) {
                table.apply(change, &mut diff);
                self.overflows
                    .set(&change.port, table.overflow(&change.port));
            }
            is_effective |= !diff.is_empty();
            self.diffs[family as usize].merge(diff);
        }
        is_effective
    }

    /// The families in which the next commit changes elements.
    pub fn changed_families(&self) -> Vec<Family> {
        let has_edits = |family: &Family| !self.diffs[*family as usize].is_empty();
        Family::ALL.into_iter().filter(has_edits).collect()
    }

    /// Writes what has been planned since the last commit.
    pub fn commit(&mut self, turn: &mut Turn<'_>) -> Result<Written, CommitError> {
        let mut batches = Batches::new(turn, &mut self.set_aside, Blame::Drift);
        for (table, shape) in self.tables.iter_mut().zip(batches.routing().shapes()) {
            let diff = std::mem::take(&mut self.diffs[shape.family as usize]);
            diff.write(shape.family, &mut |unit| batches.push(unit));
            if let Some(unit) = table.reshape(shape) {
                batches.push(unit);
            }
        }
        batches.finish().inspect_err(|_| self.forget())
    }

    /// Writes what is held for the Services that are set aside, and nothing else.
    pub fn retry(&mut self, turn: &mut Turn<'_>) -> Result<Written, CommitError> {
        let blame = self.set_aside.blame();
        self.set_aside.unblock();
        let batches = Batches::new(turn, &mut self.set_aside, blame);
        batches.finish().inspect_err(|_| self.forget())
    }

    /// Whether the kernel has the whole plan, but for what other programs have done.
    pub fn is_written(&self) -> bool {
        self.is_known() && self.set_aside.is_empty() && self.diffs.iter().all(Diff::is_empty)
    }

    /// Looks up one step's worth of the damage, and plans what puts it right. Returns those scopes.
    pub fn plan_mending(
        &mut self,
        damage: &mut Damage,
        turn: &mut Turn<'_>,
    ) -> Result<Vec<Scope>, ReadError> {
        /// A lookup takes as long as the writing of so many elements.
        const LOOKUP: usize = 4;
        let mut scopes = Vec::new();
        let mut work = 0;
        while work < turn.desired.step
            && let Some((family, scope, keys)) = damage.pop()
        {
            let Some(table) = self.tables.iter().find(|it| it.family() == family) else {
                continue;
            };
            let mut diff = Diff::default();
            work += table.plan_keys(&scope, &keys, &turn.desired.routing, &mut diff) / 4;
            work += LOOKUP * keys.len();
            for (set, key) in keys {
                let name = set.set().name;
                if let Some(element) = turn.kernel.element(family, &name, &Element::new(key))? {
                    diff.found(scope.clone(), set, element);
                }
            }
            self.diffs[family as usize].merge(diff);
            scopes.push(scope);
        }
        Ok(scopes)
    }

    /// Plans from scratch, and writes the difference from what was `found`.
    pub fn resync(
        &mut self,
        found: Vec<Found>,
        blame: Blame,
        turn: &mut Turn<'_>,
    ) -> Result<Resynced, Error> {
        if found.iter().all(Found::exists) {
            return Ok(self.write_difference(found, blame, turn)?);
        }
        // A load from nothing is faster unheard. The generation tells if that hid anything.
        let before = turn.kernel.generation()?;
        turn.kernel.listen(false)?;
        let outcome = self.write_difference(found, blame, turn);
        turn.kernel.listen(true).inspect_err(|_| self.forget())?;
        let mut resynced = outcome?;
        let expected = before.wrapping_add(resynced.written.batches);
        resynced.needs_audit |= turn.kernel.generation().ok() != Some(expected);
        Ok(resynced)
    }

    fn write_difference(
        &mut self,
        found: Vec<Found>,
        blame: Blame,
        turn: &mut Turn<'_>,
    ) -> Result<Resynced, CommitError> {
        let blame = blame.max(self.set_aside.blame());
        self.set_aside.forget();
        let mut batches = Batches::new(turn, &mut self.set_aside, blame);
        if !found.iter().any(Found::exists) {
            batches.start_small();
        }
        for unit in found.iter().filter_map(Found::wake) {
            batches.push(unit);
        }
        batches.flush();

        let routing = batches.routing();
        let mut tables = Vec::new();
        let mut leftovers = Vec::new();
        let mut pools = Vec::new();
        for (shape, found) in routing.shapes().iter().zip(found) {
            let table = Table::adopt(shape.clone(), routing.everything(), &found);
            // While the table was wrong, any pin may have gone astray. A new one has none.
            if found.exists() {
                pools.extend(table.pools());
            }
            leftovers.push(table.resync(found, &mut |unit| batches.push(unit)));
            tables.push(table);
        }
        let mut written = batches.finish()?;
        // A sweep goes by the kernel's members, and those of such a pool may not be there yet.
        let held = self.set_aside.expected().scopes;
        pools.retain(|pool| !held.contains(&Scope::Pool(pool.clone())));
        written.shrunk_pools = pools.into_iter().collect();
        self.tables = tables;
        self.report_overflows(&turn.desired.routing);

        // Leftovers route nothing that is wanted, so the table serves even if they stay.
        let spare_pools = !self.set_aside.is_empty() && leftovers.iter().any(Leftovers::has_pools);
        self.set_aside.set_keeps_unused_pools(spare_pools);
        let mut needs_audit = false;
        for unit in leftovers
            .into_iter()
            .filter_map(|of| of.delete(spare_pools))
        {
            let family = unit.family;
            let mut batches = Batches::new(turn, &mut self.set_aside, Blame::Drift);
            batches.push(unit);
            match batches.finish() {
                Ok(more) => written.batches += more.batches,
                Err(error) => {
                    turn.state.counts.cleanup_failures[family as usize] += 1;
                    warn!("cannot delete what is left over in the table: {error}");
                    needs_audit = true;
                }
            }
        }
        Ok(Resynced {
            written,
            needs_audit,
        })
    }

    fn report_overflows(&mut self, routing: &Routing) {
        self.overflows.retain(|port| routing.has_port(port));
        for table in &self.tables {
            for port in table.ports() {
                self.overflows.set(port, table.overflow(port));
            }
        }
    }
}
