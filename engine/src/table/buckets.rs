//! Fills the buckets of a hashed pool, so that a change of endpoints moves few clients.
//!
//! Each endpoint walks through the buckets in an order of its own, at a speed in proportion to its
//! weight, and takes those that are free until it has its share. Maglev (Eisenbud and others, 2016)
//! lets it pass taken buckets at no cost, which moves nearly twice as many clients needlessly.
//!
//! Nodes on different releases must agree, so nothing here may change: a test pins the result.

use std::net::IpAddr;

use crate::routing::{PoolShares, Target};

struct Walk<I> {
    target: Target,
    weight: u64,
    order: I,
    steps: u64,
    /// The buckets that it has yet to take.
    lacks: u32,
}

/// The number of buckets must be a power of two.
pub fn fill(shares: &PoolShares) -> Vec<Target> {
    let count = shares.slot_count();
    let members = shares.members.iter().zip(shares.counts());
    let mut walks = Vec::from_iter(members.map(|(member, lacks)| Walk {
        target: member.target,
        weight: member.current_weight(),
        order: order(member.target, count),
        steps: 0,
        lacks,
    }));
    let least_weight = walks.iter().map(|walk| walk.weight).min().unwrap_or(1);
    let mut buckets = vec![None; count];
    // By then even the slowest has seen every bucket.
    for round in 1..=count as u64 {
        for walk in &mut walks {
            while walk.lacks > 0
                && walk.steps * least_weight < round * walk.weight
                && let Some(bucket) = walk.order.next()
            {
                walk.steps += 1;
                if buckets[bucket].is_none() {
                    buckets[bucket] = Some(walk.target);
                    walk.lacks -= 1;
                }
            }
        }
        walks.retain(|walk| walk.lacks > 0);
    }
    buckets.into_iter().flatten().collect()
}

/// Every bucket once.
///
/// Adding, multiplying by an odd number and folding the upper half down are each one-to-one.
/// With a mere stride, some pairs of endpoints would walk in each other's tracks.
fn order(target: Target, count: usize) -> impl Iterator<Item = usize> {
    let (mask, half) = (count - 1, count.ilog2().div_ceil(2));
    let [a, b, c, d, e, f, g, h] = digest(target).to_be_bytes();
    let [offset, first, shift, second] =
        [[a, b], [c, d], [e, f], [g, h]].map(|pair| usize::from(u16::from_be_bytes(pair)));
    let scramble = move |bucket: usize, add: usize, times: usize| {
        let spread = (bucket + add).wrapping_mul(times | 1) & mask;
        spread ^ (spread >> half)
    };
    (0..count).map(move |bucket| scramble(scramble(bucket, offset, first), shift, second))
}

/// The standard library's hashers may differ between versions.
fn digest(Target { ip, port }: Target) -> u64 {
    let ip = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let words = ip.segments().into_iter().chain([port]);
    words.fold(0, |digest, word| mix(digest ^ u64::from(word)))
}

/// The step of SplitMix64.
fn mix(state: u64) -> u64 {
    let mixed = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use fastrand::Rng;
    use itertools::Itertools;

    use super::*;
    use crate::routing::fixtures::{hashing, ip, put_service, put_slice, routing, slice};
    use crate::routing::{BUCKETS, Hash, Policy};

    fn buckets(endpoints: &str) -> Vec<Target> {
        let mut routing = routing();
        routing.apply(put_service("web", hashing("10.96.0.1", Hash::Client)));
        let changes = routing.apply(put_slice("s", slice("web", endpoints)));
        fill(changes[0].shares.as_ref().unwrap().of(Policy::Cluster))
    }

    /// If this fails, nodes on two releases would send a client to different endpoints.
    #[test]
    fn the_filling_is_the_same_in_every_release() {
        let all = |endpoints| {
            let buckets = buckets(endpoints).into_iter();
            format!("{:x}", buckets.fold(0, |sum, it| mix(sum ^ digest(it))))
        };
        expect!["4b825cb0c2c06a06"].assert_eq(&all("1, 2, 3, 4, 5"));
        expect!["ed2035da0233b732"].assert_eq(&all("1 weight=300, 2, 3 weight=50"));
        let target = Target {
            ip: ip("fd00::1"),
            port: 8080,
        };
        let first = BUCKETS.map(|count| order(target, count as usize).take(4).join(" "));
        expect!["284 2 628 202, 1102 859 1022 1458, 8957 6833 6365 13916"]
            .assert_eq(&first.join(", "));
    }

    #[test]
    fn an_order_names_every_bucket_once() {
        for (port, count) in (1..30).cartesian_product(BUCKETS) {
            let ip = ip("10.1.0.1");
            let buckets = order(Target { ip, port }, count as usize);
            assert!(buckets.sorted().eq(0..count as usize));
        }
    }

    #[test]
    fn ten_endpoints_share_evenly_and_removing_one_moves_few_other_clients() {
        let mut rng = Rng::with_seed(1);
        let mut most_moved = 0.0_f64;
        for _ in 0..300 {
            // Pods often have neighbouring addresses.
            let span = 1 << rng.u32(4..16);
            let first = rng.u16(..=u16::MAX - span);
            let hosts = rng.choose_multiple(first..first + span, 10);
            let before = buckets(&hosts.iter().join(", "));
            let busiest = before.iter().counts().into_values().max().unwrap();
            assert!(busiest as f64 <= 1.02 * 102.4, "{busiest} for {hosts:?}");

            for gone in &hosts {
                let after = buckets(&hosts.iter().filter(|host| *host != gone).join(", "));
                let others = before.iter().zip(&after).filter(|it| after.contains(it.0));
                let (all, moved) = (others.clone().count(), others.filter(|(a, b)| a != b));
                most_moved = most_moved.max(moved.count() as f64 / all as f64);
            }
        }
        assert!(most_moved <= 0.05, "{most_moved}");
    }

    #[test]
    fn a_rising_weight_moves_few_clients_to_other_endpoints() {
        let with = |weight| buckets(&format!("1 weight=300, 2, 3, 4, 5 weight={weight}"));
        for (before, after) in (10..=100).step_by(10).map(with).tuple_windows() {
            let moved = before.iter().zip(&after).filter(|(was, is)| was != is);
            let needless = moved.filter(|(_, is)| is.ip != ip("10.1.0.5")).count();
            assert!(needless * 50 <= before.len(), "{needless}");
        }
    }
}
