//! The four ways to tell a pod from an outside client.

use serde_json::{Value, json};
use sluice_integration::{Bed, Family, Host, Launch, Node, Pod, Resource, Served, Service, plan};

tests![
    by_cluster_cidr,
    by_node_cidr,
    by_bridge,
    by_interface_prefix,
    a_family_without_a_cidr_has_no_detector,
    node_cidrs_are_followed_live,
    node_cidrs_outlast_a_node_that_comes_back_bare,
];

/// Node `a` with a client of each kind, and a Service whose only endpoint is on node `b`.
struct Scene {
    routed: Pod,
    bridged: Pod,
    web: Served,
    _backend: Pod,
    bed: Bed,
}

impl Scene {
    /// The proxy starts before any pod's interface exists.
    fn with(config: Value) -> Self {
        let bed = Bed::start_with(&Launch::default().config(config));
        let backend = bed.b.pod("backend");
        Self {
            routed: bed.a.pod("routed"),
            bridged: bed.a.bridged_pod("bridged"),
            web: bed.serve(
                &Service::new("web").exposed().external_local(),
                [backend.endpoint()],
            ),
            _backend: backend,
            bed,
        }
    }

    #[track_caller]
    fn assert_pod(&self, client: &Host) {
        client.assert_seen_as(
            &self.web.cluster_ip().and(&self.web.external(&self.bed.a)),
            client.ips,
        );
    }

    #[track_caller]
    fn assert_no_pod(&self, client: &Host) {
        client.assert_seen_as(&self.web.cluster_ip(), self.bed.a.ips);
        client.assert_dropped(&self.web.external(&self.bed.a));
    }
}

fn by_cluster_cidr() {
    let routed_pods_of_a = plan::PODS.part(1, 8).part(0, 7);
    let scene = Scene::with(json!({"clusterCIDR": routed_pods_of_a.to_string()}));
    scene.assert_pod(&scene.routed);
    scene.assert_no_pod(&scene.bridged);
    scene.assert_no_pod(&scene.bed.outside);
}

fn by_node_cidr() {
    let scene =
        Scene::with(json!({"detectLocalMode": "NodeCIDR", "clusterCIDR": plan::LAN.to_string()}));
    scene.assert_pod(&scene.routed);
    scene.assert_pod(&scene.bridged);
    scene.assert_no_pod(&scene.bed.outside);
}

fn by_bridge() {
    let scene = Scene::with(json!({
        "detectLocalMode": "BridgeInterface",
        "detectLocal": {"bridgeInterface": Node::BRIDGE},
    }));
    scene.assert_pod(&scene.bridged);
    scene.assert_no_pod(&scene.routed);
    scene.assert_no_pod(&scene.bed.outside);

    // These packets are bridged, not routed, and reach postrouting without an input interface.
    let neighbour = scene.bed.a.bridged_pod("neighbour");
    scene.bed.set_endpoints(&scene.web, [neighbour.endpoint()]);
    scene.assert_pod(&scene.bridged);
    for from in [&scene.bed.a, &scene.routed] as [&Host; _] {
        from.assert_seen_as(&scene.web.cluster_ip(), scene.bed.a.bridge_gateway());
    }
}

fn by_interface_prefix() {
    let scene = Scene::with(json!({
        "detectLocalMode": "InterfaceNamePrefix",
        "detectLocal": {"interfaceNamePrefix": Node::POD_INTERFACE_PREFIX},
    }));
    scene.assert_pod(&scene.routed);
    scene.assert_no_pod(&scene.bridged);
    scene.assert_no_pod(&scene.bed.outside);
}

fn a_family_without_a_cidr_has_no_detector() {
    for (with, without) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let scene = Scene::with(json!({"clusterCIDR": plan::PODS.cidr(with)}));
        let (pod, balancer) = (&scene.routed, scene.web.load_balancer());
        pod.assert_seen_as(&scene.web.cluster_ip().and(&balancer.family(with)), pod.ips);
        pod.assert_dropped(&balancer.family(without));
    }
}

fn node_cidrs_are_followed_live() {
    let scene = Scene::with(json!({"detectLocalMode": "NodeCIDR"}));
    scene.assert_pod(&scene.routed);

    // A Node's pod CIDRs change only when it registers anew.
    let (bed, path) = (&scene.bed, Resource::Nodes.named(&scene.bed.a.name));
    let mut node = bed.a.object();
    node["spec"]["podCIDRs"] = json!(bed.a.pod_cidr.part(1, 7).cidrs());
    bed.api.delete(&path);
    bed.api.create(Resource::Nodes, &node);
    bed.patch_node(&bed.a, &json!({}));
    scene.assert_pod(&scene.bridged);
    scene.assert_no_pod(&scene.routed);
}

fn node_cidrs_outlast_a_node_that_comes_back_bare() {
    let scene = Scene::with(json!({"detectLocalMode": "NodeCIDR"}));
    let bed = &scene.bed;
    bed.api.delete(&Resource::Nodes.named(&bed.a.name));
    let node = json!({"metadata": {"name": bed.a.name}});
    bed.api.create(Resource::Nodes, &node);
    bed.patch_node(&bed.a, &json!({}));
    scene.assert_pod(&scene.routed);
    scene.assert_no_pod(&bed.outside);
}
