//! IPVS mode's scheduler, other proxies' annotations, bad values and the cap.

use std::collections::BTreeSet;

use serde_json::json;
use sluice_integration::{
    Bed, Host, Launch, Program, Protocol, Resource, Served, Service, Slice, plan, wait_for,
};

use super::{assert_shares, forget_connections};

tests![
    the_scheduler_is_the_default_and_an_annotation_overrides_it,
    the_check_names_a_scheduler_that_becomes_random,
    bad_values_are_events_and_the_service_works,
    a_service_past_the_cap_draws_at_random_and_is_reported,
];

fn ipvs(scheduler: &str) -> Launch {
    Launch::of(Program::Sluice).config(json!({"mode": "ipvs", "ipvs": {"scheduler": scheduler}}))
}

/// Tells how a Service of two endpoints is balanced, by packets alone. Each family must agree.
#[track_caller]
fn balance(bed: &Bed, client: &Host, web: &Served) -> &'static str {
    let tcp = web.cluster_ip().protocol(Protocol::Tcp);
    let of_target = |target| {
        let ask = |port| client.flow_from(port, target).ask();
        let round = || {
            forget_connections(&bed.a);
            Vec::from_iter((40_000..40_040).map(ask))
        };
        let (first, second) = (round(), round());
        assert!(first.iter().chain(&second).all(|it| it.backend().is_some()));
        match BTreeSet::from_iter(&first).len() {
            _ if first != second => "random",
            1 => "hash-client",
            _ => "hash-flow",
        }
    };
    let mut all = BTreeSet::from_iter(tcp.into_iter().map(of_target));
    assert_eq!(all.len(), 1, "{all:?}");
    all.pop_first().expect("a family")
}

fn the_scheduler_is_the_default_and_an_annotation_overrides_it() {
    let bed = Bed::without_proxies().with_large_updates();
    let [client, one, two] = bed.a.pods(["client", "1", "2"]);
    let web = bed.api.put_service(&Service::new("web"));
    bed.api
        .put_slice(&Slice::new("web", [one.endpoint(), two.endpoint()]));
    let other_mode = ipvs("sh").config(json!({"mode": "nftables"}));
    for (launch, expected) in [
        (other_mode, "random"),
        (ipvs("lc"), "random"),
        (ipvs("mh"), "hash-flow"),
        (ipvs("sh"), "hash-client"),
    ] {
        let agent = bed.start_proxy(&bed.a, &launch);
        assert_eq!(balance(&bed, &client, &web), expected);
        agent.terminate();
    }

    bed.start_proxy(&bed.a, &ipvs("sh"));
    for (key, value, expected) in [
        ("sluice/balance", "random", "random"),
        ("service.cilium.io/lb-algorithm", "maglev", "hash-flow"),
        ("kube-router.io/service.scheduler", "rr", "random"),
        ("sluice/balance", "hash-flow", "hash-flow"),
        ("sluice/balance", "least-connections", "hash-client"),
    ] {
        bed.set_service(&Service::new("web").annotated(key, value));
        assert_eq!(balance(&bed, &client, &web), expected, "{key}={value}");
    }
}

fn the_check_names_a_scheduler_that_becomes_random() {
    let bed = Bed::without_proxies();
    for (scheduler, warns) in [("lc", true), ("rr", true), ("sh", false), ("", false)] {
        let check = bed.run_proxy(&bed.a, &ipvs(scheduler).flag("--check"));
        assert!(check.status.success(), "{check:?}");
        let warning = format!("warning: ipvs.scheduler {scheduler:?} has no effect");
        assert_eq!(check.output.contains(&warning), warns, "{check:?}");
    }
}

fn bad_values_are_events_and_the_service_works() {
    let bed = Bed::start().with_large_updates();
    let [client, one, two] = bed.a.pods(["client", "1", "2"]);
    let service = Service::new("web")
        .annotated("sluice/balance", "sticky")
        .annotated("sluice/slow-start", "30");
    let web = bed.serve(&service, [one.endpoint()]);
    let slice = Slice::new("web", [two.endpoint()])
        .named("second")
        .annotated("sluice/weight", "70000")
        .annotated("service.cilium.io/weight", "300");
    bed.set_slice(&slice);
    assert_shares(&client, &web.cluster_ip(), &[(&one, 1), (&two, 3)]);

    let stored = bed.api.get(&Resource::Slices.named("second-ipv4"));
    for (object, note) in [
        (
            &web.0,
            "the annotation sluice/balance is ignored: \"sticky\" is not random, hash-client or hash-flow; \
             the annotation sluice/slow-start is ignored: \"30\" is not a duration with its unit, such as 30s or 2m",
        ),
        (
            &stored,
            "the annotation sluice/weight is ignored: \"70000\" is not a whole number from 0 to 65535",
        ),
    ] {
        let event = wait_for("the Event", || {
            let mut events = bed.api.events_of_proxies().into_iter();
            let event = events.find(|it| it["regarding"]["uid"] == object["metadata"]["uid"]);
            event.ok_or("none")
        });
        assert_eq!(event["regarding"]["kind"], object["kind"]);
        assert_eq!(
            [&event["reason"], &event["note"]],
            ["InvalidAnnotation", note]
        );
    }
}

fn a_service_past_the_cap_draws_at_random_and_is_reported() {
    let bed = Bed::start().with_large_updates();
    let [client, one, two] = bed.a.pods(["client", "1", "2"]);
    let endpoints = [one.endpoint(), two.endpoint()];
    let hashing = |name| Service::new(name).annotated("sluice/balance", "hash-client");
    // Each port has 33 frontends of 16,384 buckets, and 32 would fit.
    let addresses = Vec::from_iter((1..=32).flat_map(|number| plan::PUBLIC.nth(number).both()));
    let huge = hashing("huge")
        .annotated("sluice/buckets", "16384")
        .spec(json!({"externalIPs": addresses}));
    let huge = bed.serve(&huge, endpoints.clone());
    let younger = bed.serve(&hashing("younger"), endpoints);
    assert_eq!(balance(&bed, &client, &huge), "random");
    assert_eq!(balance(&bed, &client, &younger), "hash-client");
    let agent = bed.proxy(&bed.a);
    agent.wait_for_line(&["default/huge draws at random", "cap"]);
    let check = bed.run_proxy(&bed.a, &Launch::of(Program::Sluice).flag("--check"));
    let warning = "warning: Service default/huge draws at random";
    assert!(check.output.contains(warning), "{check:?}");

    bed.set_service(&hashing("huge"));
    assert_eq!(balance(&bed, &client, &huge), "hash-client");
    agent.wait_for_metric("sluice_problems", 0.0);
}
