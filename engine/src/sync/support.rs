//! Whether the kernel takes the rules of a feature. It is not asked until a Service uses the feature.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::kernel::{CommitError, Kernel};
use crate::problems::{Board, ProblemKind, Problems};
use crate::routing::Shape;
use crate::table;

/// Someone may load the missing module.
pub const BETWEEN_REHEARSALS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Unknown,
    Missing { next_rehearsal: Instant },
    Present,
}

pub struct Support {
    answer: Answer,
    problems: Problems<()>,
}

impl Support {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            answer: Answer::Unknown,
            problems: Problems::new(board, ProblemKind::Preflight),
        }
    }

    pub fn is_present(&self) -> bool {
        self.answer == Answer::Present
    }

    pub fn next_rehearsal(&self) -> Option<Instant> {
        match self.answer {
            Answer::Missing { next_rehearsal } => Some(next_rehearsal),
            Answer::Unknown | Answer::Present => None,
        }
    }

    /// A lack is forgotten once no Service uses the feature.
    pub fn needs_rehearsal(&mut self, is_used: bool, now: Instant) -> bool {
        match self.answer {
            Answer::Present => false,
            Answer::Unknown => is_used,
            Answer::Missing { next_rehearsal } if is_used => next_rehearsal <= now,
            Answer::Missing { .. } => {
                self.answer = Answer::Unknown;
                self.problems.set(&(), []);
                false
            }
        }
    }

    pub fn note_present(&mut self) {
        self.answer = Answer::Present;
        self.problems.set(&(), []);
    }

    pub fn note_missing(&mut self, problem: String, next_rehearsal: Instant) {
        self.answer = Answer::Missing { next_rehearsal };
        self.problems.set(&(), [problem]);
    }
}

/// Rehearses each family's table with the feature switched on.
pub fn rehearse(
    shapes: &[Shape],
    switch_on: impl Fn(&mut Shape),
    kernel: &mut dyn Kernel,
) -> Result<(), CommitError> {
    for mut shape in shapes.iter().cloned() {
        switch_on(&mut shape);
        kernel.rehearse(shape.family, table::sample(shape))?;
    }
    Ok(())
}
