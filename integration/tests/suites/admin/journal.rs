//! The journal, read at once and followed.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use sluice_integration::journal::{self, parse};
use sluice_integration::{Bed, Endpoint, Family, Node, Proxy, Service, Slice, plan};
use sluice_proto::admin::{self as api, Entry, JournalLine, PORT};

use super::client::{follow_lines, get, sluice};

tests![
    an_entry_names_its_slice_its_reasons_and_its_times,
    a_follower_hears_of_each_change_and_can_resume,
    a_reader_that_falls_behind_is_told,
    a_stalled_reader_delays_no_change,
];

const FROM_NOW: u64 = u64::MAX;

fn body(agent: &Proxy, query: &str) -> String {
    let response = agent.get(PORT, &format!("/v1/journal?{query}"));
    assert_eq!(response.status, 200, "{response:?}");
    response.body
}

fn lines(agent: &Proxy, query: &str) -> Vec<JournalLine> {
    body(agent, query).lines().map(parse).collect()
}

pub fn entries(agent: &Proxy, query: &str) -> Vec<Entry> {
    journal::entries(&body(agent, query))
}

fn position(agent: &Proxy) -> u64 {
    match lines(agent, &format!("since={FROM_NOW}"))[..] {
        [JournalLine::Position { next, .. }] => next,
        ref other => panic!("{other:?} is not a position alone"),
    }
}

fn follow(node: &Node, query: &str) -> impl Iterator<Item = JournalLine> + use<> {
    follow_lines(node, &format!("/v1/journal?follow=true&{query}"))
}

fn one_port(name: &str) -> Service {
    let ports = json!([{"name": "tcp", "protocol": "TCP", "port": 80}]);
    let service = Service::new(name).single_stack(Family::V4);
    service.spec(json!({"ports": ports}))
}

/// Writes about twice what the ring holds.
fn flood(bed: &Bed) {
    bed.api.put_service(&Service::new("flood"));
    bed.sync();
    for round in 0..160 {
        let endpoints = (1..=20).map(|n| Endpoint::at(plan::SPARE.nth(round % 2 * 20 + n)));
        bed.api
            .put_slice_of(Family::V4, &Slice::new("flood", endpoints));
    }
    bed.sync();
}

fn an_entry_names_its_slice_its_reasons_and_its_times() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    bed.set_service(&one_port("web"));
    let [x, y] = [1, 2].map(|n| Endpoint::at(plan::SPARE.nth(n)).node("node-b"));
    let (x, y) = (|| x.clone(), || y.clone());
    for (endpoints, expected) in [
        (vec![x(), y().unready()], "+1 Ready"),
        (vec![x().unready(), y()], "-1 NotReady, +2 Ready"),
        (vec![x(), y().draining()], "+1 Ready, -2 Terminating"),
        (
            vec![x().stopped(), y().draining()],
            "-1 Stopped, +2 Fallback",
        ),
        (vec![y().draining()], ""),
        (vec![], "-2 Removed"),
    ] {
        let query = format!("service=default/web&since={}", position(&agent));
        let before = Timestamp::now();
        let slice = bed
            .api
            .put_slice_of(Family::V4, &Slice::new("web", endpoints));
        bed.sync();
        let after = Timestamp::now();
        let [entry] = &entries(&agent, &query)[..] else {
            panic!("not one entry for {expected:?}");
        };
        let show = |step: &api::Move| {
            let (sign, ip) = (
                if step.entered { '+' } else { '-' },
                step.address.ip().to_string(),
            );
            format!(
                "{sign}{} {:?}",
                ip.trim_start_matches("10.128.0."),
                step.reason
            )
        };
        assert_eq!(
            Vec::from_iter(entry.moves.iter().map(show)).join(", "),
            expected
        );
        assert_eq!((entry.wrote, entry.rerouted), (!expected.is_empty(), false));
        let object = json!({
            "kind": "EndpointSlice",
            "name": "default/web-ipv4",
            "resourceVersion": slice["metadata"]["resourceVersion"],
            "deleted": false,
        });
        assert_eq!(json!(entry.object), object);
        let times = [
            before,
            entry.received,
            entry.applied.expect("a commit"),
            after,
        ];
        assert!(times.is_sorted_by(|a, b| a < b), "{times:?}");
    }
}

