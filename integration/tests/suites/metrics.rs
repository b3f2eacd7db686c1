//! `/metrics`: Sluice's own series, and kube-proxy's.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use sluice_integration::{
    Bed, Endpoint, Family, Launch, Metrics, Program, Protocol, Service, Slice, eventually,
    eventually_eq, plan, wait_for,
};

tests![
    kube_proxys_series_have_its_types_labels_and_buckets,
    requests_are_counted_and_timed_as_kube_proxy_does,
    network_programming_time_runs_from_the_trigger_annotation,
    kube_proxys_counters_and_gauges_follow_the_cluster,
    each_change_is_one_latency_sample_and_others_are_counted_apart,
    sizes_follow_the_cluster,
    process_metrics_describe_the_agent,
];

fn triggered_at(time: &str, slice: Slice) -> Slice {
    let annotations = json!({"endpoints.kubernetes.io/last-change-trigger-time": time});
    slice.with(json!({"metadata": {"annotations": annotations}}))
}

fn nowhere(n: u32) -> Endpoint {
    Endpoint::at(plan::SPARE.nth(n)).node("node-c")
}

/// Each metric that begins with `prefix`, by name, with its type and its series.
fn shapes<'a>(
    metrics: &'a Metrics,
    prefix: &str,
) -> BTreeMap<&'a str, (&'a str, BTreeSet<String>)> {
    let series = |name: &str| {
        let names = ["", "_bucket", "_sum", "_count"].map(|suffix| format!("{name}{suffix}"));
        let samples = metrics
            .samples
            .iter()
            .filter(|sample| names.contains(&sample.name));
        samples
            .map(|sample| {
                let mut labels = sample.labels.clone();
                // Go and Rust spell some numbers differently.
                labels.entry("le".to_owned()).and_modify(|bound| {
                    *bound = bound.parse::<f64>().expect("a bound").to_string();
                });
                format!("{} {labels:?}", sample.name)
            })
            .collect()
    };
    let types = metrics
        .types
        .iter()
        .filter(|(name, _)| name.starts_with(prefix));
    types
        .map(|(name, kind)| (&**name, (&**kind, series(name))))
        .collect()
}

