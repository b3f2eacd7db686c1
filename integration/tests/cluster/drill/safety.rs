//! A drill asks first, stops in time, and puts things back.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::cluster::{App, Cluster, Workload, patiently};
use sluice_integration::json::{field, items};
use sluice_integration::plan::TARGET_PORT;

use super::ground::{Ground, causes, sample};

/// Its first two pods are made ready, and no later one turns so: a rollout gets stuck halfway.
fn deploy_stuck<'a>(cluster: &Cluster, ground: &'a Ground) -> Workload<'a> {
    let mut app = App::new("web").replicas(2).unready().pre_stop_sleep(5);
    app.deployment["spec"]["strategy"] =
        json!({"rollingUpdate": {"maxSurge": "50%", "maxUnavailable": 0}});
    let web = ground.space.deploy(&app);
    for pod in web.wait_for_pods(2, |pod| pod.running) {
        cluster.clients.set_ready(&pod, true);
    }
    ground.wait_for_rollout("web");
    web
}

fn wait_for_the_roll(ground: &Ground, before: &Value) -> Value {
    patiently("the drill to roll", || {
        let now = ground.deployment("web")["spec"].clone();
        (now != *before).then_some(now).ok_or("it has not")
    })
}

pub fn ctrl_c_and_a_crash_leave_the_deployment_as_it_was(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-stop");
    deploy_stuck(cluster, &ground);
    let before = ground.deployment("web")["spec"].clone();

    // The API server stands in for an ingress with TLS. Getting as far as the roll takes answers.
    let authority = cluster
        .api
        .get(&ground.space.path("configmaps/kube-root-ca.crt"));
    let (file, pem) = (
        ground.receipt.with_extension("pem"),
        authority["data"]["ca.crt"].as_str(),
    );
    fs::write(
        &file,
        format!(
            "\u{feff}{}",
            pem.expect("a certificate").replace('\n', "\r\n")
        ),
    )
    .expect("room");
    let api = cluster
        .api
        .get("/api/v1/namespaces/default/services/kubernetes");
    let url = format!(
        "https://{}/version",
        api["spec"]["clusterIP"].as_str().expect("an address")
    );
    let drill = ground.start(&format!(
        "deploy/web --url={url} --cacert={} -H x-secret:hush",
        file.display()
    ));
    wait_for_the_roll(&ground, &before);
    ground.says("deploy/web", 3, "another drill of web is running");
    // As from `timeout`, which signals its child and then its group.
    drill.signal(Signal::SIGINT);
    drill.signal(Signal::SIGTERM);
    let receipt = drill.finish(130);
    assert_eq!(ground.deployment("web")["spec"], before);
    ground.assert_nothing_is_left();
    let rollout = &receipt["rollout"];
    assert_eq!(
        json!([
            receipt["passed"],
            rollout["ending"],
            rollout["stoppedSafely"],
            receipt["advice"]["lowerBound"]
        ]),
        json!([false, "interrupted", null, true])
    );
    assert!(items(&receipt["operations"]).all(|operation| field(operation, "pod").is_null()));
    assert!(!receipt.to_string().contains("hush"));

    ground.wait_for_rollout("web");
    let drill = ground.start("deploy/web --reduced-capacity --slow-routing=1s");
    let during = wait_for_the_roll(&ground, &before);
    assert_eq!(
        during["strategy"]["rollingUpdate"],
        json!({"maxSurge": 0, "maxUnavailable": 1})
    );
    drop(drill);
    let left = ground.left_over();
    assert_eq!(
        left.len(),
        4,
        "the client, the twin, its slice and the record: {left:?}"
    );
    ground.says(
        "deploy/web --cleanup --dry-run",
        0,
        "set maxSurge back to 50%",
    );
    assert_eq!(
        (ground.left_over(), &ground.deployment("web")["spec"]),
        (left, &during)
    );
    ground.says("deploy/web --cleanup", 0, "roll back");
    assert_eq!(ground.deployment("web")["spec"], before);
    ground.assert_nothing_is_left();
    ground.says("deploy/web --cleanup", 0, "No drill has left anything");
}

