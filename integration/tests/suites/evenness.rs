//! Every endpoint gets the same share of new connections.

use std::collections::BTreeMap;
use std::time::Duration;

use sluice_integration::traffic::{Tally, assert_in_proportion};
use sluice_integration::{Bed, Endpoint, Family, Frontend, Host, Protocol, Service, Slice, plan};

tests![
    small_pools_are_even_as_they_grow_and_shrink,
    a_duplicate_entry_adds_no_weight,
    the_local_pool_is_even,
    a_large_pool_is_even,
];

#[track_caller]
fn assert_even(counts: &BTreeMap<String, usize>, endpoints: usize) {
    assert_eq!(counts.len(), endpoints, "endpoints in use: {counts:?}");
    let alike = Vec::from_iter(counts.keys().map(|backend| (backend.as_str(), 1)));
    assert_in_proportion(counts, &alike);
}

/// With this many draws, an endpoint that gets a third more than its share fails the test.
#[track_caller]
fn assert_even_answers(client: &Host, frontend: &Frontend, endpoints: usize) {
    for family in Family::BOTH {
        let mut tally = Tally::default();
        for target in frontend
            .family(family)
            .into_iter()
            .cycle()
            .take(600 * endpoints)
        {
            tally.record(target, client.probe(target));
        }
        tally.assert_no_failures();
        assert_even(&tally.answered, endpoints);
    }
}

fn small_pools_are_even_as_they_grow_and_shrink() {
    let bed = Bed::start();
    let [client, pods @ ..] = bed.a.pods(["client", "0", "1", "2", "3", "4"]);
    let web = bed.set_service(&Service::new("web"));
    // Three and five lie just above a power of two, where most draws miss.
    for members in [&[0, 1, 2][..], &[0, 1, 2, 3, 4], &[1, 4]] {
        bed.set_endpoints(&web, members.iter().map(|&n| pods[n].endpoint()));
        assert_even_answers(&client, &web.cluster_ip(), members.len());
    }
}

fn a_duplicate_entry_adds_no_weight() {
    let bed = Bed::start();
    let [client, once, twice] = bed.a.pods(["client", "once", "twice"]);
    let web = bed.serve(&Service::new("web"), [once.endpoint(), twice.endpoint()]);
    bed.set_slice(&Slice::new("web", [twice.endpoint()]).named("second"));
    assert_even_answers(&client, &web.cluster_ip(), 2);
}

fn the_local_pool_is_even() {
    let bed = Bed::start();
    let [one, two, three] = bed.a.pods(["one", "two", "three"]);
    let far = bed.b.pod("far");
    let endpoints = [&one, &far, &two, &three].map(|pod| pod.endpoint());
    let web = bed.serve(&Service::new("web").node_port().external_local(), endpoints);
    assert_even_answers(&bed.outside, &web.node_port(&bed.a), 3);
}

/// These endpoints do not exist. Conntrack tells where each datagram was sent.
fn a_large_pool_is_even() {
    const ENDPOINTS: u32 = 129;
    let bed = Bed::start().with_large_updates();
    let client = bed.a.pod("client");
    let endpoints = (1..=ENDPOINTS).map(|n| Endpoint::at(plan::SPARE.nth(n)));
    let web = bed.serve(&Service::new("web"), endpoints);
    for target in &web.cluster_ip().protocol(Protocol::Udp) {
        for _ in 0..40 * ENDPOINTS {
            let mut flow = client.flow(target);
            flow.connect_within(Duration::from_secs(1))
                .expect("a route");
            flow.send().expect("a sent datagram");
        }
        let mut counts = BTreeMap::new();
        for entry in bed.a.conntrack(target.family(), "-p udp") {
            let reply_source = entry.split(' ').rfind(|field| field.starts_with("src="));
            *counts
                .entry(reply_source.expect("a source").to_owned())
                .or_default() += 1;
        }
        assert_even(&counts, ENDPOINTS as usize);
    }
}
