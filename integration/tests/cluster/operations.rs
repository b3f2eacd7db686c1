//! What operators do to a cluster, and what befalls it, under traffic.

use std::slice;

use sluice_integration::cluster::{App, Cluster, Node, Pod, Release, Workload, patiently};

use crate::plugin::Plugin;

pub fn endpoints_outlast_the_slice_controller(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("no-controller"), &cluster.clients);
    let app = App::new("web").replicas(2);
    let web = space.deploy(&app);
    let old = web.wait_for_ready(2);
    clients.wait_to_reach(web.address, &old);

    let mut traffic = clients.traffic(web.address);
    let ready = cluster.without_controllers(|| {
        let slices = web.slices();
        space.add_pod("late", &app);
        clients.set_ready(&old[0], false);
        let mut pods = web.wait_for_pods(3, |pod| pod.ready != (pod.name == old[0].name));
        assert_eq!(web.slices(), slices);
        clients.assert_reach(web.address, &old);
        pods.retain(|pod| pod.ready);
        pods
    });
    clients.wait_to_reach(web.address, &ready);
    traffic.assert_no_failures();
}

pub fn an_upgrade_and_its_rollback_fail_no_request(cluster: &Cluster) {
    let sluice = cluster.sluice();
    under_traffic(cluster, "upgrade", |web| {
        sluice.install(&["image.tag=second"]);
        for agent in sluice.wait_for_rollout() {
            assert_eq!(
                (&*agent.image, agent.restarts),
                ("localhost/sluice:second", 0)
            );
        }
        assert_changes_arrive(cluster, web);

        sluice.helm(&["rollback", "sluice"]);
        for agent in sluice.wait_for_rollout() {
            assert_eq!((&*agent.image, agent.restarts), (Release::IMAGE, 0));
        }
    });
}

pub fn a_broken_upgrade_stalls_and_fails_no_request(cluster: &Cluster) {
    let sluice = cluster.sluice();
    let closed_port = format!(
        "apiServer={}",
        cluster.api_server().replace(":6443", ":6444")
    );
    // The second runs, beside an agent that would pass any probe of the node's ports.
    let faults = [
        (
            "image.repository=localhost/test-app,image.tag=suite",
            "BackOff",
            1,
        ),
        // The first probes could fail just for being early.
        (&*closed_port, "Unhealthy", 3),
    ];
    under_traffic(cluster, "broken", |web| {
        let working = sluice.agents();
        for (values, reason, times) in faults {
            sluice.install(&[values]);
            let broken = patiently("a new agent", || {
                let mut agents = sluice.agents().into_iter();
                agents.find(|agent| !working.contains(agent)).ok_or("none")
            });
            wait_for_event(cluster, &broken, reason, times);
            let (ready, unready): (Vec<_>, Vec<_>) =
                sluice.agents().into_iter().partition(|agent| agent.ready);
            assert_eq!((&ready, unready.len()), (&working, 1), "with {values}");
            assert_changes_arrive(cluster, web);

            sluice.helm(&["rollback", "sluice"]);
            assert_eq!(sluice.wait_for_rollout(), working);
        }
    });
}

pub fn an_upgrade_that_would_close_the_node_ports_stalls_and_says_so(cluster: &Cluster) {
    let (sluice, plugin) = (cluster.sluice(), Plugin::new(cluster, "default"));
    under_traffic(cluster, "closing", |web| {
        let working = sluice.agents();
        sluice.install(&["config.nodePortAddresses={192.0.2.0/24}"]);
        let port = format!(":{}/tcp", web.at_node_port(&cluster.nodes[0]).port());
        let words = ["standing by", "would remove", &port, "will not take over"];
        plugin.comes_to_say("status", 0, &words);
        let ready = sluice.agents().into_iter().filter(|agent| agent.ready);
        assert_eq!(Vec::from_iter(ready), working);
        sluice.helm(&["rollback", "sluice"]);
        assert_eq!(sluice.wait_for_rollout(), working);
    });
}

pub fn an_upgrade_without_a_surge_fails_no_request(cluster: &Cluster) {
    let sluice = cluster.sluice();
    under_traffic(cluster, "no-surge", |_| {
        sluice.install(&["handOverSeconds=0"]);
        sluice.wait_for_rollout();
        sluice.install(&["handOverSeconds=0,rollout.maxUnavailable=1,image.tag=second"]);
        patiently("the new image on every node", || {
            let mut agents = sluice.agents();
            agents.retain(|agent| agent.running || !agent.terminating);
            assert!(agents.len() <= cluster.nodes.len(), "{agents:?}");
            let new = agents
                .iter()
                .filter(|it| it.ready && it.image != Release::IMAGE);
            (new.count() == cluster.nodes.len())
                .then_some(())
                .ok_or(agents)
        });
        sluice.install(&[]);
        sluice.wait_for_rollout();
    });
}

pub fn a_canary_goes_back_to_kube_proxy_and_returns(cluster: &Cluster) {
    let sluice = cluster.sluice();
    let (canary, others) = cluster.nodes.split_last().expect("nodes");
    under_traffic(cluster, "canary", |web| {
        sluice.assign(canary, None);
        wait_for_count("agents", others.len(), || sluice.agents());
        assert_served_by(cluster, slice::from_ref(canary), "kube-proxy");
        assert_served_by(cluster, others, "sluice");
        assert_changes_arrive(cluster, web);

        sluice.assign(canary, Some("sluice"));
        sluice.wait_for_rollout();
        patiently("the agent to remove kube-proxy's table", || {
            let is_gone = !sluice.has_rules(canary, "kube-proxy");
            is_gone.then_some(()).ok_or("it there")
        });
        assert_served_by(cluster, slice::from_ref(canary), "sluice");
    });
}

