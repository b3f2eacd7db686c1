//! The loop: it keeps the kernel's tables in step with the cluster.
//!
//! A turn takes every waiting event, plans, commits, and reports. No timer delays
//! a change: events share a batch only if they arrive during a commit. An update that
//! is too large for one step goes on in later turns, after the events that have come since.

mod audit;
mod audits;
mod batches;
mod conflicts;
mod desired;
mod failing_over;
mod gate;
mod hashing;
mod lease;
mod lockout;
mod output;
mod pending;
mod relays;
mod removals;
mod repairs;
mod ruleset;
mod set_aside;
mod standby;
mod state;
mod support;
mod triage;
mod turn;
mod unfinished;
mod writer;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use audit::{Audit, Findings};
use desired::Desired;
use failing_over::FailingOver;
use gate::Gate;
pub use gate::NoPodCidr;
pub use output::{
    Applied, CheckUpdate, Extent, FailoverOrder, Output, Rehearsal, RelayUpdate, Synced,
};
use standby::Standby;
pub use state::{Counts, State};
use support::Support;
use turn::Turn;
use writer::Writer;

use crate::event::{Origin, Stamp};
use crate::failover::{Notice, Probe, Reply, Suspension};
use crate::flows::Suspects;
use crate::kernel::{Alarm, Kernel, ReadError};
use crate::problems::Board;
use crate::routing::{self, Frontend, ObjectName, Routing, Update};

#[derive(Clone, Debug)]
pub struct Settings {
    pub node_name: String,
    /// How often a Service that is set aside is tried again. Audits come every ten of these.
    pub sync_period: Duration,
    pub routing: routing::Settings,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every event is an update")]
pub enum Event {
    /// Only a watch event has an origin and a stamp.
    Update(Update, Option<(Origin, Stamp)>),
    /// This process is now the node's one writer.
    Locked,
    Alarm(Alarm),
    Audited(Findings),
    /// This Service has no stale pins any more.
    Swept(ObjectName),
    /// The Services whose stale pins could not be deleted so far.
    PinsLeft(HashSet<ObjectName>),
    /// The frontends whose stale flows could not be deleted so far.
    FlowsLeft(HashSet<Frontend>),
    Notice(Notice),
    Probed(Probe, Reply),
}

/// A reason why the agent cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    NoPodCidr(#[from] NoPodCidr),
    #[error("cannot hear of changes to nftables")]
    Listen(#[source] ReadError),
}

enum Role {
    Standby(Standby),
    Writer(Box<Writer>),
}

/// What it may do depends on two things that change independently: its gate and its role.
pub struct Engine {
    desired: Desired,
    gate: Gate,
    role: Role,
    failover: FailingOver,
    hashing: Support,
    state: State,
    pins_left: HashSet<ObjectName>,
    flows_left: HashSet<Frontend>,
    /// Set while updates have steps left.
    go_on_at: Option<Instant>,
    sync_period: Duration,
    board: Arc<Board>,
}

impl Engine {
    /// `serving` says whether an earlier run's table is translating packets.
    pub fn new(settings: Settings, board: Arc<Board>, serving: bool, now: Instant) -> Self {
        Self {
            gate: Gate::new(&settings.routing),
            desired: Desired::new(settings.node_name, settings.routing, &board),
            role: Role::Standby(Standby::new(&board, now)),
            failover: FailingOver::new(&board),
            hashing: Support::new(&board),
            state: State {
                serving,
                standing_by: true,
                ..State::default()
            },
            pins_left: HashSet::new(),
            flows_left: HashSet::new(),
            go_on_at: None,
            sync_period: settings.sync_period,
            board,
        }
    }

    /// Takes in the events, and does all the work that is due.
    pub fn turn(
        &mut self,
        events: impl IntoIterator<Item = Event>,
        kernel: &mut dyn Kernel,
        output: &mut dyn FnMut(Output),
    ) -> Result<(), Error> {
        let began = kernel.now();
        if self.gate.is_open() {
            self.advance_slow_start(began);
        }
        for event in events {
            self.take(event, kernel, output)?;
        }
        let is_open = self.gate.opens(self.desired.routing.node(), began)?;
        let mut turn = Turn {
            began,
            desired: &mut self.desired,
            state: &mut self.state,
            kernel,
            output,
        };
        match (&mut self.role, is_open) {
            (Role::Writer(writer), true) => {
                let (hashing, failover) = (&mut self.hashing, &mut self.failover);
                decide_and_sync(hashing, failover, writer, &mut turn);
                if self.go_on_at.is_some() {
                    let changes = turn.desired.go_on();
                    let routing = &turn.desired.routing;
                    failover.tracker.note(&changes, routing, turn.kernel.now());
                    writer.plan_step(&changes, routing);
                    decide_and_sync(hashing, failover, writer, &mut turn);
                }
            }
            (Role::Writer(writer), false) => writer.wait_for_lists(&mut turn),
            (Role::Standby(standby), true) => standby.rehearse_if_due(&mut turn),
            (Role::Standby(_), false) => {}
        }
        self.go_on_at = turn.desired.routing.is_behind(None).then_some(began);
        turn.publish_relays();
        turn.publish_state();
        Ok(())
    }

