//! When the tables are next read back and mended, and why.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::Counts;
use super::triage::Blame;
use crate::pace::Pace;
use crate::problems::{Board, ProblemKind, Problems};
use crate::table::Damage;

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

/// A repair that is due, or under way.
pub struct Repair {
    pub cause: Cause,
    /// What is left to look at.
    pub damage: Damage,
    /// The time and the writes of its steps so far.
    pub took: Duration,
    pub elements: usize,
}

impl Repair {
    fn new(cause: Cause, damage: Damage) -> Self {
        Self {
            cause,
            damage,
            took: Duration::ZERO,
            elements: 0,
        }
    }

    fn merge(&mut self, other: Self) {
        if other.cause.rank() > self.cause.rank() {
            self.cause = other.cause;
        }
        self.damage.merge(other.damage);
    }
}

pub struct Repairs {
    next: Option<(Instant, Repair)>,
    /// It goes on with the next turn. Later damage does not join it, or it might never end.
    begun: Option<(Instant, Repair)>,
    pace: Pace,
    last_failed: bool,
    problems: Problems<()>,
}

impl Repairs {
    pub fn new(board: &Arc<Board>, now: Instant) -> Self {
        Self {
            next: Some((now, Repair::new(Cause::Start, Damage::unknown()))),
            begun: None,
            pace: Pace::default(),
            last_failed: false,
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    pub fn due(&self) -> Option<Instant> {
        self.all().map(|(due, _)| *due).min()
    }

    /// Whether the table is known or feared to route wrongly.
    pub fn is_urgent(&self) -> bool {
        let mut causes = self.all().map(|(_, repair)| &repair.cause);
        causes.any(|cause| !matches!(cause, Cause::Leftovers))
    }

    fn all(&self) -> impl Iterator<Item = &(Instant, Repair)> {
        self.begun.iter().chain(&self.next)
    }

    /// Asks for a repair of the whole table.
    pub fn ask(&mut self, cause: Cause, now: Instant) {
        if let Some((_, begun)) = self.begun.take() {
            self.ask_for(begun.cause, Damage::unknown(), now);
        }
        self.ask_for(cause, Damage::unknown(), now);
    }

    pub fn ask_for(&mut self, cause: Cause, damage: Damage, now: Instant) {
        let repair = Repair::new(cause, damage);
        match &mut self.next {
            None => self.next = Some((self.pace.allows(now), repair)),
            Some((_, old)) => old.merge(repair),
        }
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Repair> {
        let due = || self.next.take_if(|(due, _)| *due <= now);
        let (_, repair) = self.begun.take().or_else(due)?;
        Some(repair)
    }

    pub fn go_on_later(&mut self, repair: Repair, now: Instant) {
        self.begun = Some((now, repair));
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
