use expect_test::expect;
use itertools::Itertools;
use sluice_proto::admin::{self as api, Counts, Refusal};

use super::clients::senders;
use super::report::{Column, Layout, Top};
use crate::clock::at;
use crate::cluster::fixtures::{address, pods, service, slice};
use crate::error::Error;
use crate::fleet::admin::Scope;
use crate::fleet::simulated::{self, NODES, SERVICES, peak_memory, traffic_of};
use crate::fleet::traffic::{MOST_CLIENTS, Totals};
use crate::terminal::Report;

fn answer(services: Vec<api::ServiceTraffic>) -> api::Traffic {
    api::Traffic {
        recent_seconds: 10.0,
        services,
        ..api::Traffic::default()
    }
}

fn new(count: u64) -> Counts {
    Counts {
        new: count,
        recently_new: count / 2,
        ..Counts::default()
    }
}

fn client(address: std::net::IpAddr, packets: u64) -> api::Client {
    api::Client {
        address,
        destination: "10.96.0.1:81".parse().unwrap(),
        protocol: "TCP".into(),
        reason: Refusal::UndefinedPort,
        packets,
        seconds_ago: 2.2,
    }
}

#[test]
fn a_services_endpoints_and_clients_have_their_pods_names() {
    let endpoint = |number, counts| api::EndpointTraffic {
        frontend: "10.96.0.1:80".parse().unwrap(),
        protocol: "TCP".into(),
        address: address(number),
        counts,
    };
    let mut totals = Totals::default();
    for (node, sender) in [("a", "7"), ("b", "8"), ("c", "9")] {
        let stuck = Counts {
            abandoned: 4,
            ..new(20)
        };
        let web = api::ServiceTraffic {
            service: "shop/web".into(),
            counts: Counts {
                refused: [(Refusal::UndefinedPort, 5)].into(),
                abandoned: 4,
                ..new(62)
            },
            frontends: Vec::new(),
            endpoints: vec![
                endpoint("1", stuck),
                endpoint("2", new(40)),
                endpoint("4", new(2)),
            ],
            clients: vec![client(address(sender).ip(), 5)],
        };
        let uncounted = u64::from(node == "b");
        totals.add(
            node,
            api::Traffic {
                uncounted,
                ..answer(vec![web])
            },
        );
    }
    let outcomes = [
        ("a", Ok(())),
        ("b", Ok(())),
        ("c", Ok(())),
        ("d", Err(Error::NoAgent)),
    ];
    let scope = Scope::Service("shop/web".into());
    let mut top = Top::new(at(0), &scope, &outcomes, &totals, Layout::default());
    let senders = senders(pods("7, 8 host, 9 ended")).into_iter().collect();
    top.add_service(
        &service(),
        &[slice("1, 2, 3")],
        totals.take("shop/web"),
        &senders,
    );
    assert!(!top.is_whole());
    expect![[r#"
        Connections to the Service shop/web, on 3 of 4 nodes, at 00:00:00 UTC

        SERVICE   NEW/S  NEW  OPEN  UNANSWERED  ABANDONED  REFUSED/S  REFUSED  WHY
        shop/web  9.3    186  0     0           12         0          15       undefined port

        ENDPOINT           POD                 NODE  NEW/S  NEW  OPEN  UNANSWERED  ABANDONED
        10.1.0.2:8080/TCP  web-2               a     6.0    120  0     0           0
        10.1.0.1:8080/TCP  web-1               a     3.0    60   0     0           12
        10.1.0.4:8080/TCP  (no longer listed)  -     0.3    6    0     0           0
        10.1.0.3:8080/TCP  web-3               a     0      0    0     0           0

        REFUSED CLIENT  POD           DIALLED           WHY             PACKETS  LAST     BY
        10.1.0.7        shop/web-7    10.96.0.1:81/TCP  undefined port  5        2 s ago  a
        10.1.0.8        (the node a)  10.96.0.1:81/TCP  undefined port  5        2 s ago  b
        10.1.0.9        -             10.96.0.1:81/TCP  undefined port  5        2 s ago  c

        Not everything fitted:
          b: some connections or refusals did not fit into the kernel's counters

        Nodes that are left out:
          d: no agent
    "#]]
    .assert_eq(&top.page().to_string());
}

#[test]
fn a_thousand_nodes_with_five_thousand_services_fit_on_a_screen_and_in_memory() {
    let mut totals = Totals::default();
    let peak = peak_memory(|| {
        for node in 0..NODES {
            // Each node uses a fifth of the Services.
            let used = (node % 5..SERVICES).step_by(5);
            let counts = |service| match service {
                7 => Counts {
                    unanswered: 1,
                    ..new(1)
                },
                8 => Counts {
                    refused: [(Refusal::NoEndpoint, 10)].into(),
                    recently_refused: [(Refusal::NoEndpoint, 10)].into(),
                    ..Counts::default()
                },
                _ => new(service.into()),
            };
            let services = used.map(|service| traffic_of(service, counts(service)));
            totals.add(&simulated::node(node), answer(services.collect()));
        }
    });
    assert!(peak < 4, "{peak} MiB");
    assert_eq!(totals.services[&simulated::id(4999)].sum.new, 200 * 4999);

    let names = (0..NODES).map(simulated::node).collect_vec();
    let outcomes = names.iter().map(|name| (&**name, Ok(()))).collect_vec();
    let layout = Layout {
        sort_by: Column::New,
        all: false,
    };
    let mut top = Top::new(at(0), &Scope::All, &outcomes, &totals, layout);
    top.add_services(totals);
    let page = top.page().to_string();
    let lines = page.lines().collect_vec();
    assert_eq!(lines.len(), 26);
    expect![[r#"
        Connections to all namespaces, on 1000 of 1000 nodes, at 00:00:00 UTC

        SERVICE     NEW/S  NEW     OPEN  UNANSWERED  ABANDONED  REFUSED/S  REFUSED  WHY
        shop/s4999  49980  999800  0     0           0          0          0
        shop/s4998  49980  999600  0     0           0          0          0
          and 4980 more; -o json has all
          1 of those with unanswered or abandoned connections: --sort-by=unanswered
          1 of those with recent refusals: --sort-by=refused"#]]
    .assert_eq(&[&lines[..5], &lines[23..]].concat().join("\n"));
}

#[test]
fn of_a_flood_of_clients_the_most_insistent_are_kept() {
    let mut totals = Totals::default();
    let peak = peak_memory(|| {
        for node in 0..NODES {
            let clients = (0..200).map(|number| client(simulated::ip(2, number), 1));
            let insistent = client(simulated::ip(3, node), node.into());
            let mut service = traffic_of(0, Counts::default());
            service.clients = clients.chain([insistent]).collect();
            totals.add(&simulated::node(node), answer(vec![service]));
        }
    });
    assert_eq!(peak, 0);
    let sum = totals.take(&simulated::id(0));
    let packets = sum.clients.iter().map(|(_, client)| client.packets);
    assert!(packets.eq((900..1000).rev()));
    assert_eq!(sum.omitted_clients, 201_000 - MOST_CLIENTS);
}
