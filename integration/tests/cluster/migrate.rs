//! `kubectl sluice migrate`, under traffic. Each test begins and ends with Sluice on every node.

mod scene;

use std::slice;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::cluster::{Cluster, Node, Release, deploy_path, patiently, run};

use self::scene::Scene;

pub fn there_and_back_fails_no_request(cluster: &Cluster) {
    there_and_back(cluster, "nftables");
}

pub fn there_and_back_in_iptables_mode(cluster: &Cluster) {
    cluster.sluice().set_mode_of_kube_proxy("iptables");
    there_and_back(cluster, "iptables");
    cluster.sluice().set_mode_of_kube_proxy("nftables");
}

fn there_and_back(cluster: &Cluster, mode: &str) {
    let (sluice, nodes) = (cluster.sluice(), &cluster.nodes);
    Scene::under_traffic(cluster, &format!("migrate-{mode}"), |scene| {
        scene.migrate("--back --all", 0);
        scene.assert_served_by(nodes, "kube-proxy");
        let kube_proxy = cluster.api.get(Release::KUBE_PROXY)["spec"].take();
        assert_eq!(kube_proxy["updateStrategy"]["type"], "RollingUpdate");
        assert!(
            !kube_proxy.to_string().contains("service-proxy"),
            "{kube_proxy}"
        );
        let pods = sluice.kube_proxies();

        sluice.helm(&["uninstall", "sluice"]);
        scene.plugin.says("migrate --all", 3, "not installed");
        let preview = scene
            .plugin
            .json(&format!("migrate --dry-run --image {}", Release::IMAGE), 0);
        for node in nodes {
            let report = &preview["nodes"][&node.name];
            assert_eq!(report["settings"]["mode"], mode);
            // At least the API server, and the application's cluster IP and NodePort.
            assert!(report["compared"].as_u64() >= Some(3), "{report}");
        }
        let line = preview["helmInstall"].as_str().expect("a command");
        let mut shell = cluster.kubectl.command("sh");
        run(shell.current_dir(deploy_path("..")).args(["-c", line]));
        scene.plugin.says("migrate --all", 3, "nothing was changed");
        scene.assert_served_by(nodes, "kube-proxy");

        let (first, others) = nodes.split_at(1);
        scene.migrate(&format!("--node {}", first[0].name), 0);
        scene.assert_served_by(first, "sluice");
        scene.assert_served_by(others, "kube-proxy");
        let kept = sluice.kube_proxies();
        assert!(
            kept.iter().all(|pod| pods.contains(pod)),
            "restarted: {kept:?}"
        );

        assert_eq!(scene.migrate("--all", 0)["concluded"], true);
        scene.assert_served_by(nodes, "sluice");
        assert_new_nodes_get_sluice(cluster);
    });
}

/// A node without the label is what a new one would be.
fn assert_new_nodes_get_sluice(cluster: &Cluster) {
    let sluice = cluster.sluice();
    let agents = sluice.wait_for_rollout();
    sluice.assign(&cluster.nodes[0], None);
    sluice.helm(&[
        "upgrade",
        "sluice",
        &deploy_path("chart").to_string_lossy(),
        "--reset-then-reuse-values",
    ]);
    patiently("the policy to refuse a rollback", || {
        let mut kubectl = cluster.kubectl.command("kubectl");
        kubectl.args([
            "-n",
            Release::NAMESPACE,
            "rollout",
            "undo",
            "daemonset/sluice",
            "--dry-run=server",
        ]);
        let output = kubectl.output().expect("run kubectl");
        (!output.status.success()).then_some(()).ok_or(output)
    });
    let mut helm = cluster.kubectl.command("helm");
    let output = helm
        .args(["-n", Release::NAMESPACE, "rollback", "sluice", "1"])
        .output();
    let refusal = String::from_utf8(output.expect("run helm").stderr).expect("UTF-8");
    assert!(refusal.contains("without a proxy"), "{refusal}");
    assert_eq!(sluice.wait_for_rollout(), agents);
    assert_eq!(sluice.kube_proxies(), []);
}

