//! Start and repair are one routine: read the tables back, and write the difference.

use std::time::{Duration, Instant};

use sluice_engine::kernel::CommitError;
use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::table::{Found, Table};
use tracing::{info, warn};

use super::Applier;
use super::pace::Pace;
use super::writer::{Blame, Written};
use crate::kernel::{self};
use crate::report::{Extent, Metrics};

#[derive(Clone, Debug)]
pub enum Cause {
    Start,
    Tampered(String),
    Rejected,
    Audit,
    SetAside,
}

impl Cause {
    const LABELS: [&str; 3] = ["tampering", "rejection", "audit"];

    /// The label of a repair, and what to say of it. `None` if nothing was wrong.
    fn account(&self) -> Option<(&'static str, String)> {
        let [tampering, rejection, audit] = Self::LABELS;
        match self {
            Self::Start | Self::SetAside => None,
            Self::Tampered(culprit) => Some((tampering, format!("{culprit} changed it"))),
            Self::Rejected => Some((rejection, "a write failed".to_owned())),
            Self::Audit => Some((audit, "an audit found it wrong".to_owned())),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read the table")]
    Read(#[from] kernel::Error),
    #[error("cannot write the table (`sluice --check` tests this kernel)")]
    Write(#[from] CommitError),
}

/// When the next repair is due, and why.
pub struct Repairs {
    next: Option<(Instant, Cause)>,
    pace: Pace,
    last_failed: bool,
    problems: Problems<()>,
}

impl Repairs {
    pub fn new(metrics: &Metrics) -> Self {
        Cause::LABELS
            .into_iter()
            .for_each(|cause| drop(metrics.repairs(cause)));
        Self {
            next: Some((Instant::now(), Cause::Start)),
            pace: Pace::default(),
            last_failed: false,
            problems: Problems::new(&metrics.board, ProblemKind::Kernel),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.next.as_ref().map(|(due, _)| *due)
    }

    /// Whether the table is known or feared to be wrong.
    pub fn is_urgent(&self) -> bool {
        !matches!(self.next, None | Some((_, Cause::SetAside)))
    }

    pub fn ask(&mut self, cause: Cause) {
        self.ask_later(cause, Duration::ZERO);
    }

    /// Of two requests, the earlier stands. A culprit's name is the better reason.
    pub fn ask_later(&mut self, cause: Cause, delay: Duration) {
        let due = self.pace.allows(Instant::now() + delay);
        self.next = Some(match (self.next.take(), cause) {
            (None, cause) => (due, cause),
            (Some((old, Cause::SetAside)), cause)
            | (Some((old, Cause::Rejected | Cause::Audit)), cause @ Cause::Tampered(_))
            | (Some((old, cause)), _) => (old.min(due), cause),
        });
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Cause> {
        self.next
            .take_if(|(due, _)| *due <= now)
            .map(|(_, cause)| cause)
    }
}

impl Applier {
    pub(super) fn repair(&mut self, cause: Cause) {
        let began = Instant::now();
        self.report.health.set_waiting(began);
        let outcome = self.resync();
        let (metrics, took) = (self.report.metrics.clone(), began.elapsed());
        for shape in self.routing.shapes() {
            let family = metrics.compatible.family(shape.family);
            family.observe_sync(Extent::Full, took);
            family.sync_failures.inc_by(outcome.is_err().into());
        }
        self.repairs.pace.charge(began, took);
        self.repairs.last_failed = outcome.is_err();
        self.repairs
            .problems
            .set(&(), outcome.as_ref().err().map(|error| describe(error)));
        let Ok(written) = outcome else {
            return self.repairs.ask(cause);
        };
        let tables = self.tables.as_deref().unwrap_or_default();
        self.lease.renew(tables, Instant::now());
        if let Some((label, why)) = cause.account().filter(|_| written.tally.batches > 0) {
            metrics.repairs(label).inc();
            warn!("repaired the table after {why}: wrote {written} in {took:.1?}");
        } else if let Cause::Start = cause {
            let services = self.routing.sizes().services;
            info!(
                services,
                "in step with the cluster: wrote {written} in {took:.1?}"
            );
        }
        // While the table was wrong, any flow may have gone astray, and any pin.
        self.overflows.retain(|port| self.routing.has_port(port));
        for change in self.routing.everything() {
            let overflow = tables.iter().find_map(|table| table.overflow(&change.port));
            self.overflows.set(&change.port, overflow);
            self.pending.suspects.note(&change);
        }
        self.settle(written.sent, tables.iter().flat_map(Table::pools).collect());
    }

    pub(super) fn read_tables(&mut self) -> Result<Vec<Found>, kernel::Error> {
        let families = self.routing.shapes().iter().map(|shape| shape.family);
        families
            .map(|family| self.committer.socket.survey(family))
            .collect()
    }

    fn resync(&mut self) -> Result<Written, Error> {
        self.tables = None;
        self.pending.diffs = Default::default();
        let found = match self.found.take() {
            Some(found) => found,
            None => self.read_tables()?,
        };
        self.inherit(&found);
        if found.iter().all(Found::exists) {
            return Ok(self.write_difference(found)?);
        }
        // A load from nothing is faster unheard. The generation tells if that hid anything.
        let before = self.committer.socket.generation()?;
        self.monitor.pause().map_err(kernel::Error::from)?;
        let written = self.write_difference(found);
        self.monitor.listen().map_err(kernel::Error::from)?;
        let written = written?;
        if self.committer.socket.generation().ok()
            != Some(before.wrapping_add(written.tally.batches))
        {
            self.auditor.hurry();
        }
        Ok(written)
    }

    fn write_difference(&mut self, found: Vec<Found>) -> Result<Written, CommitError> {
        let blame = if self.repairs.last_failed {
            Blame::Service
        } else {
            Blame::Drift
        };
        self.committer.pardon();
        let mut writer = self.committer.begin(&self.routing, blame);
        found
            .iter()
            .filter_map(Found::wake)
            .for_each(|unit| writer.push(unit));
        writer.flush();

        let (mut tables, mut leftovers) = (Vec::new(), Vec::new());
        for (shape, found) in self.routing.shapes().iter().zip(found) {
            found
                .frontends()
                .for_each(|frontend| self.pending.suspects.note_gone(frontend));
            let table = Table::adopt(shape.clone(), self.routing.everything(), &found);
            leftovers.extend(table.resync(found, &mut |unit| writer.push(unit)));
            tables.push(table);
        }
        let mut written = writer.finish()?;
        self.tables = Some(tables);

        // Leftovers route nothing that is wanted, so the table serves even if they stay.
        for unit in leftovers {
            let metrics = self.report.metrics.compatible.family(unit.family);
            let mut writer = self.committer.begin(&self.routing, Blame::Drift);
            writer.push(unit);
            match writer.finish() {
                Ok(more) => written.tally.batches += more.tally.batches,
                Err(error) => {
                    metrics.cleanup_failures.inc();
                    warn!("cannot delete what is left over in the table: {error}");
                    self.auditor.hurry();
                }
            }
        }
        Ok(written)
    }
}