fn kube_proxys_series_have_its_types_labels_and_buckets() {
    let bed = Bed::without_proxies();
    let ours = bed.start_proxy(&bed.a, &Launch::default());
    let theirs = bed.start_proxy(&bed.b, &Launch::of(Program::KubeProxy));
    // kube-proxy shows a series only once it has something to say.
    let backend = bed.b.pod("backend");
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [backend.endpoint()],
    );
    for target in &web.cluster_ip().protocol(Protocol::Udp) {
        bed.b.answer(target);
    }
    bed.set_slice(&triggered_at(
        &Timestamp::now().to_string(),
        Slice::new("web", [nowhere(1)]),
    ));
    for node in [&bed.a, &bed.b] {
        bed.patch_node(node, &json!({}));
    }
    for page in ["/healthz", "/livez"] {
        ours.health(page);
        theirs.health(page);
    }

    let (ours, theirs) = (ours.metrics(), theirs.metrics());
    let (ours, theirs) = (shapes(&ours, "kubeproxy_"), shapes(&theirs, "kubeproxy_"));
    assert!(
        theirs.len() >= 15,
        "kube-proxy shows only {:?}",
        theirs.keys()
    );
    for (name, (kind, series)) in &theirs {
        let (our_kind, our_series) = ours
            .get(name)
            .unwrap_or_else(|| panic!("{name} is missing"));
        assert_eq!(our_kind, kind, "the type of {name}");
        match *kind {
            "histogram" => assert_eq!(our_series, series),
            _ => assert!(
                our_series.is_superset(series),
                "{our_series:?} lacks some of {series:?}"
            ),
        }
    }
    // Nothing here makes kube-proxy fail, so it has not shown these.
    for name in ["sync", "cleanup"]
        .map(|step| format!("kubeproxy_sync_proxy_rules_nftables_{step}_failures_total"))
    {
        let series = Family::BOTH.map(|family| format!(r#"{name} {{"ip_family": "{family}"}}"#));
        assert_eq!(ours[&*name], ("counter", series.into()));
    }
}

fn requests_are_counted_and_timed_as_kube_proxy_does() {
    const TOTAL: &str = "rest_client_requests_total";
    const DURATION: &str = "rest_client_request_duration_seconds";
    let bed = Bed::without_proxies();
    let ours = bed.start_proxy(&bed.a, &Launch::default());
    let theirs = bed.start_proxy(&bed.b, &Launch::of(Program::KubeProxy));
    for name in [TOTAL, DURATION] {
        wait_for(name, || {
            let metrics = [ours.metrics(), theirs.metrics()];
            let [ours, theirs] = metrics.each_ref().map(|all| shapes(all, name));
            let has_post = format!("{theirs:?}").contains("POST");
            let is_same = has_post && ours == theirs;
            is_same
                .then_some(())
                .ok_or(format!("{ours:?} against {theirs:?}"))
        });
    }
    eventually_eq("the watches, which are not timed", 4.0, || {
        let metrics = ours.metrics();
        metrics.sum(TOTAL) - metrics.sum(&format!("{DURATION}_count"))
    });
}

fn network_programming_time_runs_from_the_trigger_annotation() {
    const NAME: &str = "kubeproxy_network_programming_duration_seconds";
    let bed = Bed::start();
    let agent = bed.proxy(&bed.a);
    bed.set_service(&Service::new("web"));
    let before_the_start = (Timestamp::now() - SignedDuration::from_hours(1)).to_string();
    bed.set_slice(&Slice::new("web", [nowhere(1)]));
    bed.set_slice(&triggered_at("noon", Slice::new("web", [nowhere(2)])));
    bed.set_slice(&triggered_at(
        &before_the_start,
        Slice::new("web", [nowhere(3)]),
    ));

    let trigger = Timestamp::now();
    bed.sync();
    let least = Timestamp::now().duration_since(trigger).as_secs_f64();
    bed.set_slice(&triggered_at(
        &trigger.to_string(),
        Slice::new("web", [nowhere(4)]),
    ));
    bed.sync();
    for family in Family::BOTH {
        agent.wait_for_metric(&format!(r#"{NAME}_count{{ip_family="{family}"}}"#), 1.0);
        let sample = agent.metric(&format!(r#"{NAME}_sum{{ip_family="{family}"}}"#));
        let most = Timestamp::now().duration_since(trigger).as_secs_f64();
        assert!(
            (least..most).contains(&sample),
            "{sample} s is not within {least}..{most}"
        );
    }
}

fn kube_proxys_counters_and_gauges_follow_the_cluster() {
    let bed = Bed::start();
    let (agent, far) = (bed.proxy(&bed.a), bed.b.pod("far"));
    agent.health("/livez");
    agent.health("/healthz");
    let (start, before) = (
        Timestamp::now().as_duration().as_secs_f64(),
        agent.metrics(),
    );
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [far.endpoint()],
    );
    for target in &web.cluster_ip().protocol(Protocol::Udp) {
        bed.a.answer(target);
    }
    bed.set_endpoints(&web, [nowhere(1)]);
    agent.health("/livez");
    agent.health("/healthz");

    let rules = |name: &str| format!("kubeproxy_sync_proxy_rules_{name}");
    let wait_for_growth =
        |selector: &str| eventually(selector, || agent.metric(selector) > before.sum(selector));
    for selector in [
        rules("service_changes_total"),
        rules("endpoint_changes_total"),
    ] {
        wait_for_growth(&selector);
    }
    for page in ["healthz", "livez"] {
        wait_for_growth(&format!(r#"kubeproxy_proxy_{page}_total{{code="200"}}"#));
    }
    for pending in ["service_changes_pending", "endpoint_changes_pending"] {
        agent.wait_for_metric(&rules(pending), 0.0);
    }
    for family in Family::BOTH.map(|family| format!(r#"ip_family="{family}""#)) {
        wait_for_growth(&rules(&format!("duration_seconds_count{{{family}}}")));
        // No exact count: a probe of the first barrier may precede the rules, and be cleared too.
        wait_for_growth(&format!(
            "kubeproxy_conntrack_reconciler_deleted_entries_total{{{family}}}"
        ));
        for (policy, ports) in [("external", 3.0), ("internal", 0.0)] {
            let name = format!(r#"no_local_endpoints_total{{{family},traffic_policy="{policy}"}}"#);
            agent.wait_for_metric(&rules(&name), ports);
        }
        for name in ["last_timestamp_seconds", "last_queued_timestamp_seconds"] {
            let time = agent.metric(&rules(&format!("{name}{{{family}}}")));
            assert!(
                (start..start + 60.0).contains(&time),
                "{name} is {time} at {start}"
            );
        }
    }
}

fn each_change_is_one_latency_sample_and_others_are_counted_apart() {
    const SAMPLES: &str = "sluice_apply_latency_seconds_count";
    const IDLE: &str = "sluice_events_without_effect_total";
    let bed = Bed::without_proxies();
    let slice = |n| Slice::new("web", [nowhere(n)]);
    bed.api.put_service(&Service::new("web"));
    bed.api.put_slice(&slice(1));
    let agent = bed.spawn_proxy(&bed.a, &Launch::default());
    eventually("the first commit", || {
        agent.health("/healthz").status == 200
    });
    let listed = agent.metrics();
    assert_eq!(
        listed.sum(SAMPLES),
        0.0,
        "the objects of a list are no samples"
    );

    for n in 2..=6 {
        bed.api.put_slice_of(Family::V4, &slice(n));
        agent.wait_for_metric(SAMPLES, f64::from(n - 1));
    }
    let unready = Slice::new("web", [nowhere(6), nowhere(7).unready()]);
    bed.api.put_slice_of(Family::V4, &unready);
    agent.wait_for_metric(IDLE, listed.sum(IDLE) + 1.0);

    let metrics = agent.metrics();
    assert_eq!(metrics.sum(SAMPLES), 5.0);
    assert_eq!(
        metrics.sum("sluice_commits_total"),
        listed.sum("sluice_commits_total") + 5.0
    );
    assert_eq!(metrics.sum("sluice_commit_errors_total"), 0.0);
    for stage in ["decode", "queue", "plan", "commit"] {
        assert_eq!(
            metrics.sum(&format!(
                r#"sluice_apply_stage_seconds_count{{stage="{stage}"}}"#
            )),
            5.0
        );
    }
    let (whole, parts) = (
        metrics.sum("sluice_apply_latency_seconds_sum"),
        metrics.sum("sluice_apply_stage_seconds_sum"),
    );
    assert!(
        whole > 0.0 && (parts / whole - 1.0).abs() < 0.01,
        "stages of {parts} s in {whole} s"
    );
}

fn sizes_follow_the_cluster() {
    const GAUGES: [&str; 6] = [
        "sluice_services",
        r#"sluice_endpoints{state="ready"}"#,
        r#"sluice_endpoints{state="draining"}"#,
        r#"sluice_endpoints{state="unusable"}"#,
        "sluice_ports_on_fallback",
        "sluice_ports_without_endpoints",
    ];
    let bed = Bed::without_proxies();
    let agent = bed.spawn_proxy(&bed.a, &Launch::default());
    let expect = |values: [u8; 6]| {
        for (gauge, value) in GAUGES.into_iter().zip(values) {
            agent.wait_for_metric(gauge, value.into());
        }
    };
    // The API server's own Service is there, and has no slice.
    expect([1, 0, 0, 0, 0, 1]);

    let ports = json!({"ports": [{"name": "tcp", "port": 80}]});
    let web = bed.api.put_service(
        &Service::new("web")
            .single_stack(Family::V6)
            .spec(ports.clone()),
    );
    let set = |endpoints: &[Endpoint]| {
        bed.api.put_slice_of(
            Family::V6,
            &Slice::new("web", endpoints.to_vec()).with(ports.clone()),
        )
    };
    expect([2, 0, 0, 0, 0, 2]);
    set(&[
        nowhere(1),
        nowhere(2),
        nowhere(3).draining(),
        nowhere(4).unready(),
    ]);
    expect([2, 2, 1, 1, 0, 1]);
    set(&[
        nowhere(1).draining(),
        nowhere(2).draining(),
        nowhere(3).stopped(),
    ]);
    expect([2, 0, 2, 1, 1, 1]);
    set(&[]);
    bed.api.delete(&web.path());
    expect([1, 0, 0, 0, 0, 1]);
}

fn process_metrics_describe_the_agent() {
    let bed = Bed::start();
    let agent = bed.proxy(&bed.a);
    let resident = agent.memory_kib(|status| status.vmrss) as f64;
    let metrics = agent.metrics();
    let ratio = metrics.sum("process_resident_memory_bytes") / (resident * 1024.0);
    assert!(
        (0.5..2.0).contains(&ratio),
        "{ratio} times what the kernel says"
    );
    assert!(metrics.sum("process_open_fds") >= 3.0);
    assert_eq!(metrics.types["process_cpu_seconds_total"], "counter");
}
