//! `kubectl sluice drill`: what it finds, for each way in which an application can stop.

mod ground;
mod safety;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_integration::cluster::{Cluster, Release, run};
use sluice_integration::json::{field, items, text};
use sluice_proto::admin::Entry;

use self::ground::{Ground, causes, old_pods, sample, time};
pub use self::safety::*;
use crate::plugin::roles::{bind, install_roles};

/// It never ends by itself, so it is in hand whenever the process stops.
const ENDLESS: &str = "--slow-path=/slow/600 --slow-patience=10m";

/// Each old pod had one slow request, and lost it for this reason.
#[track_caller]
fn assert_slow_requests_were_cut(receipt: &Value, cause: &str) {
    let slow = items(&receipt["failures"]).filter(|failure| failure["traffic"] == "slow");
    let seen = slow.map(|f| json!([f["pod"], f["outcome"], f["cause"]]).to_string());
    let expected = old_pods(receipt).map(|pod| json!([pod["uid"], "reset", cause]).to_string());
    assert_eq!(BTreeSet::from_iter(seen), BTreeSet::from_iter(expected));
}

/// Every answer has a pod, and no connection went to one that the client's node had dropped.
#[track_caller]
fn assert_requests_are_tied(receipt: &Value) {
    let node = &receipt["settings"]["clientNode"];
    let accepted = items(&receipt["operations"]).filter(|o| o["outcome"] == "accepted");
    let mut reached = BTreeSet::new();
    for operation in accepted.filter(|operation| operation["traffic"] != "direct") {
        let pod = items(&receipt["pods"]).find(|pod| pod["uid"] == operation["pod"]);
        let pod = pod.unwrap_or_else(|| panic!("{operation} has no pod"));
        for step in items(&pod["routing"]).filter(|step| step["node"] == *node) {
            match step["routed"] == true {
                true => reached.insert("new"),
                false => {
                    assert!(
                        time(&operation["opened"]) <= time(&step["at"]["latest"]),
                        "{operation} {step}"
                    );
                    reached.insert("old")
                }
            };
        }
    }
    assert_eq!(reached, ["new", "old"].into());
}

/// Runs the receipt's command in a shell, as a dry run, and returns the Deployment.
fn paste_the_advice(cluster: &Cluster, receipt: &str) -> Value {
    let mut lines = receipt.lines();
    let command = lines.find_map(|line| line.trim().strip_prefix("Change"));
    let script = format!("{} --dry-run=server -o json", command.expect("a patch"));
    let output = run(cluster.kubectl.command("sh").args(["-c", &script]));
    serde_json::from_str(&output).expect("a Deployment")
}

