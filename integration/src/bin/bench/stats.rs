//! Quantiles, targets and units.

use std::fmt;

use serde::Serialize;

pub const MIB: f64 = 1024.0 * 1024.0;

/// By nearest rank: the least sample that at least this share of all do not exceed.
pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    let rank = (samples.len() * percent).div_ceil(100).max(1);
    *samples.get(rank - 1).expect("at least one sample")
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    percentile(samples, 50)
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    Between(f64, f64),
}

impl Target {
    /// A figure that came of dividing by nothing meets no target.
    pub fn is_met_by(self, figure: f64) -> bool {
        figure.is_finite()
            && match self {
                Self::AtMost(most) => figure <= most,
                Self::AtLeast(least) => figure >= least,
                Self::Between(least, most) => (least..=most).contains(&figure),
            }
    }

    pub fn show(self, unit: Unit) -> String {
        match self {
            Self::AtMost(most) => format!("≤ {}", unit.show(most)),
            Self::AtLeast(least) => format!("≥ {}", unit.show(least)),
            Self::Between(least, most) => format!("{} to {}", unit.show(least), unit.show(most)),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
    BytesPerSecond,
    Ratio,
    Count,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let (value, unit) = match self {
            Self::Seconds if value.abs() < 1e-3 => (value * 1e6, " µs"),
            Self::Seconds if value.abs() < 1.0 => (value * 1e3, " ms"),
            Self::Seconds => (value, " s"),
            Self::Bytes => (value / MIB, " MiB"),
            Self::BytesPerSecond => (value / MIB, " MiB/s"),
            Self::Ratio => (value, "×"),
            Self::Count => (value, ""),
        };
        format!("{}{unit}", Rounded(value))
    }
}

/// About three digits, without trailing zeros.
struct Rounded(f64);

impl fmt::Display for Rounded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = match self.0.abs() {
            100.0.. => 1.0,
            10.0.. => 10.0,
            _ => 100.0,
        };
        write!(f, "{}", (self.0 * scale).round() / scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples() {
        assert_eq!(median([9.0, 1.0, 2.0]), 2.0);
        assert_eq!(median([7.0]), 7.0);
        assert_eq!(percentile((1..=1000).rev().map(f64::from), 99), 990.0);
        assert_eq!(percentile([1.0, 5.0], 99), 5.0);
    }

    #[test]
    fn a_target_includes_its_bound_and_nothing_undefined() {
        for (target, figure, met) in [
            (Target::AtMost(1.15), 1.15, true),
            (Target::AtMost(1.15), 1.151, false),
            (Target::AtMost(1.15), f64::NAN, false),
            (Target::AtLeast(30.0), 29.9, false),
            (Target::AtLeast(30.0), f64::INFINITY, false),
            (Target::Between(0.9, 1.1), 1.0, true),
            (Target::Between(0.9, 1.1), 0.8, false),
        ] {
            assert_eq!(target.is_met_by(figure), met, "{target:?} and {figure}");
        }
    }

    #[test]
    fn figures_are_shown_in_a_fitting_unit() {
        let times = [25.44e-6, 3.6e-3, 0.2444, 2.1].map(|time| Unit::Seconds.show(time));
        assert_eq!(times, ["25.4 µs", "3.6 ms", "244 ms", "2.1 s"]);
        assert_eq!(Target::AtMost(12.0 * MIB).show(Unit::Bytes), "≤ 12 MiB");
    }
}
