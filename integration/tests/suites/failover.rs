//! Endpoints that die while the API still lists them as ready.
//!
//! How quickly failover acts is measured by the benchmark.

mod harmless;
mod paths;
pub mod scene;
mod settings;

use sluice_integration::{Family, Flow, Load, Outcome, Pod, Protocol, Service, eventually_eq};

pub use self::scene::wait_for_suspended;
use self::scene::{PROBES, Scene, wait_after_resets};

tests![
    a_node_that_is_cut_off_costs_no_connection_on_either_side,
    lookups_leave_a_silent_dns_endpoint,
    a_udp_flow_moves_after_port_unreachable,
    a_pinned_client_moves_and_stays_moved,
    traffic_leaves_the_zone_until_its_last_endpoint_is_back,
    a_local_policy_keeps_clients_on_the_node,
    open_connections_end_only_at_a_silent_endpoint_that_the_api_has_withdrawn,
];

pub fn all_tests() -> Vec<libtest_mimic::Trial> {
    let all = [
        tests(),
        paths::tests(),
        harmless::tests(),
        settings::tests(),
    ];
    all.into_iter().flatten().collect()
}

fn a_node_that_is_cut_off_costs_no_connection_on_either_side() {
    let scene = Scene::start();
    let Scene {
        bed,
        client,
        near,
        far,
        ..
    } = &scene;
    let remote_client = bed.b.pod("remote-client");
    let web = scene
        .serve(Service::new("web"))
        .cluster_ip()
        .protocol(Protocol::Tcp);

    for node in [&bed.a, &bed.b] {
        bed.proxy(node).wait_for_metric(PROBES, 2.0);
    }
    client.assert_reaches(&web, &scene.backends());

    bed.lan.cut_off(&bed.b);
    let load = Load::start(&[(client, web.clone()), (&remote_client, web.clone())]);
    wait_for_suspended(&scene.agent, "TCP", &[&far[0], &far[1]]);
    wait_for_suspended(&bed.proxy(&bed.b), "TCP", &[&near[0], &near[1]]);
    load.assert_no_failures();
    client.assert_reaches(&web, &[&near[0], &near[1]]);
    remote_client.assert_reaches(&web, &[&far[0], &far[1]]);

    bed.lan.reconnect(&bed.b);
    for (node, client) in [(&bed.a, client), (&bed.b, &remote_client)] {
        wait_for_suspended(&bed.proxy(node), "TCP", &[]);
        client.assert_reaches(&web, &scene.backends());
    }
}

fn lookups_leave_a_silent_dns_endpoint() {
    let scene = Scene::start();
    let Scene {
        client, near, far, ..
    } = &scene;
    let dns = scene.serve(Service::new("dns").port(53));
    let dns = dns.cluster_ip().protocol(Protocol::Udp);
    let load = Load::start(&[(client, dns.clone())]);
    load.wait_for_more(20);

    far[0].fall_silent();
    wait_for_suspended(&scene.agent, "UDP", &[&far[0]]);
    client.assert_reaches(&dns, &[&near[0], &near[1], &far[1]]);

    far[0].recover();
    wait_for_suspended(&scene.agent, "UDP", &[]);
    client.assert_reaches(&dns, &scene.backends());
}

fn a_udp_flow_moves_after_port_unreachable() {
    let scene = Scene::start();
    let [old, new] = [&scene.far[0], &scene.far[1]];
    let dns = Service::new("dns").failover("enabled");
    let dns = scene.bed.serve(&dns, [old.endpoint()]);
    let targets = dns.cluster_ip().protocol(Protocol::Udp);
    let mut flows = Vec::from_iter(targets.into_iter().map(|it| scene.client.flow(it)));
    for flow in &mut flows {
        assert_eq!(flow.ask().backend(), Some(&*old.name));
    }
    scene
        .bed
        .set_endpoints(&dns, [old.endpoint(), new.endpoint()]);

    old.stop_listening();
    for flow in &mut flows {
        assert_eq!(flow.ask(), Outcome::Unreachable);
    }
    wait_for_suspended(&scene.agent, "UDP", &[old]);
    for flow in &mut flows {
        let filter = format!("-p udp --sport {}", flow.source.port());
        let entries = || scene.bed.a.conntrack(flow.target.family(), &filter).len();
        eventually_eq("the flow's entries", 0, entries);
        assert_eq!(flow.ask().backend(), Some(&*new.name));
    }
}

