//! Agents that end, start again and overlap.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::network::Commits;
use sluice_integration::{
    Bed, Endpoint, Family, Flow, Host, Launch, Metrics, Outcome, Protocol, Served, Service, Slice,
    eventually_eq, plan,
};

use super::scene::{Scene, sluice};
use crate::affinity::{Pins, pins};

tests![
    signals_at_any_moment_cost_nothing,
    a_restart_with_nothing_changed_writes_nothing,
    a_large_table_is_read_back_with_its_strays,
    changed_settings_apply_without_a_loss,
    another_layout_is_replaced_without_a_loss,
    of_two_agents_one_writes_and_the_other_takes_over,
];

const IN_STEP: &str = "in step with the cluster";

/// State that only the kernel has, and that a careless restart would lose.
struct Keepsakes {
    sticky: Served,
    crowd: Vec<Host>,
    pins: Pins,
    flows: Vec<(Flow, Outcome)>,
}

impl Keepsakes {
    /// There are enough of each that drawing them again would not give the same.
    fn make(scene: &Scene) -> Self {
        let (bed, backends) = (&scene.bed, [scene.near.endpoint(), scene.far.endpoint()]);
        let sticky = bed.serve(&Service::new("sticky").affinity(3600), backends);
        let crowd = (150..158).map(|n| bed.outside.add_addresses("eth0", plan::LAN.nth(n)));
        let crowd: Vec<_> = crowd.collect();
        let udp = scene.web.cluster_ip().protocol(Protocol::Udp);
        let flows = udp.into_iter().cycle().take(32).map(|target| {
            let mut flow = scene.client.flow(target);
            let outcome = flow.ask();
            assert!(outcome.backend().is_some(), "{target:?}: {outcome:?}");
            (flow, outcome)
        });
        Self {
            pins: pins(&crowd, &sticky.cluster_ip()),
            flows: flows.collect(),
            sticky,
            crowd,
        }
    }

    #[track_caller]
    fn assert_kept(&mut self) {
        assert_eq!(pins(&self.crowd, &self.sticky.cluster_ip()), self.pins);
        for (flow, first) in &mut self.flows {
            assert_eq!(flow.ask().backend(), first.backend(), "{}", flow.source);
        }
    }
}

fn restart(scene: &Scene, launch: &Launch) {
    scene.agent().terminate();
    scene.bed.start_proxy(&scene.bed.a, launch);
}

fn masquerading() -> Launch {
    sluice().config(json!({"nftables": {"masqueradeAll": true}}))
}

fn signals_at_any_moment_cost_nothing() {
    let mut scene = Scene::start();
    let mut keepsakes = Keepsakes::make(&scene);
    // From before the agent has read its flags to well after its first commit.
    for connections in [0, 3, 6, 12, 25, 50, 100, 200] {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            scene.write_change();
            scene.agent().signal(signal);
            scene.agent().wait();
            scene.bed.spawn_proxy(&scene.bed.a, &sluice());
            scene.pass(connections);
        }
        keepsakes.assert_kept();
    }
    scene.assert_caught_up();

    scene.agent().kill();
    scene.write_change();
    let born = scene.bed.api.put_service(&Service::new("born"));
    scene
        .bed
        .api
        .put_slice(&Slice::new("born", [scene.far.endpoint()]));
    scene.bed.spawn_proxy(&scene.bed.a, &sluice());
    scene.assert_caught_up();
    scene
        .client
        .assert_reaches(&born.cluster_ip(), &[&scene.far]);
    keepsakes.assert_kept();
    scene.stop_traffic();
}

fn a_restart_with_nothing_changed_writes_nothing() {
    let mut scene = Scene::start();
    let (bed, [near, far]) = (&scene.bed, [scene.near.endpoint(), scene.far.endpoint()]);
    let rich = Service::new("rich")
        .exposed()
        .external_local()
        .affinity(600);
    let rich = rich.source_ranges(plan::LAN.cidrs());
    // The slots end up in another order than a load from nothing would give them.
    let rich = bed.serve(&rich, [far.clone()]);
    bed.set_endpoints(&rich, [near, far]);
    let mut keepsakes = Keepsakes::make(&scene);

    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let commits = Commits::listen(&bed.a.netns);
        scene.agent().signal(signal);
        scene.agent().wait();
        let agent = bed.spawn_proxy(&bed.a, &sluice());
        agent.wait_for_line(&[IN_STEP]);
        scene.pass(100);
        keepsakes.assert_kept();
        assert_eq!(commits.first(Duration::from_millis(1)), None, "{signal}");
    }
    scene.assert_follows_changes();
    scene.stop_traffic();
}

