//! The agent that has the lock. It decides what is due: a commit, a repair, a retry or an audit.

mod mending;

use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;
use tracing::{debug, info, warn};

use super::audit::Findings;
use super::audits::Audits;
use super::batches::Written;
use super::desired::Effect;
use super::lease::Lease;
use super::lockout;
use super::output::{Extent, Output, Synced};
use super::pending::Pending;
use super::repairs::{Cause, Repairs};
use super::ruleset::{self, Resynced, Ruleset};
use super::state::Counts;
use super::triage::Blame;
use super::turn::Turn;
use super::unfinished::Unfinished;
use crate::event::{Origin, Stamp};
use crate::failover::Suspension;
use crate::kernel::{Alarm, CommitError, Kernel};
use crate::problems::{Board, describe};
use crate::routing::{ObjectName, PortChange, Routing};
use crate::table::{Found, Scope};

pub struct Writer {
    ruleset: Ruleset,
    /// The tables as read while the first lists were on their way.
    found: Option<Vec<Found>>,
    /// `None` before the first sync. What happens until then is no change: it is where things start.
    pending: Option<Pending>,
    unfinished: Unfinished,
    repairs: Repairs,
    audits: Audits,
    lease: Lease,
    sync_period: Duration,
    /// When the Services that are set aside are tried again.
    retry: Option<Instant>,
}

impl Writer {
    pub fn new(
        sync_period: Duration,
        board: &Arc<Board>,
        routing: &Routing,
        kernel: &mut dyn Kernel,
    ) -> Self {
        let now = kernel.now();
        Self {
            ruleset: Ruleset::new(board),
            found: ruleset::read(kernel, routing).ok(),
            pending: None,
            unfinished: Unfinished::default(),
            repairs: Repairs::new(board, now),
            audits: Audits::new(sync_period, board, now),
            lease: Lease::new(board, now),
            sync_period,
            retry: None,
        }
    }

    /// Whether the tables have been written, and nothing casts doubt on them.
    pub fn is_in_step(&self) -> bool {
        self.ruleset.is_known() && !self.repairs.is_urgent()
    }

    pub fn set_aside(&self) -> impl Iterator<Item = &ObjectName> {
        self.ruleset.set_aside().services()
    }

    pub fn plan(
        &mut self,
        effect: &Effect,
        source: Option<(Origin, Stamp)>,
        routing: &Routing,
        taken: Instant,
    ) {
        if let Some(pending) = &mut self.pending {
            let effective = self.ruleset.plan(&effect.changes);
            let origin = source.as_ref().map(|(origin, _)| origin);
            let received = source.as_ref().map_or(taken, |(_, stamp)| stamp.received);
            self.unfinished.note(effect, origin, received);
            pending.add_update(effect, source, effective, routing, taken);
        }
    }

    /// For a later step of updates that were too large for one.
    pub fn plan_step(&mut self, changes: &[PortChange], routing: &Routing) {
        let effective = self.ruleset.plan(changes);
        let pending = self.pending.get_or_insert_default();
        pending.add_step(changes, effective, &self.unfinished, routing);
    }

    /// For a suspension that begins or ends.
    pub fn plan_suspension(
        &mut self,
        suspension: Suspension,
        changes: &[PortChange],
        routing: &Routing,
    ) {
        let effective = self.ruleset.plan(changes);
        self.pending()
            .add_suspension(suspension, changes, effective, routing);
    }

    /// For new shapes or shares that no object has caused.
    pub fn plan_unjournalled(&mut self, changes: &[PortChange]) {
        self.ruleset.plan(changes);
        self.pending().add_unjournalled();
    }

    pub fn hear(&mut self, alarm: Alarm, now: Instant) {
        // A reading from before the alarm is of no use.
        self.found = None;
        let is_before_first_sync = self.pending.is_none();
        match alarm {
            _ if is_before_first_sync => {}
            Alarm::Tampered(program, damage) => {
                self.repairs.ask_for(Cause::Tampered(program), damage, now);
            }
            Alarm::Overrun => self.audits.doubt(now),
        }
    }

    pub fn conclude_audit(&mut self, findings: Findings, counts: &mut Counts, now: Instant) {
        counts.audits += u64::from(findings.is_ok());
        if self.audits.conclude(findings, now) {
            self.repairs.ask(Cause::Audit, now);
        }
    }

    /// Until the first lists are whole, an earlier run's table keeps serving.
    pub fn wait_for_lists(&mut self, turn: &mut Turn<'_>) {
        // A failure is tried again with the next renewal.
        if lockout::end(turn.kernel, turn.desired.routing.api_server()) {
            self.found = None;
        }
        if self.lease.due <= turn.began {
            self.lease.keep(turn);
        }
    }

    pub fn deadline_while_waiting(&self) -> Option<Instant> {
        Some(self.lease.due)
    }

