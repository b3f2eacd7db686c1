use expect_test::expect;
use itertools::Itertools;
use serde_json::json;
use sluice_proto::admin as api;

use super::cause::{self, Kind};
use super::compare::{self, View};
use super::report::Explanation;
use crate::clock::at;
use crate::cluster::fixtures::{
    address, endpoints, items, objects, pods, port, service, slice, suspension,
};
use crate::cluster::pod::Obstacle;
use crate::error::{Error, Result};
use crate::fleet::health::Health;
use crate::fleet::traffic::Totals;
use crate::terminal::Report;

/// What the agent thinks, and the numbers of the pods in the kernel's slots.
fn routing(agent: &str, kernel: Option<&str>) -> api::ServiceRouting {
    let slots = |text| api::Slots {
        endpoints: items(text).map(|(number, _)| address(number)).collect(),
        ..api::Slots::default()
    };
    let frontend = api::Frontend {
        address: "10.96.0.1:80".parse().unwrap(),
        kind: api::FrontendKind::ClusterIp,
        pool: api::Pool::Cluster,
        outside_pool: None,
        source_ranges: Vec::new(),
        closed: false,
        kernel: kernel.map(slots),
    };
    let port = api::PortRouting {
        port: port(),
        affinity_seconds: None,
        frontends: vec![frontend],
        conflicts: Vec::new(),
        omitted: Vec::new(),
        localhost: Vec::new(),
        balancing: Default::default(),
        endpoints: endpoints(agent),
    };
    api::ServiceRouting {
        applied: true,
        ports: vec![port],
        suspensions: Vec::new(),
    }
}

fn view(listed: &str, routing: &api::ServiceRouting, health: Health) -> View {
    let slices = [slice(listed)];
    compare::view(
        &service(),
        &service().listings(&slices),
        routing,
        health,
        false,
    )
}

/// The slices say the same as the pods.
fn explanation(listed: &str, answers: &[(&str, Result<View>)]) -> Explanation {
    Explanation::new(&objects(listed, listed), answers, Totals::default(), at(0))
}

#[test]
fn each_difference_names_its_two_sides() {
    for (listed, agent, kernel, expected) in [
        ("1, 2 unready", "1 Ready, 2 NotReady", Some("1"), ""),
        ("1 unready, 1", "1 Ready", Some("1"), ""),
        ("1 draining", "1 Fallback", Some("1"), ""),
        ("1, 2", "1 Ready, 2 OtherZone", Some("1"), ""),
        (
            "1",
            "",
            Some(""),
            "the API lists 10.1.0.1:8080 as ready, and the agent does not know it",
        ),
        (
            "1 unready",
            "1 Ready",
            Some("1"),
            "the API lists 10.1.0.1:8080 as not ready, and the agent says \"ready\"",
        ),
        (
            "",
            "1 Ready",
            Some("1"),
            "the agent has 10.1.0.1:8080, which the API does not list",
        ),
        (
            "1",
            "1 Ready",
            Some("1, 2"),
            "the kernel sends 10.96.0.1:80/TCP to 10.1.0.2:8080, and the agent would not",
        ),
        (
            "1",
            "1 Ready",
            Some(""),
            "the agent would send 10.96.0.1:80/TCP to 10.1.0.1:8080, and the kernel does not",
        ),
        (
            "1",
            "1 Ready",
            None,
            "the agent has the frontend 10.96.0.1:80/TCP, and the kernel does not",
        ),
    ] {
        let view = view(listed, &routing(agent, kernel), Health::Healthy);
        assert_eq!(view.differences.join("; "), expected, "{listed} / {agent}");
    }
    let unserved = api::ServiceRouting {
        applied: true,
        ports: Vec::new(),
        suspensions: Vec::new(),
    };
    let expected = "the API has the frontend 10.96.0.1:80/TCP, and the agent does not";
    assert_eq!(view("", &unserved, Health::Healthy).differences, [expected]);
}

#[test]
fn agreement_counts_only_from_an_agent_that_is_in_step() {
    for (applied, health, sound) in [
        (true, Health::Healthy, true),
        (false, Health::Healthy, false),
        (true, Health::Stale, false),
    ] {
        let routing = api::ServiceRouting {
            applied,
            ..routing("1 Ready", Some("1"))
        };
        let answers = [("a", Ok(view("1", &routing, health)))];
        let report = explanation("1", &answers);
        assert_eq!(report.is_sound(), sound, "{applied} {health}");
    }
}

