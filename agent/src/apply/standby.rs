//! An agent that waits for another to exit.
//!
//! A rollout stops the old agent as soon as the new one is ready. So a standby is ready, and asks
//! for the lock, only once the kernel has accepted a rehearsal of its table.

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use sluice_engine::problems::{ProblemKind, Problems};
use sluice_engine::routing::Shape;
use sluice_engine::table;

use crate::kernel::Socket;
use crate::report::{Health, Metrics};

const RETRY: Duration = Duration::from_secs(5);

pub struct Standby {
    /// When to rehearse. `None` once that has succeeded.
    due: Option<Instant>,
    /// Tells the thread that waits for the lock to begin.
    rehearsed: Sender<()>,
    problems: Problems<()>,
}

impl Standby {
    pub fn new(rehearsed: Sender<()>, metrics: &Metrics) -> Self {
        Self {
            due: Some(Instant::now()),
            rehearsed,
            problems: Problems::new(&metrics.board, ProblemKind::Kernel),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn rehearse_if_due(&mut self, socket: &mut Socket, shapes: &[Shape], health: &Health) {
        if self.due.is_none_or(|due| due > Instant::now()) {
            return;
        }
        let rehearse = |shape: &Shape| socket.rehearse(shape.family, table::sample(shape.clone()));
        match shapes.iter().try_for_each(rehearse) {
            Ok(()) => {
                self.problems.set(&(), []);
                self.due = None;
                self.rehearsed.send(()).expect("the thread waits for this");
                health.set_standing_by();
            }
            Err(error) => {
                let message = format!(
                    "this agent will not take over, because a rehearsal of its table failed: {error}"
                );
                self.problems.set(&(), [message]);
                self.due = Some(Instant::now() + RETRY);
            }
        }
    }
}
