//! Settings and Services that do not fit the node, in `--check` and in a running agent.

use serde_json::{Value, json};
use sluice_integration::{Bed, Family, Launch, Program, Proxy, Service, eventually_eq, plan};
use sluice_proto::admin;

tests![
    node_ports_without_an_address_are_reported_while_it_lasts,
    a_list_that_names_one_family_is_judged_for_each,
    a_cluster_cidr_that_misses_the_pod_cidr_is_a_warning,
    services_with_a_closed_family_are_named,
];

const PROBLEMS: &str = r#"sluice_problems{kind="preflight"}"#;

fn sluice(config: Value) -> Launch {
    Launch::of(Program::Sluice).config(config)
}

/// Runs `--check`, which must exit with `code`, and returns what it printed.
#[track_caller]
fn check(bed: &Bed, launch: &Launch, code: i32) -> String {
    let finished = bed.run_proxy(&bed.a, &launch.clone().flag("--check"));
    assert_eq!(finished.status.code(), Some(code), "{finished:?}");
    finished.output
}

#[track_caller]
fn assert_has_line(output: &str, words: &[&str]) {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(output.lines().any(has_all), "no {words:?} in:\n{output}");
}

#[track_caller]
fn wait_until_closed(agent: &Proxy, closed: bool) {
    eventually_eq("nodePortsClosed", json!(closed), || {
        agent.get(admin::PORT, "/v1/status").json()["nodePortsClosed"].take()
    });
    agent.wait_for_metric(PROBLEMS, u8::from(closed).into());
    let omitted = match closed {
        true => json!([{"address": "0.0.0.0:30080", "reason": "NoNodePortAddress"}]),
        false => json!([]),
    };
    let routing = agent.get(admin::PORT, "/v1/services/default/web").json();
    assert_eq!(routing["ports"][0]["omitted"], omitted);
}

fn node_ports_without_an_address_are_reported_while_it_lasts() {
    let bed = Bed::without_proxies();
    let launch = sluice(json!({"nodePortAddresses": plan::PUBLIC.cidrs()}));
    let output = check(&bed, &launch, 1);
    assert_has_line(
        &output,
        &["error", "nodePortAddresses", "matches no address"],
    );

    let agent = bed.start_proxy(&bed.a, &launch);
    bed.set_service(&Service::new("web").node_port_at(30_080));
    agent.wait_for_line(&["nodePortAddresses", "matches no address"]);
    wait_until_closed(&agent, true);

    bed.a.add_addresses("eth0", plan::PUBLIC.nth(9));
    wait_until_closed(&agent, false);
    check(&bed, &launch, 0);

    bed.a.remove_addresses("eth0", plan::PUBLIC.nth(9));
    wait_until_closed(&agent, true);
}

fn a_list_that_names_one_family_is_judged_for_each() {
    let bed = Bed::without_proxies();
    let listing = |entries: &[&str]| sluice(json!({"nodePortAddresses": entries}));
    let elsewhere = plan::PUBLIC.cidr(Family::V4);
    let output = check(&bed, &listing(&[&elsewhere]), 1);
    assert_has_line(&output, &["error", "matches no IPv4 address"]);

    let lan = plan::LAN.cidr(Family::V4);
    let output = check(&bed, &listing(&[&lan]), 0);
    assert_has_line(&output, &["warning", "every IPv6 address"]);
    let output = check(&bed, &listing(&[&lan, "localhost"]), 0);
    assert!(!output.contains("IPv6 address"), "{output}");
}

fn a_cluster_cidr_that_misses_the_pod_cidr_is_a_warning() {
    let bed = Bed::without_proxies();
    let launch = sluice(json!({"clusterCIDR": plan::SPARE.to_string()}));
    let output = check(&bed, &launch, 0);
    let agent = bed.start_proxy(&bed.a, &launch);
    for cidr in bed.a.pod_cidr.cidrs() {
        assert_has_line(&output, &["warning", "clusterCIDR", &cidr]);
        agent.wait_for_line(&["clusterCIDR", &cidr]);
    }
    agent.wait_for_metric(PROBLEMS, 2.0);
}

fn services_with_a_closed_family_are_named() {
    let bed = Bed::without_proxies();
    let guarded = |name| {
        let range = plan::LAN.cidr(Family::V4);
        Service::new(name).exposed().source_ranges([range])
    };
    for service in [
        guarded("closed"),
        guarded("single").single_stack(Family::V4),
        guarded("both").source_ranges(plan::LAN.cidrs()),
        Service::new("open").exposed(),
    ] {
        bed.api.put_service(&service);
    }
    let output = check(&bed, &sluice(json!({})), 0);
    assert_has_line(
        &output,
        &["warning", "default/closed", "loadBalancerSourceRanges"],
    );
    assert_has_line(&output, &["fix", "::/0"]);
    assert_eq!(output.matches("default/").count(), 1, "{output}");
}
