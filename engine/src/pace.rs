//! Keeps work that others can provoke from becoming a busy loop.

use std::time::{Duration, Instant};

/// Credit that builds up while nothing happens: ten small jobs go at once.
const BURST: Duration = Duration::from_secs(10);
const LEAST_COST: Duration = Duration::from_secs(1);
/// Large jobs get a fifth of the time.
const SHARE: u32 = 5;

#[derive(Debug, Default)]
pub struct Pace {
    /// When all work so far will have been paid for.
    paid: Option<Instant>,
}

impl Pace {
    /// The earliest time for the next job.
    pub fn allows(&self, now: Instant) -> Instant {
        let debt = self.paid.map(|paid| paid - now).unwrap_or_default();
        now + debt.saturating_sub(BURST)
    }

    pub fn charge(&mut self, began: Instant, took: Duration) {
        let paid = self.paid.map_or(began, |paid| paid.max(began));
        self.paid = Some(paid + LEAST_COST.max(took * SHARE));
    }
}

/// The pause after work that is in no hurry, or that has failed: it gets a twentieth of the time.
pub fn long_pause(took: Duration) -> Duration {
    (took * 20).clamp(Duration::from_secs(1), Duration::from_secs(20))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The start of each job in milliseconds, when the next is always wanted at once.
    fn starts(took: Duration, jobs: usize) -> Vec<u128> {
        let (mut pace, origin) = (Pace::default(), Instant::now());
        let mut now = origin;
        let mut job = |_| {
            let began = pace.allows(now);
            pace.charge(began, took);
            now = began + took;
            (began - origin).as_millis()
        };
        (0..jobs).map(&mut job).collect()
    }

    #[test]
    fn small_jobs_go_at_once_and_then_once_a_second() {
        let starts = starts(Duration::from_millis(10), 14);
        assert_eq!(starts[..11], [0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 100]);
        assert_eq!(starts[11..], [1000, 2000, 3000]);
    }

    #[test]
    fn large_jobs_get_a_fifth_of_the_time() {
        assert_eq!(
            starts(Duration::from_secs(2), 5),
            [0, 2000, 10_000, 20_000, 30_000]
        );
    }
}
