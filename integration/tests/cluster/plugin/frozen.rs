//! A process that has stopped, while its kernel still accepts connections.

use serde_json::json;
use sluice_integration::cluster::orders::Order;
use sluice_integration::cluster::{App, Cluster, Pod, patiently};
use sluice_integration::json::items;

use super::runner::Plugin;
use super::trace::{begin, time};

fn app(failure_threshold: u32) -> App {
    let probe =
        json!({"periodSeconds": 4, "timeoutSeconds": 4, "failureThreshold": failure_threshold});
    App::new("web").container(json!({"readinessProbe": probe}))
}

fn freeze(cluster: &Cluster, pod: &Pod) {
    let tally = cluster.clients.all()[0].get(pod.address(), "/freeze", 1);
    assert_eq!(tally.failed, []);
}

pub fn a_frozen_pod_is_named_with_its_pile_and_its_probe(cluster: &Cluster) {
    const COUNT: usize = 40;
    let (space, clients) = (cluster.namespace("plugin-frozen"), &cluster.clients);
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&app(1000));
    let pod = web.wait_for_ready(1).remove(0);
    plugin.text(
        &format!("wait pod/{} --for=routed --timeout=3m", pod.name),
        0,
    );
    freeze(cluster, &pod);
    let mut remote = clients.all().iter().filter(|it| it.node != pod.node);
    let order = Order::Abandon {
        address: web.address,
        count: COUNT,
    };
    assert_eq!(remote.next().expect("two nodes").order(&order).failed, []);

    let pile = format!(
        "{}: connections pile up at {}: 0 open, 0 unanswered, {COUNT} abandoned",
        pod.name,
        pod.address()
    );
    let probe = "its probe has begun to fail, with a period of 4 s";
    plugin.comes_to_say("explain svc/web", 1, &[&pile, probe, "but some endpoints"]);
    plugin.says("explain", 1, &pile);
    let top = plugin.json("top svc/web", 0);
    assert_eq!(top["endpoints"][0]["abandoned"], COUNT);

    // Only the kubelet's probe can still be connected.
    web.patch("services", &json!({"spec": {"selector": {"app": "none"}}}));
    patiently("the abandoned connections to hold nothing up", || {
        let (_, text) = plugin.outcome(&format!("wait pod/{} --for=drained --timeout=0", pod.name));
        let is_probe = text.contains(&format!(":\n  {}: has 1 open connection", pod.node));
        let is_drained = text.contains("is drained") || is_probe && text.lines().count() == 4;
        is_drained.then_some(()).ok_or(text)
    });
}

pub fn trace_tells_of_a_frozen_pod_from_its_first_failed_probe(cluster: &Cluster) {
    let space = cluster.namespace("plugin-probes");
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&app(4));
    let (trace, pods) = begin(cluster, &plugin, &web, 1);
    freeze(cluster, &pods[0]);
    let change = trace.next("change");
    let probe =
        json!({"container": "app", "periodSeconds": 4, "timeoutSeconds": 4, "failureThreshold": 4});
    assert_eq!(change["probe"], probe);
    let hops = Vec::from_iter(items(&change["hops"]));
    assert_eq!(
        json!([hops[0]["kind"], hops[1]["kind"]]),
        json!(["probe", "condition"])
    );
    // Its four failures span 12 s, and its last two only 4 s.
    let failing = time(hops[1]).duration_since(time(hops[0]));
    assert!(failing.as_secs() >= 6, "{change}");
}
