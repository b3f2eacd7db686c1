use sluice_proto::conntrack::{Identity, State};

use super::*;
use crate::routing::fixtures::*;
use crate::routing::{Change, Service, Update};

fn dns() -> Service {
    let mut dns = service("10.96.0.1");
    dns.ports[0].name.protocol = Protocol::Udp;
    dns
}

fn dns_slice(endpoints: &str) -> Update {
    let mut slice = slice("web", endpoints);
    slice.ports[0].0.protocol = Protocol::Udp;
    put_slice("s", slice)
}

/// Whether the last of the updates makes a flow stale: source, destination, reply source.
fn is_stale(updates: &[Update], protocol: Protocol, flow: [&str; 3], replied: bool) -> bool {
    let mut routing = routing();
    let mut suspects = Suspects::default();
    for update in updates {
        suspects = Suspects::default();
        for change in routing.apply(update.clone()) {
            suspects.note(&change);
        }
    }
    let [source, destination, reply_source] = flow.map(|address| address.parse().unwrap());
    let identity = Identity::default();
    let flow = Flow {
        protocol,
        source,
        destination,
        reply_source,
        replied,
        reply_destination: source,
        state: State::Open,
        identity,
    };
    let frontend = Frontend::of(&flow);
    let is_suspect = suspects.urgent.contains(&frontend) || suspects.deferred.contains(&frontend);
    let verdict = Verdict::of(&routing, frontend, reply_source.into());
    is_suspect && !stale::is_established(&flow) && verdict.is_stale(&flow)
}

#[test]
fn a_udp_flow_lives_as_long_as_its_endpoint_serves() {
    let flow = ["10.9.0.1:999", "10.96.0.1:80", "10.1.0.1:8080"];
    for (last, stale) in [
        (dns_slice("1"), false),
        (dns_slice("1 draining, 3"), false),
        (dns_slice("1 serving, 2"), false),
        (dns_slice("1 unready, 2"), true),
        (dns_slice("2"), true),
        (dns_slice(""), true),
        (Update::Services(Change::Remove(name("web"))), true),
        (put_service("a-rival", dns()), true),
        (put_service("z-rival", dns()), false),
    ] {
        let updates = [put_service("web", dns()), dns_slice("1, 2"), last];
        assert_eq!(
            is_stale(&updates, Protocol::Udp, flow, true),
            stale,
            "{:?}",
            updates[2]
        );
    }
}

#[test]
fn an_unanswered_attempt_lives_as_long_as_its_endpoint_serves() {
    let flow = ["10.9.0.1:999", "10.96.0.1:80", "10.1.0.1:8080"];
    let listing = |endpoints| put_slice("s", slice("web", endpoints));
    for (last, stale) in [
        (listing("1"), false),
        (listing("1 draining, 3"), false),
        (listing("1 unready, 2"), true),
        (listing("2"), true),
        (Update::Slices(Change::Remove(name("s"))), true),
        (Update::Services(Change::Remove(name("web"))), true),
        (put_service("web", service("10.96.0.2")), true),
        (put_service("a-rival", service("10.96.0.1")), true),
        (put_service("z-rival", service("10.96.0.1")), false),
    ] {
        let updates = [
            put_service("web", service("10.96.0.1")),
            listing("1, 2"),
            last,
        ];
        let verdicts =
            [false, true].map(|replied| is_stale(&updates, Protocol::Tcp, flow, replied));
        assert_eq!(verdicts, [stale, false], "{:?}", updates[2]);
    }
}

#[test]
fn a_tcp_connection_that_escaped_the_rules_goes_only_if_it_is_unanswered() {
    let guarded = Service {
        load_balancer_ips: vec![ip("203.0.113.1")],
        source_ranges: Some(vec!["10.9.0.0/16".parse().unwrap()]),
        ..service("10.96.0.1")
    };
    let updates = [
        put_slice("s", slice("web", "1")),
        put_service("web", guarded),
    ];
    for (flow, replied, stale) in [
        (
            ["10.9.0.1:999", "10.96.0.1:80", "10.96.0.1:80"],
            false,
            true,
        ),
        (
            ["10.9.0.1:999", "10.96.0.1:80", "10.96.0.1:80"],
            true,
            false,
        ),
        (
            ["10.9.0.1:999", "10.96.0.1:80", "10.1.0.1:8080"],
            false,
            false,
        ),
        (
            ["10.9.0.1:999", "10.96.0.1:81", "10.96.0.1:81"],
            false,
            false,
        ),
        (
            ["10.9.0.1:999", "203.0.113.1:80", "10.1.0.1:8080"],
            false,
            false,
        ),
        (
            ["10.8.0.1:999", "203.0.113.1:80", "10.1.0.1:8080"],
            false,
            true,
        ),
        (
            ["10.8.0.1:999", "203.0.113.1:80", "10.1.0.1:8080"],
            true,
            false,
        ),
    ] {
        assert_eq!(
            is_stale(&updates, Protocol::Tcp, flow, replied),
            stale,
            "{flow:?}"
        );
    }
}
