//! Whether connections were divided as they should be.

use std::collections::BTreeMap;

/// Pearson's test, with a threshold that a fair draw passes all but once in 10⁹ times.
#[track_caller]
pub fn assert_in_proportion(counts: &BTreeMap<String, usize>, expected: &[(&str, u32)]) {
    let total = counts.values().sum::<usize>() as f64;
    let parts: u32 = expected.iter().map(|(_, share)| share).sum();
    assert_eq!(counts.len(), expected.len(), "in use: {counts:?}");
    let deviation = |&(backend, share): &(&str, u32)| {
        let count = counts.get(backend).copied().unwrap_or(0) as f64;
        let due = total * f64::from(share) / f64::from(parts);
        (count - due).powi(2) / due
    };
    let statistic: f64 = expected.iter().map(deviation).sum();
    // Laurent and Massart's bound on the tail of χ².
    let (freedom, rarity) = ((expected.len() - 1) as f64, 1e9_f64.ln());
    let threshold = freedom + 2.0 * (freedom * rarity).sqrt() + 2.0 * rarity;
    assert!(
        statistic < threshold,
        "χ² is {statistic:.0}, over {threshold:.0}: {counts:?} for {expected:?}"
    );
}
