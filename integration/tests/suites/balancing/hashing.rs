//! A client's endpoint follows from its address, on every node.

use std::collections::BTreeSet;

use expect_test::expect;
use serde_json::json;
use sluice_integration::{
    Bed, Family, Frontend, Host, Launch, Pod, Protocol, Service, Slice, Steady, Target,
    eventually_eq, plan,
};
use sluice_proto::admin::{PORT, ServiceRouting};

use super::{assert_shares, forget_connections, lasting_flows, weighted};
use crate::failover::scene::{Scene, wait_after_resets, wait_for_suspended};

tests![
    nodes_agree_through_restarts_and_any_order_of_events,
    ten_endpoints_share_evenly_and_removing_one_moves_few_others,
    the_pool_is_chosen_first_and_a_pin_beats_the_hash,
    a_hashed_client_fails_over_and_returns,
    damage_to_the_buckets_is_repaired,
    switching_a_live_service_fails_no_connection,
];

fn hashing(balance: &str) -> Service {
    Service::new("web").annotated("sluice/balance", balance)
}

/// The outside client, under this many addresses.
fn clients(bed: &Bed, count: u32) -> Vec<Host> {
    let client = |number| {
        bed.outside
            .add_addresses("eth0", plan::LAN.nth(200 + number))
    };
    (0..count).map(client).collect()
}

/// Where each client goes in each family. All of the frontend's targets must agree on it.
#[track_caller]
fn choices(clients: &[Host], frontend: &Frontend) -> Vec<String> {
    let mut choices = Vec::new();
    for client in clients {
        for family in Family::BOTH {
            let targets = frontend.family(family).into_iter();
            let backends = BTreeSet::from_iter(targets.map(|it| client.answer(it).backend));
            assert_eq!(
                backends.len(),
                1,
                "{} reaches {backends:?}",
                client.ips.get(family)
            );
            choices.extend(backends);
        }
    }
    choices
}

fn distinct(choices: &[String]) -> BTreeSet<&str> {
    choices.iter().map(String::as_str).collect()
}

fn nodes_agree_through_restarts_and_any_order_of_events() {
    let bed = Bed::start().with_large_updates();
    let ([one, two], [three, four]) = (bed.a.pods(["1", "2"]), bed.b.pods(["3", "4"]));
    let clients = clients(&bed, 12);
    let all = [&one, &two, &three, &four].map(Pod::endpoint);
    let web = bed.serve(&hashing("hash-client").exposed(), all);
    let everywhere = web.cluster_ip().and(&web.external(&bed.a));
    let everywhere = everywhere.and(&web.node_port(&bed.b));
    let first = choices(&clients, &everywhere);
    // If this changes, nodes on two releases would send a client to different endpoints.
    expect!["233424434431413124112224"].assert_eq(&first.concat());

    // Node `a` sees the endpoints go, and come back one by one. Node `b` starts from nothing.
    bed.proxy(&bed.b).terminate();
    bed.b.netns.nft("flush ruleset");
    bed.set_endpoints(&web, []);
    for pod in [&four, &two, &three, &one] {
        bed.set_slice(&Slice::new("web", [pod.endpoint()]).named(&pod.name));
    }
    bed.start_proxy(&bed.b, &Launch::default());
    assert_eq!(choices(&clients, &everywhere), first);

    let more_buckets = hashing("hash-client").annotated("sluice/buckets", "4096");
    let web = bed.set_service(&more_buckets.exposed());
    let both_nodes = web.node_port(&bed.a).and(&web.node_port(&bed.b));
    assert_eq!(distinct(&choices(&clients, &both_nodes)).len(), 4);
}