    pub fn sync(&mut self, turn: &mut Turn<'_>) {
        let is_dirty = self.pending().is_dirty();
        if is_dirty {
            turn.begin_waiting();
        }
        let repair = self.repairs.take_due(turn.kernel.now());
        let needs_reading = repair.as_ref().is_some_and(|it| it.damage.is_unknown());
        if is_dirty && self.ruleset.is_known() && !needs_reading {
            self.commit(turn);
        }
        if let Some(repair) = repair {
            let can_mend = self.ruleset.is_written() && !self.audits.is_in_doubt();
            if can_mend && !needs_reading {
                self.mend(repair, turn);
            } else {
                self.repair(repair.cause, turn);
            }
        }
        let now = turn.kernel.now();
        let is_due = |due: Option<Instant>| due.is_some_and(|due| due <= now);
        if self.ruleset.is_known() && is_due(self.retry) {
            self.retry_set_aside(turn);
        }
        if self.ruleset.is_known() && self.lease.due <= now {
            self.lease.renew(turn);
        }
        if self.ruleset.is_known() && is_due(self.audits.due()) {
            let expected = self.ruleset.set_aside().expected();
            let audit = self.audits.start(&turn.desired.routing, expected, now);
            turn.emit(Output::Audit(audit));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        if !self.ruleset.is_known() {
            return self.repairs.due();
        }
        let renewal = Some(self.lease.due);
        let all = [self.repairs.due(), self.retry, renewal, self.audits.due()];
        all.into_iter().flatten().min()
    }

    fn pending(&mut self) -> &mut Pending {
        self.pending.get_or_insert_default()
    }

    fn commit(&mut self, turn: &mut Turn<'_>) {
        let families = self.ruleset.changed_families();
        let outcome = self.ruleset.commit(turn);
        let took = turn.kernel.now() - turn.began;
        let failed = outcome.is_err();
        match outcome {
            Ok(written) => {
                debug!("wrote {written} in {took:.1?}");
                self.settle(written, turn);
            }
            Err(error) => self.read_back(&error, turn),
        }
        report_sync(&families, Extent::Partial, took, failed, turn);
    }

    fn retry_set_aside(&mut self, turn: &mut Turn<'_>) {
        self.retry = None;
        for service in Vec::from_iter(self.set_aside().cloned()) {
            self.pending().add_health_checks(&service);
        }
        match self.ruleset.retry(turn) {
            Ok(mut written) => {
                // Their flows were cleared too early, and have followed the old routing again.
                // Their pins have not been swept.
                for scope in written.scopes.iter().filter(|_| written.batches > 0) {
                    match scope {
                        Scope::Frontend(frontend) => {
                            self.pending().suspects().note_rerouted(*frontend)
                        }
                        Scope::Pool(pool) if !self.ruleset.set_aside().has(pool.service()) => {
                            written.shrunk_pools.insert(pool.clone());
                        }
                        _ => {}
                    }
                }
                self.settle(written, turn);
            }
            Err(error) => self.read_back(&error, turn),
        }
    }

    fn read_back(&mut self, error: &CommitError, turn: &mut Turn<'_>) {
        warn!("{error}; reading the table back");
        self.repairs.ask(Cause::Rejected, turn.kernel.now());
        turn.begin_waiting();
    }

    /// Start and repair are one routine: read the tables back, and write the difference.
    fn repair(&mut self, cause: Cause, turn: &mut Turn<'_>) {
        turn.begin_waiting();
        self.audits.note_repair();
        let began = turn.kernel.now();
        let outcome = self.resync(&cause, turn);
        let now = turn.kernel.now();
        let took = now - began;
        let families: Vec<_> = turn.desired.routing.families().collect();
        report_sync(&families, Extent::Full, took, outcome.is_err(), turn);
        let failure = outcome.as_ref().err().map(|error| describe(error));
        self.repairs.note(began, took, failure);
        let Ok(Resynced {
            written,
            needs_audit,
        }) = outcome
        else {
            return self.repairs.ask(cause, now);
        };
        if needs_audit {
            self.audits.doubt(now);
        }
        self.lease.renew(turn);
        self.retry = None;

        let account = format!("wrote {written} in {took:.1?}");
        let wrong = match written.batches {
            0 => None,
            _ => cause.count(&mut turn.state.counts),
        };
        self.settle(written, turn);
        if let Some(why) = wrong {
            warn!("repaired the table after {why}: {account}");
        } else if let Cause::Start = cause {
            let services = turn.state.sizes.services;
            info!(services, "in step with the cluster: {account}");
        }
    }

    fn resync(&mut self, cause: &Cause, turn: &mut Turn<'_>) -> Result<Resynced, ruleset::Error> {
        self.ruleset.forget();
        let mut found = match self.found.take() {
            Some(found) => found,
            None => {
                // The last repair may have failed to switch this on again.
                turn.kernel.listen(true)?;
                ruleset::read(turn.kernel, &turn.desired.routing)?
            }
        };
        // What a survey misses may be what the audit found, or what is in a Service's way.
        let blame = self.repairs.blame().max(self.ruleset.set_aside().blame());
        if matches!(cause, Cause::Audit) || blame == Blame::Service {
            ruleset::complete(&mut found, turn.kernel)?;
        }
        if found.iter().any(|found| found.is_partial) {
            self.audits.hasten(turn.began);
        }
        turn.desired.inherit(&found);
        self.pending().add_everything(&turn.desired.routing, &found);
        self.ruleset.resync(found, self.repairs.blame(), turn)
    }

    /// Tells everyone that the kernel has caught up.
    fn settle(&mut self, written: Written, turn: &mut Turn<'_>) {
        let now = turn.kernel.now();
        self.audits.note_written(&written.scopes);
        let pending = std::mem::take(self.pending());
        let set_aside = self.ruleset.set_aside();
        let applied = pending.apply(
            written,
            set_aside,
            &mut self.unfinished,
            &turn.desired.routing,
        );
        turn.emit(Output::Applied(applied));

        turn.state.serving = true;
        turn.state.ready = true;
        turn.state.waiting_since = None;
        turn.state.sizes = turn.desired.routing.sizes();
        turn.publish_state();

        if !set_aside.is_empty() {
            self.retry.get_or_insert(now + self.sync_period);
        }
        if set_aside.has_left_pools() {
            self.repairs.ask(Cause::Leftovers, now);
        }
    }
}

fn report_sync(
    families: &[Family],
    extent: Extent,
    took: Duration,
    failed: bool,
    turn: &mut Turn<'_>,
) {
    for &family in families {
        turn.emit(Output::Synced(Synced {
            family,
            extent,
            began: turn.began,
            took,
            failed,
        }));
    }
}
