use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use itertools::Itertools;
use sluice_proto::admin::{Reason, Shortfall};
use sluice_proto::netlink::Family;

use super::Draw;
use crate::routing::fixtures::*;
use crate::routing::{Change, Hash, Policy, PortChange, Routing, Service, Target, Update};

fn only_port(service: Service, endpoints: &str) -> (Routing, PortChange) {
    let mut routing = routing();
    routing.apply(put_service("web", service));
    routing.apply(put_slice("s", slice("web", endpoints)));
    let port = routing.everything().exactly_one().ok().unwrap();
    (routing, port)
}

fn counts(service: Service, endpoints: &str) -> Vec<u32> {
    let (_, port) = only_port(service, endpoints);
    port.shares.unwrap().of(Policy::Cluster).counts()
}

#[test]
fn weights_take_the_fewest_slots_that_are_exact_and_starve_nobody() {
    for (endpoints, expected) in [
        ("1 weight=300, 2", &[3, 1][..]),
        ("1 weight=50, 2 weight=50", &[1, 1]),
        ("1 weight=0, 2 weight=0", &[1, 1]),
        ("1 weight=0, 2, 3", &[1, 1]),
        ("1 weight=1, 2, 3", &[1, 100, 100]),
        ("1 weight=65535, 2 weight=1", &[1023, 1]),
        ("1 weight=65535, 2 weight=21846", &[768, 256]),
        // Of two listings, the lower weight counts.
        ("1 weight=300, 1 weight=200, 2", &[2, 1]),
    ] {
        let counts = counts(service("10.96.0.1"), endpoints);
        assert_eq!(counts, expected, "{endpoints}");
    }
    let canary = format!("1 weight=1, {}", (2..=500).join(", "));
    assert_eq!(counts(service("10.96.0.1"), &canary)[..3], [1, 100, 100]);
    let hashed = counts(hashing("10.96.0.1", Hash::Flow), "1 weight=300, 2");
    assert_eq!(hashed, [768, 256]);
}

#[test]
fn weight_0_comes_after_readiness_and_before_hints() {
    use Reason::*;
    for (endpoints, expected) in [
        ("1 weight=0, 2", &[ZeroWeight, Ready][..]),
        ("1 weight=0, 2 unready", &[Ready, NotReady]),
        ("1 weight=0, 2 draining", &[Ready, Terminating]),
        ("1 weight=0 draining, 2 draining", &[ZeroWeight, Fallback]),
        ("1 weight=0 draining, 2", &[Terminating, Ready]),
        ("1 weight=0 east, 2 west", &[ZeroWeight, Ready]),
        (
            "1 east, 2 west, 3 weight=0",
            &[Ready, OtherZone, ZeroWeight],
        ),
        ("1 weight=0 east, 2 weight=0 west", &[Ready, OtherZone]),
    ] {
        let (routing, port) = only_port(service("10.96.0.1"), endpoints);
        let reason =
            |&(target, _): &(Target, _)| routing.reason(&port.port, target, Policy::Cluster);
        let reasons = port.endpoints.iter().map(reason).collect_vec();
        assert_eq!(reasons, expected, "{endpoints}");
    }
}

#[test]
fn weight_0_takes_over_from_a_suspended_endpoint() {
    let (mut routing, port) = only_port(service("10.96.0.1"), "1 weight=0, 2");
    let [standby, primary] = [0, 1].map(|index| port.endpoints[index].0);
    routing.set_suspended(&port.port, primary, true);
    let is_in_pool = |target| routing.membership(&port.port, target).in_cluster_pool;
    assert_eq!([standby, primary].map(is_in_pool), [true, false]);
}

#[test]
fn a_node_with_only_weight_0_fails_its_health_check_while_another_has_more() {
    for (endpoints, expected) in [
        ("1 here weight=0, 2", 0),
        ("1 here weight=0, 2 here, 3", 1),
        ("1 here weight=0, 2 weight=0", 1),
        ("1 here weight=0, 2 draining", 1),
        // No node would pass its check for a virtual machine.
        ("1 here weight=0, 2 nowhere", 1),
    ] {
        let mut service = service("10.96.0.1");
        service.health_check_port = Some(31_000);
        let (routing, _) = only_port(service, endpoints);
        let check = routing.health_check(&name("web"), Family::Ip, |_| true);
        assert_eq!(check.unwrap().local_endpoints, expected, "{endpoints}");
    }
}