#[test]
fn frontends_that_nobody_can_use_say_why() {
    let explain = |routing: &api::ServiceRouting| {
        let answers = [("a", Ok(view("1", routing, Health::Healthy)))];
        explanation("1", &answers)
    };
    let mut routing = routing("1 Ready", Some("1"));
    let port = &mut routing.ports[0];
    port.frontends.push(api::Frontend {
        address: "203.0.113.1:80".parse().unwrap(),
        kind: api::FrontendKind::LoadBalancer,
        closed: true,
        ..port.frontends[0].clone()
    });
    assert!(explain(&routing).is_sound());

    let omitted = json!([
        {"address": "0.0.0.0:30080", "reason": "NoNodePortAddress"},
        {"address": "192.0.2.1:80", "reason": "ApiServer"},
    ]);
    routing.ports[0].omitted = serde_json::from_value(omitted).unwrap();
    let report = explain(&routing);
    assert!(!report.is_sound());
    let page = report.page().to_string();
    expect![[r#"
        PORT      FRONTEND        KIND          NODES  LEADS TO
        http/TCP  0.0.0.0:30080   -             a      left out: nodePortAddresses matches no address of the node in this family
        http/TCP  192.0.2.1:80    -             a      left out: it is the API server's address
        http/TCP  10.96.0.1:80    ClusterIP     a      endpoints
        http/TCP  203.0.113.1:80  LoadBalancer  a      closed to all: loadBalancerSourceRanges has no range of this family"#]]
    .assert_eq(&page.lines().skip(2).take(5).join("\n"));
}

#[test]
fn a_node_port_on_localhost_says_whether_it_is_relayed() {
    let mut routing = routing("1 Ready", Some("1"));
    let localhost = json!([
        {"address": "127.0.0.1:30080", "listening": true},
        {"address": "127.0.0.2:30080", "listening": false},
    ]);
    routing.ports[0].localhost = serde_json::from_value(localhost).unwrap();
    let answers = [("a", Ok(view("1", &routing, Health::Healthy)))];
    let report = explanation("1", &answers);
    let page = report.page().to_string();
    let row = |address| page.lines().find(|line| line.contains(address)).unwrap();
    assert!(row("127.0.0.1:30080").ends_with("endpoints; relayed by the agent"));
    assert!(row("127.0.0.2:30080").contains("not relayed"));
}

#[test]
fn a_suspension_is_no_disagreement_and_shows_its_evidence() {
    let mut routing = routing("1 Ready, 2 Suspended", Some("1"));
    routing.suspensions = vec![suspension("2", 5000)];
    let answers = [("a", Ok(view("1, 2", &routing, Health::Healthy)))];
    let report = explanation("1, 2", &answers);
    assert!(report.is_sound());
    expect![[r#"
        PORT      ENDPOINT       POD    NODE  READY  SERVING  TERMINATING  TRAFFIC
        http/TCP  10.1.0.1:8080  web-1  a     true   true     false        yes
        http/TCP  10.1.0.2:8080  web-2  a     true   true     false        no (suspended by failover)

        Suspended by failover:
          10.1.0.2:8080/TCP of shop/web, on a since 00:00:05 UTC: it refused a probe

        API, agent and kernel agree on 1 of 1 node."#]].assert_eq(&report.page().to_string().lines().skip(5).join("\n"));
}

#[test]
fn a_port_without_endpoints_gets_its_cause() {
    let named = |name: &str| {
        let mut service = service();
        service.ports[0].target_name = Some(name.into());
        service
    };
    let manual = |port_name: &str| {
        let mut service = service();
        (service.selector, service.ports[0].name) = ([].into(), port_name.into());
        service
    };
    for (service, listed, present, expected) in [
        (service(), "1", "1", vec![]),
        (service(), "1 draining", "1 deleting", vec![]),
        (service(), "", "", vec![Kind::SelectorMatchesNothing]),
        (
            service(),
            "",
            "1 unready ended",
            vec![Kind::SelectorMatchesNothing],
        ),
        (service(), "1 unready", "1 unready", vec![Kind::ProbesFail]),
        (
            service(),
            "1 stopped",
            "1 unready deleting",
            vec![Kind::PodsNotReady],
        ),
        (
            service(),
            "1 unready",
            "1, 2 unready",
            vec![Kind::SliceLags, Kind::ProbesFail],
        ),
        (named("web"), "", "1", vec![Kind::PortNameDiffers]),
        (manual("http"), "1 unready", "", vec![Kind::NoSelector]),
        (manual("web"), "1", "", vec![Kind::PortNameDiffers]),
    ] {
        let mut pods = pods(present);
        for pod in pods.iter_mut().filter(|pod| !pod.ready) {
            pod.obstacle = Some(Obstacle::Probe {
                container: "app".into(),
            });
        }
        let causes = cause::causes(&service, &[slice(listed)], &pods);
        assert_eq!(
            causes.iter().map(|c| c.kind).collect_vec(),
            expected,
            "{causes:?}"
        );
    }
}

#[test]
fn slices_lag_when_they_describe_a_pod_wrongly() {
    for (listed, present, expected) in [
        (
            "1, 2 unready, 3 draining, 4 stopped",
            "1, 2 unready, 3 deleting, 5 unready",
            "",
        ),
        ("1 unready", "1, 2", "web-1 web-2"),
        ("1, 2, 3", "1 unready, 2 deleting", "web-1 web-2 web-3"),
    ] {
        let lagging = cause::lagging(&service(), &[slice(listed)], &pods(present));
        assert_eq!(lagging.join(" "), expected);
    }
}

#[test]
fn a_thousand_nodes_are_merged_and_the_odd_ones_named() {
    let (listed, names) = (
        "1, 2, 3 unready",
        (0..1000).map(|n| format!("n{n:03}")).collect_vec(),
    );
    let answer = |number: usize| {
        let mut routing = match number {
            7 => return Err(Error::NoAgent),
            8 => routing("1 Ready, 2 OtherZone, 3 Ready", Some("1, 3")),
            _ if number.is_multiple_of(2) => routing("1 Ready, 2 OtherZone, 3 NotReady", Some("1")),
            _ => routing("1 OtherZone, 2 Ready, 3 NotReady", Some("2")),
        };
        let conflict = json!({"address": "203.0.113.1:80", "winner": "shop/older"});
        routing.ports[0].conflicts = vec![serde_json::from_value(conflict).unwrap()];
        Ok(view(listed, &routing, Health::Healthy))
    };
    let answers = names
        .iter()
        .enumerate()
        .map(|(n, name)| (&**name, answer(n)))
        .collect_vec();
    let report = explanation(listed, &answers);
    expect![[r#"
        Service shop/web

        PORT      FRONTEND        KIND       NODES      LEADS TO
        http/TCP  203.0.113.1:80  -          999 nodes  lost conflict: the Service shop/older has it
        http/TCP  10.96.0.1:80    ClusterIP  999 nodes  endpoints

        PORT      ENDPOINT       POD    NODE  READY  SERVING  TERMINATING  TRAFFIC
        http/TCP  10.1.0.1:8080  web-1  a     true   true     false        yes from 500 nodes; no from 499 nodes (hinted for another zone)
        http/TCP  10.1.0.2:8080  web-2  a     true   true     false        yes from 499 nodes; no from 500 nodes (hinted for another zone)
        http/TCP  10.1.0.3:8080  web-3  a     false  false    false        yes from n008; no from 998 nodes (not ready)

        Nodes that disagree:
          n008: the API lists 10.1.0.3:8080 as not ready, and the agent says "ready"

        Nodes that are not confirmed:
          n007: no agent

        API, agent and kernel agree on 998 of 1000 nodes.
    "#]].assert_eq(&report.page().to_string());
}

/// Pod 1 has three times the weight of pod 2, which is halfway through its slow start.
fn weighted(first_in_kernel: u32, shortfall: Option<api::Shortfall>) -> api::ServiceRouting {
    let share = |number, slots, weight, slow_start_percent| api::Share {
        address: address(number),
        slots,
        weight,
        slow_start_percent,
    };
    let pool = api::PoolBalance {
        balance: api::Balance::Random,
        shortfall,
        shares: vec![share("1", 6, 300, None), share("2", 1, 100, Some(50))],
    };
    let mut routing = routing("1 Ready, 2 Ready, 3 ZeroWeight", Some("1, 2"));
    let kernel = routing.ports[0].frontends[0].kernel.as_mut().unwrap();
    kernel.slots.insert(address("1"), first_in_kernel);
    routing.ports[0].balancing.insert(api::Pool::Cluster, pool);
    routing
}

#[test]
fn shares_show_with_their_reasons_and_are_compared_with_the_kernel() {
    let answer = |kernel, shortfall| {
        let routing = weighted(kernel, shortfall);
        Ok(view("1, 2, 3", &routing, Health::Healthy))
    };
    let right = 6;
    assert!(explanation("1, 2, 3", &[("a", answer(right, None))]).is_sound());

    let past_cap = || answer(right, Some(api::Shortfall::NoRoomForBuckets));
    assert!(!explanation("1, 2, 3", &[("a", past_cap())]).is_sound());
    let answers = [("a", past_cap()), ("b", answer(2, None))];
    expect![[r#"
        Service shop/web

        PORT      FRONTEND      KIND       NODES  LEADS TO
        http/TCP  10.96.0.1:80  ClusterIP  all    endpoints

        PORT      ENDPOINT       POD    NODE  READY  SERVING  TERMINATING  TRAFFIC        SHARE
        http/TCP  10.1.0.1:8080  web-1  a     true   true     false        yes            85.7 % (weight 300)
        http/TCP  10.1.0.2:8080  web-2  a     true   true     false        yes            14.3 % (weight 100, slow start at 50 %)
        http/TCP  10.1.0.3:8080  web-3  a     true   true     false        no (weight 0)  -

        Not balanced as the Service asks:
          a: it draws at random, because its buckets do not fit under the node's cap: set sluice/balance to random on Services that need no hashing

        Nodes that disagree:
          b: for 10.96.0.1:80/TCP, the agent would give 10.1.0.1:8080 6 slots, and the kernel has 2

        API, agent and kernel agree on 1 of 2 nodes.
    "#]].assert_eq(&explanation("1, 2, 3", &answers).page().to_string());
}