pub fn a_run_goes_on_after_an_interruption_at_each_step(cluster: &Cluster) {
    let node = &cluster.nodes[..1];
    Scene::under_traffic(cluster, "migrate-interrupted", |scene| {
        for (step, signal) in [
            ("checked", Signal::SIGKILL),
            ("started", Signal::SIGKILL),
            ("stopped", Signal::SIGKILL),
            ("checked", Signal::SIGINT),
        ] {
            for (flag, proxy) in [("--back", "kube-proxy"), ("", "sluice")] {
                let flags = format!("{flag} --node {}", node[0].name);
                let running = scene.plugin.start(&format!("migrate --yes {flags}"));
                while running.next("step")["step"] != step {}
                running.signal(signal);
                if signal == Signal::SIGINT {
                    assert_eq!(running.finish(130)["type"], "summary");
                    scene.assert_nothing_is_left();
                } else {
                    drop(running);
                }
                let summary = scene.migrate(&flags, 0);
                assert_eq!(summary["nodes"][&node[0].name]["outcome"], "moved");
                scene.assert_served_by(node, proxy);
            }
        }
    });
}

pub fn a_later_run_takes_over_from_an_earlier_one(cluster: &Cluster) {
    let node = &cluster.nodes[..1];
    Scene::under_traffic(cluster, "migrate-twice", |scene| {
        let flags = format!("--node {}", node[0].name);
        let earlier = scene.plugin.start(&format!("migrate --yes --back {flags}"));
        while earlier.next("step")["step"] != "started" {}
        earlier.signal(Signal::SIGSTOP);
        scene.migrate(&flags, 0);
        earlier.signal(Signal::SIGCONT);
        let summary = earlier.finish(1);
        assert_eq!(summary["nodes"][&node[0].name]["outcome"], "takenOver");
        scene.assert_served_by(node, "sluice");
    });
}

pub fn going_back_without_checks_leaves_the_clean_up_to_a_later_run(cluster: &Cluster) {
    let node = &cluster.nodes[..1];
    Scene::under_traffic(cluster, "migrate-unchecked", |scene| {
        let flags = format!("--back --node {}", node[0].name);
        let summary = scene.migrate(&format!("{flags} --image localhost/sluice:absent"), 1);
        assert_eq!(summary["nodes"][&node[0].name]["outcome"], "notCleanedUp");
        assert!(cluster.sluice().has_rules(&node[0], "kube-proxy"));
        scene.migrate(&flags, 0);
        scene.assert_served_by(node, "kube-proxy");
        scene.migrate("--all", 0);
    });
}

pub fn an_image_that_cannot_be_pulled_changes_nothing(cluster: &Cluster) {
    let (sluice, nodes) = (cluster.sluice(), &cluster.nodes);
    Scene::under_traffic(cluster, "migrate-no-image", |scene| {
        scene.migrate("--back --all", 0);
        sluice.install(&["image.tag=absent"]);
        let before = cluster.api.get(Release::KUBE_PROXY);
        scene
            .plugin
            .says("migrate --all --yes --force", 1, "ErrImagePull");
        assert_eq!(cluster.api.get(Release::KUBE_PROXY), before);

        // With another image for its own pods, it gets as far as the agent's.
        let summary = scene.migrate(&format!("--all --image {}", Release::IMAGE), 1);
        assert_put_back(&summary, nodes, "Sluice does not start");
        scene.assert_served_by(nodes, "kube-proxy");
        sluice.install(&[]);
        scene.migrate("--all", 0);
    });
}