/// The agent looks so many slots up by key, which cannot find a stray. An audit then does.
fn a_large_table_is_read_back_with_its_strays() {
    let bed = Bed::without_proxies();
    let ips = Vec::from_iter((1..=10).map(|n| format!("203.0.113.{n}")));
    let wide = Service::new("wide").single_stack(Family::V4);
    bed.api.put_service(&wide.spec(json!({"externalIPs": ips})));
    let endpoints = (1..=650).map(|n| Endpoint::at(plan::SPARE.nth(n)).node("elsewhere"));
    let slice = Slice::new("wide", endpoints);
    bed.api.put_slice_of(Family::V4, &slice);
    let start = || {
        let agent = bed.spawn_proxy(&bed.a, &sluice());
        agent.wait_for_line(&[IN_STEP]);
        agent
    };
    let written_at_start = || {
        let agent = start();
        let written = agent.metric("sluice_elements_written_total");
        agent.terminate();
        written
    };
    let put_slot = |key: &str| {
        let slot = format!("add element ip sluice slots {{ {key} : 10.9.9.9 . 80 }}");
        bed.a.netns.nft(&slot);
    };
    assert!(written_at_start() > 21_000.0);
    assert_eq!(written_at_start(), 0.0);
    put_slot("*");
    assert_eq!(written_at_start(), 1.0);

    put_slot("203.0.113.1 . tcp . 80 . 700");
    let agent = start();
    agent.wait_for_line(&[IN_STEP, "wrote nothing"]);
    agent.wait_for_line(&["after an audit", "wrote 1 element"]);
    agent.terminate();

    // Behind a gap, a slot is out of the lookups' sight and in the way of the write.
    let keys = "203.0.113.1 . tcp . 80 . 5, 203.0.113.1 . tcp . 80 . 6";
    let gap = format!("delete element ip sluice slots {{ {keys} }}");
    bed.a.netns.nft(&gap);
    put_slot("203.0.113.1 . tcp . 80 . 6");
    assert_eq!(written_at_start(), 3.0);
}

fn changed_settings_apply_without_a_loss() {
    let mut scene = Scene::start();
    let mut keepsakes = Keepsakes::make(&scene);
    let (client, moving) = (&scene.client, scene.moving.cluster_ip());
    let priorities = || {
        let table = scene.bed.a.table(Family::V4);
        let hooks = table.split("hook postrouting priority ").skip(1);
        let mut priorities = Vec::from_iter(hooks.filter_map(|rest| rest.split(';').next()));
        priorities.sort_unstable();
        priorities.join(", ")
    };
    for _ in 0..3 {
        restart(&scene, &masquerading().flag("--masquerade-priority=30"));
        client.assert_seen_as(&moving, scene.bed.a.pod_gateway());
        eventually_eq("the priorities", "-101, 30".to_owned(), priorities);
        keepsakes.assert_kept();

        restart(&scene, &sluice());
        client.assert_seen_as(&moving, client.ips);
        eventually_eq("the priorities", "-101, srcnat - 1".to_owned(), priorities);
        keepsakes.assert_kept();
    }
    scene.stop_traffic();
}

fn another_layout_is_replaced_without_a_loss() {
    let mut scene = Scene::start();
    let mut keepsakes = Keepsakes::make(&scene);
    let ours = scene.listing();
    for _ in 0..3 {
        scene.agent().terminate();
        let mut theirs = Family::BOTH
            .map(|family| scene.bed.a.table(family))
            .concat();
        for (old, new) in [
            ("slots", "seats"),
            ("frontends", "doors"),
            ("upto-", "class-"),
            ("draw-", "lot-"),
            ("chain prerouting {", "chain arriving {"),
            ("chain postrouting-", "chain departing-"),
        ] {
            assert!(theirs.contains(old), "the table has no {old}");
            theirs = theirs.replace(old, new);
        }
        // Swapping a whole table loses packets, and here that would be the test's doing.
        scene.stop_traffic();
        scene.bed.a.netns.nft(&format!("flush ruleset\n{theirs}"));
        scene.start_traffic();
        keepsakes.assert_kept();

        let agent = scene.bed.spawn_proxy(&scene.bed.a, &sluice());
        agent.wait_for_line(&[IN_STEP]);
        scene.wait_for_listing(&ours);
        keepsakes.assert_kept();
    }
    scene.assert_follows_changes();
    scene.stop_traffic();
}

fn of_two_agents_one_writes_and_the_other_takes_over() {
    const METRICS_PORT: u16 = 10250;
    let mut scene = Scene::start();
    let mut keepsakes = Keepsakes::make(&scene);
    let (bed, client, web) = (&scene.bed, &scene.client, scene.web.cluster_ip());
    let first = scene.agent();
    // The two disagree about the rules, so a fight would show.
    let address = format!("127.0.0.1:{METRICS_PORT}");
    let launch = masquerading().config(json!({"metricsBindAddress": address}));
    let second = bed.spawn_proxy(&bed.a, &launch);
    second.wait_for_line(&["standing by"]);
    let commits = || Metrics::parse(&second.get(METRICS_PORT, "/metrics").body);
    let commits = || commits().sum("sluice_commits_total");

    for _ in 0..3 {
        scene.assert_follows_changes();
    }
    client.assert_seen_as(&web, client.ips);
    assert_eq!(commits(), 0.0);
    assert_eq!(first.metric("sluice_repairs_total"), 0.0);

    // A change that the first agent never applies must not fall between the two.
    first.signal(Signal::SIGSTOP);
    scene.write_change();
    first.kill();
    scene.assert_caught_up();
    assert_eq!(scene.backend().name, "near");
    client.assert_seen_as(&scene.moving.cluster_ip(), bed.a.pod_gateway());
    assert!(commits() > 0.0);
    assert_eq!(second.health("/healthz").status, 200);
    keepsakes.assert_kept();
    scene.stop_traffic();
}
