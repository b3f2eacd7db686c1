//! When to audit, and what to make of the findings.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::audit::{Audit, Expected, Findings};
use crate::pace::Pace;
use crate::problems::{Board, ProblemKind, Problems, describe};
use crate::routing::Routing;
use crate::table::Scope;

/// Five minutes, by default.
const SYNC_PERIODS: u32 = 10;
const RETRY: Duration = Duration::from_secs(5);

pub struct Audits {
    period: Duration,
    next: Instant,
    /// Something may have happened unheard.
    in_doubt: bool,
    running: Option<Running>,
    pace: Pace,
    problems: Problems<()>,
}

struct Running {
    began: Instant,
    in_doubt: bool,
    /// What has been written since it began differs for good reason.
    written: HashSet<Scope>,
    /// A repair has come in between, and has looked at everything itself.
    overtaken: bool,
}

impl Audits {
    pub fn new(sync_period: Duration, board: &Arc<Board>, now: Instant) -> Self {
        let period = sync_period * SYNC_PERIODS;
        Self {
            period,
            next: now + period,
            in_doubt: false,
            running: None,
            pace: Pace::default(),
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    /// `None` while one is running.
    pub fn due(&self) -> Option<Instant> {
        self.running.is_none().then(|| self.pace.allows(self.next))
    }

    /// Brings the next audit forward, and has it excuse no difference.
    pub fn doubt(&mut self, now: Instant) {
        self.in_doubt = true;
        self.hasten(now);
    }

    /// Brings the next audit forward.
    pub fn hasten(&mut self, now: Instant) {
        self.next = self.next.min(now);
    }

    /// Whether something may have happened unheard, and no audit has looked for it yet.
    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt || self.running.as_ref().is_some_and(|it| it.in_doubt)
    }

    pub fn start(&mut self, routing: &Routing, mut expected: Expected, now: Instant) -> Audit {
        if self.in_doubt {
            expected.scopes.clear();
        }
        self.running = Some(Running {
            began: now,
            in_doubt: std::mem::take(&mut self.in_doubt),
            written: HashSet::new(),
            overtaken: false,
        });
        self.next = now + self.period;
        Audit::new(routing, expected)
    }

    pub fn note_written(&mut self, scopes: &[Scope]) {
        if let Some(running) = &mut self.running {
            running.written.extend(scopes.iter().cloned());
        }
    }

    pub fn note_repair(&mut self) {
        if let Some(running) = &mut self.running {
            running.overtaken = true;
        }
    }

    /// Returns whether a repair is needed.
    pub fn conclude(&mut self, findings: Findings, now: Instant) -> bool {
        let Some(running) = self.running.take() else {
            return false;
        };
        self.pace.charge(running.began, now - running.began);
        let needs_repair = match findings {
            Ok(differing) => {
                self.problems.set(&(), []);
                let is_excused = |scope| !running.in_doubt && running.written.contains(scope);
                !differing.iter().all(is_excused)
            }
            Err(error) => {
                let problem = format!("cannot audit the table: {}", describe(&*error));
                self.problems.set(&(), [problem]);
                self.next = self.next.min(now + RETRY);
                // A repair settles the doubt as well, and health shows it if that fails too.
                running.in_doubt
            }
        };
        needs_repair && !running.overtaken
    }
}
