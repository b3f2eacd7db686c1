//! When the tables are next read back and mended, and why.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::Counts;
use super::triage::Blame;
use crate::pace::Pace;
use crate::problems::{Board, ProblemKind, Problems};

#[derive(Clone, Debug)]
pub enum Cause {
    Start,
    /// The text names the program.
    Tampered(String),
    Rejected,
    Audit,
    /// Unused pools were kept for Services that are no longer set aside.
    Leftovers,
}

impl Cause {
    /// Counts a repair that wrote something, and says what was wrong, if anything was.
    pub fn count(&self, counts: &mut Counts) -> Option<String> {
        match self {
            Self::Start | Self::Leftovers => None,
            Self::Tampered(program) => {
                counts.repairs_after_tampering += 1;
                Some(format!("{program} changed it"))
            }
            Self::Rejected => {
                counts.repairs_after_rejection += 1;
                Some("a write failed".to_owned())
            }
            Self::Audit => {
                counts.repairs_after_audit += 1;
                Some("an audit found it wrong".to_owned())
            }
        }
    }

    /// Of two causes, the one that tells more is reported.
    fn rank(&self) -> u8 {
        match self {
            Self::Leftovers => 0,
            Self::Rejected | Self::Audit => 1,
            Self::Tampered(_) => 2,
            Self::Start => 3,
        }
    }
}

pub struct Repairs {
    next: Option<(Instant, Cause)>,
    pace: Pace,
    last_failed: bool,
    problems: Problems<()>,
}

impl Repairs {
    pub fn new(board: &Arc<Board>, now: Instant) -> Self {
        Self {
            next: Some((now, Cause::Start)),
            pace: Pace::default(),
            last_failed: false,
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.next.as_ref().map(|(due, _)| *due)
    }

    /// Whether the table is known or feared to route wrongly.
    pub fn is_urgent(&self) -> bool {
        !matches!(self.next, None | Some((_, Cause::Leftovers)))
    }

    pub fn ask(&mut self, cause: Cause, now: Instant) {
        match &mut self.next {
            None => self.next = Some((self.pace.allows(now), cause)),
            Some((_, old)) if cause.rank() > old.rank() => *old = cause,
            Some(_) => {}
        }
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Cause> {
        let (_, cause) = self.next.take_if(|(due, _)| *due <= now)?;
        Some(cause)
    }

    pub fn blame(&self) -> Blame {
        if self.last_failed {
            Blame::Service
        } else {
            Blame::Drift
        }
    }

    pub fn note(&mut self, began: Instant, took: Duration, failure: Option<String>) {
        self.pace.charge(began, took);
        self.last_failed = failure.is_some();
        self.problems.set(&(), failure);
    }
}
