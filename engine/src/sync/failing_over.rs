//! Failover's part in a turn: it asks what the kernel can do, and carries out the tracker's decisions.

use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Operation, Set};
use tracing::{debug, info};

use super::output::{FailoverOrder, Output};
use super::support::{self, BETWEEN_REHEARSALS, Support};
use super::turn::Turn;
use super::writer::Writer;
use crate::failover::{Retry, Tracker};
use crate::kernel::{CommitError, Kernel, ReadError};
use crate::problems::{Board, describe};
use crate::routing::{Resets, Shape};
use crate::table::{self, Scope, Unit};

pub struct FailingOver {
    pub tracker: Tracker,
    support: Support,
}

impl FailingOver {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            tracker: Tracker::default(),
            support: Support::new(board),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.support.is_present() {
            true => self.tracker.deadline(),
            false => self.support.next_rehearsal(),
        }
    }

    /// Plans the suspensions for this turn's commit, and returns what must follow it.
    pub fn decide(&mut self, writer: &mut Writer, turn: &mut Turn<'_>) -> Vec<Retry> {
        if !self.support.is_present() && !self.find_support(writer, turn) {
            return Vec::new();
        }
        let decisions = self.tracker.decide(&turn.desired.routing, turn.kernel);
        turn.state.failover = self.tracker.counts();
        for (family, key) in decisions.refusals {
            if let Err(error) = turn.kernel.commit(&[table::note_as_retried(family, key)]) {
                debug!("a refused connection will wait a second: {error}");
            }
        }
        for probe in decisions.probes {
            turn.emit(Output::Failover(FailoverOrder::Probe(probe)));
        }
        if !decisions.dead.is_empty() {
            turn.emit(Output::Suspects(decisions.dead));
        }
        if !decisions.suspensions.is_empty() {
            turn.emit(Output::Suspensions(self.tracker.suspensions(None)));
        }
        for suspension in decisions.suspensions {
            let routing = &mut turn.desired.routing;
            let suspended = suspension.until.is_none() && !suspension.observed;
            let changes = routing.set_suspended(&suspension.port, suspension.target, suspended);
            writer.plan_suspension(suspension, &changes, routing);
        }
        decisions.retries
    }

    fn find_support(&mut self, writer: &mut Writer, turn: &mut Turn<'_>) -> bool {
        let routing = &mut turn.desired.routing;
        let is_used = routing.sizes().ports_with_failover > 0;
        if !self.support.needs_rehearsal(is_used, turn.began) {
            return false;
        }
        match rehearse(routing.shapes(), turn.kernel) {
            Ok(resets) => {
                if resets == Resets::Dropped {
                    info!(
                        "the kernel will not rewrite resets here, so failover takes a second for a refused connection"
                    );
                }
                self.support.note_present();
                routing.allow_failover(resets);
                writer.plan_unjournalled(&[]);
                turn.emit(Output::Failover(FailoverOrder::Listen));
                true
            }
            Err(error) => {
                let problem = format!(
                    "Services are served without failover, which needs the modules nft_log and nft_limit: {error}"
                );
                self.support
                    .note_missing(problem, turn.began + BETWEEN_REHEARSALS);
                false
            }
        }
    }
}

/// Finds the best kind of rules that the kernel takes.
fn rehearse(shapes: &[Shape], kernel: &mut dyn Kernel) -> Result<Resets, CommitError> {
    let mut attempt = |resets| {
        support::rehearse(shapes, |shape| shape.failover = Some(resets), kernel)?;
        Ok(resets)
    };
    match attempt(Resets::Rewritten) {
        Err(CommitError::Rejected(why)) if why[0].errno == Errno::PERM => attempt(Resets::Dropped),
        outcome => outcome,
    }
}

/// A retry that fails is not repeated: its client fails again, and that is heard.
pub fn retry(retries: Vec<Retry>, turn: &mut Turn<'_>) {
    for Retry { notice, keys } in retries {
        for (sets, key) in keys {
            if let Err(error) = delete(Family::of(notice.endpoint.ip), sets, &key, turn.kernel) {
                debug!("cannot retry a connection: {}", describe(&*error));
            }
        }
        turn.emit(Output::Failover(FailoverOrder::Forget(notice)));
    }
}

/// It looks first, because a rejected batch costs milliseconds.
fn delete(
    family: Family,
    sets: Vec<Set>,
    key: &Element,
    kernel: &mut dyn Kernel,
) -> Result<(), ReadError> {
    let mut operations = Vec::new();
    for set in sets {
        if kernel.element(family, &set.name, key)?.is_some() {
            operations.push(Operation::DeleteElements(set, vec![key.clone()]));
        }
    }
    if let Some(unit) = Unit::new(family, Scope::Table, operations) {
        kernel.commit(&[unit])?;
    }
    Ok(())
}
