//! Each kind of death, from each kind of client and on each kind of frontend.
//!
//! Every path has a Service and a target port of its own, so it must find the dead by itself.

use std::time::Duration;

use serde_json::json;
use sluice_integration::traffic::Server;
use sluice_integration::{
    Endpoint, Frontend, Host, Ips, Launch, Load, Pod, Program, Protocol, Served, Service, Slice,
    wait_within,
};
use sluice_proto::admin::Evidence;

use super::scene::{Scene, status, wait_after_resets};

tests![
    three_endpoints_that_refuse_cost_no_connection,
    a_silent_endpoint_on_this_node_costs_no_connection,
    a_silent_endpoint_on_another_node_costs_no_connection,
    an_endpoint_without_a_route_costs_no_connection,
];

fn start() -> Scene {
    let config = json!({"nodePortAddresses": ["primary", "localhost"]});
    Scene::start_with(&Launch::of(Program::Sluice).config(config))
}

/// Picks a frontend of a Service, given the node.
type Pick = fn(&Served, &Host) -> Frontend;

const FRONTENDS: [Pick; 4] = [
    |service, _| service.cluster_ip(),
    Served::node_port,
    |service, _| service.external_ip(),
    |service, _| service.load_balancer(),
];

/// Sends until the dead are suspended on every path, and returns the evidence.
fn assert_none_fails(scene: &Scene, living: &[&Pod], dead: &[Endpoint]) -> Vec<Evidence> {
    let bed = &scene.bed;
    let bridged = bed.a.bridged_pod("bridged-client");
    let localhost = bed.a.known_as(Ips::LOOPBACK);
    let mut picks: Vec<(&Host, Pick)> = vec![(&localhost, |it, _| {
        Ips::LOOPBACK.port(it.node_port_number())
    })];
    for client in [&*scene.client, &bridged, &bed.a, &bed.outside] {
        wait_after_resets(client);
        picks.extend(FRONTENDS.map(|pick| (client, pick)));
    }

    let mut servers = Vec::new();
    let mut paths = Vec::new();
    for (port, (client, pick)) in (9000..).zip(picks) {
        servers.extend(living.iter().map(|pod| pod.listen(port)));
        let endpoints = living.iter().map(|pod| pod.endpoint()).chain(dead.to_vec());
        let service = Service::new(&format!("web-{port}")).port(port).exposed();
        let served = bed.api.put_service(&service.failover("enabled"));
        let endpoints = endpoints.map(|endpoint| endpoint.port(port));
        bed.api.put_slice(&Slice::new(served.name(), endpoints));
        paths.push((client, pick(&served, &bed.a).protocol(Protocol::Tcp)));
    }
    bed.sync();

    let load = Load::start(&paths);
    let expected = 2 * paths.len() * dead.len();
    wait_within(Duration::from_secs(90), "a suspension on each path", || {
        let suspended = scene.agent.metric("sluice_failover_suspended_endpoints");
        (suspended == expected as f64)
            .then_some(())
            .ok_or(suspended)
    });
    let connections = load.assert_no_failures();

    // No probe has reached `accept`, and no request has come twice.
    assert_eq!(
        servers.iter().map(Server::accepted).sum::<usize>(),
        connections
    );
    assert_eq!(
        servers.iter().map(Server::requests).sum::<usize>(),
        connections
    );
    let suspensions = status(&scene.agent).suspensions;
    suspensions.iter().map(|it| it.evidence).collect()
}

fn three_endpoints_that_refuse_cost_no_connection() {
    let scene = start();
    let on_the_node = Endpoint::at(scene.bed.a.ips).node(&scene.bed.a.name);
    let dead = [
        scene.near[0].endpoint(),
        scene.far[0].endpoint(),
        on_the_node,
    ];
    let evidence = assert_none_fails(&scene, &[&scene.far[1]], &dead);
    assert!(
        evidence.iter().all(|&it| it == Evidence::Refused),
        "{evidence:?}"
    );
}

fn a_silent_endpoint_on_this_node_costs_no_connection() {
    let scene = start();
    let Scene { near, far, .. } = &scene;
    near[1].fall_silent();
    let evidence = assert_none_fails(&scene, &[&near[0], &far[0], &far[1]], &[near[1].endpoint()]);
    assert!(evidence.contains(&Evidence::Silent), "{evidence:?}");
}

fn a_silent_endpoint_on_another_node_costs_no_connection() {
    let scene = start();
    let Scene { near, far, .. } = &scene;
    far[0].fall_silent();
    let evidence = assert_none_fails(&scene, &[&near[0], &near[1], &far[1]], &[far[0].endpoint()]);
    assert!(evidence.contains(&Evidence::Silent), "{evidence:?}");
}

fn an_endpoint_without_a_route_costs_no_connection() {
    let scene = start();
    let Scene { bed, near, far, .. } = &scene;
    for ip in far[0].ips.both() {
        bed.b.netns.ip(&format!("route replace unreachable {ip}"));
    }
    let evidence = assert_none_fails(&scene, &[&near[0], &near[1], &far[1]], &[far[0].endpoint()]);
    assert!(evidence.contains(&Evidence::Unreachable), "{evidence:?}");
}