pub fn a_path_that_breaks_puts_the_node_back(cluster: &Cluster) {
    let nodes = &cluster.nodes;
    // It passes outside clients only with the mark that kube-proxy sets. No preflight can tell.
    let firewall = format!(
        "table ip guard {{ chain forward {{ type filter hook forward priority 0; \
         ct state new ct original ip daddr {} meta mark & 0x4000 == 0 drop; }}; }}",
        nodes[0].ip
    );
    Scene::under_traffic(cluster, "migrate-firewall", |scene| {
        scene.migrate("--back --all", 0);
        cluster.sluice().install(&["config.mode=nftables"]);
        scene.stop_traffic_to_node_port();
        cluster.nft(&nodes[0], &firewall);
        let summary = scene.migrate("--all", 1);
        assert_put_back(&summary, nodes, "from another node to the NodePort");
        scene.assert_served_by(nodes, "kube-proxy");
        cluster.nft(&nodes[0], "delete table ip guard");
        scene.migrate("--all", 0);
    });
}

/// The first node has been put back, and no other has moved.
#[track_caller]
fn assert_put_back(summary: &Value, nodes: &[Node], words: &str) {
    let first = &summary["nodes"][&nodes[0].name];
    assert_eq!(first["outcome"], "putBack", "{summary}");
    assert!(first["reason"].to_string().contains(words), "{summary}");
    for node in &nodes[1..] {
        assert_eq!(summary["nodes"][&node.name]["outcome"], "waiting");
    }
}

pub fn a_loss_stops_the_run_and_is_named(cluster: &Cluster) {
    let (sluice, node) = (cluster.sluice(), &cluster.nodes[0]);
    Scene::under_traffic(cluster, "migrate-loss", |scene| {
        scene.migrate(&format!("--back --node {}", node.name), 0);
        let frontend = scene.node_port(node).to_string();
        // The other nodes' agents refuse these settings, and go on as they are.
        sluice.install(&["config.nodePortAddresses={192.0.2.0/24}"]);
        for flags in ["--dry-run", "--yes"] {
            let text = scene
                .plugin
                .text(&format!("migrate --node {} {flags}", node.name), 1);
            for words in [&frontend, "migrate-loss/web", "traffic would be lost"] {
                assert!(text.contains(words), "no {words:?} in:\n{text}");
            }
        }
        scene.assert_served_by(slice::from_ref(node), "kube-proxy");
        sluice.install(&[]);

        let mode =
            |mode| json!({"metadata": {"labels": {"addonmanager.kubernetes.io/mode": mode}}});
        cluster
            .api
            .patch(Release::KUBE_PROXY, &mode(Some("Reconcile")));
        scene
            .plugin
            .says("migrate --all --yes", 3, "would undo any change");
        cluster.api.patch(Release::KUBE_PROXY, &mode(None));
        scene.migrate("--all", 0);
    });
}

pub fn going_back_needs_no_working_agent_and_no_running_kube_proxy(cluster: &Cluster) {
    let (sluice, nodes) = (cluster.sluice(), &cluster.nodes);
    Scene::with_frozen_rules(cluster, "migrate-crashing", |scene| {
        let nowhere = json!({"nodeSelector": {"on-no-node": "true"}});
        cluster.api.patch(
            Release::KUBE_PROXY,
            &json!({"spec": {"template": {"spec": nowhere}}}),
        );
        let working = sluice.agents();
        // An image without the agent, on all nodes at once, and no selector.
        let broken = "image.repository=localhost/test-app,image.tag=suite,handOverSeconds=0";
        sluice.install(&[broken, "rollout.maxUnavailable=100%", "nodeSelector=null"]);
        for agent in working {
            patiently("the agent to be told to stop", || {
                let mut agents = sluice.agents().into_iter();
                agents
                    .find(|it| it.name == agent.name && it.terminating)
                    .ok_or("not yet")
            });
            sluice.interrupt(&agent);
        }
        patiently("every agent to be broken", || {
            let agents = sluice.agents();
            let are_broken = agents.iter().all(|pod| pod.image != Release::IMAGE);
            (are_broken && agents.len() == nodes.len())
                .then_some(())
                .ok_or(agents)
        });
        scene.migrate("--back --all", 0);
        scene.assert_served_by(nodes, "kube-proxy");
        sluice.install(&[]);
        scene.migrate("--all", 0);
    });
}
