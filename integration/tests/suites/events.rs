//! Kubernetes Events, under the role that kube-proxy has.

use std::net::{Ipv4Addr, TcpListener};

use serde_json::{Value, json};
use sluice_integration::{Bed, Launch, Proxy, Service, eventually, wait_for};

tests![
    starting_is_announced_on_the_node,
    a_taken_health_check_port_is_reported_and_tried_again,
    taken_ports_of_its_own_are_reported_and_tried_again,
    a_taken_port_can_be_made_fatal,
    the_node_proxier_role_is_enough,
];

const UNBOUND: &str = r#"sluice_problems{kind="bind"}"#;

#[track_caller]
fn wait_for_event(bed: &Bed, reason: &str) -> Value {
    wait_for(&format!("the Event {reason}"), || {
        let events = bed.api.events_of_proxies();
        events
            .iter()
            .find(|event| event["reason"] == reason)
            .cloned()
            .ok_or(events)
    })
}

fn occupy(bed: &Bed, port: u16) -> TcpListener {
    let bind = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    bed.a.netns.enter(bind).expect("a free port")
}

fn starting_is_announced_on_the_node() {
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &Launch::default());
    let event = wait_for_event(&bed, "Starting");
    assert_eq!(event["type"], "Normal");
    assert_eq!(
        [&event["regarding"]["kind"], &event["regarding"]["name"]],
        ["Node", &bed.a.name]
    );
}

fn a_taken_health_check_port_is_reported_and_tried_again() {
    const PORT: u16 = 30_080;
    let bed = Bed::start();
    let (agent, backend, squatter) = (bed.proxy(&bed.a), bed.a.pod("backend"), occupy(&bed, PORT));
    let service = Service::new("web")
        .exposed()
        .external_local()
        .spec(json!({"healthCheckNodePort": PORT}));
    let web = bed.serve(&service, [backend.endpoint()]);
    bed.outside
        .assert_reaches(&web.load_balancer(), &[&backend]);
    let event = wait_for_event(&bed, "FailedToStartServiceHealthcheck");
    assert_eq!(event["type"], "Warning");
    assert_eq!(
        [&event["regarding"]["kind"], &event["regarding"]["name"]],
        ["Service", "web"]
    );
    agent.wait_for_line(&["default/web", &PORT.to_string()]);
    agent.wait_for_metric(UNBOUND, 1.0);

    drop(squatter);
    agent.wait_for_metric(UNBOUND, 0.0);
    let response = bed.outside.get((bed.a.ips.v4, PORT).into(), "/");
    assert_eq!(response.expect("an answer").status, 200);
}

fn taken_ports_of_its_own_are_reported_and_tried_again() {
    let bed = Bed::without_proxies();
    let squatters = [Proxy::HEALTH_PORT, Proxy::METRICS_PORT].map(|port| occupy(&bed, port));
    let agent = bed.start_proxy(&bed.a, &Launch::default());
    for port in [Proxy::HEALTH_PORT, Proxy::METRICS_PORT] {
        agent.wait_for_line(&[&port.to_string(), "in use"]);
    }
    let event = wait_for_event(&bed, "FailedToStartProxierHealthcheck");
    assert_eq!(
        [&event["type"], &event["regarding"]["name"]],
        ["Warning", &bed.a.name]
    );

    drop(squatters);
    eventually("health", || agent.health("/healthz").status == 200);
    agent.wait_for_metric(UNBOUND, 0.0);
}

fn a_taken_port_can_be_made_fatal() {
    let bed = Bed::without_proxies();
    let launch = Launch::default().config(json!({"bindAddressHardFail": true}));
    for port in [Proxy::HEALTH_PORT, Proxy::METRICS_PORT] {
        let _squatter = occupy(&bed, port);
        let finished = bed.run_proxy(&bed.a, &launch);
        assert!(!finished.status.success(), "{finished:?}");
        assert!(finished.output.contains(&port.to_string()), "{finished:?}");
    }
}

fn the_node_proxier_role_is_enough() {
    let bed = Bed::start();
    bed.patch_node(&bed.a, &json!({}));
    wait_for_event(&bed, "Starting");
    let metrics = bed.proxy(&bed.a).metrics();
    let errors = metrics
        .select("sluice_api_errors_total")
        .filter(|sample| sample.value > 0.0);
    assert_eq!(errors.count(), 0);
    let lists: Vec<_> = metrics
        .select("sluice_api_lists_total")
        .map(|sample| sample.value)
        .collect();
    assert_eq!(lists, [1.0; 4], "one list of each resource");
}
