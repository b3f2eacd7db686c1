//! The loop that joins the parts. It owns all routing state and the socket that writes.
//!
//! A turn takes every waiting event, plans, commits, and reports. No timer delays
//! a change: events share a batch only if they arrive during a commit.

mod aftercare;
mod audit;
mod gate;
mod intake;
mod lease;
mod lockout;
mod pace;
mod pending;
mod queue;
mod repair;
mod standby;
mod start;
mod triage;
mod writer;

use std::sync::Arc;
use std::time::Instant;

use tracing::{debug, warn};

use aftercare::Aftercare;
use audit::Auditor;
use gate::Gate;
use lease::Lease;
use pending::Pending;
pub use queue::Queue;
use repair::{Cause, Repairs};
use standby::Standby;
pub use start::start;
use writer::{Blame, Committer};

use crate::admin::Question;
use crate::config::Config;
use crate::kernel::{self, Monitor};
use crate::kube_proxy::Activity;
use crate::report::{Extent, Report};
use sluice_engine::event::Origin;
use sluice_engine::event::Stamp;
use sluice_engine::kernel::Alarm;
use sluice_engine::problems::Problems;
use sluice_engine::routing::{PortId, Routing, Update};
use sluice_engine::table::{Found, Pool, Scope, Table};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are updates")]
pub enum Event {
    /// Only a watch event has an origin and a stamp.
    Update(Update, Option<(Origin, Stamp)>),
    Ask(Question),
    Lookup(aftercare::Lookup),
    /// This process is now the node's one writer.
    Locked,
    /// Another proxy serves: delete the tables, and exit.
    Retire,
    /// The deadline has moved.
    Wake,
    Alarm(Alarm),
    /// What an audit found to differ.
    Audited(Result<Vec<Scope>, kernel::Error>),
}

struct Applier {
    config: Arc<Config>,
    routing: Routing,
    /// One for each family. `None` while the kernel's state is unknown.
    tables: Option<Vec<Table>>,
    /// The tables as read while the first lists were on their way.
    found: Option<Vec<Found>>,
    pending: Pending,
    /// They are answered after the commit.
    questions: Vec<Question>,

    gate: Gate,
    is_writer: bool,
    standby: Standby,
    lease: Lease,
    committer: Committer,
    monitor: Monitor,
    repairs: Repairs,
    auditor: Auditor,
    aftercare: Aftercare,

    kube_proxy: Arc<Activity>,
    report: Report,
    conflicts: Problems<PortId>,
    overflows: Problems<PortId>,
    node_problems: Problems<()>,
}

impl Applier {
    fn turn(&mut self, events: impl Iterator<Item = Event>, began: Instant) -> anyhow::Result<()> {
        for event in events {
            self.take(event)?;
        }
        match (self.gate.opens(self.routing.node(), began)?, self.is_writer) {
            (true, true) => self.act(began),
            (true, false) => self.standby.rehearse_if_due(
                &mut self.committer.socket,
                self.routing.shapes(),
                &self.report.health,
            ),
            (false, true) => self.end_lockout(began),
            (false, false) => {}
        }
        self.answer();
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        match (self.gate.is_open(), self.is_writer) {
            (false, _) => self.gate.deadline(),
            (true, false) => self.standby.due(),
            (true, true) if self.tables.is_none() => self.repairs.due(),
            (true, true) => {
                let renewal = Some(self.lease.due());
                let all = [self.repairs.due(), self.auditor.due(), renewal];
                all.into_iter().flatten().min()
            }
        }
    }

