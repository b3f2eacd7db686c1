//! The admin API, over HTTP and against the real kernel.

mod access;
pub mod client;
mod cost;
mod flows;
mod journal;
mod overview;
mod routing;

use std::io::{Read, Write};

use jiff::Timestamp;
use sluice_integration::bed::Lease;
use sluice_integration::{Bed, Ips, Service, plan, sandbox, wait_for};
use sluice_proto::admin::{self as api, PORT};

use self::client::{connect, get, sluice};

tests![
    status_and_time_describe_the_agent,
    it_answers_while_the_api_server_is_down,
    bad_requests_are_refused_and_nothing_can_be_written,
    the_oldest_connection_makes_room,
    it_listens_on_loopback_or_where_it_is_told,
];

pub fn all_tests() -> Vec<libtest_mimic::Trial> {
    let access = access::tests().into_iter();
    let access = access.map(|test| test.with_ignored_flag(sandbox::is_rootless()));
    let parts = [
        tests(),
        access.collect(),
        cost::tests(),
        flows::tests(),
        journal::tests(),
        overview::tests(),
        routing::tests(),
    ];
    parts.into_iter().flatten().collect()
}

fn status_and_time_describe_the_agent() {
    let born = Timestamp::now();
    let bed = Bed::start_with(&sluice());
    let agent = bed.proxy(&bed.a);
    // Readiness follows the commit that the bed has waited for.
    let before = wait_for("the agent to be ready", || {
        let status: api::Status = get(&agent, "/v1/status");
        status.ready.then_some(status).ok_or("it starting")
    });
    assert_eq!((&*before.node, before.live), ("node-a", true));
    assert_eq!(before.version, env!("CARGO_PKG_VERSION"));
    assert_eq!(before.unwatched, [""; 0]);
    let resources = Vec::from_iter(before.data_age_seconds.keys());
    assert_eq!(
        resources,
        ["endpointslices", "nodes", "servicecidrs", "services"]
    );

    let asked = Timestamp::now();
    let api::Time { time } = get(&agent, "/v1/time");
    assert!([born, before.started, asked, time, Timestamp::now()].is_sorted());

    let [one, two] = bed.a.pods(["one", "two"]);
    let claim = |name| Service::new(name).external_ips(plan::PUBLIC.nth(1));
    bed.serve(&claim("first"), [one.endpoint(), two.endpoint().unready()]);
    bed.serve(&claim("second"), [two.endpoint().draining()]);
    bed.a.netns.nft("flush chain ip sluice prerouting");
    // Each Service has three ports in two families.
    let expected = api::Sizes {
        services: before.sizes.services + 2,
        ready_endpoints: before.sizes.ready_endpoints + 6,
        draining_endpoints: 6,
        unusable_endpoints: 6,
        ports_on_fallback: 6,
        ..before.sizes
    };
    let after = wait_for("the sizes and a repair", || {
        let status: api::Status = get(&agent, "/v1/status");
        let repaired = status.repairs.values().sum::<u64>() > before.repairs.values().sum();
        match repaired && status.sizes == expected {
            true => Ok(status),
            false => Err(format!("{status:?}")),
        }
    });
    let is_conflict =
        |p: &api::Problem| p.kind == "conflict" && p.message.contains("default/second");
    assert!(after.problems.iter().any(is_conflict), "{after:?}");
    let latency = after.latency.expect("changes that were timed");
    assert!(latency.samples >= 4 && latency.p50_seconds > 0.0);
    assert!(
        [
            latency.p50_seconds,
            latency.p90_seconds,
            latency.p99_seconds
        ]
        .is_sorted()
    );
}

fn it_answers_while_the_api_server_is_down() {
    let bed = Bed::around(Lease::private(&[]));
    let agent = bed.start_proxy(&bed.a, &sluice());
    let pod = bed.a.pod("pod");
    bed.serve(&Service::new("web"), [pod.endpoint()]);
    let endpoint = format!("/v1/endpoints/{}", pod.ips.v4);
    let paths = ["/v1/services/default/web", &endpoint];
    let answers = || paths.map(|path| get::<serde_json::Value>(&agent, path));
    let before = (answers(), journal::entries(&agent, "service=default/web"));
    assert!(!before.1.is_empty());

    bed.control.api_server.kill();
    let status = wait_for("the agent to own up", || {
        let status: api::Status = get(&agent, "/v1/status");
        match status.unwatched.iter().any(|name| name == "endpointslices") {
            true => Ok(status),
            false => Err(status.unwatched),
        }
    });
    assert!(status.live && status.ready);
    let after = (answers(), journal::entries(&agent, "service=default/web"));
    assert_eq!(after, before);
}

fn bad_requests_are_refused_and_nothing_can_be_written() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let huge = format!("GET /v1/status?{}", "x".repeat(17 << 10));
    for (request, status, words) in [
        ("GET /", "404", "the paths are /v1/status"),
        ("GET /v1/services/web", "404", "the paths are"),
        ("GET /v1/endpoints/web", "400", "is not an IP address"),
        ("GET /v1/flows", "400", "give endpoint=IP"),
        ("GET /v1/flows?follow=true&endpoint=::1", "400", "alone"),
        ("GET /v1/journal?since=soon", "400", "not a sequence number"),
        ("GET /v1/status?%1b", "400", r#"no parameter \"\\u{1b}\""#),
        ("POST /v1/status", "405", "read-only"),
        ("PUT /v1/services/default/web", "405", "read-only"),
        ("DELETE /v1/flows?endpoint=10.0.0.1", "405", "read-only"),
        ("no request at all", "400", ""),
        (&huge, "431", ""),
    ] {
        let (mut stream, mut answer) = (connect(&bed.a), Vec::new());
        // The agent may hang up on a huge request, which breaks the writing or the reading's end.
        let _ =
            stream.write_all(format!("{request} HTTP/1.1\r\nConnection: close\r\n\r\n").as_bytes());
        let _ = stream.read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer);
        let fits = answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(words);
        assert!(fits, "{request:.40}: {answer}");
    }
    assert!(get::<api::Status>(&agent, "/v1/status").live);
}

fn the_oldest_connection_makes_room() {
    const CONNECTIONS: usize = 128;
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &sluice());
    let mut crowd = Vec::from_iter((0..=CONNECTIONS).map(|_| connect(&bed.a)));
    assert_eq!(crowd[0].read(&mut [0]).expect("the end of the oldest"), 0);
    for stream in &mut crowd[1..] {
        let (request, mut answer) = (b"GET /v1/time HTTP/1.1\r\n\r\n", [0; 12]);
        stream.write_all(request).expect("room to write");
        stream.read_exact(&mut answer).expect("an answer");
        assert_eq!(&answer, b"HTTP/1.1 200");
    }
}

fn it_listens_on_loopback_or_where_it_is_told() {
    let bed = Bed::without_proxies();
    let answers = |ips: Ips, port| bed.a.get((ips.v4, port).into(), "/v1/time").is_ok();
    let places = [
        (Ips::LOOPBACK, PORT),
        (bed.a.ips, PORT),
        (Ips::LOOPBACK, 7000),
    ];
    for (launch, expected) in [
        (sluice(), [true, false, false]),
        (
            sluice().flag("--admin-bind-address=127.0.0.1:7000"),
            [false, false, true],
        ),
        (sluice().flag("--admin-bind-address="), [false; 3]),
    ] {
        let agent = bed.start_proxy(&bed.a, &launch);
        agent.health("/healthz");
        let seen = || places.map(|(ips, port)| answers(ips, port));
        sluice_integration::eventually_eq("where it answers", expected, seen);
        agent.kill();
    }
}
