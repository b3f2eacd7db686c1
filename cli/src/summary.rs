//! Few words for many nodes.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use sluice_proto::admin::Reason;

const MOST_NAMES: usize = 4;

/// `a, b, c and 997 more`
pub fn names(names: &[impl AsRef<str>]) -> String {
    let shown = match names.len() {
        count @ ..=MOST_NAMES => count,
        _ => MOST_NAMES - 1,
    };
    let list = names[..shown].iter().map(AsRef::as_ref).join(", ");
    match names.len() - shown {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

/// `1 node`, `2 nodes`
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The nodes of which one thing is true.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Group<T> {
    #[serde(flatten)]
    pub what: T,
    pub nodes: Vec<String>,
}

/// A sentence, as a [`Group`]'s subject.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Remark {
    pub message: String,
}

impl<T: Into<String>> From<T> for Remark {
    fn from(message: T) -> Self {
        let message = message.into();
        Self { message }
    }
}

impl fmt::Display for Group<Remark> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", names(&self.nodes), self.what.message)
    }
}

/// The largest group comes first.
pub fn group<'a, T: Ord>(facts: impl IntoIterator<Item = (&'a str, T)>) -> Vec<Group<T>> {
    let mut groups = BTreeMap::<T, Vec<&str>>::new();
    for (node, what) in facts {
        groups.entry(what).or_default().push(node);
    }
    let group = |(what, nodes): (T, Vec<&str>)| Group {
        what,
        nodes: nodes.into_iter().sorted().dedup().map_into().collect(),
    };
    let groups = groups.into_iter().map(group);
    let largest_first = groups.sorted_by_key(|group| usize::MAX - group.nodes.len());
    largest_first.collect()
}

pub fn remarks<'a>(
    facts: impl Iterator<Item = (&'a str, impl Into<Remark>)>,
) -> Vec<Group<Remark>> {
    group(facts.map(|(node, message)| (node, message.into())))
}

/// Percentiles by nearest rank, so that each is a value that was measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Spread {
    pub samples: usize,
    pub min_seconds: f64,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
}

impl Spread {
    pub fn of(seconds: impl IntoIterator<Item = f64>) -> Option<Self> {
        let sorted = seconds.into_iter().sorted_by(f64::total_cmp).collect_vec();
        let min_seconds = *sorted.first()?;
        let percentile = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
        Some(Self {
            samples: sorted.len(),
            min_seconds,
            p50_seconds: percentile(50),
            p90_seconds: percentile(90),
            p99_seconds: percentile(99),
            max_seconds: percentile(100),
        })
    }
}

/// Why an endpoint gets new connections, or does not.
pub fn reason(reason: Reason) -> &'static str {
    match reason {
        Reason::Ready => "ready",
        Reason::Fallback => "fallback: terminating, and no other is ready",
        Reason::NotReady => "not ready",
        Reason::Terminating => "terminating, and another is ready",
        Reason::Stopped => "terminating, and no longer serving",
        Reason::OtherZone => "hinted for another zone",
        Reason::OtherNode => "hinted for another node",
        Reason::NotLocal => "Local policy",
        Reason::Suspended => "suspended by failover",
        Reason::ZeroWeight => "weight 0",
        Reason::Removed => "no longer listed",
        Reason::Unknown => "for a reason that this plugin does not know",
    }
}

/// Two or three significant digits, in a unit that suits.
pub fn duration(seconds: f64) -> String {
    match seconds.abs() {
        ..0.009_995 => format!("{:.2} ms", seconds * 1e3),
        ..0.099_95 => format!("{:.1} ms", seconds * 1e3),
        ..0.999_5 => format!("{:.0} ms", seconds * 1e3),
        ..9.995 => format!("{seconds:.2} s"),
        ..99.95 => format!("{seconds:.1} s"),
        ..600.0 => format!("{seconds:.0} s"),
        ..36_000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.0} h", seconds / 3600.0),
    }
}

/// `3.20 ms ± 0.40 ms`
pub fn estimate(seconds: f64, uncertainty: f64) -> String {
    format!("{} ± {}", duration(seconds), duration(uncertainty))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_nodes_fit_on_a_line() {
        let nodes = (0..1000).map(|n| format!("n{n:03}")).collect_vec();
        let fact = |n: usize| Remark::from(if n % 250 == 7 { "odd" } else { "usual" });
        let groups = group(nodes.iter().enumerate().map(|(n, name)| (&**name, fact(n))));
        assert_eq!(
            groups.iter().join("; "),
            "n000, n001, n002 and 993 more: usual; n007, n257, n507, n757: odd"
        );
    }

    #[test]
    fn percentiles_are_measured_values() {
        assert_eq!(Spread::of([]), None);
        for (count, expected) in [
            (1, [1., 1., 1., 1., 1.]),
            (4, [1., 2., 4., 4., 4.]),
            (200, [1., 100., 180., 198., 200.]),
        ] {
            let s = Spread::of((1..=count).rev().map(f64::from)).unwrap();
            let (min, max) = (s.min_seconds, s.max_seconds);
            let seen = [min, s.p50_seconds, s.p90_seconds, s.p99_seconds, max];
            assert_eq!(seen, expected);
        }
    }

    #[test]
    fn durations_keep_their_digits_and_their_sign() {
        let seconds = [0.000_12, -0.012_34, 0.999_7, 12.34, 7200.0];
        let expected = ["0.12 ms", "-12.3 ms", "1.00 s", "12.3 s", "120 min"];
        assert_eq!(seconds.map(duration), expected);
    }
}
