//! Lost notifications and rejected batches. The engine's simulation has the faults that no kernel produces on request.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::{
    Bed, Endpoint, Family, Host, Protocol, Resource, Service, Slice, eventually, plan,
};

use super::injection;
use super::scene::{Scene, sluice};

tests![
    tampering_is_found_when_its_notification_was_lost,
    a_batch_that_the_kernel_rejects_is_made_good,
    a_service_that_cannot_be_written_holds_up_no_other,
];

const COMMIT_ERRORS: &str = "sluice_commit_errors_total";

/// Whether a listener to netfilter has run out of room.
fn has_dropped_notifications(node: &Host) -> bool {
    let read = || fs::read_to_string("/proc/thread-self/net/netlink");
    let sockets = node.netns.enter(read).expect("the netlink sockets");
    sockets.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (protocol, drops) = (fields[1], fields[8]);
        protocol == "12" && drops != "0"
    })
}

fn tampering_is_found_when_its_notification_was_lost() {
    let mut scene = Scene::start();
    let (agent, node, before) = (scene.agent(), &scene.bed.a, scene.listing());
    let comment = "x".repeat(120);
    let elements = (0..500).map(|port| format!("{port} comment \"{comment}\""));
    let elements = Vec::from_iter(elements).join(",");
    // Many small sets, because a hash table cannot grow during a transaction.
    let mut sets = (0..).map(|n| {
        format!("add set ip flood s{n} {{ type inet_service; elements = {{ {elements} }}; }}\n")
    });
    agent.signal(Signal::SIGSTOP);
    node.netns.nft("add table ip flood");
    eventually("the agent's socket to overflow", || {
        node.netns.nft(&String::from_iter(sets.by_ref().take(40)));
        has_dropped_notifications(node)
    });
    let moving = scene.moving.cluster_ip();
    let ip = moving.target(Family::V4, Protocol::Tcp).address.ip();
    node.netns.nft(&format!(
        "delete table ip flood; delete element ip sluice frontends {{ {ip} . tcp . 80 }}"
    ));
    agent.signal(Signal::SIGCONT);

    scene.wait_for_listing(&before);
    agent.wait_for_metric(r#"sluice_repairs_total{cause="audit"}"#, 1.0);
    assert_eq!(agent.metric("sluice_repairs_total"), 1.0);
    scene.assert_follows_changes();
    scene.stop_traffic();
}

fn a_batch_that_the_kernel_rejects_is_made_good() {
    let mut scene = Scene::start();
    let (bed, agent) = (&scene.bed, scene.agent());
    let both = [scene.near.endpoint(), scene.far.endpoint()];
    let victim = bed.serve(&Service::new("victim"), both.clone());
    let ip = victim
        .cluster_ip()
        .target(Family::V4, Protocol::Tcp)
        .address
        .ip();
    // Adding it first makes the deletion succeed whether or not the element is there.
    let theft = ["add", "delete"].map(|verb| {
        ["upto-1", "upto-2"]
            .map(|set| format!("{verb} element ip sluice {set} {{ {ip} . tcp . 80 }}\n"))
    });
    let theft = theft.concat().concat();

    // Once repairs are being paced, a change of class finds the old class's element gone.
    let mut sizes = [1, 2].into_iter().cycle();
    eventually("a rejection", || {
        bed.a.netns.nft(&theft);
        let endpoints = both.iter().take(sizes.next().expect("a cycle")).cloned();
        bed.api.put_slice(&Slice::new("victim", endpoints));
        agent.metric(COMMIT_ERRORS) > 0.0
    });
    agent.wait_for_line(&["the kernel rejected", "upto-"]);
    bed.set_endpoints(&victim, both);
    scene.assert_follows_changes();
    scene
        .client
        .assert_reaches(&victim.cluster_ip(), &[&scene.near, &scene.far]);
    assert_eq!(agent.metric(r#"sluice_problems{kind="set_aside"}"#), 0.0);
    scene.stop_traffic();
}

fn a_service_that_cannot_be_written_holds_up_no_other() {
    const SET_ASIDE: &str = r#"sluice_problems{kind="set_aside"}"#;
    // The writing socket keeps the default buffer sizes, much as in a user namespace.
    let launch = sluice().config(json!({"nftables": {"syncPeriod": "2s"}}));
    let launch = injection::launch(launch, "setsockopt", "retval=0:when=2..3");
    let mut scene = Scene::on(Bed::without_proxies(), &launch);
    let (api, agent) = (&scene.bed.api, scene.agent());

    let slices = (0..6).map(|slice| {
        let endpoints = (0..1000).map(|n| Endpoint::at(plan::SPARE.nth(1 + 1000 * slice + n)));
        let endpoints = endpoints.map(|endpoint| endpoint.node("elsewhere"));
        Slice::new("huge", endpoints).named(&format!("huge-{slice}"))
    });
    let slices: Vec<_> = slices
        .map(|slice| api.put_slice_of(Family::V6, &slice))
        .collect();
    scene.bed.sync();
    let huge = api.put_service(&Service::new("huge").single_stack(Family::V6));
    agent.wait_for_line(&["default/huge", "keeps its old routing"]);
    agent.wait_for_metric(SET_ASIDE, 1.0);
    scene.assert_follows_changes();
    assert_eq!(agent.health("/healthz").status, 200);

    // It gets another chance by itself.
    api.put_slice(&Slice::new("huge", [scene.far.endpoint()]));
    for slice in &slices {
        api.delete(&Resource::Slices.path_of(slice));
    }
    agent.wait_for_metric(SET_ASIDE, 0.0);
    scene.assert_follows_changes();
    scene
        .client
        .assert_reaches(&huge.cluster_ip(), &[&scene.far]);
    scene.stop_traffic();
}
