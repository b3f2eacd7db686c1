//! An agent that waits for another to exit.
//!
//! A rollout stops the old agent as soon as the new one is ready. So a standby is ready only
//! once the kernel has accepted a rehearsal of its table, and not if it would close the NodePorts.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::output::{Output, Rehearsal};
use super::removals;
use super::turn::Turn;
use crate::kernel::ReadError;
use crate::problems::{Board, ProblemKind, Problems, describe};
use crate::routing::{Frontend, Mismatch};
use crate::table;

const RETRY: Duration = Duration::from_secs(5);

/// Within this time both agents have heard of a Service that comes or goes.
const SECOND_LOOK: Duration = Duration::from_secs(1);

pub struct Standby {
    /// When to look at the kernel. `None` once it is ready, and would remove nothing.
    due: Option<Instant>,
    /// What it would have removed at the last look.
    unwanted: Option<BTreeSet<Frontend>>,
    failures: Problems<()>,
    removals: Problems<()>,
}

impl Standby {
    pub fn new(board: &Arc<Board>, now: Instant) -> Self {
        Self {
            due: Some(now),
            unwanted: None,
            failures: Problems::new(board, ProblemKind::Kernel),
            removals: Problems::new(board, ProblemKind::Preflight),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn rehearse_if_due(&mut self, turn: &mut Turn<'_>) {
        if self.due.is_none_or(|due| due > turn.began) {
            return;
        }
        let pause = match self.look(turn) {
            Ok(pause) => {
                self.failures.set(&(), []);
                turn.state.waiting_since = None;
                pause
            }
            // It has let the writer know already.
            Err(_) if turn.state.ready => Some(RETRY),
            Err(error) => {
                let message = format!(
                    "this agent will not take over, because a rehearsal of its table failed: {}",
                    describe(&*error)
                );
                self.failures.set(&(), [message]);
                turn.begin_waiting();
                turn.emit(Output::Rehearsed(Rehearsal::Failed));
                Some(RETRY)
            }
        };
        self.due = pause.map(|pause| turn.kernel.now() + pause);
    }

    /// Returns the time until the next look, if one is needed.
    fn look(&mut self, turn: &mut Turn<'_>) -> Result<Option<Duration>, ReadError> {
        if !turn.state.ready {
            for shape in turn.desired.routing.shapes() {
                let operations = table::sample(shape.clone());
                turn.kernel.rehearse(shape.family, operations)?;
            }
        }
        let served = removals::served(turn.kernel, &turn.desired.routing)?;
        turn.desired.inherit_addresses(&served);
        let unwanted = removals::unwanted(served.into_iter(), &turn.desired.routing);
        let removed = match self.unwanted.replace(unwanted.clone()) {
            Some(earlier) => &earlier & &unwanted,
            None if unwanted.is_empty() => unwanted,
            None => return Ok(Some(SECOND_LOOK)),
        };
        let routing = &turn.desired.routing;
        let declines = !turn.state.ready && removals::include_closed_node_port(&removed, routing);
        let mismatch = routing
            .mismatches()
            .into_iter()
            .find(Mismatch::closes_node_ports);
        let refusal = mismatch.filter(|_| declines);
        self.report(&removed, refusal.as_ref());
        if refusal.is_some() {
            turn.emit(Output::Rehearsed(Rehearsal::Declined));
        } else if !turn.state.ready {
            turn.state.ready = true;
            turn.publish_relays();
            turn.emit(Output::Rehearsed(Rehearsal::Passed));
        }
        Ok((!removed.is_empty()).then_some(RETRY))
    }

    fn report(&mut self, removed: &BTreeSet<Frontend>, refusal: Option<&Mismatch>) {
        let mut messages = Vec::new();
        if !removed.is_empty() {
            let frontends = removals::describe(removed);
            messages.push(format!(
                "taking over would remove these frontends: {frontends}"
            ));
        }
        if let Some(mismatch) = refusal {
            let fix = mismatch.fix();
            messages.push(format!(
                "this agent will not take over while another runs, because {mismatch}: {fix}"
            ));
        }
        self.removals.set(&(), messages);
    }
}
