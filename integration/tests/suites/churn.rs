//! Changes under traffic, and what they cost.

use sluice_integration::{
    Bed, Endpoint, Family, Flow, Launch, Pod, Protocol, Service, Slice, Steady, eventually, plan,
};

tests![
    open_connections_outlive_their_endpoint_and_their_service,
    no_connection_fails_while_a_service_scales,
    no_connection_fails_while_a_service_rolls,
    one_endpoints_change_writes_a_handful_of_elements,
    the_log_stays_quiet,
];

fn open_connections_outlive_their_endpoint_and_their_service() {
    let bed = Bed::start();
    let (client, [old, new]) = (bed.a.pod("client"), bed.b.pods(["old", "new"]));
    let web = bed.serve(&Service::new("web").exposed(), [old.endpoint()]);
    let frontends = web
        .cluster_ip()
        .and(&web.external(&bed.a))
        .protocol(Protocol::Tcp);
    let open = |target| {
        [
            client.flow(target),
            bed.a.flow(target),
            bed.outside.flow(target),
        ]
    };
    let mut flows: Vec<Flow> = frontends.into_iter().flat_map(open).collect();
    let mut assert_all_still_talk = || {
        for flow in &mut flows {
            let outcome = flow.ask();
            assert_eq!(
                outcome.backend(),
                Some("old"),
                "{} to {:?}: {outcome:?}",
                flow.source,
                flow.target
            );
        }
    };
    assert_all_still_talk();

    bed.set_endpoints(&web, [new.endpoint()]);
    client.assert_reaches(&frontends, &[&new]);
    assert_all_still_talk();

    bed.set_endpoints(&web, []);
    client.assert_refused(&frontends);
    assert_all_still_talk();

    bed.api.delete(&web.path());
    bed.sync();
    assert_all_still_talk();
}

/// Takes a Service through `steps` as fast as the API server allows, under traffic to both pools.
///
/// UDP is left out: clearing a removed endpoint's flows rightly loses an answer that is under way.
fn assert_no_connection_fails(bed: &Bed, pods: &[Pod], steps: &[Vec<Endpoint>]) {
    let client = bed.a.pod("client");
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        steps[0].clone(),
    );
    let frontends = web.cluster_ip().and(&web.node_port(&bed.a));
    let frontends = frontends
        .protocol(Protocol::Tcp)
        .and(&frontends.protocol(Protocol::Sctp));
    let traffic = [
        Steady::start(&client, &frontends),
        Steady::start(&bed.outside, &frontends),
    ];
    for endpoints in steps {
        bed.api.put_slice(&Slice::new("web", endpoints.clone()));
        traffic.iter().for_each(|traffic| traffic.wait_for_more(8));
    }
    bed.sync();
    for tally in traffic.map(Steady::stop) {
        tally.assert_no_failures();
        assert!(
            tally.answered.len() > pods.len() / 2,
            "the changes had little effect: {tally:?}"
        );
    }
}

fn no_connection_fails_while_a_service_scales() {
    let bed = Bed::start();
    let pods: Vec<_> = (0..9).map(|n| bed.a.pod(&format!("pod-{n}"))).collect();
    // Windows of changing size and place cross every power of two, and leave holes everywhere.
    let sizes = [1, 2, 3, 4, 5, 8, 9, 8, 5, 4, 2, 1, 9, 1, 1, 6, 3]
        .into_iter()
        .cycle();
    let window = |(start, size)| {
        pods.iter()
            .cycle()
            .skip(start * 2)
            .take(size)
            .map(Pod::endpoint)
            .collect()
    };
    let steps: Vec<_> = sizes.take(68).enumerate().map(window).collect();
    assert_no_connection_fails(&bed, &pods, &steps);
}

fn no_connection_fails_while_a_service_rolls() {
    let bed = Bed::start();
    let pods = bed.a.pods(["one", "two", "three"]);
    // One replica, deleted before its successor is ready: only the fallback bridges the gap.
    let roll = |n: usize| {
        let (old, new) = (pods[n % 3].endpoint(), pods[(n + 1) % 3].endpoint());
        [
            vec![old.clone()],
            vec![old.clone().draining()],
            vec![old.clone().draining(), new.clone().unready()],
            vec![old.clone().draining(), new.clone()],
            vec![old.stopped(), new],
        ]
    };
    let steps: Vec<_> = (0..9).flat_map(roll).collect();
    assert_no_connection_fails(&bed, &pods, &steps);
}

fn one_endpoints_change_writes_a_handful_of_elements() {
    const WRITTEN: &str = "sluice_elements_written_total";
    let bed = Bed::without_proxies();
    let endpoints = |range: std::ops::Range<u32>| range.map(|n| Endpoint::at(plan::SPARE.nth(n)));
    for name in (0..20).map(|n| format!("bystander-{n}")) {
        bed.api.put_service(&Service::new(&name));
        bed.api.put_slice(&Slice::new(&name, endpoints(1..10)));
    }
    bed.api.put_service(&Service::new("web"));
    bed.api.put_slice(&Slice::new("web", endpoints(1..513)));
    // Not through the barrier, whose own elements could be counted late.
    let agent = bed.spawn_proxy(&bed.a, &Launch::default());
    eventually("the first load", || {
        agent.health("/healthz").status == 200 && agent.metric(WRITTEN) > 0.0
    });

    // Past a power of two and back, then the oldest endpoint out and in again.
    for range in [1..514, 1..513, 2..513, 1..513] {
        for family in Family::BOTH {
            let before = agent.metric(WRITTEN);
            bed.api
                .put_slice_of(family, &Slice::new("web", endpoints(range.clone())));
            eventually("the change", || agent.metric(WRITTEN) > before);
            let per_frontend = (agent.metric(WRITTEN) - before) / Protocol::ALL.len() as f64;
            assert!(
                (1.0..=6.0).contains(&per_frontend),
                "{per_frontend} elements for {range:?}"
            );
        }
    }
}

fn the_log_stays_quiet() {
    let bed = Bed::start();
    let web = bed.serve(&Service::new("web"), []);
    let before = bed.proxy(&bed.a).log();
    for n in 1..=30 {
        bed.api
            .put_slice(&Slice::new(web.name(), [Endpoint::at(plan::SPARE.nth(n))]));
    }
    bed.sync();
    let after = bed.proxy(&bed.a).log();
    let added = &after[before.len()..];
    assert!(added.lines().count() <= 3, "60 changes logged:\n{added}");
}