fn a_pinned_client_moves_and_stays_moved() {
    let scene = Scene::start();
    let Scene {
        bed, client, far, ..
    } = &scene;
    wait_after_resets(client);
    let web = Service::new("web").affinity(600).failover("enabled");
    let web = bed.serve(&web, [far[0].endpoint()]);
    let frontend = web.cluster_ip().protocol(Protocol::Tcp);
    client.assert_reaches(&frontend, &[&far[0]]);
    bed.set_endpoints(&web, far.iter().map(|pod| pod.endpoint()));

    far[0].stop_listening();
    for target in &frontend {
        assert_eq!(
            client.attempt(target).outcome.backend(),
            Some(&*far[1].name)
        );
    }
    far[0].recover();
    wait_for_suspended(&scene.agent, "TCP", &[]);
    client.assert_reaches(&frontend, &[&far[1]]);
}

fn traffic_leaves_the_zone_until_its_last_endpoint_is_back() {
    let scene = Scene::start();
    let Scene {
        bed,
        client,
        near,
        far,
        ..
    } = &scene;
    let hinted = [
        near[0].endpoint().for_zone(&bed.a.zone),
        far[0].endpoint().for_zone(&bed.b.zone),
    ];
    let web = bed.serve(&Service::new("web").failover("enabled"), hinted);
    let web = web.cluster_ip().protocol(Protocol::Tcp);
    client.assert_reaches(&web, &[&near[0]]);

    near[0].fall_silent();
    let load = Load::start(&[(client, web.clone())]);
    wait_for_suspended(&scene.agent, "TCP", &[&near[0]]);
    load.assert_no_failures();
    client.assert_reaches(&web, &[&far[0]]);

    near[0].recover();
    wait_for_suspended(&scene.agent, "TCP", &[]);
    client.assert_reaches(&web, &[&near[0]]);
}

fn a_local_policy_keeps_clients_on_the_node() {
    let scene = Scene::start();
    let Scene { bed, near, .. } = &scene;
    wait_after_resets(&bed.outside);
    let web = scene.serve(Service::new("web").exposed().external_local());
    let balancer = web.load_balancer().protocol(Protocol::Tcp);

    near[0].stop_listening();
    let load = Load::start(&[(&bed.outside, balancer.clone())]);
    wait_for_suspended(&scene.agent, "TCP", &[&near[0]]);
    load.assert_no_failures();
    bed.outside.assert_reaches(&balancer, &[&near[1]]);
    bed.outside.assert_seen_as(&balancer, bed.outside.ips);

    near[1].stop_listening();
    for target in &balancer {
        assert_eq!(bed.outside.attempt(target).outcome, Outcome::Reset);
    }
}

fn open_connections_end_only_at_a_silent_endpoint_that_the_api_has_withdrawn() {
    let scene = Scene::start();
    let Scene {
        bed,
        client,
        near,
        far,
        ..
    } = &scene;
    let [finishing, still_listed] = near;
    let [lost, healthy] = far;
    let web = bed.set_service(&Service::new("web").node_port().failover("enabled"));
    let open_to = |pod: &Pod| -> Vec<Flow> {
        bed.set_endpoints(&web, [pod.endpoint()]);
        let mut flows = Vec::new();
        for family in Family::BOTH {
            flows.push(client.flow(web.cluster_ip().target(family, Protocol::Tcp)));
            flows.push(bed.a.flow(web.cluster_ip().target(family, Protocol::Tcp)));
            flows.push(
                bed.outside
                    .flow(web.node_port(&bed.a).target(family, Protocol::Tcp)),
            );
        }
        for flow in &mut flows {
            assert_eq!(flow.ask().backend(), Some(&*pod.name));
        }
        flows
    };
    let [to_finishing, to_still_listed, to_lost] = [finishing, still_listed, lost].map(open_to);
    bed.set_endpoints(&web, near.iter().chain(far).map(|pod| pod.endpoint()));

    finishing.stop_listening();
    still_listed.fall_silent();
    lost.fall_silent();
    let endpoints = [
        finishing.endpoint().stopped(),
        still_listed.endpoint(),
        lost.endpoint().unready(),
        healthy.endpoint(),
    ];
    bed.set_endpoints(&web, endpoints);
    scene
        .agent
        .wait_for_metric("sluice_failover_resets_total", to_lost.len() as f64);
    // A segment without an entry is drawn anew, and any living endpoint resets it.
    still_listed.recover();
    for mut flow in to_lost {
        assert_eq!(flow.ask(), Outcome::Reset, "from {}", flow.source);
    }
    for mut flow in to_finishing.into_iter().chain(to_still_listed) {
        assert!(flow.ask().backend().is_some(), "from {}", flow.source);
    }
}
