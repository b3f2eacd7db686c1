//! Decides when a watch shows that the data is current. An answer of 200 does not: an ERROR event,
//! garbage or the end of the stream may follow.

use std::time::Duration;

/// A watch that lasted this long has ended for a new reason.
pub const HEALTHY: Duration = Duration::from_secs(10);

const SHORTEST: Duration = Duration::from_secs(2);

/// How one watch went.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub lasted: Duration,
    /// It brought a newer version.
    pub advanced: bool,
    /// It was refused, or ended in an ERROR event, garbage or silence. A load balancer that cuts
    /// idle connections is no such fault.
    pub faulty: bool,
}

#[derive(Debug, Default)]
pub struct Probation {
    /// Watches in a row that did not work.
    failures: u32,
    last_length: Duration,
}

impl Probation {
    pub fn note(&mut self, outcome: Outcome) {
        let lasted = outcome.lasted >= HEALTHY;
        self.last_length = outcome.lasted;
        self.failures = match (lasted, outcome.faulty) {
            (true, false) => 0,
            (true, true) if outcome.advanced => 1,
            _ => self.failures.saturating_add(1),
        };
    }

    /// One 410 or early end is routine. After more, not even a list counts: nothing follows it.
    pub fn keeps_failing(&self) -> bool {
        self.failures > 1
    }

    /// How long the next watch must stay open to count, unless it brings a newer version.
    pub fn length(&self) -> Duration {
        match self.failures {
            0 => Duration::ZERO,
            1 => SHORTEST,
            _ => SHORTEST + 2 * self.last_length,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(seconds: u64, advanced: bool, faulty: bool) -> Outcome {
        Outcome {
            lasted: Duration::from_secs(seconds),
            advanced,
            faulty,
        }
    }

    #[test]
    fn a_watch_must_outlast_those_that_keep_failing() {
        let cut_at_once = outcome(0, false, false);
        let cut_when_idle = outcome(60, false, false);
        let late_error = outcome(30, false, true);
        let error_after_work = outcome(30, true, true);
        for (history, seconds, keeps_failing) in [
            (&[][..], 0, false),
            (&[cut_when_idle, cut_when_idle], 0, false),
            (&[cut_at_once], 2, false),
            (&[cut_at_once, cut_at_once], 2, true),
            (&[late_error, late_error], 62, true),
            (&[late_error, late_error, cut_when_idle], 0, false),
            (&[error_after_work, error_after_work], 2, false),
        ] {
            let mut probation = Probation::default();
            history.iter().for_each(|&outcome| probation.note(outcome));
            assert_eq!(probation.length().as_secs(), seconds, "{history:?}");
            assert_eq!(probation.keeps_failing(), keeps_failing, "{history:?}");
        }
    }
}
