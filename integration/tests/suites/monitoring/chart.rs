//! The chart's objects hold what the other tests have checked.

use serde_json::{Value, json};
use sluice_integration::network::Netns;
use sluice_integration::{Finished, Process, sandbox};

use super::sources::{self, CHART, RULES, items, text};

tests![
    the_objects_carry_the_rules_the_dashboard_and_the_labels,
    the_pod_monitor_gives_the_targets_of_the_scrape_job,
    each_object_has_a_switch_of_its_own,
    a_pod_monitor_for_unreachable_metrics_is_refused,
];

/// Each switch, and the kind that it adds.
const SWITCHES: [(&str, &str); 3] = [
    ("podMonitor", "PodMonitor"),
    ("prometheusRule", "PrometheusRule"),
    ("dashboard", "ConfigMap"),
];

/// The settings are those under `monitoring`.
fn helm(settings: &[&str]) -> Finished {
    let mut command = sandbox::command(&sandbox::program("helm"));
    command
        .args(["template", "sluice"])
        .arg(sources::path(CHART))
        .arg("--set=image.repository=sluice,image.tag=test,apiServer=https://192.0.2.1:6443")
        .arg("--set=config.clusterCIDR=10.244.0.0/16")
        .args(settings.iter().map(|one| format!("--set=monitoring.{one}")));
    Process::spawn("helm", &Netns::create(), &mut command).wait()
}

fn render(settings: &[&str]) -> Vec<Value> {
    let Finished { status, output } = helm(settings);
    assert!(status.success(), "{output}");
    serde_saphyr::from_multiple(&output).expect("objects in YAML")
}

fn render_all(more: &[&str]) -> Vec<Value> {
    let switches = SWITCHES.map(|(switch, _)| format!("{switch}.enabled=true"));
    let switches = switches.each_ref().map(String::as_str);
    render(&[&["enabled=true"], &switches[..], more].concat())
}

#[track_caller]
fn object<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind);
    found.unwrap_or_else(|| panic!("the chart has no {kind}"))
}

fn the_objects_carry_the_rules_the_dashboard_and_the_labels() {
    let objects = render_all(&["jobLabel=kube-proxy", "labels.release=metrics"]);
    let rules: Value = sources::yaml(RULES);
    assert_eq!(object(&objects, "PrometheusRule")["spec"], rules);

    let map = object(&objects, "ConfigMap");
    let dashboard: Value = serde_json::from_str(text(&map["data"]["sluice.json"])).expect("JSON");
    assert_eq!(dashboard, sources::dashboard());
    assert_eq!(map["metadata"]["labels"]["grafana_dashboard"], "1");

    for (_, kind) in SWITCHES {
        let labels = &object(&objects, kind)["metadata"]["labels"];
        assert_eq!(labels["release"], "metrics", "{kind}");
        assert_eq!(labels["app.kubernetes.io/name"], "sluice", "{kind}");
    }
}

fn the_pod_monitor_gives_the_targets_of_the_scrape_job() {
    let job = sources::scrape_job();
    for (settings, name) in [
        (&[][..], "sluice"),
        (&["jobLabel=kube-proxy"], "kube-proxy"),
    ] {
        let objects = render_all(settings);
        let monitor = &object(&objects, "PodMonitor")["spec"];
        // The operator itself drops pods that have ended, and adds the labels that go here.
        let mut expected = items(&job["relabel_configs"])[1..].to_vec();
        expected.push(json!({"target_label": "job", "replacement": name}));
        expected.push(json!({"action": "labeldrop", "regex": "pod|container"}));
        let expected = json!([{"path": "/metrics", "relabelings": expected}])
            .to_string()
            .replace("source_labels", "sourceLabels")
            .replace("target_label", "targetLabel");
        let expected: Value = serde_json::from_str(&expected).expect("JSON");
        assert_eq!(monitor["podMetricsEndpoints"], expected);

        let agents = &object(&objects, "DaemonSet")["spec"];
        assert_eq!(monitor["selector"], agents["selector"]);
        let selector = text(&job["kubernetes_sd_configs"][0]["selectors"][0]["label"]);
        let (label, value) = selector.split_once('=').expect("a label and a value");
        assert_eq!(agents["template"]["metadata"]["labels"][label], value);
    }
}

fn each_object_has_a_switch_of_its_own() {
    let kinds = |settings: &[&str]| {
        let objects = render(settings);
        let rendered = |kind: &&str| objects.iter().any(|object| object["kind"] == *kind);
        Vec::from_iter(SWITCHES.map(|(_, kind)| kind).into_iter().filter(rendered))
    };
    assert_eq!(kinds(&["enabled=true"]), [""; 0]);
    for (switch, kind) in SWITCHES {
        let setting = format!("{switch}.enabled=true");
        assert_eq!(kinds(&["enabled=true", &setting]), [kind]);
    }
}

fn a_pod_monitor_for_unreachable_metrics_is_refused() {
    let Finished { status, output } = helm(&["podMonitor.enabled=true"]);
    assert!(!status.success(), "{output}");
    assert!(output.contains("needs monitoring.enabled=true"), "{output}");
}
