//! An agent that waits for another to exit.
//!
//! A rollout stops the old agent as soon as the new one is ready. So a standby is ready only
//! once the kernel has accepted a rehearsal of its table.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::output::Output;
use super::turn::Turn;
use crate::kernel::CommitError;
use crate::problems::{Board, ProblemKind, Problems};
use crate::table;

const RETRY: Duration = Duration::from_secs(5);

pub struct Standby {
    /// When to rehearse. `None` once that has succeeded.
    due: Option<Instant>,
    problems: Problems<()>,
}

impl Standby {
    pub fn new(board: &Arc<Board>, now: Instant) -> Self {
        Self {
            due: Some(now),
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn rehearse_if_due(&mut self, turn: &mut Turn<'_>) {
        if self.due.is_none_or(|due| due > turn.began) {
            return;
        }
        match rehearse(turn) {
            Ok(()) => {
                self.problems.set(&(), []);
                self.due = None;
                turn.state.ready = true;
                turn.state.waiting_since = None;
                turn.publish_relays();
                turn.emit(Output::Rehearsed(true));
            }
            Err(error) => {
                let message = format!(
                    "this agent will not take over, because a rehearsal of its table failed: {error}"
                );
                self.problems.set(&(), [message]);
                self.due = Some(turn.kernel.now() + RETRY);
                turn.begin_waiting();
                turn.emit(Output::Rehearsed(false));
            }
        }
    }
}

fn rehearse(turn: &mut Turn<'_>) -> Result<(), CommitError> {
    for shape in turn.desired.routing.shapes() {
        let operations = table::sample(shape.clone());
        turn.kernel.rehearse(shape.family, operations)?;
    }
    Ok(())
}