    fn take(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Update(update, event) => self.update(update, event),
            Event::Ask(question) => self.questions.push(question),
            Event::Lookup(lookup) => lookup.answer(&self.routing),
            Event::Wake => {}
            Event::Retire => {
                self.committer.socket.delete_tables()?;
                crate::process::exit(0);
            }
            Event::Locked => {
                self.is_writer = true;
                self.monitor.listen()?;
                self.found = self.read_tables().ok();
            }
            // A reading from before the alarm is of no use.
            Event::Alarm(_) if self.found.is_some() => self.found = None,
            Event::Alarm(Alarm::Tampered(culprit)) => self.repairs.ask(Cause::Tampered(culprit)),
            Event::Alarm(Alarm::Overrun) => self.auditor.hurry(),
            Event::Audited(suspects) => {
                if self
                    .auditor
                    .conclude(suspects, self.committer.stop_noting())
                {
                    self.repairs.ask(Cause::Audit);
                }
            }
        }
        Ok(())
    }

    fn answer(&mut self) {
        let (committer, in_step) = (&self.committer, self.is_in_step());
        for question in self.questions.drain(..) {
            question.answer(&self.routing, |service| match service {
                _ if self.aftercare.has_failed(service, &self.routing) => false,
                Some(service) => in_step && !committer.is_aside(service),
                None => in_step && !committer.has_any_aside(),
            });
        }
    }

    /// Whether the tables have been written, and nothing casts doubt on them.
    fn is_in_step(&self) -> bool {
        self.tables.is_some() && !self.repairs.is_urgent()
    }

    /// There is work for the kernel.
    fn announce(&self, began: Instant) {
        self.report.health.set_waiting(began);
        self.report.metrics.compatible.sync_requested();
    }

    fn act(&mut self, began: Instant) {
        if self.pending.is_dirty() {
            self.announce(began);
        }
        match self.repairs.take_due(began) {
            Some(cause) => self.repair(cause),
            None if self.pending.is_dirty() => self.commit(began),
            None => {}
        }
        if let Some(tables) = &self.tables
            && self.lease.due() <= began
        {
            self.lease.renew(tables, began);
        }
        if self.tables.is_some() && self.auditor.due().is_some_and(|due| due <= began) {
            self.committer.start_noting();
            self.auditor.start(&self.routing);
        }
    }

    /// Writes the changes since the last commit.
    fn commit(&mut self, began: Instant) {
        let Some(tables) = &mut self.tables else {
            return;
        };
        let mut writer = self.committer.begin(&self.routing, Blame::Drift);
        let (mut pools, mut families) = (Vec::new(), Vec::new());
        for (table, shape) in tables.iter_mut().zip(self.routing.shapes()) {
            let diff = std::mem::take(&mut self.pending.diffs[shape.family as usize]);
            families.extend((!diff.is_empty()).then_some(shape.family));
            pools.extend(diff.shrunk_pools().cloned());
            diff.write(shape.family, &mut |unit| writer.push(unit));
            table
                .reshape(shape)
                .into_iter()
                .for_each(|unit| writer.push(unit));
        }
        let outcome = writer.finish();
        for &family in &families {
            self.kube_proxy.cluster_changed(family, began);
        }
        let (metrics, took) = (self.report.metrics.clone(), began.elapsed());
        match &outcome {
            Ok(written) => {
                self.settle(written.sent, pools);
                debug!("wrote {written} in {took:.1?}");
            }
            Err(error) => {
                warn!("{error}; reading the table back");
                self.tables = None;
                self.repairs.ask(Cause::Rejected);
            }
        }
        for family in families
            .into_iter()
            .map(|family| metrics.compatible.family(family))
        {
            family.observe_sync(Extent::Partial, took);
            family.sync_failures.inc_by(outcome.is_err().into());
        }
    }

    /// Tells everyone that the kernel has caught up.
    fn settle(&mut self, sent: Instant, pools: Vec<Pool>) {
        let Report {
            metrics,
            health,
            journal,
            checks,
        } = &self.report;
        let mut pending = std::mem::take(&mut self.pending);
        let is_aside = |service: &_| self.committer.is_aside(service);
        let (applied, waiting) = pending.take_samples(is_aside);
        metrics.applied(applied, sent);
        let (drafts, dropped) = pending.take_drafts();
        journal.record(drafts, dropped, is_aside);
        self.aftercare
            .follow_up(pools, std::mem::take(&mut pending.suspects), waiting, sent);
        for update in pending.check_updates(&self.routing) {
            checks.send(update).expect("the servers never end");
        }
        metrics.set_sizes(&self.routing.sizes());
        metrics.compatible.in_sync();
        health.set_updated();
        if self.committer.has_any_aside() {
            self.repairs
                .ask_later(Cause::SetAside, self.config.sync_period);
        }
    }
}
