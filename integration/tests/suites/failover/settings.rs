//! The annotation and the flag, and what an agent reports.

use jiff::Timestamp;
use sluice_integration::{
    Family, Launch, Load, Outcome, Program, Protocol, Service, eventually, journal, wait_for,
};
use sluice_proto::admin::{Evidence, PORT, Reason, ServiceRouting};

use super::scene::{RETRIES, SUSPENSIONS, Scene, status, wait_after_resets, wait_for_suspended};

tests![
    observing_counts_and_changes_no_packet,
    the_annotation_overrides_the_flag_and_applies_at_once,
    a_bad_value_is_an_event_and_the_service_works,
    a_suspension_shows_with_its_evidence_and_time,
];

const FAILOVER_THREADS: [&str; 2] = ["notices", "probes"];

fn has_rules(scene: &Scene) -> bool {
    let tables = Family::BOTH.map(|family| scene.bed.a.table(family));
    tables.iter().any(|table| table.contains("@watched"))
}

fn observing_counts_and_changes_no_packet() {
    let scene = Scene::start();
    let Scene {
        bed, client, far, ..
    } = &scene;
    let service = Service::new("web").affinity(600).failover("observe");
    let web = bed.serve(&service, [far[0].endpoint()]);
    let frontend = web.cluster_ip().protocol(Protocol::Tcp);
    client.assert_reaches(&frontend, &[&far[0]]);
    bed.set_endpoints(&web, far.iter().map(|pod| pod.endpoint()));

    // A reset that was rewritten would now end in silence.
    wait_after_resets(client);
    far[0].stop_listening();
    for _ in 0..3 {
        for target in &frontend {
            assert_eq!(client.probe(target), Outcome::Reset);
        }
        wait_for_suspended(&scene.agent, "TCP", &[&far[0]]);
    }
    assert!(
        status(&scene.agent)
            .suspensions
            .iter()
            .all(|it| it.observed)
    );
    for (metric, observed) in [(RETRIES, 6.0), (SUSPENSIONS, 2.0)] {
        scene
            .agent
            .wait_for_metric(&format!(r#"{metric}{{mode="observe"}}"#), observed);
        assert_eq!(
            scene
                .agent
                .metric(&format!(r#"{metric}{{mode="enabled"}}"#)),
            0.0
        );
    }
}

fn the_annotation_overrides_the_flag_and_applies_at_once() {
    let scene = Scene::start_with(&Launch::of(Program::Sluice).flag("--failover=enabled"));
    let Scene {
        bed, client, far, ..
    } = &scene;
    wait_after_resets(client);
    far[0].stop_listening();
    let web = bed.serve(&Service::new("web"), far.iter().map(|pod| pod.endpoint()));
    let frontend = web.cluster_ip().protocol(Protocol::Tcp);
    for annotated in [Service::new("web"), Service::new("web").failover("enabled")] {
        bed.set_service(&annotated);
        let load = Load::start(&[(client, frontend.clone())]);
        wait_for_suspended(&scene.agent, "TCP", &[&far[0]]);
        load.assert_no_failures();

        bed.set_service(&Service::new("web").failover("disabled"));
        for target in &frontend {
            eventually("a refusal", || client.probe(target) == Outcome::Reset);
        }
        assert_eq!(status(&scene.agent).suspensions, []);
    }
}

fn a_bad_value_is_an_event_and_the_service_works() {
    let scene = Scene::start();
    let Scene {
        bed, client, far, ..
    } = &scene;
    let web = bed.serve(&Service::new("web").failover("on\x1b"), [far[0].endpoint()]);
    client.assert_reaches(&web.cluster_ip(), &[&far[0]]);
    let event = wait_for("the Event", || {
        let mut events = bed.api.events_of_proxies().into_iter();
        events
            .find(|event| event["reason"] == "InvalidAnnotation")
            .ok_or("none")
    });
    assert_eq!(event["regarding"]["uid"], web.0["metadata"]["uid"]);
    assert_eq!(
        event["note"],
        r#"the annotation sluice/failover is ignored: "on\u{1b}" is not enabled, observe or disabled"#
    );

    // While no Service uses failover, it has no rule and no thread.
    let threads = scene.agent.threads();
    assert!(
        threads
            .iter()
            .all(|it| !FAILOVER_THREADS.contains(&&*it.comm))
    );
    assert!(!has_rules(&scene));
    bed.set_service(&Service::new("web").failover("observe"));
    assert!(has_rules(&scene));
    scene.agent.wait_for_metric("sluice_problems", 0.0);
    bed.set_service(&Service::new("web"));
    assert!(!has_rules(&scene));
}

fn a_suspension_shows_with_its_evidence_and_time() {
    let scene = Scene::start();
    let Scene {
        agent, client, far, ..
    } = &scene;
    let web = scene.serve(Service::new("web"));
    let before = Timestamp::now();
    far[0].stop_listening();
    let _load = Load::start(&[(client, web.cluster_ip().protocol(Protocol::Tcp))]);
    wait_for_suspended(agent, "TCP", &[&far[0]]);
    agent.wait_for_line(&[
        "suspended",
        &far[0].ips.v4.to_string(),
        "default/web",
        "refused",
    ]);

    let routing = agent.get(PORT, "/v1/services/default/web").json();
    let routing: ServiceRouting = serde_json::from_value(routing).expect("a routing");
    let endpoints = routing.ports.iter().flat_map(|port| &port.endpoints);
    let reasons = endpoints.flat_map(|endpoint| endpoint.pools.values());
    assert_eq!(reasons.filter(|&&it| it == Reason::Suspended).count(), 2);
    assert_eq!(routing.suspensions.len(), 2);
    for suspension in &routing.suspensions {
        assert_eq!(suspension.evidence, Evidence::Refused);
        assert!((before..Timestamp::now()).contains(&suspension.since));
    }

    far[0].recover();
    wait_for_suspended(agent, "TCP", &[]);
    let body = agent.get(PORT, "/v1/journal?service=default/web").body;
    let mut told = Vec::new();
    for entry in journal::entries(&body) {
        if let Some(suspension) = entry.suspension {
            assert_eq!(entry.moves.len(), 1);
            assert_eq!(entry.moves[0].address, suspension.address);
            told.push((entry.moves[0].reason, suspension.until.is_some()));
        }
    }
    let [began, ended] = [(Reason::Suspended, false), (Reason::Ready, true)];
    assert_eq!(told, [began, began, ended, ended]);
}
