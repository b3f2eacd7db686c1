//! A node loses its link, long before the API knows.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use sluice_integration::cluster::orders::Order;
use sluice_integration::cluster::{App, Cluster, Namespace, Node, Workload, patiently};
use sluice_integration::json::items;
use sluice_integration::plan::{SERVICE_PORT, TARGET_PORT};

use crate::plugin::Plugin;

/// Longer than a client waits, so that no connection is saved by the link's return.
const OUTAGE: Duration = Duration::from_secs(12);

/// The node hears nothing from its link until this is dropped.
struct Cut<'a>(&'a Cluster, &'a Node);

impl<'a> Cut<'a> {
    fn new(cluster: &'a Cluster, node: &'a Node) -> Self {
        // Only what arrives: a packet that is dropped on its way out would leave no entry in conntrack.
        let script = "table inet cut {
            chain in { type filter hook prerouting priority -400; iifname eth0 drop; }
        }";
        cluster.nft(node, script);
        Self(cluster, node)
    }
}

impl Drop for Cut<'_> {
    fn drop(&mut self) {
        self.0.nft(self.1, "delete table inet cut");
    }
}

/// Two pods on each node.
fn deploy<'a>(cluster: &Cluster, space: &'a Namespace<'a>, mut app: App) -> Workload<'a> {
    app.service["metadata"]["annotations"] = json!({"sluice/failover": "enabled"});
    let mut app = app.replicas(0);
    let workload = space.deploy(&app);
    for node in &cluster.nodes {
        app.deployment["spec"]["template"]["spec"]["nodeName"] = json!(node.name);
        for number in 0..2 {
            space.add_pod(&format!("{}-{}-{number}", workload.name, node.name), &app);
        }
    }
    for pod in workload.wait_for_ready(2 * cluster.nodes.len()) {
        Plugin::new(cluster, &space.name).text(&format!("wait pod/{} --for=routed", pod.name), 0);
    }
    workload
}

/// The cluster's own image, with a port of each protocol as in its own Service.
fn core_dns(cluster: &Cluster, space: &Namespace<'_>) -> App {
    let own = cluster
        .api
        .get("/apis/apps/v1/namespaces/kube-system/deployments/coredns");
    let corefile = format!(".:{TARGET_PORT} {{\n whoami\n}}\n");
    let map = json!({"metadata": {"name": "dns"}, "data": {"Corefile": corefile}});
    cluster.api.create_at(&space.path("configmaps"), &map);
    let mut app = App::new("dns").container(json!({
        "image": own["spec"]["template"]["spec"]["containers"][0]["image"],
        "args": ["-conf", "/etc/coredns/Corefile"],
        "resources": null,
        "readinessProbe": {"httpGet": null, "tcpSocket": {"port": TARGET_PORT}},
        "volumeMounts": [{"name": "dns", "mountPath": "/etc/coredns"}],
    }));
    let pod = &mut app.deployment["spec"]["template"]["spec"];
    pod["volumes"] = json!([{"name": "dns", "configMap": {"name": "dns"}}]);
    pod["terminationGracePeriodSeconds"] = json!(1);
    let port = |name, protocol| json!({"name": name, "protocol": protocol, "port": SERVICE_PORT, "targetPort": TARGET_PORT});
    app.service["spec"]["ports"] = json!([port("dns", "UDP"), port("dns-tcp", "TCP")]);
    app
}

pub fn a_lost_node_costs_no_connection_and_lookups_recover(cluster: &Cluster) {
    let space = cluster.namespace("lost-node");
    let web = deploy(cluster, &space, App::new("web"));
    let dns = deploy(cluster, &space, core_dns(cluster, &space));
    let [.., witness, lost] = &cluster.nodes[..] else {
        panic!("the cluster has one node");
    };
    let start = |node: &Node, order| {
        let mut clients = cluster.clients.all().iter();
        let client = clients.find(|client| client.node == node.name && !client.host_network);
        client.expect("a client pod").start(&order)
    };
    let mut requests = [witness, lost].map(|node| start(node, Order::Load(web.address)));
    let mut lookups = [witness, lost].map(|node| start(node, Order::Lookups(dns.address)));
    let plugin = Plugin::new(cluster, &space.name);
    let trace = plugin.start(&format!("trace svc/web --node={}", witness.name));
    trace.next("start");

    let cut = Cut::new(cluster, lost);
    let began = SystemTime::now();
    let notice = trace.next("notice");
    assert!(
        notice["message"]
            .to_string()
            .contains(&format!("(web-{}-", lost.name)),
        "{notice}"
    );
    patiently("the outage to last", || {
        let latest = requests[0].tally().latest;
        (latest > Some(began + OUTAGE)).then_some(()).ok_or(latest)
    });
    let explanation = plugin.json(&format!("explain svc/web --node={}", witness.name), 0);
    let status = plugin.text(&format!("status --node={}", witness.name), 0);
    drop(cut);

    let suspended = items(&explanation["suspensions"]).map(|it| it["evidence"].clone());
    assert_eq!(Value::from_iter(suspended), json!(["Silent", "Silent"]));
    assert!(status.contains("/UDP of lost-node/dns"), "{status}");
    for client in &mut requests {
        assert_eq!(client.tally().failed, []);
    }
    for client in &mut lookups {
        let tally = client.tally();
        let last = tally.latest_failure.expect("the cut to cost some lookups");
        let failing = last.duration_since(began).unwrap_or_default();
        println!("{} lookups failed, for {failing:?}", tally.failed.len());
        assert!(failing < OUTAGE / 2, "lookups failed for {failing:?}");
    }
    cluster.clients.wait_to_reach(web.address, &web.pods());
}

pub fn a_lost_node_is_named_before_and_after_its_controller_acts(cluster: &Cluster) {
    let space = cluster.namespace("named-node");
    let web = deploy(cluster, &space, App::new("web"));
    let [.., witness, lost] = &cluster.nodes[..] else {
        panic!("the cluster has one node");
    };
    let plugin = Plugin::new(cluster, &space.name);
    let trace = plugin.start(&format!("trace svc/web --node={}", witness.name));
    trace.next("start");

    let cut = Cut::new(cluster, lost);
    let node = &lost.name;
    let pods = format!("web-{node}-0, web-{node}-1: on the node {node}, which does not answer");
    let explain = "explain svc/web --request-timeout=4s";
    plugin.comes_to_say(explain, 1, &[&pods, "the API has yet to notice"]);
    let change = trace.next("change");
    assert_eq!(change["hops"][0]["actor"], "node controller", "{change}");
    plugin.comes_to_say(explain, 1, &[&pods, "the node controller has set"]);
    plugin.comes_to_say("explain --request-timeout=4s", 1, &[&pods]);
    drop(cut);

    let pods = web.wait_for_ready(2 * cluster.nodes.len());
    plugin.comes_to_say("status", 0, &[]);
    cluster.sluice().wait_for_rollout();
    cluster.clients.wait_to_reach(web.address, &pods);
}
