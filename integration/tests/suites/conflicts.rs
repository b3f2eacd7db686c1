//! Two Services that claim one frontend.

use serde_json::json;
use sluice_integration::{Bed, Family, Launch, Protocol, Served, Service, eventually, plan};
use sluice_proto::admin as api;

tests![
    the_oldest_service_wins_on_every_node_and_hands_over,
    a_new_winner_costs_one_line_and_is_named_to_every_loser,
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

fn a_new_winner_costs_one_line_and_is_named_to_every_loser() {
    const RIVALS: usize = 8;
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &Launch::default());
    let spec = json!({"externalIPs": [plan::PUBLIC.nth(1).v4], "ports": [{"port": 80}]});
    // The order of their names is that of their ages.
    let rival = |number| Service::new(&format!("rival-{number}")).single_stack(Family::V4);
    let rivals = (0..RIVALS).map(|number| bed.api.put_service(&rival(number).spec(spec.clone())));
    let rivals = Vec::from_iter(rivals);
    let get = |path| agent.get(api::PORT, path).json();

    for (number, winner) in rivals[..RIVALS - 1].iter().enumerate() {
        bed.sync();
        let name = format!("default/{}", winner.name());
        let status: api::Status = serde_json::from_value(get("/v1/status")).expect("a status");
        let names_it =
            |problem: &&api::Problem| problem.message.contains(&format!("{name} has it"));
        let naming = status.problems.iter().filter(names_it);
        assert_eq!(naming.count(), RIVALS - 1 - number, "{status:?}");
        let last = get("/v1/services/default/rival-7");
        assert_eq!(last["ports"][0]["conflicts"][0]["winner"], name);
        bed.api.delete(&winner.path());
    }
    agent.wait_for_metric(CONFLICTS, 0.0);
    agent.wait_for_line(&["default/rival-7 now has"]);
    let lines = ["does not get", "now has"].map(|words| agent.log().matches(words).count());
    assert_eq!(lines, [RIVALS - 1; 2]);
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