#[test]
fn a_pool_with_more_endpoints_than_buckets_draws_at_random() {
    let endpoints = (1..=1025).join(", ");
    for (buckets, draw, shortfall) in [
        (1024, Draw::Even, Some(Shortfall::TooFewBuckets)),
        (4096, Draw::Hashed(Hash::Client, 4096), None),
    ] {
        let mut service = hashing("10.96.0.1", Hash::Client);
        service.balance.buckets = buckets;
        let shares = only_port(service, &endpoints).1.shares.unwrap();
        let pool = shares.of(Policy::Cluster);
        assert_eq!((pool.draw, pool.shortfall), (draw, shortfall));
    }
}

/// Applies the updates, and returns the shortfalls by Service, as the changes tell them.
fn shortfalls(
    routing: &mut Routing,
    told: &mut BTreeMap<String, Shortfall>,
    updates: impl IntoIterator<Item = Update>,
) -> Vec<(String, Shortfall)> {
    for change in updates.into_iter().flat_map(|update| routing.apply(update)) {
        let name = change.port.service.parts().1.to_owned();
        match change.shares.and_then(|shares| shares.shortfalls().next()) {
            Some(shortfall) => told.insert(name, shortfall),
            None => told.remove(&name),
        };
    }
    told.clone().into_iter().collect()
}

#[test]
fn the_same_services_are_past_the_cap_in_any_order_of_events() {
    let mut updates = Vec::new();
    for number in 0..514_u16 {
        let [high, low] = number.to_be_bytes();
        let mut service = hashing(&format!("10.96.{high}.{low}"), Hash::Client);
        service.created = number.into();
        updates.push(put_service(&format!("s{number}"), service));
    }
    let denied = |name: &str| (name.to_owned(), Shortfall::NoRoomForBuckets);
    for seed in 0..3 {
        Rng::with_seed(seed).shuffle(&mut updates);
        let (mut routing, mut told) = (routing(), BTreeMap::new());
        let past_cap = shortfalls(&mut routing, &mut told, updates.clone());
        assert_eq!(past_cap, [denied("s512"), denied("s513")]);

        let removal = Update::Services(Change::Remove(name("s7")));
        let past_cap = shortfalls(&mut routing, &mut told, [removal]);
        assert_eq!(past_cap, [denied("s513")]);
    }
}

#[test]
fn weights_that_do_not_fit_harm_no_other_service() {
    let mut huge = service("10.96.0.1");
    huge.external_ips = (0..=255).map(|last| [203, 0, 113, last].into()).collect();
    let mut younger = service("10.96.0.2");
    younger.created = 1;
    let mut updates = Vec::new();
    for (name, service) in [("huge", huge), ("younger", younger)] {
        updates.push(put_service(name, service));
        updates.push(put_slice(name, slice(name, "1 weight=65535, 2 weight=1")));
    }
    assert_eq!(
        shortfalls(&mut routing(), &mut BTreeMap::new(), updates),
        [("huge".to_owned(), Shortfall::NoRoomForWeights)]
    );
}

#[test]
fn a_ramp_that_does_not_fit_costs_no_service_its_weights() {
    let mut huge = service("10.96.0.1");
    huge.external_ips = (0..=255).map(|last| [203, 0, 113, last].into()).collect();
    huge.balance.slow_start = Duration::from_secs(60);
    let mut routing = routing();
    routing.apply(put_service("huge", huge));
    routing.apply(put_slice("old", slice("huge", "1 weight=1, 2")));
    routing.advance(Instant::now());
    let changes = routing.apply(put_slice("new", slice("huge", "3")));
    let pool = changes[0].shares.as_ref().unwrap().of(Policy::Cluster);
    assert_eq!(pool.shortfall, Some(Shortfall::NoRoomForSlowStart));
    assert_eq!(pool.counts(), [1, 100, 100]);
}
