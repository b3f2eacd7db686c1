//! Packs units into batches, and keeps one Service's rejection from holding up the others.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use tracing::trace;

pub use super::triage::Blame;
use super::triage::{Remedy, triage};
use crate::kernel::Socket;
use crate::report::Metrics;
use sluice_engine::kernel::CommitError;
use sluice_engine::problems::{ProblemKind, Problems};
use sluice_engine::routing::{ObjectName, Routing};
use sluice_engine::table::{Scope, Unit};

/// A large load is committed while it is being planned, so that it is never in memory whole.
const BUFFERED_ELEMENTS: usize = 2048;
const RETRIES: u32 = 3;

pub struct Committer {
    pub socket: Socket,
    metrics: Arc<Metrics>,
    /// Services that keep what the kernel has of them, until the next repair.
    aside: HashSet<ObjectName>,
    problems: Problems<ObjectName>,
    /// What has been written while an audit runs.
    noted: Option<HashSet<Scope>>,
}

impl Committer {
    pub fn new(socket: Socket, metrics: Arc<Metrics>) -> Self {
        Self {
            socket,
            aside: HashSet::new(),
            problems: Problems::new(&metrics.board, ProblemKind::SetAside),
            noted: None,
            metrics,
        }
    }

    pub fn begin<'a>(&'a mut self, routing: &'a Routing, blame: Blame) -> Writer<'a> {
        Writer {
            committer: self,
            routing,
            blame,
            units: Vec::new(),
            buffered: 0,
            sent: None,
            outcome: Ok(Tally::default()),
        }
    }

    pub fn is_aside(&self, service: &ObjectName) -> bool {
        self.aside.contains(service)
    }

    pub fn has_any_aside(&self) -> bool {
        !self.aside.is_empty()
    }

    /// Gives every Service another chance.
    pub fn pardon(&mut self) {
        self.aside.clear();
    }

    pub fn start_noting(&mut self) {
        self.noted = Some(HashSet::new());
    }

    pub fn stop_noting(&mut self) -> HashSet<Scope> {
        self.noted.take().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub batches: u32,
    elements: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub tally: Tally,
    /// When the first batch left.
    pub sent: Instant,
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tally {
            Tally { batches: 0, .. } => f.write_str("nothing"),
            Tally { elements: 0, .. } => f.write_str("rules"),
            Tally { elements: 1, .. } => f.write_str("1 element"),
            Tally { elements, .. } => write!(f, "{elements} elements"),
        }
    }
}

/// One run of units. After a failure it ignores the rest.
pub struct Writer<'a> {
    committer: &'a mut Committer,
    routing: &'a Routing,
    blame: Blame,
    units: Vec<Unit>,
    buffered: usize,
    sent: Option<Instant>,
    outcome: Result<Tally, CommitError>,
}

impl Writer<'_> {
    pub fn push(&mut self, unit: Unit) {
        if self.outcome.is_err() || self.is_aside(&unit) {
            return;
        }
        if let Some(noted) = &mut self.committer.noted {
            noted.insert(unit.scope.clone());
            // To an audit, a pool's new objects look like leftovers.
            noted.extend((unit.elements() == 0).then_some(Scope::Table));
        }
        self.buffered += unit.elements().max(unit.operations.len());
        self.units.push(unit);
        if self.buffered >= BUFFERED_ELEMENTS {
            self.flush();
        }
    }

    /// Ends the batch here. Returns whether all has gone well so far.
    pub fn flush(&mut self) -> bool {
        let (mut units, mut retries) = (std::mem::take(&mut self.units), 0);
        self.buffered = 0;
        while !units.is_empty() && self.outcome.is_ok() {
            self.sent.get_or_insert_with(Instant::now);
            match self.committer.socket.commit(&units) {
                Ok(count) => self.count(units.drain(..count).as_slice()),
                Err(error) => match self.remedy(&error) {
                    Remedy::Retry if retries < RETRIES => retries += 1,
                    Remedy::SetAside(culprits) => {
                        self.set_aside(culprits);
                        units.retain(|unit| !self.is_aside(unit));
                    }
                    Remedy::Retry | Remedy::ReadBack => self.outcome = Err(error),
                },
            }
        }
        self.outcome.is_ok()
    }

    pub fn finish(mut self) -> Result<Written, CommitError> {
        self.flush();
        let (tally, sent) = (self.outcome?, self.sent.unwrap_or_else(Instant::now));
        let Committer {
            aside, problems, ..
        } = self.committer;
        problems.retain(|service| aside.contains(service));
        Ok(Written { tally, sent })
    }

    fn count(&mut self, units: &[Unit]) {
        let elements: usize = units.iter().map(Unit::elements).sum();
        self.committer.metrics.commits.inc();
        self.committer
            .metrics
            .elements_written
            .inc_by(elements as u64);
        if let Ok(tally) = &mut self.outcome {
            tally.batches += 1;
            tally.elements += elements;
        }
        for unit in units {
            trace!("{} {unit}", unit.family);
        }
    }

    fn remedy(&self, error: &CommitError) -> Remedy {
        self.committer.metrics.commit_errors.inc();
        match error {
            CommitError::Rejected(all) => {
                triage(all, self.blame, |scope| self.owner(scope).cloned())
            }
            CommitError::Unconfirmed => Remedy::ReadBack,
        }
    }

    fn set_aside(&mut self, culprits: Vec<(ObjectName, String)>) {
        for (service, reason) in culprits {
            if self.committer.aside.insert(service.clone()) {
                let message = format!("Service {service} keeps its old routing for now: {reason}");
                self.committer.problems.set(&service, [message]);
            }
        }
    }

    fn is_aside(&self, unit: &Unit) -> bool {
        let aside = &self.committer.aside;
        !aside.is_empty() && self.owner(&unit.scope).is_some_and(|s| aside.contains(s))
    }

    fn owner<'a>(&'a self, scope: &'a Scope) -> Option<&'a ObjectName> {
        match scope {
            Scope::Pool(pool) => Some(pool.service()),
            Scope::Frontend(frontend) => self.routing.owner(*frontend).map(|port| &port.service),
            Scope::Table | Scope::ClusterIp(_) => None,
        }
    }
}
