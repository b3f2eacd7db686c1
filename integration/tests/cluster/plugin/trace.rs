//! `trace`, with real probes, deletions and exits.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::cluster::{App, Cluster, Pod, Workload};
use sluice_integration::json::{field, items, number};

use super::runner::{Plugin, Running};

/// Returns once the trace has begun, on a Service whose pods are all routed.
pub fn begin(
    cluster: &Cluster,
    plugin: &Plugin,
    web: &Workload,
    replicas: usize,
) -> (Running, Vec<Pod>) {
    let pods = web.wait_for_ready(replicas);
    cluster.clients.wait_to_reach(web.address, &pods);
    let trace = plugin.start("trace svc/web");
    let start = trace.next("start");
    assert!(
        items(&start["nodes"]).all(|node| field(node, "error").is_null()),
        "{start}"
    );
    (trace, pods)
}

fn hops<'a>(change: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    items(&change["hops"]).filter(move |hop| hop["kind"] == kind)
}

pub fn time(hop: &Value) -> Timestamp {
    serde_json::from_value(hop["at"].clone()).expect("a hop that was observed")
}

/// Asserts that every node committed a change with these words, after `since` and by now.
#[track_caller]
fn assert_committed(cluster: &Cluster, change: &Value, words: &str, since: Timestamp) {
    let commits = hops(change, "commit").filter(|hop| hop["what"].to_string().contains(words));
    let commits = Vec::from_iter(commits);
    let nodes = BTreeSet::from_iter(cluster.nodes.iter().map(|node| Some(&*node.name)));
    assert_eq!(
        BTreeSet::from_iter(commits.iter().map(|hop| hop["actor"].as_str())),
        nodes
    );
    for hop in commits {
        let doubt = SignedDuration::from_secs_f64(number(&hop["uncertaintySeconds"]));
        assert!(
            (since - doubt..Timestamp::now() + doubt).contains(&time(hop)),
            "{hop}"
        );
        assert!(number(&hop["tookSeconds"]) > 0.0, "{hop}");
    }
}

fn next_whole(trace: &Running) -> Value {
    loop {
        let change = trace.next("change");
        if change["over"] == true {
            return change;
        }
    }
}

pub fn trace_follows_a_probe_and_a_deletion_to_each_kernel(cluster: &Cluster) {
    const PRE_STOP: u32 = 8;
    let (space, clients) = (cluster.namespace("plugin-trace"), &cluster.clients);
    let plugin = Plugin::new(cluster, &space.name);
    let app = App::new("web").replicas(2).pre_stop_sleep(PRE_STOP);
    let web = space.deploy(&app);
    let (trace, pods) = begin(cluster, &plugin, &web, 2);
    let (pod, since) = (&pods[0], Timestamp::now());
    let uid = cluster.api.get(&space.path(&format!("pods/{}", pod.name)))["metadata"]["uid"].take();

    clients.set_ready(pod, false);
    let change = trace.next("change");
    assert_eq!(change["cause"], "unready");
    assert_eq!(
        change["pod"],
        json!({"name": pod.name, "uid": uid, "node": pod.node, "addresses": [pod.ip]})
    );
    let kinds = Vec::from_iter(items(&change["hops"]).take(4).map(|hop| &hop["kind"]));
    assert_eq!(
        json!(kinds),
        json!(["probe", "condition", "slice", "receipt"])
    );
    assert!(items(&change["hops"]).map(time).is_sorted(), "{change}");
    assert!(
        change["hops"][0]["what"]
            .to_string()
            .contains("statuscode: 503")
    );
    assert_committed(cluster, &change, "stops sending to it (not ready)", since);

    let since = Timestamp::now();
    clients.set_ready(pod, true);
    let change = trace.next("change");
    assert_eq!(change["cause"], "ready");
    assert_committed(cluster, &change, "sends to it (ready)", since);

    // Scaling down deletes a pod and brings no successor.
    let since = Timestamp::now();
    web.scale(1);
    let change = next_whole(&trace);
    assert_eq!(change["cause"], "deleted");
    assert_committed(cluster, &change, "stops sending to it (terminating", since);
    let exit = hops(&change, "exit").next().expect("an exit");
    let latest =
        time(exit).duration_since(since).as_secs_f64() + number(&exit["uncertaintySeconds"]);
    assert!(latest >= PRE_STOP.into(), "{exit}");
    assert_eq!(change["exits"][0]["order"], "unroutedFirst");
    assert!(items(&change["hops"]).map(time).is_sorted(), "{change}");

    trace.signal(Signal::SIGINT);
    assert_eq!(
        trace.finish(0),
        json!({"type": "end", "changes": 3, "flagged": 0, "unconfirmed": 0})
    );
}

/// A Service's last pod is its fallback, so the nodes send to it until they hear of its exit.
pub fn trace_flags_an_exit_while_routed(cluster: &Cluster) {
    let space = cluster.namespace("plugin-exit");
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&App::new("web").container(json!({"readinessProbe": null})));
    let (trace, _) = begin(cluster, &plugin, &web, 1);
    web.scale(0);
    let finding = next_whole(&trace)["exits"][0].take();
    let nodes = Vec::from_iter(cluster.nodes.iter().map(|node| &node.name));
    assert_eq!(
        json!([finding["order"], finding["nodes"]]),
        json!(["exitedWhileRouted", nodes])
    );
    trace.signal(Signal::SIGINT);
    assert_eq!(trace.finish(1)["flagged"], 1);
}

pub fn trace_tells_of_a_rollout_of_the_agents_and_goes_on(cluster: &Cluster) {
    let (space, sluice) = (cluster.namespace("plugin-rollout"), cluster.sluice());
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&App::new("web"));
    let (trace, pods) = begin(cluster, &plugin, &web, 1);
    sluice.install(&["podAnnotations.again=yes", "rollout.maxSurge=100%"]);
    let mut restarted = BTreeSet::new();
    while restarted.len() < cluster.nodes.len() {
        let notice = trace.next("notice");
        if notice["message"]
            .to_string()
            .contains("the agent restarted")
        {
            restarted.extend(items(&notice["nodes"]).map(Value::to_string));
        }
    }
    sluice.wait_for_rollout();
    plugin.comes_to_say("explain svc/web", 0, &["agree"]);

    let since = Timestamp::now();
    cluster.clients.set_ready(&pods[0], false);
    assert_committed(cluster, &trace.next("change"), "stops sending", since);
    // All nodes at once is quicker. The last step then changes no pod.
    sluice.install(&["rollout.maxSurge=100%", "rollout.minReadySeconds=0"]);
    sluice.wait_for_rollout();
    sluice.install(&[]);
}