fn ten_endpoints_share_evenly_and_removing_one_moves_few_others() {
    let bed = Bed::start().with_large_updates();
    let pods = bed
        .a
        .pods(["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]);
    let web = bed.serve(
        &hashing("hash-flow").node_port(),
        pods.iter().map(Pod::endpoint),
    );
    let routing = bed.proxy(&bed.a).get(PORT, "/v1/services/default/web");
    let routing: ServiceRouting = serde_json::from_value(routing.json()).expect("a routing");
    for frontend in routing.ports.iter().flat_map(|port| &port.frontends) {
        let buckets = &frontend.kernel.as_ref().expect("slots").slots;
        let share = f64::from(buckets.values().sum::<u32>()) / 10.0;
        let is_fair = |&count: &u32| f64::from(count) <= 1.02 * share;
        assert!(
            share > 100.0 && buckets.values().all(is_fair),
            "{buckets:?}"
        );
    }

    // The same source ports each time.
    let backends = |target: Target| -> Vec<String> {
        let ask = |port| bed.outside.flow_from(port, target).ask();
        let backend = |port| ask(port).backend().expect("an answer").to_owned();
        (40_000..41_000).map(backend).collect()
    };
    let through = |node| web.node_port(node).protocol(Protocol::Tcp).into_iter();
    let before = Vec::from_iter(through(&bed.a).map(backends));
    // Like the choices by address, these must be the same in every release.
    let firsts = Vec::from_iter(before.iter().map(|family| family[..20].concat()));
    expect!["13325940717839334178 90818042189778174399"].assert_eq(&firsts.join(" "));
    assert_eq!(Vec::from_iter(through(&bed.b).map(backends)), before);

    bed.set_endpoints(&web, pods[1..].iter().map(Pod::endpoint));
    forget_connections(&bed.a);
    for (before, after) in before.iter().zip(through(&bed.a).map(backends)) {
        assert_eq!([distinct(before).len(), distinct(&after).len()], [10, 9]);
        let others = before.iter().zip(&after).filter(|(was, _)| *was != "0");
        let (all, moved) = (others.clone().count(), others.filter(|(was, is)| was != is));
        let moved = moved.count();
        assert!(moved * 20 <= all, "{moved} of {all} others have moved");
    }
}

fn the_pool_is_chosen_first_and_a_pin_beats_the_hash() {
    let bed = Bed::start().with_large_updates();
    let ([one, two], far) = (bed.a.pods(["1", "2"]), bed.b.pod("far"));
    let clients = clients(&bed, 12);
    let reached =
        |frontend: &Frontend| Vec::from_iter(distinct(&choices(&clients, frontend))).join(" ");
    let all = [&one, &two, &far].map(Pod::endpoint);
    let web = bed.serve(
        &hashing("hash-client").exposed().external_local(),
        all.clone(),
    );
    assert_eq!(reached(&web.cluster_ip()), "1 2 far");
    assert_eq!(reached(&web.external(&bed.a)), "1 2");
    let web = bed.set_service(&hashing("hash-client").exposed().internal_local());
    assert_eq!(reached(&web.cluster_ip()), "1 2");

    let web = bed.set_service(&hashing("hash-client"));
    let [here, there] = [&bed.a.zone, &bed.b.zone];
    let [first, second, third] = all.clone();
    let hinted = [
        first.for_zone(here),
        second.for_zone(there),
        third.for_zone(here),
    ];
    bed.set_endpoints(&web, hinted);
    assert_eq!(reached(&web.cluster_ip()), "1 far");
    let [first, second, third] = all.clone();
    bed.set_endpoints(&web, [first.unready(), second.draining(), third.draining()]);
    assert_eq!(reached(&web.cluster_ip()), "2 far");

    // Without their pins, a third of the clients would move to the newcomer.
    let web = bed.serve(&hashing("hash-client").affinity(600), all[..2].to_vec());
    let pinned = choices(&clients, &web.cluster_ip());
    bed.set_endpoints(&web, all);
    assert_eq!(choices(&clients, &web.cluster_ip()), pinned);
    bed.set_service(&hashing("hash-client"));
    assert_eq!(reached(&web.cluster_ip()), "1 2 far");
}

fn a_hashed_client_fails_over_and_returns() {
    let mut scene = Scene::start();
    scene.bed = scene.bed.with_large_updates();
    let Scene { agent, client, .. } = &scene;
    let web = scene.serve(hashing("hash-client"));
    wait_after_resets(client);
    for target in &web.cluster_ip().protocol(Protocol::Tcp) {
        let own = client.answer(target).backend;
        let pod = scene.pods().find(|pod| pod.name == own).expect("a pod");
        pod.stop_listening();
        let attempt = client.attempt(target);
        assert!(!attempt.has_failed(), "{attempt:?}");
        let other = client.answer(target).backend;
        assert_eq!(attempt.outcome.backend(), Some(&*other));

        pod.recover();
        wait_for_suspended(agent, "TCP", &[]);
        assert_eq!(client.answer(target).backend, own);
    }
}

fn damage_to_the_buckets_is_repaired() {
    let bed = Bed::start().with_large_updates();
    let pods = bed.a.pods(["1", "2", "3"]);
    let clients = clients(&bed, 6);
    let service = hashing("hash-client").spec(json!({"ports": [{"name": "tcp", "port": 80}]}));
    let web = bed.serve(&service, pods.iter().map(Pod::endpoint));
    let frontend = web.cluster_ip().protocol(Protocol::Tcp);
    let before = choices(&clients, &frontend);
    for family in Family::BOTH {
        let table = format!("{} sluice", family.nft());
        let list = format!("list set {table} hash-client; list chain {table} draw-1024");
        let intact = bed.a.netns.nft(&list);
        bed.a.netns.nft(&format!(
            "flush set {table} hash-client; flush chain {table} draw-1024; flush map {table} slots"
        ));
        eventually_eq("the repair", intact, || bed.a.netns.nft(&list));
    }
    bed.sync();
    assert_eq!(choices(&clients, &frontend), before);
}

fn switching_a_live_service_fails_no_connection() {
    let bed = Bed::start().with_large_updates();
    let ([client, one, two], far) = (bed.a.pods(["client", "1", "2"]), bed.b.pod("far"));
    let service = |balance| hashing(balance).node_port_at(30_080).external_local();
    let web = bed.serve(&service("random"), [one.endpoint(), two.endpoint()]);
    let frontend = web.cluster_ip();
    let mut open = lasting_flows(&client, &frontend);
    let mut ask_open = || Vec::from_iter(open.iter_mut().map(|flow| flow.ask()));
    let answers = ask_open();
    let paths = [
        (&*client, frontend.clone()),
        (&bed.outside, web.node_port(&bed.a)),
    ];
    let steady = paths.each_ref().map(|(host, to)| Steady::start(host, to));

    for (balance, weight) in [
        ("hash-client", 100),
        ("hash-flow", 30),
        ("random", 250),
        ("hash-flow", 0),
        ("random", 100),
        ("hash-flow", 200),
    ] {
        bed.set_service(&service(balance));
        steady.iter().for_each(|steady| steady.wait_for_more(20));
        bed.set_slice(&weighted(&far, weight));
        steady.iter().for_each(|steady| steady.wait_for_more(20));
    }
    for steady in steady {
        steady.stop().assert_no_failures();
    }
    assert_eq!(ask_open(), answers);
    assert!(answers.iter().all(|answer| answer.backend().is_some()));
    let tcp = frontend.protocol(Protocol::Tcp);
    assert_shares(&client, &tcp, &[(&one, 1), (&two, 1), (&far, 2)]);
}