    /// When the next turn is due, if no event comes before.
    pub fn deadline(&self) -> Option<Instant> {
        let of_role = match (&self.role, self.gate.is_open()) {
            (Role::Writer(writer), true) => {
                let all = [
                    writer.deadline(),
                    self.failover.deadline(),
                    self.hashing.next_rehearsal(),
                ];
                all.into_iter().flatten().min()
            }
            (Role::Writer(writer), false) => writer.deadline_while_waiting(),
            (Role::Standby(standby), true) => standby.due(),
            (Role::Standby(_), false) => None,
        };
        let all = [
            of_role,
            self.gate.deadline(),
            self.routing().next_step(),
            self.go_on_at,
        ];
        all.into_iter().flatten().min()
    }

    /// So that a small cluster has large updates.
    #[cfg(test)]
    pub fn set_step(&mut self, elements: usize) {
        self.desired.step = elements;
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn routing(&self) -> &Routing {
        &self.desired.routing
    }

    /// The newest first, and not all of a great many.
    pub fn suspensions_of(&self, service: &ObjectName) -> Vec<Suspension> {
        self.failover.tracker.suspensions(Some(service))
    }

    /// Whether the kernel has caught up with one Service, or with all.
    pub fn is_applied(&self, service: Option<&ObjectName>) -> bool {
        let Role::Writer(writer) = &self.role else {
            return false;
        };
        let is_meant = |name: &ObjectName| service.is_none_or(|service| service == name);
        let has_flows_left = self.flows_left.iter().any(|&frontend| {
            let owner = self.routing().owner(frontend);
            service.is_none() || owner.is_some_and(|port| is_meant(&port.service))
        });
        writer.is_in_step()
            && !self.routing().is_behind(service)
            && !writer.set_aside().any(is_meant)
            && !self.pins_left.iter().any(is_meant)
            && !has_flows_left
    }

    /// [`Self::is_applied`] for many Services, at a cost that ignores their number. `None` is all.
    pub fn unapplied(&self) -> Option<HashSet<ObjectName>> {
        let Role::Writer(writer) = &self.role else {
            return None;
        };
        let owner = |&frontend| Some(&self.routing().owner(frontend)?.service);
        let with_flows_left = self.flows_left.iter().filter_map(owner);
        let all = writer
            .set_aside()
            .chain(self.routing().services_behind())
            .chain(&self.pins_left)
            .chain(with_flows_left);
        writer.is_in_step().then(|| all.cloned().collect())
    }

    fn advance_slow_start(&mut self, now: Instant) {
        let changes = self.desired.advance(now);
        if let Role::Writer(writer) = &mut self.role
            && !changes.is_empty()
        {
            writer.plan_unjournalled(&changes);
        }
    }

    fn take(
        &mut self,
        event: Event,
        kernel: &mut dyn Kernel,
        output: &mut dyn FnMut(Output),
    ) -> Result<(), Error> {
        match (event, &mut self.role) {
            (Event::Update(update, source), role) => {
                let taken = kernel.now();
                self.gate.note(&update);
                let effect = self.desired.apply(update);
                let tracker = &mut self.failover.tracker;
                tracker.note(&effect.changes, &self.desired.routing, taken);
                if let Role::Writer(writer) = role {
                    writer.plan(&effect, source, &self.desired.routing, taken);
                }
            }
            (Event::Locked, role) => {
                kernel.listen(true).map_err(Error::Listen)?;
                let routing = &self.desired.routing;
                let writer = Writer::new(self.sync_period, &self.board, routing, kernel);
                *role = Role::Writer(Box::new(writer));
                self.state.standing_by = false;
            }
            (Event::Alarm(alarm), Role::Writer(writer)) => writer.hear(alarm, kernel.now()),
            (Event::Audited(findings), Role::Writer(writer)) => {
                writer.conclude_audit(findings, &mut self.state.counts, kernel.now());
            }
            (Event::Alarm(_) | Event::Audited(_), Role::Standby(_)) => {}
            (Event::Swept(service), _) => {
                let mut suspects = Suspects::default();
                for frontend in self.routing().frontends_of(&service) {
                    suspects.note_gone(frontend);
                }
                output(Output::Suspects(suspects));
            }
            (Event::PinsLeft(services), _) => self.pins_left = services,
            (Event::FlowsLeft(frontends), _) => self.flows_left = frontends,
            (Event::Notice(notice), _) => {
                let routing = &self.desired.routing;
                self.failover.tracker.hear(notice, routing, kernel.now());
            }
            (Event::Probed(probe, reply), _) => {
                let routing = &self.desired.routing;
                self.failover
                    .tracker
                    .take_reply(probe, reply, routing, kernel.now());
            }
        }
        Ok(())
    }
}

fn decide_and_sync(
    hashing: &mut Support,
    failover: &mut FailingOver,
    writer: &mut Writer,
    turn: &mut Turn<'_>,
) {
    hashing::find_support(hashing, writer, turn);
    let retries = failover.decide(writer, turn);
    writer.sync(turn);
    failing_over::retry(retries, turn);
}
