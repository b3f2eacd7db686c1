//! `explain`, with real controllers behind the slices.

use serde_json::json;
use sluice_integration::cluster::{App, Cluster, Namespace};
use sluice_integration::json::{items, text};

use super::runner::Plugin;

pub fn explain_says_who_gets_traffic_and_why(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("plugin-explain"), &cluster.clients);
    let plugin = Plugin::new(cluster, &space.name);
    let mut app = App::new("web")
        .replicas(2)
        .unready()
        .container(json!({"name": "linkerd-proxy"}));
    app.service["spec"]["externalIPs"] = json!(["203.0.113.77"]);
    let web = space.deploy(&app);
    let pods = web.wait_for_pods(2, |pod| pod.running);
    let (good, bad) = (&pods[0], &pods[1]);
    plugin.comes_to_say(
        "explain svc/web",
        1,
        &[
            "a probe of the container linkerd-proxy fails in",
            &good.name,
        ],
    );

    clients.set_ready(good, true);
    clients.wait_to_reach(web.address, &pods[..1]);
    plugin.comes_to_say(
        "explain svc/web",
        0,
        &["yes\n", "no (not ready)", "the Linkerd sidecar is in"],
    );
    let report = plugin.json("explain svc/web", 0);
    let nodes = Vec::from_iter(cluster.nodes.iter().map(|node| &node.name));
    for (pod, ready, state, reason) in [
        (good, true, "sent", "Ready"),
        (bad, false, "withheld", "NotReady"),
    ] {
        let endpoint = items(&report["endpoints"])
            .find(|e| e["pod"]["name"] == pod.name)
            .expect("each pod");
        assert_eq!(endpoint["address"], pod.address().to_string());
        assert_eq!(
            endpoint["conditions"],
            json!({"ready": ready, "serving": ready, "terminating": false})
        );
        assert_eq!(
            endpoint["traffic"],
            json!([{"state": state, "pool": "Cluster", "reason": reason, "nodes": nodes}])
        );
    }
    assert_eq!(report["frontends"][0]["address"], web.address.to_string());

    web.patch(
        "services",
        &json!({"spec": {"internalTrafficPolicy": "Local"}}),
    );
    let other = nodes
        .iter()
        .find(|&&node| *node != good.node)
        .expect("two nodes");
    let local = [
        "nothing (Local policy)",
        "Local: no (Local policy)",
        "agree on 1 of 1 node",
    ];
    plugin.comes_to_say(&format!("explain svc/web --node {other}"), 0, &local);

    let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
    let ingress = json!({"metadata": {"name": "door"}, "spec": {"defaultBackend": backend}});
    cluster.api.create_at(
        &format!(
            "/apis/networking.k8s.io/v1/namespaces/{}/ingresses",
            space.name
        ),
        &ingress,
    );
    plugin.says(
        "explain svc/web",
        0,
        "the Ingress door names the Service web",
    );
    plugin.says("explain svc/web --admin-port=19248", 1, "agree on 0 of");
    assert_causes_are_named(&space, &plugin);
    assert_shares_are_shown(&space, &plugin);
}

/// A Service that hashes, with slices that are written by hand.
fn assert_shares_are_shown(space: &Namespace, plugin: &Plugin) {
    let (api, ports) = (space.api, json!([{"name": "sql", "port": 5432}]));
    let metadata = json!({"name": "db", "annotations": {"sluice/balance": "hash-client"}});
    let service = json!({"metadata": metadata, "spec": {"ports": ports}});
    api.create_at(&space.path("services"), &service);
    for (host, weight) in [(1, "300"), (2, "100"), (3, "0")] {
        let slice = json!({
            "metadata": {
                "name": format!("db-{host}"),
                "labels": {"kubernetes.io/service-name": "db"},
                "annotations": {"sluice/weight": weight},
            },
            "addressType": "IPv4",
            "ports": ports,
            "endpoints": [{"addresses": [format!("192.0.2.{host}")]}],
        });
        api.create_at(&space.path("endpointslices"), &slice);
    }
    let words = [
        "hashed by the client's address",
        "75.0 % (weight 300, 768 of 1024 buckets)",
        "25.0 % (weight 100, 256 of 1024 buckets)",
        "no (weight 0)",
    ];
    plugin.comes_to_say("explain svc/db", 0, &words);
}

