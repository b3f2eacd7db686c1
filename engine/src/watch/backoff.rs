//! Delays between attempts.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(15);

/// Doubles, with jitter, so that a cluster's nodes do not return in step.
#[derive(Debug)]
pub struct Backoff {
    ceiling: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { ceiling: FIRST }
    }
}

impl Backoff {
    /// `asked` is the server's `Retry-After`, and `chance` is between 0 and 1.
    pub fn next(&mut self, asked: Option<Duration>, chance: f64) -> Duration {
        let delay = self.ceiling.mul_f64(0.5 + chance / 2.0);
        self.ceiling = LONGEST.min(self.ceiling * 2);
        delay + asked.unwrap_or_default().min(4 * LONGEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn millis(asked: Option<u64>, chance: f64) -> [u128; 9] {
        let (mut backoff, asked) = (Backoff::default(), asked.map(Duration::from_secs));
        [(); 9].map(|()| backoff.next(asked, chance).as_millis())
    }

    #[test]
    fn delays_double_up_to_a_limit_and_spread_over_half_of_it() {
        let longest = [200, 400, 800, 1600, 3200, 6400, 12_800, 15_000, 15_000];
        assert_eq!(millis(None, 1.0), longest);
        assert_eq!(millis(None, 0.0), longest.map(|delay| delay / 2));
    }

    #[test]
    fn the_servers_wish_is_granted_up_to_a_minute() {
        assert_eq!(millis(Some(3), 1.0)[0], 3_200);
        assert_eq!(millis(Some(86_400), 1.0)[0], 60_200);
    }
}
