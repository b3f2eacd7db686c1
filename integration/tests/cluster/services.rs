//! Services whose slices the real controller writes, from what real kubelets report.

use std::net::SocketAddr;
use std::slice;

use serde_json::{Value, json};
use sluice_integration::cluster::orders::Order;
use sluice_integration::cluster::{
    App, Cluster, ENDPOINTS_PER_SLICE, Pod, Release, deploy_path, patiently,
};
use sluice_integration::plan;

pub fn an_unready_pod_gets_no_connections_until_it_recovers(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("readiness"), &cluster.clients);
    let web = space.deploy(&App::new("web").replicas(4));
    let pods = web.wait_for_ready(4);
    clients.wait_to_reach(web.address, &pods);

    let (failing, others) = pods.split_first().expect("pods");
    clients.set_ready(failing, false);
    let unready = json!({"ready": false, "serving": false, "terminating": false});
    web.wait_for_conditions(failing, &unready);
    clients.wait_to_reach(web.address, others);
    clients.assert_reach(failing.address(), slice::from_ref(failing));

    clients.set_ready(failing, true);
    clients.wait_to_reach(web.address, &pods);
}

pub fn routing_follows_scaling_over_slices_and_a_new_selector(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("scaling"), &cluster.clients);
    let [web, other] = ["web", "other"].map(|name| space.deploy(&App::new(name)));
    clients.wait_to_reach(web.address, &web.wait_for_ready(1));

    let many = 2 * ENDPOINTS_PER_SLICE + 1;
    web.scale(many);
    clients.wait_to_reach(web.address, &web.wait_for_ready(many));
    assert!(web.slices().len() >= 3, "{:?}", web.slices());

    web.scale(2);
    clients.wait_to_reach(web.address, &web.wait_for_ready(2));

    web.patch("services", &json!({"spec": {"selector": {"app": "other"}}}));
    clients.wait_to_reach(web.address, &other.wait_for_ready(1));
}

pub fn terminating_pods_keep_connections_and_are_the_last_resort(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("termination"), &cluster.clients);
    // Bare pods, which nothing replaces, with a sleep that outlasts the test.
    let app = App::new("web").replicas(0).pre_stop_sleep(900);
    let web = space.deploy(&app);
    for name in ["one", "two", "three"] {
        space.add_pod(name, &app);
    }
    let pods = web.wait_for_ready(3);
    clients.wait_to_reach(web.address, &pods);

    let mut connection = clients.all()[0].connection(web.address);
    let held = connection.ask();
    let (first, others): (Vec<_>, Vec<_>) = pods.iter().cloned().partition(|p| p.name == held);
    let draining = json!({"ready": false, "serving": true, "terminating": true});
    space.delete_pod(&first[0]);
    web.wait_for_conditions(&first[0], &draining);
    clients.wait_to_reach(web.address, &others);
    assert_eq!(connection.ask(), held);

    let mut traffic = clients.traffic(web.address);
    for pod in &others {
        space.delete_pod(pod);
        web.wait_for_conditions(pod, &draining);
    }
    clients.wait_to_reach(web.address, &pods);
    traffic.assert_no_failures();
    assert_eq!(connection.ask(), held);
    drop(traffic);

    pods.iter().for_each(|pod| space.force_out(pod));
    clients.wait_to_reach(web.address, &[]);
}

pub fn a_load_balancer_refuses_until_pods_turn_ready(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("balancer"), &cluster.clients);
    let app = App::new("web").replicas(0).unready();
    let web = space.deploy(&app.service_type("LoadBalancer"));
    // The cloud's part.
    let public = SocketAddr::from((plan::PUBLIC.nth(1).v4, web.address.port()));
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": public.ip()}]}}});
    let path = space.path("services/web/status");
    cluster.api.patch(&path, &status);

    let node_port = web.node_port.expect("a NodePort");
    let mut frontends = vec![web.address, public];
    frontends.extend(
        cluster
            .nodes
            .iter()
            .map(|n| SocketAddr::new(n.ip, node_port)),
    );
    let wait_to_reach = |pods: &[Pod]| {
        for &frontend in &frontends {
            // In iptables mode, a node's own connection goes on to the load balancer.
            match frontend == public && pods.is_empty() {
                true => clients.wait_to_refuse_pods(frontend),
                false => clients.wait_to_reach(frontend, pods),
            }
        }
    };
    wait_to_reach(&[]);

    web.scale(3);
    let pods = web.wait_for_pods(3, |pod| pod.running && pod.ip.is_some());
    let unready = json!({"ready": false, "serving": false, "terminating": false});
    for pod in &pods {
        web.wait_for_conditions(pod, &unready);
    }
    wait_to_reach(&[]);
    for (index, pod) in pods.iter().enumerate() {
        clients.set_ready(pod, true);
        wait_to_reach(&pods[..=index]);
    }
}