fn a_follower_hears_of_each_change_and_can_resume() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let api::Status { started, .. } = get(&agent, "/v1/status");
    let mut live = follow(&bed.a, &format!("service=default/web&since={FROM_NOW}"));
    let next = position(&agent);
    assert_eq!(live.next(), Some(JournalLine::Position { next, started }));

    let mut next_entry = || loop {
        if let JournalLine::Entry(entry) = live.next().expect("no end") {
            break entry;
        }
    };
    let web = bed.set_service(&one_port("web"));
    let created = next_entry();
    bed.api.delete(&web.path());
    let deleted = next_entry();
    for (entry, is_deleted) in [(&created, false), (&deleted, true)] {
        let object = entry.object.as_ref().expect("an object");
        assert_eq!(
            (&*object.kind, object.deleted, entry.rerouted),
            ("Service", is_deleted, true)
        );
    }
    let resumed = format!("service=default/web&since={}", created.sequence + 1);
    assert_eq!(entries(&agent, &resumed), [deleted]);

    // The heartbeat also moves a reader past the entries of other Services.
    bed.sync();
    let beat = JournalLine::Position {
        next: position(&agent),
        started,
    };
    assert!(live.take(3).any(|line| line == beat));
}

fn a_reader_that_falls_behind_is_told() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let since = position(&agent);
    flood(&bed);
    let lines = lines(&agent, &format!("since={since}"));
    let [
        JournalLine::Missed { count },
        kept @ ..,
        JournalLine::Position { next, .. },
    ] = &lines[..]
    else {
        panic!("it begins with {:?}", lines.first());
    };
    let sequence = |line: &JournalLine| json!(line)["sequence"].as_u64().expect("an entry");
    assert!(kept.iter().map(sequence).eq(since + count..*next));
    let cut_short = |entry: &&Entry| (entry.moves.len(), entry.omitted_moves) == (100, 20);
    assert!(entries(&agent, "").iter().filter(cut_short).count() > 50);
}

fn a_stalled_reader_delays_no_change() {
    let bed = Bed::without_proxies();
    // With small buffers, a few entries fill the connection.
    for buffer in ["ipv4/tcp_wmem", "ipv4/tcp_rmem"] {
        bed.a.netns.set_sysctl(buffer, "4096 65536 65536");
    }
    let agent = bed.start_proxy(&bed.a, &sluice());
    let mut stalled = follow(&bed.a, &format!("since={FROM_NOW}"));
    let Some(JournalLine::Position { mut next, .. }) = stalled.next() else {
        panic!("no position");
    };
    flood(&bed);
    let [client, pod] = bed.a.pods(["client", "pod"]);
    let web = bed.serve(&Service::new("web"), [pod.endpoint()]);
    client.assert_reaches(&web.cluster_ip(), &[&pod]);
    let took = |entry: &Entry| {
        entry
            .applied
            .expect("a commit")
            .duration_since(entry.received)
    };
    let slowest = entries(&agent, "").iter().map(took).max().expect("entries");
    assert!(slowest.unsigned_abs() < Duration::from_secs(5), "{slowest}");

    // Every entry is either delivered or counted. That some are counted shows that it did stall.
    let (end, mut missed) = (position(&agent), 0);
    while next < end {
        match stalled.next().expect("no end") {
            JournalLine::Entry(entry) => assert_eq!(
                std::mem::replace(&mut next, entry.sequence + 1),
                entry.sequence
            ),
            JournalLine::Missed { count } => (next, missed) = (next + count, missed + count),
            _ => {}
        }
    }
    assert!(missed > 0);
}
