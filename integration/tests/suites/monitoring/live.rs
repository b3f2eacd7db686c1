//! The dashboard and the rules on the series of real agents and a real controller manager.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::Duration;

use serde_json::json;
use sluice_integration::{
    Bed, Launch, Pod, Protocol, Service, eventually_eq, plan, wait_for, wait_within,
};
use sluice_proto::admin;

use super::controller;
use super::prometheus::{Prometheus, Series, discovered};
use super::promql::selectors;
use super::sources::{self, Rule, items, text};

tests![every_query_has_data_and_only_faults_raise_alerts];

/// One test, because Prometheus takes seconds to begin scraping.
fn every_query_has_data_and_only_faults_raise_alerts() {
    let bed = controller::bed();
    let _controller = controller::start(&bed);
    for (node, address) in [(&bed.a, "0.0.0.0:10249"), (&bed.b, "[::]:10249")] {
        let launch = Launch::default().config(json!({"metricsBindAddress": address}));
        bed.spawn_proxy(node, &launch.flag("--service-metrics=10"));
    }
    // One node is scraped over each family, one is in the middle of a rollout, and one pod has ended.
    let agents = [
        discovered("sluice-old", &bed.a, bed.a.ips.v4.into(), "Running"),
        discovered("sluice-new", &bed.a, bed.a.ips.v4.into(), "Pending"),
        discovered("sluice-other", &bed.b, bed.b.ips.v6.into(), "Running"),
        discovered("sluice-ended", &bed.b, bed.b.ips.v4.into(), "Failed"),
    ];
    let prometheus = Prometheus::start(&bed, &agents);
    bed.sync();
    let pod = bed.a.pod("web");
    controller::put_pod(&bed, &pod, "web");
    bed.api.put_service(&controller::service("web", "web"));
    let idle = bed.set_service(&controller::service("idle", "none"));
    pod.assert_refused(&idle.cluster_ip().protocol(Protocol::Tcp));
    // This reads the counters at once.
    bed.proxy(&bed.a).get(admin::PORT, "/v1/traffic");

    each_node_is_one_target(&prometheus);
    every_query_has_data(&bed, &pod, &prometheus);
    expect_alerts(&prometheus, &[]);
    faults_raise_their_alerts(&bed, &prometheus);
    for group in items(&prometheus.get("rules")["groups"]) {
        for rule in items(&group["rules"]) {
            assert_eq!(rule["health"], "ok", "{rule}");
        }
    }
}

fn each_node_is_one_target(prometheus: &Prometheus) {
    let dashboard = sources::dashboard();
    let mut variables = items(&dashboard["templating"]["list"]).iter();
    let variable = variables.find(|variable| variable["name"] == "node");
    let query = text(&variable.expect("a variable for the node")["query"]);
    let arguments = query.strip_prefix("label_values(").expect("a label query");
    let (selector, label) = arguments.rsplit_once(", ").expect("two arguments");
    wait_within(Duration::from_secs(60), "one target for each node", || {
        let targets = prometheus.query(selector);
        let node = |target: &Series| {
            (
                target.labels[label.trim_end_matches(')')].clone(),
                target.value(),
            )
        };
        let mut nodes = Vec::from_iter(targets.iter().map(node));
        nodes.sort_by(|a, b| a.0.cmp(&b.0));
        let expected = ["node-a", "node-b"].map(|node| (node.to_owned(), 1.0));
        (nodes == expected).then_some(()).ok_or(targets)
    });
}

/// The panels' queries, with their variables filled in as Grafana would for one node.
fn dashboard_queries() -> Vec<String> {
    let dashboard = sources::dashboard();
    let panels = items(&dashboard["panels"]).iter();
    let panels = panels.filter(|panel| panel["type"] != "row");
    let targets = panels.flat_map(|panel| items(&panel["targets"]));
    let queries = targets.map(|target| {
        text(&target["expr"])
            .replace("$node", "node-a")
            .replace("$__rate_interval", "1m")
            .replace("$__range", "1h")
    });
    queries.collect()
}

fn every_query_has_data(bed: &Bed, pod: &Pod, prometheus: &Prometheus) {
    let mut whole = dashboard_queries();
    let mut expressions = whole.clone();
    for rule in sources::rules() {
        match rule {
            Rule::Alert { expr, .. } => expressions.push(expr),
            Rule::Record { record, expr } => {
                whole.push(record);
                expressions.push(expr);
            }
        }
    }
    let inputs = expressions.iter().flat_map(|one| selectors(one));
    let mut empty = BTreeSet::from_iter(inputs.chain(whole.iter().map(String::as_str)));

    // A rate needs changes between two scrapes, so the pod keeps changing.
    let mut ready = false;
    wait_for("data for every query", || {
        ready = !ready;
        controller::set_ready(bed, pod, ready);
        empty.retain(|query| !prometheus.has_data(query));
        empty.is_empty().then_some(()).ok_or_else(|| empty.clone())
    });
}

fn faults_raise_their_alerts(bed: &Bed, prometheus: &Prometheus) {
    // No commit can trip over this element, so the repair has no other cause than tampering.
    let stray = format!("{} . tcp . 80", plan::SPARE.nth(1).v4);
    (bed.a.netns).nft(&format!("add element ip sluice frontends {{ {stray} }}"));
    for name in ["first", "second"] {
        bed.set_service(&Service::new(name).external_ips(plan::PUBLIC.nth(1)));
    }
    let port = 30_500;
    let _squatter = (bed.a.netns)
        .enter(|| TcpListener::bind((bed.a.ips.v4, port)))
        .expect("a free port");
    let checked = Service::new("checked").load_balancer(plan::PUBLIC.nth(2));
    bed.set_service(&(checked.external_local()).spec(json!({"healthCheckNodePort": port})));
    bed.proxy(&bed.b).kill();
    expect_alerts(
        prometheus,
        &[
            "SluiceDown node-b",
            "SluiceKeepsRepairing node-a tampering",
            "SluiceNodeProblem node-a bind",
            "SluiceObjectProblem conflict",
        ],
    );

    bed.proxy(&bed.a).kill();
    wait_for("SluiceAbsent in place of SluiceDown", || {
        let alerts = alerts(prometheus);
        let has = |name| alerts.iter().any(|alert| alert.starts_with(name));
        let replaced = has("SluiceAbsent") && !has("SluiceDown");
        replaced.then_some(()).ok_or(alerts)
    });
}

#[track_caller]
fn expect_alerts(prometheus: &Prometheus, expected: &[&str]) {
    let expected = expected.iter().map(|&alert| alert.to_owned()).collect();
    eventually_eq("the alerts", expected, || alerts(prometheus));
}

/// Pending ones too, since firing takes minutes. `SluiceSlow` would judge this machine's load.
fn alerts(prometheus: &Prometheus) -> BTreeSet<String> {
    let alerts = prometheus
        .query(r#"ALERTS{alertname!="SluiceSlow"}"#)
        .into_iter()
        .map(|mut alert| {
            let names = ["alertname", "node", "cause", "kind"].into_iter();
            Vec::from_iter(names.filter_map(|name| alert.labels.remove(name))).join(" ")
        });
    alerts.collect()
}