pub fn a_rolling_update_fails_no_request(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("rolling"), &cluster.clients);
    let web = space.deploy(&App::new("web").replicas(3).pre_stop_sleep(10));
    let old = web.wait_for_ready(3);
    clients.wait_to_reach(web.address, &old);

    let mut traffic = clients.traffic(web.address);
    let template = json!({"metadata": {"annotations": {"version": "2"}}});
    web.patch("deployments", &json!({"spec": {"template": template}}));
    let is_new = |pod: &Pod| old.iter().all(|old| old.name != pod.name);
    let new = web.wait_for_pods(3, |pod| pod.ready && is_new(pod));
    clients.wait_to_reach(web.address, &new);
    traffic.assert_no_failures();
}

pub fn pods_reach_the_api_server_through_its_service(cluster: &Cluster) {
    for client in cluster.clients.all() {
        let tally = client.order(&Order::Api("/api".to_owned()));
        let answer = tally.answered.keys().next();
        let answer = answer.unwrap_or_else(|| panic!("from {}: {tally:?}", client.name));
        let answer: Value = serde_json::from_str(answer).expect("JSON");
        assert_eq!(answer["kind"], "APIVersions");
    }
}

pub fn both_latency_metrics_move(cluster: &Cluster) {
    let (space, sluice) = (cluster.namespace("latency"), cluster.sluice());
    let counts = |agent: &Pod| {
        let metrics = sluice.metrics(agent);
        [
            "sluice_apply_latency_seconds_count",
            "kubeproxy_network_programming_duration_seconds_count",
        ]
        .map(|name| metrics.sum(name))
    };
    let agents = sluice.agents();
    assert_eq!(agents.len(), cluster.nodes.len());
    let before: Vec<_> = agents.iter().map(counts).collect();

    let web = space.deploy(&App::new("web"));
    let pods = web.wait_for_ready(1);
    cluster.clients.wait_to_reach(web.address, &pods);
    for (agent, before) in agents.iter().zip(before) {
        patiently(&format!("both counts to pass {before:?}"), || {
            let now = counts(agent);
            let moved = now[0] > before[0] && now[1] > before[1];
            moved.then_some(()).ok_or(now)
        });
    }
}

/// The installed agents find the API server through DNS. This one has only `/etc/hosts`.
pub fn the_preflight_passes_with_the_charts_role_and_a_hosts_file(cluster: &Cluster) {
    let api = &cluster.api;
    let slice = api.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes");
    let (ip, port) = (
        &slice["endpoints"][0]["addresses"][0],
        &slice["ports"][0]["port"],
    );
    let node = &cluster.nodes[0].name;
    let container = json!({
        "name": "check",
        "image": Release::IMAGE,
        "args": ["--check", "--hostname-override", node, format!("--master=kubernetes:{port}")],
        "securityContext": {"capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]}},
    });
    let spec = json!({
        "nodeName": node,
        "hostNetwork": true,
        "hostAliases": [{"ip": ip, "hostnames": ["kubernetes"]}],
        "dnsPolicy": "Default",
        "serviceAccountName": "sluice",
        "restartPolicy": "Never",
        "containers": [container],
    });
    let pods = format!("/api/v1/namespaces/{}/pods", Release::NAMESPACE);
    api.create_at(&pods, &json!({"metadata": {"name": "check"}, "spec": spec}));
    let phase = patiently("the check to end", || {
        match api.get(&format!("{pods}/check"))["status"]["phase"].take() {
            phase if phase == "Succeeded" || phase == "Failed" => Ok(phase),
            phase => Err(phase),
        }
    });
    let log = cluster
        .kubectl
        .run(&["logs", "-n", Release::NAMESPACE, "check"]);
    assert!(phase == "Succeeded" && !log.contains("may not"), "{log}");
    api.delete(&format!("{pods}/check"));
}

pub fn the_api_server_accepts_the_plain_manifests(cluster: &Cluster) {
    let folder = format!("--kustomize={}", deploy_path("manifests").display());
    let apply = ["apply", &folder, "--dry-run=server", "--validate=strict"];
    let applied = cluster.kubectl.run(&apply);
    assert!(applied.contains("daemonset.apps/sluice"), "{applied}");
}