pub fn exiting_at_once_fails_and_the_advised_delay_leaves_only_cut_requests(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-exit");
    ground.deploy(&sample("web", "exit"));
    let receipt = ground.drill(&format!("deploy/web {ENDLESS}"), 1);
    assert_slow_requests_were_cut(&receipt, "exitedWithWork");
    assert_requests_are_tied(&receipt);
    // Whether routing wins its race with the exit differs from run to run.
    assert!(causes(&receipt).is_subset(&["exitedWithWork", "routingLagged"].into()));
    assert_eq!(old_pods(&receipt).count(), 2);
    for pod in old_pods(&receipt) {
        let left = items(&pod["routing"]).filter(|step| step["routed"] == false);
        let nodes = BTreeSet::from_iter(left.filter_map(|step| step["node"].as_str()));
        assert_eq!(
            nodes,
            cluster.nodes.iter().map(|node| &*node.name).collect()
        );
        assert_eq!(
            items(&pod["listings"]).next().expect("a listing")["conditions"]["ready"],
            true
        );
        assert_eq!(
            json!([pod["exits"][0]["code"], pod["exits"][0]["forced"]]),
            json!([0, false])
        );
        assert!(
            time(&pod["signal"]["earliest"]) <= time(&pod["gone"]),
            "{pod}"
        );
    }
    assert!(
        items(&receipt["recoveries"]).count() >= 4,
        "each persistent client reconnects"
    );
    let advice = &receipt["advice"];
    assert_eq!(items(&advice["gapSeconds"]).count(), 2);
    assert_eq!(
        json!([advice["lowerBound"], advice["noDelayHelps"]]),
        json!([false, ["exitedWithWork"]])
    );
    assert_eq!(
        receipt["versions"]["agents"],
        json!([env!("CARGO_PKG_VERSION")])
    );

    let stored = ground.receipt.with_extension("json");
    let text = ground
        .plugin()
        .text(&format!("drill --show {}", stored.display()), 1);
    assert!(
        text.contains("The process exited with work in hand"),
        "{text}"
    );
    let page = fs::read_to_string(ground.receipt.with_extension("html")).expect("the page");
    assert_eq!(page.matches(r#"<g class="lane""#).count(), 4);
    assert_eq!(
        page.matches("href=\"#operation-").count(),
        items(&receipt["failures"]).count()
    );

    let delay = advice["shutdown"]["preStopSeconds"]
        .as_u64()
        .expect("a delay");
    let patched = paste_the_advice(cluster, &text);
    let hook = &patched["spec"]["template"]["spec"]["containers"][0]["lifecycle"]["preStop"];
    assert_eq!(*hook, json!({"sleep": {"seconds": delay}}));
    ground.deploy(&sample("patient", "exit").pre_stop_sleep(delay.try_into().expect("seconds")));
    let receipt = ground.drill(&format!("deploy/patient {ENDLESS}"), 1);
    assert_eq!(causes(&receipt), ["exitedWithWork"].into());
    assert_slow_requests_were_cut(&receipt, "exitedWithWork");
    ground.assert_nothing_is_left();
}

pub fn a_sample_that_drains_passes(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-drain");
    let receipt = ground.drill("--sample=drain --sample-delay=6 --direct", 0);
    assert_eq!(
        json!([receipt["passed"], receipt["rollout"]["stoppedSafely"]]),
        json!([true, true])
    );
    assert_requests_are_tied(&receipt);
    let kinds = items(&receipt["traffic"]).filter(|tally| tally["accepted"] != 0);
    assert_eq!(
        Value::from_iter(kinds.map(|t| t["traffic"].clone())),
        json!(["short", "slow", "persistent", "direct"])
    );
    for pod in old_pods(&receipt) {
        let slow = items(&receipt["operations"])
            .filter(|o| o["traffic"] == "slow" && o["pod"] == pod["uid"]);
        let last = slow.map(|operation| time(&operation["ended"])).max();
        // The signal's time comes from a watch, which may be late.
        let signal = time(&pod["signal"]["earliest"]) - Duration::from_secs(2);
        assert!(last > Some(signal), "{pod}");
    }
    let name = receipt["subject"]["namespace"]
        .as_str()
        .expect("a namespace");
    let mut namespaces = cluster.api.list_at("/api/v1/namespaces").into_iter();
    assert!(
        !namespaces
            .any(|one| one["metadata"]["name"] == name && one["status"]["phase"] == "Active")
    );
}

/// Another application stands in for a proxy that answers a path itself.
pub fn a_url_passes_only_if_it_leads_to_the_deployment(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-url");
    let [web, proxy] = ["web", "proxy"].map(|name| {
        let app = sample(name, "drain").replicas(1).pre_stop_sleep(3);
        let port = ground.deploy(&app.service_type("NodePort")).node_port;
        let port = port.expect("a node port");
        format!("deploy/web --url=http://{}:{port}", cluster.nodes[0].ip)
    });
    let verdict = |receipt: Value| json!([receipt["passed"], receipt["inconclusive"]]);
    assert_eq!(verdict(ground.drill(&proxy, 1)), json!([false, true]));

    ground.wait_for_rollout("web");
    let receipt = ground.drill(&format!("{web} --pod-header=X-Pod"), 0);
    assert_eq!(verdict(receipt), json!([true, null]));
}

/// With the chart's roles alone, which cover a twin too.
pub fn ignoring_the_signal_shows_a_forced_exit(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-ignore");
    let mut app = sample("web", "ignore");
    app.deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 6.into();
    // A sidecar that exits at once must not get the blame.
    let containers = app.deployment["spec"]["template"]["spec"]["containers"].as_array_mut();
    let sidecar = json!({"name": "agent", "image": "localhost/test-app:suite"});
    containers.expect("containers").push(sidecar);
    ground.deploy(&app);
    install_roles(cluster);
    let (agents, ours) = (Release::NAMESPACE, &ground.space.name);
    let forward = format!("get pods --subresource=portforward -n {agents}");
    bind(
        cluster,
        "bo",
        "clusterrolebinding bo --clusterrole=sluice-plugin-read",
        "list nodes",
    );
    bind(
        cluster,
        "bo",
        &format!("rolebinding bo --role=sluice-plugin-connect -n {agents}"),
        &forward,
    );
    ground.says(
        "deploy/web --as=bo",
        3,
        "you need the permission to get deployments.apps",
    );
    let role = format!("rolebinding bo --clusterrole=sluice-plugin-drill -n {ours}");
    bind(cluster, "bo", &role, &format!("create pods -n {ours}"));

    let receipt = ground.drill(
        &format!("deploy/web {ENDLESS} --as=bo --slow-routing=1ms"),
        1,
    );
    assert_slow_requests_were_cut(&receipt, "killed");
    for pod in old_pods(&receipt) {
        let forced = items(&pod["exits"]).filter(|exit| exit["forced"] == true);
        let forced = forced.map(|exit| json!([exit["container"], exit["code"]]));
        assert_eq!(Value::from_iter(forced), json!([["app", 137]]));
    }
    assert_eq!(receipt["advice"]["noDelayHelps"], json!(["killed"]));
    ground.assert_nothing_is_left();
}

pub fn slow_routing_makes_a_short_delay_fail(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-lag");
    ground.deploy(&sample("web", "drain").pre_stop_sleep(1));
    let receipt = ground.drill("deploy/web --slow-routing=7s", 1);
    let refused =
        items(&receipt["failures"]).filter(|f| f["outcome"] != "reset" && f["traffic"] == "short");
    let blamed = refused.filter(|failure| failure["cause"] == "routingLagged");
    let blamed = BTreeSet::from_iter(blamed.map(|failure| failure["pod"].to_string()));
    assert_eq!(
        blamed,
        old_pods(&receipt)
            .map(|pod| pod["uid"].to_string())
            .collect()
    );
    let untied = items(&receipt["failures"]).filter(|failure| field(failure, "pod").is_null());
    assert_eq!(
        (causes(&receipt), untied.count()),
        (["routingLagged"].into(), 0)
    );
    let advice = &receipt["advice"];
    assert!(
        advice["shutdown"]["preStopSeconds"].as_u64() >= Some(14),
        "{advice}"
    );
    assert_eq!(receipt["rollout"]["stoppedSafely"], true);
    ground.assert_nothing_is_left();
}

pub fn failover_saves_what_slow_routing_would_cost(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-failover");
    let mut app = sample("web", "drain").pre_stop_sleep(1);
    app.service["metadata"]["annotations"] = json!({"sluice/failover": "enabled"});
    let web = ground.deploy(&app);
    // New pods are routed late too, so without this one all endpoints would be dead for a while.
    ground.space.add_pod("steady", &app);
    web.wait_for_ready(3);
    // Until the agent has suspended a pod, a connection gets only one more draw. How long that
    // takes depends on the machine's load, so either verdict is right. The `failover` suite
    // tests retries, and the benchmark how soon a suspension comes.
    let receipt = ground.drill_to_any_verdict("deploy/web --slow-routing=7s");
    let journal = cluster
        .sluice()
        .journal(text(&receipt["settings"]["clientNode"]));
    let suspended: BTreeMap<_, _> = old_pods(&receipt)
        .map(|pod| (text(&pod["uid"]), time_of_suspension(&journal, pod)))
        .collect();
    for failure in items(&receipt["failures"]) {
        let suspended = failure["pod"].as_str().and_then(|uid| suspended.get(uid));
        let &suspended = suspended.unwrap_or_else(|| panic!("{failure} is at no old pod"));
        assert!(
            time(&failure["opened"]) <= suspended,
            "{failure} after {suspended}"
        );
    }
    // Some connection has met a pod that had stopped, or none would be suspended.
    let is_any_saved = receipt["savedByFailover"].as_u64() >= Some(1);
    assert!(
        is_any_saved || items(&receipt["failures"]).count() > 0,
        "{}",
        receipt["traffic"]
    );
    let advice = &receipt["advice"];
    assert!(
        advice["shutdown"]["preStopSeconds"].as_u64() >= Some(14),
        "{advice}"
    );
    let notes = advice["notes"].to_string();
    assert_eq!(
        notes.contains("The preStop delay is still needed"),
        is_any_saved,
        "{advice}"
    );
}

/// When the kernel first had it.
fn time_of_suspension(journal: &[Entry], pod: &Value) -> Timestamp {
    let is_of_pod = |entry: &&Entry| {
        let address = entry.suspension.as_ref().map(|it| it.address.ip());
        address.is_some_and(|ip| pod["addresses"][0] == ip.to_string())
    };
    let applied = journal.iter().find(is_of_pod).and_then(|it| it.applied);
    applied.unwrap_or_else(|| panic!("{} was not suspended", pod["name"]))
}

/// The server closes after each answer, so there is no connection to lose or to recover.
pub fn one_replica_without_surge_has_no_endpoint(cluster: &Cluster) {
    let ground = Ground::new(cluster, "drill-alone");
    let late = json!({"readinessProbe": {"initialDelaySeconds": 8}});
    ground.deploy(&sample("web", "exit").replicas(1).container(late));
    ground.says(
        "deploy/web --reduced-capacity --dry-run",
        0,
        "LEAVE NO POD READY",
    );
    let receipt = ground.drill("deploy/web --reduced-capacity -H connection:close", 1);
    let refused = items(&receipt["failures"]).filter(|failure| field(failure, "pod").is_null());
    let refused = BTreeSet::from_iter(refused.filter_map(|failure| failure["cause"].as_str()));
    assert_eq!(refused, ["noEndpoint"].into());
    assert_eq!(
        json!([
            receipt["rollout"]["fewestReady"],
            receipt["recoveries"],
            receipt["advice"]["shutdown"]
        ]),
        json!([0, [], null])
    );
    // Whatever the drill still owned would make a later server-side apply conflict.
    assert!(
        !ground
            .deployment("web")
            .to_string()
            .contains("kubectl-sluice")
    );
}