/// More Services for the pods of `web`, each with a mistake.
fn assert_causes_are_named(space: &Namespace, plugin: &Plugin) {
    let ports = |target| json!([{"port": 80, "targetPort": target}]);
    for (name, mut spec, code, words) in [
        (
            "typo",
            json!({"selector": {"app": "wbe"}}),
            1,
            "the selector app=wbe matches no",
        ),
        (
            "named",
            json!({"ports": ports(json!("http"))}),
            1,
            "the target port is \"http\"/TCP",
        ),
        ("manual", json!({"selector": {}}), 1, "has no selector"),
        (
            "younger",
            json!({"externalIPs": ["203.0.113.77"]}),
            1,
            "lost conflict: the Service plugin-explain/web",
        ),
        (
            "headless",
            json!({"clusterIP": "None"}),
            3,
            "it is headless",
        ),
    ] {
        for (key, usual) in [
            ("selector", json!({"app": "web"})),
            ("ports", ports(json!(8080))),
        ] {
            spec.as_object_mut()
                .expect("a map")
                .entry(key)
                .or_insert(usual);
        }
        space.api.create_at(
            &space.path("services"),
            &json!({"metadata": {"name": name}, "spec": spec}),
        );
        plugin.comes_to_say(&format!("explain svc/{name}"), code, &[words]);
    }
    plugin.says("explain svc/none", 3, "not found");
}

pub fn explain_goes_from_an_address_a_pod_or_a_namespace(cluster: &Cluster) {
    let space = cluster.namespace("plugin-survey");
    let plugin = Plugin::new(cluster, &space.name);
    plugin.says(
        "explain",
        3,
        "routes no Service in the namespace plugin-survey",
    );
    let web = space.deploy(&App::new("web").service_type("NodePort"));
    let pod = web.wait_for_ready(1).remove(0);
    plugin.comes_to_say("explain", 0, &["Nothing is wrong with 1 Service in"]);

    let ip = web.address.ip();
    for (subject, code, role) in [
        (ip.to_string(), 0, "the cluster IP of"),
        (web.address.to_string(), 0, "the cluster IP of"),
        (format!("{ip}:81"), 1, "has no port 81"),
        (
            web.at_node_port(&cluster.nodes[0]).to_string(),
            0,
            "a NodePort of",
        ),
        (pod.address().to_string(), 0, "an endpoint of"),
        (format!("pod/{}", pod.name), 0, "an endpoint of"),
    ] {
        let words = [role, "Service plugin-survey/web\n", &pod.name];
        plugin.comes_to_say(&format!("explain {subject}"), code, &words);
    }
    plugin.says("explain 203.0.113.250", 3, "is no frontend or endpoint");

    space.deploy(&App::new("empty").replicas(0));
    let words = [
        "plugin-survey/empty\n  no endpoint for 80/TCP: the selector",
        "1 of 2 Services",
    ];
    plugin.comes_to_say("explain ns/plugin-survey", 1, &words);
    let everywhere = plugin.json("explain -A", 1);
    let names = items(&everywhere["services"]).map(|it| text(&it["service"]));
    let ours = names.filter(|name| name.starts_with("plugin-survey/"));
    assert_eq!(Vec::from_iter(ours), ["plugin-survey/empty"]);
}

pub fn explain_and_wait_see_slices_that_lag(cluster: &Cluster) {
    let (space, clients) = (cluster.namespace("plugin-lag"), &cluster.clients);
    let plugin = Plugin::new(cluster, &space.name);
    let web = space.deploy(&App::new("web").unready());
    let pod = web.wait_for_pods(1, |pod| pod.running).remove(0);
    web.wait_for_conditions(
        &pod,
        &json!({"ready": false, "serving": false, "terminating": false}),
    );
    let wait = |goal| format!("wait pod/{} --for={goal}", pod.name);
    cluster.without_controllers(|| {
        clients.set_ready(&pod, true);
        web.wait_for_ready(1);
        let report = plugin.json("explain svc/web", 1);
        assert_eq!(report["causes"][0]["kind"], "sliceLags");
        assert_eq!(report["laggingPods"], json!([pod.name]));
        // No node sends to it, but all are about to.
        plugin.says(
            &(wait("unrouted") + " --timeout=0"),
            1,
            "the pod is ready, and",
        );
    });
    plugin.says(&(wait("routed") + " --timeout=3m"), 0, "is routed");
}