pub fn uninstalling_hands_every_node_to_kube_proxy(cluster: &Cluster) {
    let (sluice, nodes) = (cluster.sluice(), &cluster.nodes);
    under_traffic(cluster, "uninstall", |web| {
        sluice.kube_proxy_everywhere(true);
        patiently("kube-proxy's tables", || {
            let mut without = nodes.iter().filter(|n| !sluice.has_rules(n, "kube-proxy"));
            without.next().map_or(Ok(()), Err)
        });
        sluice.helm(&["uninstall", "sluice"]);
        wait_for_count("agents", 0, || sluice.agents());
        assert_served_by(cluster, nodes, "kube-proxy");
        assert_changes_arrive(cluster, web);

        sluice.install(&[]);
        sluice.wait_for_rollout();
        sluice.kube_proxy_everywhere(false);
        displace_kube_proxy(cluster, nodes);
    });
}

pub fn the_script_removes_rules_that_nobody_took_over(cluster: &Cluster) {
    let (sluice, nodes) = (cluster.sluice(), &cluster.nodes[..1]);
    let refused = sluice.clean_up("sluice", nodes);
    let reason = String::from_utf8_lossy(&refused.stderr);
    assert!(
        !refused.status.success() && reason.contains("an agent is running"),
        "{refused:?}"
    );

    sluice.assign(&nodes[0], Some("none"));
    let leaving = patiently("the agent to be told to stop", || {
        let mut agents = sluice.agents().into_iter();
        agents.find(|agent| agent.terminating).ok_or("none")
    });
    sluice.interrupt(&leaving);
    wait_for_count("agents", cluster.nodes.len() - 1, || sluice.agents());
    assert!(sluice.has_rules(&nodes[0], "sluice"));

    let cleaned = sluice.clean_up("sluice", nodes);
    assert!(cleaned.status.success(), "{cleaned:?}");
    assert!(!sluice.has_rules(&nodes[0], "sluice"));

    sluice.assign(&nodes[0], Some("sluice"));
    sluice.wait_for_rollout();
}

/// No new connection may fail during `work`, an open one must last, and changes must arrive after it.
pub fn under_traffic(cluster: &Cluster, name: &str, work: impl FnOnce(&Workload)) {
    let (space, clients) = (cluster.namespace(name), &cluster.clients);
    let web = space.deploy(&App::new("web").replicas(2).service_type("NodePort"));
    clients.wait_to_reach(web.address, &web.wait_for_ready(2));
    let last = clients.all().iter().rfind(|client| !client.host_network);
    let mut connection = last.expect("a client").connection(web.address);
    let (held, mut traffic) = (connection.ask(), clients.traffic(web.address));
    work(&web);
    assert_changes_arrive(cluster, &web);
    traffic.assert_no_failures();
    assert_eq!(connection.ask(), held);
}

/// Frozen rules fail no request either, so this shows that every node has a live proxy.
fn assert_changes_arrive(cluster: &Cluster, web: &Workload) {
    let (pods, clients) = (web.wait_for_ready(2), &cluster.clients);
    clients.set_ready(&pods[0], false);
    clients.wait_to_reach(web.address, &pods[1..]);
    clients.set_ready(&pods[0], true);
    clients.wait_to_reach(web.address, &pods);
}

fn displace_kube_proxy(cluster: &Cluster, nodes: &[Node]) {
    let sluice = cluster.sluice();
    sluice.wait_for_rollout();
    wait_for_count("pods of kube-proxy", 0, || sluice.kube_proxies());
    let cleaned = sluice.clean_up("kube-proxy", nodes);
    assert!(cleaned.status.success(), "{cleaned:?}");
    assert_served_by(cluster, nodes, "sluice");
}

#[track_caller]
fn assert_served_by(cluster: &Cluster, nodes: &[Node], proxy: &str) {
    for node in nodes {
        let has_rules = |name: &&str| cluster.sluice().has_rules(node, name);
        let tables: Vec<_> = ["sluice", "kube-proxy"]
            .into_iter()
            .filter(has_rules)
            .collect();
        assert_eq!(tables, [proxy], "the tables on {}", node.name);
    }
}

#[track_caller]
fn wait_for_count(what: &str, count: usize, list: impl Fn() -> Vec<Pod>) {
    patiently(&format!("{count} {what}"), || match list() {
        pods if pods.len() == count => Ok(()),
        pods => Err(pods),
    });
}

fn wait_for_event(cluster: &Cluster, pod: &Pod, reason: &str, times: u64) {
    let selector = format!("involvedObject.name={},reason={reason}", pod.name);
    let path = format!(
        "/api/v1/namespaces/{}/events?fieldSelector={selector}",
        Release::NAMESPACE
    );
    patiently(&format!("the event {reason} for {}", pod.name), || {
        let events = cluster.api.list_at(&path);
        let count: u64 = events.iter().filter_map(|e| e["count"].as_u64()).sum();
        (count >= times).then_some(()).ok_or(events)
    });
}
