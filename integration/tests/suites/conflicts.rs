//! Two Services that claim one frontend.

use serde_json::json;
use sluice_integration::{Bed, Launch, Protocol, Served, Service, eventually, plan};

tests![
    the_oldest_service_wins_on_every_node_and_hands_over,
    a_cluster_ip_beats_an_older_external_ip,
    services_share_an_address_on_different_ports_and_protocols,
];

const CONFLICTS: &str = r#"sluice_problems{kind="conflict"}"#;

/// Creation times are in whole seconds.
fn wait_until_younger_than(service: &Served) {
    let created = service.0["metadata"]["creationTimestamp"]
        .as_str()
        .expect("a time");
    let created: jiff::Timestamp = created.parse().expect("a time");
    eventually("the next second", || {
        jiff::Timestamp::now().as_second() > created.as_second()
    });
}

fn the_oldest_service_wins_on_every_node_and_hands_over() {
    let bed = Bed::without_proxies();
    let [old, young] = bed.a.pods(["old", "young"]);
    let shared = plan::PUBLIC.nth(1);
    let agent = bed.start_proxy(&bed.a, &Launch::default());
    // By name the younger would win, and it comes first in a list.
    let winner = bed.serve(
        &Service::new("zebra").external_ips(shared),
        [old.endpoint()],
    );
    wait_until_younger_than(&winner);
    let loser = bed.serve(
        &Service::new("ant").load_balancer(shared),
        [young.endpoint()],
    );
    bed.start_proxy(&bed.b, &Launch::default());
    for node in [&bed.a, &bed.b] {
        node.assert_reaches(&shared.port(80), &[&old]);
        node.assert_reaches(&loser.cluster_ip(), &[&young]);
    }
    agent.wait_for_line(&["default/ant", "default/zebra"]);
    eventually("a conflict in the metrics", || {
        agent.metric(CONFLICTS) > 0.0
    });

    bed.set_endpoints(&winner, []);
    bed.outside.assert_refused(&shared.port(80));

    bed.api.delete(&winner.path());
    bed.sync();
    for node in [&bed.a, &bed.b] {
        node.assert_reaches(&shared.port(80), &[&young]);
    }
    agent.wait_for_metric(CONFLICTS, 0.0);
}

fn a_cluster_ip_beats_an_older_external_ip() {
    let bed = Bed::start();
    let [client, thief, owner] = bed.a.pods(["client", "thief", "owner"]);
    let ips = plan::SERVICES.nth(80);
    let older = bed.serve(
        &Service::new("a-thief").external_ips(ips),
        [thief.endpoint()],
    );
    client.assert_reaches(&ips.port(80), &[&thief]);

    wait_until_younger_than(&older);
    bed.serve(&Service::new("owner").cluster_ips(ips), [owner.endpoint()]);
    client.assert_reaches(&ips.port(80), &[&owner]);
    client.assert_seen_as(&ips.port(80), client.ips);
}

fn services_share_an_address_on_different_ports_and_protocols() {
    let bed = Bed::start();
    let [tcp, udp, high] = bed.a.pods(["tcp", "udp", "high"]);
    let shared = plan::PUBLIC.nth(1);
    let sharing = |name| Service::new(name).load_balancer(shared);
    let only = |name, protocol| {
        sharing(name).spec(json!({"ports": [{"name": name, "protocol": protocol, "port": 80}]}))
    };
    bed.serve(&only("tcp", "TCP"), [tcp.endpoint()]);
    bed.serve(&only("udp", "UDP"), [udp.endpoint()]);
    bed.serve(&sharing("high").port(81), [high.endpoint()]);
    bed.outside
        .assert_reaches(&shared.port(80).protocol(Protocol::Tcp), &[&tcp]);
    bed.outside
        .assert_reaches(&shared.port(80).protocol(Protocol::Udp), &[&udp]);
    bed.outside.assert_reaches(&shared.port(81), &[&high]);
}
