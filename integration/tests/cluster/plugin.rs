//! `kubectl sluice`, through real port-forwards to real agents.

mod bundle;
mod explain;
mod frozen;
pub mod roles;
mod runner;
mod top;
mod trace;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::cluster::{App, Cluster, Release, patiently, run};
use sluice_integration::json::{items, number};

pub use self::bundle::*;
pub use self::explain::*;
pub use self::frozen::*;
use self::roles::{bind, install_roles};
pub use self::runner::{Plugin, Running};
pub use self::top::*;
pub use self::trace::*;

pub fn status_has_a_row_for_each_node(cluster: &Cluster) {
    let (plugin, nodes) = (Plugin::new(cluster, "default"), &cluster.nodes);
    let status = plugin.json("status", 0);
    assert_eq!(items(&status["nodes"]).count(), nodes.len());
    for (row, node) in items(&status["nodes"]).zip(nodes) {
        // The answer names its node, so each port-forward has led to the right one.
        assert_eq!(
            json!([row["node"], row["agent"]["node"], row["health"]]),
            json!([node.name, node.name, "healthy"])
        );
        // All nodes are on this machine, so the true offset is zero.
        let [offset, uncertainty] =
            ["clockOffsetSeconds", "clockUncertaintySeconds"].map(|key| number(&row[key]));
        assert!(offset.abs() <= uncertainty && uncertainty < 1.0, "{row}");
    }
    let last = &nodes[nodes.len() - 1].name;
    for selection in [
        format!("--node {last}"),
        format!("-l kubernetes.io/hostname={last}"),
    ] {
        let text = plugin.text(&format!("status {selection}"), 0);
        assert!(
            text.contains(&format!("\n{last}  healthy")) && text.contains("1 node: 1 healthy"),
            "{text}"
        );
    }
    for (line, code, words) in [
        ("status --agent-namespace default", 1, "NO AGENT"),
        (
            "status --admin-port 19248",
            1,
            "nothing listens on the admin port",
        ),
        ("status --admin-port 10256", 1, "is it Sluice?"),
        ("status -l no=such", 3, "no node is selected"),
        ("status --node none", 3, "there is no node none"),
        ("status --context none", 3, "cannot use the kubeconfig"),
        ("status --timeout soon", 2, "give a duration"),
    ] {
        plugin.says(line, code, words);
    }
}

pub fn wait_follows_a_pod_in_and_out_and_until_it_is_drained(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("plugin-wait"), &cluster.clients);
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&App::new("web").unready());
    let pods = web.wait_for_pods(1, |pod| pod.running);
    let wait = |goal: &str, flags: &str| format!("wait pod/{} --for={goal} {flags}", pods[0].name);
    plugin.says(
        &wait("routed", "--timeout=0"),
        1,
        "is not confirmed as routed",
    );

    let waiting = plugin.start(&wait("routed", "--timeout=3m"));
    clients.set_ready(&pods[0], true);
    waiting.finish(0);
    clients.assert_reach(web.address, &pods);
    // Both nodes then know the connection.
    let mut remote = clients.all().iter().filter(|it| it.node != pods[0].node);
    let client = remote.next().expect("two nodes");
    let mut connection = client.connection(web.address);
    connection.ask();
    let held = plugin.json(&wait("unrouted", "--timeout=0"), 1);
    let everywhere = Vec::from_iter(cluster.nodes.iter().map(|node| &node.name));
    assert_eq!(
        held["holding"],
        json!([{"message": "sends plugin-wait/web to it", "nodes": everywhere}])
    );

    clients.set_ready(&pods[0], false);
    plugin.says(&wait("unrouted", "--timeout=3m"), 0, "is unrouted on");
    clients.assert_reach(web.address, &[]);
    // The goal is met by now, and nodes that cannot say so still hold it up.
    plugin.says(
        &wait("unrouted", "--timeout=0 --admin-port=19248"),
        1,
        "nothing listens",
    );
    plugin.says(
        &wait("unrouted", "--timeout=0 --agent-namespace=default"),
        1,
        "no agent",
    );

    let waiting = plugin.start(&wait("drained", "--timeout=3m"));
    patiently("only the one connection to hold it up", || {
        let held = plugin.json(&wait("drained", "--timeout=0"), 1)["holding"].take();
        let is_once = items(&held).count() == 1
            && held[0]["nodes"] == json!([client.node])
            && held[0]["message"]
                .to_string()
                .contains("has 1 open connection");
        is_once.then_some(()).ok_or(held)
    });
    assert_eq!(connection.ask(), pods[0].name);
    drop(connection);
    assert_eq!(waiting.finish(0)["met"], true);
    plugin.says("wait pod/none --for=unrouted", 3, "not found");
}