pub fn a_stalled_rollout_without_surge_stops_safely(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-stall");
    let web = deploy_stuck(cluster, &ground);
    web.patch(
        "deployments",
        &json!({"spec": {"progressDeadlineSeconds": 3}}),
    );
    ground.wait_for_rollout("web");
    let before = ground.deployment("web")["spec"].clone();
    let receipt = ground.drill("deploy/web --reduced-capacity", 1);
    let rollout = &receipt["rollout"];
    assert_eq!(
        json!([
            rollout["ending"],
            rollout["stoppedSafely"],
            rollout["fewestReady"],
            receipt["failures"]
        ]),
        json!(["stalled", true, 1, []])
    );
    assert_eq!(ground.deployment("web")["spec"], before);
    ground.assert_nothing_is_left();
}

/// Through a node port, where only the header tells the pod.
pub fn errors_pause_the_rollout_until_the_clean_up(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-pause");
    let args = json!(["sample", format!("--port={TARGET_PORT}"), "--warm-up=2"]);
    let app = sample("web", "exit")
        .container(json!({"args": args}))
        .replicas(4);
    let mut app = app.pre_stop_sleep(5).service_type("NodePort");
    app.deployment["spec"]["strategy"] =
        json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    let port = ground.deploy(&app).node_port.expect("a node port");
    let url = format!(
        "--url=http://{}:{port} --pod-header=X-Pod",
        cluster.nodes[0].ip
    );
    let receipt = ground.drill(
        &format!("deploy/web {url} --max-errors=0 --connections=0"),
        1,
    );
    assert_eq!(receipt["rollout"]["ending"], "paused");
    assert_eq!(causes(&receipt), ["readyTooEarly"].into());
    assert!(items(&receipt["operations"]).all(|operation| operation["pod"].is_string()));
    let paused = ground.deployment("web");
    assert_eq!(paused["spec"]["paused"], true);
    assert_eq!(ground.left_over().len(), 1, "the record");

    ground.says("deploy/web", 3, "has not been cleaned up");
    ground.says("deploy/web --cleanup", 0, "resume the rollout");
    let resumed = ground.deployment("web");
    assert_eq!(resumed["spec"]["paused"], Value::Null);
    ground.assert_nothing_is_left();
}

pub fn nothing_is_changed_without_consent_or_reason(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-ask");
    let web = ground.deploy(&sample("web", "exit").replicas(1));
    let before = ground.deployment("web")["spec"].clone();
    for (line, code, words) in [
        (
            "deploy/web --dry-run",
            0,
            "REPLACE the 1 pod of the Deployment web",
        ),
        ("--sample --dry-run", 0, "make the namespace sluice-drill-"),
        ("deploy/web", 3, "nothing was changed: there was no answer"),
        ("deploy/none", 3, "not found"),
        (
            "deploy/web --port=81",
            3,
            "has no port 81; its TCP ports are 80",
        ),
        (
            "deploy/web --client-label=app=web",
            3,
            "would select the client pod",
        ),
        (
            "deploy/web -y --admin-port=19247",
            3,
            "no node's agent can be followed",
        ),
        ("deploy/web -y --image=No:Such:Image", 3, "InvalidImageName"),
        (
            "deploy/web -y --slow-path=/typo",
            3,
            "the status is 404 for --slow-path",
        ),
        ("deploy/web -y --slow-path=/", 3, "--slow-path answers in"),
    ] {
        ground.says(line, code, words);
        assert_eq!(ground.deployment("web")["spec"], before, "{line}");
        ground.assert_nothing_is_left();
    }
    ground.plugin().says(
        "drill deploy/web --receipt=/no/such/folder",
        3,
        "cannot write",
    );
    web.patch("deployments", &json!({"spec": {"paused": true}}));
    ground.says("deploy/web -y", 3, "it is paused");
    assert!(!ground.receipt.with_extension("json").exists());
}
