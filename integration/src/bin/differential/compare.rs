//! Compares what the twins do with one target, though each picks backends at random.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

use sluice_integration::Target;

use crate::cases::{self, Case, Place};
use crate::exceptions;
use crate::model::{Backend, Client, Cluster, TARGET_PORTS, Workload};
use crate::probe::{self, Outcome, Pinned, Sample};
use crate::twin::Twin;

/// No Service has more endpoints.
const MOST_ENDPOINTS: usize = Backend::ALL.len() * TARGET_PORTS.len();

/// The odds, for one endpoint at one target, that chance alone is reported as a difference.
const FALSE_ALARM: f64 = 1e-15;

/// The odds that one target hides an endpoint too many. Its sister targets each try again.
const OVERSIGHT: f64 = 0.02;

/// The first addresses of a crowd come back in every round, with the pins of earlier rounds.
const REGULARS: u32 = 3;

/// How long a proxy may take to open or close a port after its commit.
const SETTLING: Duration = Duration::from_secs(10);

pub struct Mismatch<'a> {
    pub case: Case<'a>,
    seen: [BTreeSet<Sample>; 2],
}

/// The targets that agreed, by what they did.
#[derive(Default)]
pub struct Tally {
    served: usize,
    refused: usize,
    other: usize,
    /// How many addresses of the crowds have been used up.
    strangers: u32,
}

pub fn everything<'a>(
    twins: &[Twin; 2],
    cluster: &'a Cluster,
    tally: &mut Tally,
) -> Vec<Mismatch<'a>> {
    let mut cases = cases::all(cluster, twins[0].node());
    cases.sort_by_key(|case| case.place.is_socket());
    let settled = Instant::now() + SETTLING;
    probe::pinned(|pinned| {
        let mut mismatches = Vec::new();
        for case in cases {
            let mut seen = try_case(pinned, twins, case, tally);
            let agree =
                |seen: &[_; 2]| seen[0] == seen[1] || exceptions::is_allowed(cluster, case, seen);
            while !agree(&seen) && case.place.is_socket() && Instant::now() < settled {
                seen = try_case(pinned, twins, case, tally);
            }
            if agree(&seen) {
                tally.count(&seen[0]);
            } else {
                mismatches.push(Mismatch { case, seen });
            }
        }
        mismatches
    })
}

fn try_case(
    pinned: &Pinned,
    twins: &[Twin; 2],
    case: Case<'_>,
    tally: &mut Tally,
) -> [BTreeSet<Sample>; 2] {
    let Case { client, target, .. } = case;
    let has_affinity = case.service.is_some_and(Workload::has_affinity);
    match case.place {
        // Nothing is drawn, so one probe tells all.
        Place::HealthCheck | Place::NoService => twins
            .each_ref()
            .map(|twin| [visit(pinned, twin, client, None, target)].into()),
        Place::Localhost => sample(|_| {
            twins.each_ref().map(|twin| {
                let outcome = twin
                    .prober
                    .probe(pinned, client, target.address.ip(), target);
                exceptions::on_localhost(outcome, has_affinity)
            })
        }),
        _ => sample(|n| {
            let member = has_affinity.then(|| tally.member(client, n));
            let twins = twins.each_ref();
            twins.map(|twin| visit(pinned, twin, client, member, target))
        }),
    }
}

/// Probes from the client's own address, or twice from a `member` of its crowd.
fn visit(
    pinned: &Pinned,
    twin: &Twin,
    client: Client,
    member: Option<u32>,
    target: Target,
) -> Sample {
    let ips = member.map_or(client.ips(), |n| client.crowd().nth(n));
    let source = ips.get(target.family());
    let probe = || twin.prober.probe(pinned, client, source, target);
    match probe() {
        first @ Outcome::Reached(..) if member.is_some() && probe() != first => Sample::Strayed,
        first => Sample::One(first),
    }
}

/// Draws from both twins until their sets agree and look complete, or cannot differ by chance.
fn sample<T: Ord>(mut draw: impl FnMut(u32) -> [T; 2]) -> [BTreeSet<T>; 2] {
    let mut seen = [BTreeSet::new(), BTreeSet::new()];
    for n in 0.. {
        for (set, sample) in seen.iter_mut().zip(draw(n)) {
            set.insert(sample);
        }
        let (among, odds) = match seen[0] == seen[1] {
            true => (seen[0].len() + 1, OVERSIGHT),
            false => (MOST_ENDPOINTS, FALSE_ALARM),
        };
        if odds_of_missing(among, n + 1) < odds {
            break;
        }
    }
    seen
}

/// The odds that fair draws among so many endpoints all miss a given one.
fn odds_of_missing(among: usize, draws: u32) -> f64 {
    (1.0 - 1.0 / among as f64).powf(draws.into())
}

impl Tally {
    /// The address for the `n`th sample of a target: a regular, or one without a pin.
    fn member(&mut self, client: Client, n: u32) -> u32 {
        if n < REGULARS {
            return 1 + n;
        }
        self.strangers += 1;
        let first = 1 + REGULARS;
        first + self.strangers % ((1 << client.crowd().host_bits) - first - 1)
    }

    fn count(&mut self, seen: &BTreeSet<Sample>) {
        match seen.first() {
            Some(Sample::One(Outcome::Reached(..) | Outcome::Accepted) | Sample::Served) => {
                self.served += 1
            }
            Some(Sample::One(Outcome::Refused)) => self.refused += 1,
            _ => self.other += 1,
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (served, refused, other) = (self.served, self.refused, self.other);
        write!(
            f,
            "{served} served, {refused} refused and {other} silent targets"
        )
    }
}

impl fmt::Display for Mismatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Case {
            place,
            client,
            target,
            ..
        } = self.case;
        write!(f, "from {client:?} to {target:?} ({place:?})")?;
        for (name, seen) in ["Sluice:    ", "kube-proxy:"].iter().zip(&self.seen) {
            write!(f, "\n  {name}")?;
            seen.iter().try_for_each(|sample| match sample {
                Sample::One(outcome) => write!(f, " {outcome:?}"),
                other => write!(f, " {other:?}"),
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 2,000 comparisons of fair draws among so many endpoints find a difference.
    fn differences(endpoints: [usize; 2]) -> usize {
        let mut rng = fastrand::Rng::with_seed(1);
        let results = (0..2000).map(|_| sample(|_| endpoints.map(|n| rng.usize(..n))));
        results.filter(|[a, b]| a != b).count()
    }

    #[test]
    fn chance_is_no_difference() {
        for endpoints in [1, 2, 5, MOST_ENDPOINTS] {
            assert_eq!(differences([endpoints; 2]), 0);
        }
    }

    #[test]
    fn one_endpoint_more_is_nearly_always_found() {
        for endpoints in [[1, 2], [5, 4], [MOST_ENDPOINTS - 1, MOST_ENDPOINTS]] {
            assert!(differences(endpoints) > 1920, "{endpoints:?}");
        }
    }
}