pub fn ping_times_each_node_and_removes_what_it_made(cluster: &Cluster) {
    let space = cluster.namespace("plugin-ping");
    let plugin = Plugin::new(cluster, &space.name);
    let objects =
        || ["services", "endpointslices"].map(|kind| cluster.api.list_at(&space.path(kind)).len());
    let ping = plugin.start("ping --count=3 --interval=0 --patience=1m");
    for sequence in 1..=3 {
        let flip = ping.next("flip");
        assert_eq!(
            (&flip["sequence"], items(&flip["replies"]).count()),
            (&json!(sequence), cluster.nodes.len())
        );
        for reply in items(&flip["replies"]) {
            let [whole, doubt, agent] =
                ["seconds", "uncertaintySeconds", "agentSeconds"].map(|key| number(&reply[key]));
            assert!(
                0.0 < agent && agent < whole + doubt && whole < 60.0,
                "{reply}"
            );
        }
    }
    let summary = ping.finish(0);
    assert_eq!(summary["all"]["samples"], 3 * cluster.nodes.len());
    assert_eq!(objects(), [0, 0]);

    let endless = plugin.start("ping --count=0 --patience=1m");
    endless.next("flip");
    assert_eq!(objects(), [1, 1]);
    endless.signal(Signal::SIGINT);
    assert_eq!(endless.finish(0)["type"], "summary");
    assert_eq!(objects(), [0, 0]);

    plugin.says("ping -c1 -W1ms --agent-namespace=default", 1, "no agent");
    assert_eq!(plugin.exit_code_without_reader("ping --count=0"), Some(3));
    assert_eq!(objects(), [0, 0]);
}

pub fn the_charts_roles_are_enough_and_a_missing_one_is_named(cluster: &Cluster) {
    let space = cluster.namespace("plugin-roles");
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&App::new("web"));
    install_roles(cluster);
    let (agents, ours) = (Release::NAMESPACE, &space.name);
    let ping = "ping -c1 -W1m --as=ada";
    for (missing, binding, proof) in [
        (
            "list nodes across the cluster".to_owned(),
            "clusterrolebinding ada --clusterrole=sluice-plugin-read".to_owned(),
            "list nodes".to_owned(),
        ),
        (
            format!("get pods/portforward in the namespace {agents}"),
            format!("rolebinding ada --role=sluice-plugin-connect -n {agents}"),
            format!("get pods --subresource=portforward -n {agents}"),
        ),
        (
            format!("create services in the namespace {ours}"),
            format!("rolebinding ada --clusterrole=sluice-plugin-ping -n {ours}"),
            format!("create services -n {ours}"),
        ),
    ] {
        plugin.says(ping, 3, &format!("you need the permission to {missing}"));
        bind(cluster, "ada", &binding, &proof);
    }
    plugin.says(ping, 0, "0 lost");
    let pod = web.wait_for_ready(1).remove(0).name;
    plugin.says(
        &format!("wait pod/{pod} --for=routed --timeout=3m --as=ada"),
        0,
        "is routed",
    );
    assert_eq!(
        plugin.json("explain svc/web --as=ada", 0)["caveats"],
        json!([])
    );
    plugin.says("top svc/web --as=ada", 0, &pod);
    plugin.comes_to_say("explain --as=ada", 0, &["Nothing is wrong"]);
    let folder = tempfile::tempdir().expect("a folder");
    let file = folder.path().join("bundle.tar.gz");
    plugin.text(&format!("bundle --as=ada --file={}", file.display()), 0);
    let trace = plugin.start("trace svc/web --as=ada");
    trace.next("start");
    trace.signal(Signal::SIGINT);
    assert_eq!(trace.finish(0)["type"], "end");
}

pub fn kubectl_finds_the_plugin_and_completes_its_arguments(cluster: &Cluster) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a folder");
    std::os::unix::fs::symlink(runner::path(), folder.path().join("kubectl-sluice"))
        .expect("a link");
    let kubectl = |line: &str| {
        let mut kubectl = cluster.kubectl.command("kubectl");
        run(kubectl.env("PATH", folder.path()).args(line.split(' ')))
    };
    let save = "./kubectl-sluice completion > $0 && chmod +x $0";
    let mut shell = cluster.kubectl.command("sh");
    run(shell
        .current_dir(&folder)
        .args(["-c", save, "kubectl_complete-sluice"]));
    assert!(kubectl("sluice status --request-timeout=1m").contains("healthy"));
    let node = &cluster.nodes[0].name;
    for (line, expected) in [
        ("tr", "trace"),
        ("wait --for dr", "drained"),
        ("explain -n default svc/k", "svc/kubernetes"),
        (&format!("status --node {node}"), node),
    ] {
        assert_eq!(
            kubectl(&format!("__complete sluice {line}")),
            format!("{expected}\n:4\n")
        );
    }
}
