//! The plugin's own clock, and how each node's differs from it.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};

/// How fast two clocks may part, as NTP assumes: 15 µs a second.
const DRIFT: f64 = 15e-6;

/// Reads like the wall clock, and never jumps.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant, Timestamp);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now(), Timestamp::now())
    }

    pub fn now(self) -> Timestamp {
        self.1 + self.0.elapsed()
    }
}

/// The time in which something happened, on the plugin's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub earliest: Timestamp,
    pub latest: Timestamp,
}

impl Window {
    /// It is known not to have happened before `earliest`. A time after the window is ignored.
    pub fn narrow(&mut self, earliest: Timestamp) {
        if earliest <= self.latest {
            self.earliest = self.earliest.max(earliest);
        }
    }

    pub fn middle(self) -> Timestamp {
        self.earliest + self.latest.duration_since(self.earliest) / 2
    }

    /// How far the truth may be from the middle, in seconds.
    pub fn uncertainty(self) -> f64 {
        seconds(self.earliest, self.latest) / 2.0
    }
}

/// Negative if `to` came first.
pub fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64()
}

/// Bounds on a node's clock minus the plugin's. They assume nothing about the network's symmetry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offset {
    least: SignedDuration,
    most: SignedDuration,
    measured: Timestamp,
}

impl Offset {
    /// The node read its clock as `theirs` somewhere between `sent` and `answered`.
    pub fn sample(sent: Timestamp, theirs: Timestamp, answered: Timestamp) -> Self {
        Self {
            least: theirs.duration_since(answered),
            most: theirs.duration_since(sent),
            measured: answered,
        }
    }

    /// What both allow. If they contradict each other a clock was set, and the newer one holds.
    pub fn refine(self, newer: Self) -> Self {
        let drift = self.drift(newer.measured);
        let both = Self {
            least: (self.least - drift).max(newer.least),
            most: (self.most + drift).min(newer.most),
            measured: newer.measured,
        };
        if both.least <= both.most { both } else { newer }
    }

    /// Turns a time on the node's clock into the plugin's.
    pub fn translate(self, theirs: Timestamp) -> Window {
        let less = |offset| theirs.saturating_sub(offset).unwrap_or(theirs);
        let drift = self.drift(less(self.most));
        Window {
            earliest: less(self.most + drift),
            latest: less(self.least - drift),
        }
    }

    /// Positive if the node is ahead.
    pub fn seconds(self) -> f64 {
        ((self.least + self.most) / 2).as_secs_f64()
    }

    pub fn uncertainty(self) -> f64 {
        (self.most - self.least).as_secs_f64() / 2.0
    }

    fn drift(self, at: Timestamp) -> SignedDuration {
        at.duration_since(self.measured).abs().mul_f64(DRIFT)
    }
}

#[cfg(test)]
pub fn at(millis: i64) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_narrow_the_offset_and_a_step_starts_it_again() {
        for (samples, expected) in [
            (&[(0, 5_004, 10)][..], "4999.0 ± 5.0"),
            // One was quick on the way there, and the other on the way back.
            (&[(0, 5_001, 10), (20, 5_029, 30)], "5000.0 ± 1.0"),
            (&[(0, 5_001, 2), (20, 5_100, 900)], "5000.0 ± 1.0"),
            (&[(0, 5_001, 2), (20, 25, 30)], "0.0 ± 5.0"),
            // After 100 s, the good sample is 1.5 ms worse.
            (&[(0, 1, 2), (100_000, 100_010, 100_020)], "0.0 ± 2.5"),
        ] {
            let sample = |&(a, b, c)| Offset::sample(at(a), at(b), at(c));
            let offset = samples.iter().map(sample).reduce(Offset::refine).unwrap();
            let millis = [offset.seconds(), offset.uncertainty()].map(|s| s * 1e3);
            assert_eq!(format!("{:.1} ± {:.1}", millis[0], millis[1]), expected);
        }
    }

    #[test]
    fn a_translated_time_is_less_sure_the_further_it_is_from_the_sample() {
        let offset = Offset::sample(at(0), at(-59_999), at(2));
        for (theirs, middle, uncertainty) in [(-59_990, 10, "1.0"), (140_000, 200_000, "4.0")] {
            let window = offset.translate(at(theirs));
            assert_eq!(window.middle(), at(middle));
            assert_eq!(format!("{:.1}", window.uncertainty() * 1e3), uncertainty);
        }
    }
}
