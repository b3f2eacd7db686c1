mod localhost;
mod node;
mod reserved;
mod suspended;

use std::sync::Arc;

use fastrand::Rng;
use itertools::Itertools;
use sluice_proto::netlink::Family;

use super::fixtures::*;
use super::*;

fn pools(slices: &[&str]) -> [String; 2] {
    let mut routing = routing();
    routing.apply(put_service("web", service("10.96.0.1")));
    for (number, endpoints) in slices.iter().enumerate() {
        routing.apply(put_slice(&number.to_string(), slice("web", endpoints)));
    }
    members(&routing)
}

/// The last byte of each endpoint in the Cluster pool, and in the Local pool.
fn members(routing: &Routing) -> [String; 2] {
    let port = routing.everything().exactly_one().ok().unwrap();
    Policy::ALL.map(|pool| {
        let members = port.endpoints.iter().filter(|(_, s)| s.is_in(pool));
        members
            .map(|(target, _)| target.ip.to_string().replace("10.1.0.", ""))
            .join(" ")
    })
}

#[test]
fn each_pool_takes_ready_endpoints_or_else_draining_ones() {
    for (endpoints, cluster, local) in [
        ("", "", ""),
        ("1, 2 here, 3 nowhere", "1 2 3", "2"),
        ("1, 2 draining, 3 unready, 4 serving, 5 stopped", "1", ""),
        ("2 draining, 3 unready, 4 serving, 5 stopped", "2", ""),
        ("3 unready here, 4 serving here, 5 stopped here", "", ""),
        ("1, 2 draining here", "1", "2"),
        ("1 here, 2 draining here", "1", "1"),
        ("1 draining, 2 draining here", "1 2", "2"),
    ] {
        assert_eq!(pools(&[endpoints]), [cluster, local], "{endpoints}");
    }
}

#[test]
fn hints_count_only_when_every_ready_endpoint_has_them() {
    for (endpoints, cluster, local) in [
        ("1 east, 2 west", "1", ""),
        ("1 east, 2 west, 3", "1 2 3", ""),
        ("1 east, 2 west, 3 unready", "1", ""),
        ("1 west, 2 west", "1 2", ""),
        ("1 east unready, 2 west", "2", ""),
        ("1 east draining, 2 west draining", "1 2", ""),
        ("1 east, 2 west here", "1", "2"),
        ("1 for-us west, 2 for-others east", "1", ""),
        ("1 for-others west, 2 for-others east", "2", ""),
        ("1 for-us west, 2 east", "2", ""),
    ] {
        assert_eq!(pools(&[endpoints]), [cluster, local], "{endpoints}");
    }
}

#[test]
fn of_an_endpoint_listed_twice_the_healthier_entry_wins() {
    for (one, other, cluster, local) in [
        ("1, 2", "1", "1 2", ""),
        ("1 stopped here", "1", "1", ""),
        ("1 draining, 2", "1", "1 2", ""),
        ("1", "1 here", "1", "1"),
        // The address has passed to a new pod, which is not ready yet.
        ("1 draining", "1 unready", "", ""),
    ] {
        assert_eq!(pools(&[one, other]), [cluster, local], "{one} + {other}");
        assert_eq!(pools(&[other, one]), [cluster, local], "{other} + {one}");
    }
}

#[test]
fn each_condition_has_its_own_default() {
    let (yes, no) = (Some(true), Some(false));
    for ((ready, serving, terminating), state) in [
        ((None, None, None), State::Ready),
        ((yes, no, yes), State::Ready),
        ((no, None, None), State::Serving),
        ((no, None, yes), State::Draining),
        ((no, no, None), State::Unready),
        ((no, no, yes), State::Stopped),
    ] {
        assert_eq!(State::new(ready, serving, terminating), state);
    }
}

#[test]
fn a_frontend_goes_to_the_cluster_ip_then_the_oldest_then_the_first_name() {
    let claiming = |cluster_ip, created| Service {
        created,
        external_ips: vec![ip("10.96.0.9")],
        ..service(cluster_ip)
    };
    let mut routing = routing();
    routing.apply(put_service("d", claiming("10.96.0.1", 2)));
    routing.apply(put_service("b", claiming("10.96.0.2", 1)));
    routing.apply(put_service(
        "z",
        Service {
            created: 9,
            ..service("10.96.0.9")
        },
    ));
    routing.apply(put_service("c", claiming("10.96.0.3", 2)));
    for successor in ["z", "b", "c", "d"] {
        let owner = routing.owner(frontend("10.96.0.9", 80)).unwrap();
        assert_eq!(owner.service, name(successor));
        routing.apply(Update::Services(Change::Remove(name(successor))));
    }
    assert_eq!(routing.owner(frontend("10.96.0.9", 80)), None);
}

#[test]
fn node_ports_answer_on_the_selected_addresses() {
    let cidrs =
        |cidrs: &[&str]| NodePortAddresses::of(cidrs.iter().map(|c| c.parse().unwrap()).collect());
    let and_primary = |cidr| NodePortAddresses {
        primary: true,
        ..cidrs(&[cidr])
    };
    let all = "192.168.0.1 192.168.9.1";
    for (selection, node_ip, expected) in [
        (
            NodePortAddresses::PRIMARY,
            Some("192.168.0.1"),
            "192.168.0.1",
        ),
        (NodePortAddresses::PRIMARY, Some("203.0.113.1"), ""),
        (NodePortAddresses::PRIMARY, None, ""),
        (NodePortAddresses::PRIMARY, Some("fd00::1"), ""),
        (
            cidrs(&["192.168.9.0/24", "127.0.0.0/8"]),
            None,
            "192.168.9.1",
        ),
        (cidrs(&["169.254.0.0/16"]), None, "169.254.1.1"),
        (cidrs(&["0.0.0.0/0"]), None, all),
        (cidrs(&["fd00::/8"]), None, all),
        (and_primary("192.168.9.0/24"), Some("192.168.0.1"), all),
        (and_primary("192.168.9.0/24"), None, "192.168.9.1"),
        (and_primary("fd00::/8"), None, ""),
        (and_primary("0.0.0.0/0"), None, all),
    ] {
        let settings = Settings {
            node_port_addresses: selection.clone(),
            ..settings()
        };
        let node = Node {
            ips: node_ip.map(ip).into_iter().collect(),
            ..Node::default()
        };
        let interfaces = [
            "127.0.0.1",
            "169.254.1.1",
            "10.96.0.10",
            "192.168.9.1",
            "192.168.0.1",
        ];
        let services = ["10.96.0.0/12".parse().unwrap()];
        let addresses = settings.addresses(Family::Ip, &node, &interfaces.map(ip), &services);
        assert_eq!(
            addresses.node_ports.iter().join(" "),
            expected,
            "{selection:?}"
        );
    }
}

#[test]
fn source_ranges_are_merged_and_admit_the_load_balancer_with_the_node() {
    for (ranges, expected) in [
        ("10.0.0.0/8 10.1.0.0/16 10.0.0.0/8", "10.0.0.0/8"),
        ("10.0.0.0/8 0.0.0.0/0", "all"),
        ("::/0", ""),
        ("", ""),
        ("fd00::/8", ""),
        ("192.168.0.0/24", "192.168.0.0/24 203.0.113.1/32"),
    ] {
        let web = Service {
            load_balancer_ips: vec![ip("203.0.113.1")],
            source_ranges: Some(
                ranges
                    .split_whitespace()
                    .map(|range| range.parse().unwrap())
                    .collect(),
            ),
            ..service("10.96.0.1")
        };
        let route = routing()
            .apply(put_service("web", web))
            .remove(0)
            .route
            .unwrap();
        let guard = route.guard(Exposure::LoadBalancer);
        let admitted = guard.map_or("all".to_owned(), |ranges| ranges.iter().join(" "));
        assert_eq!(admitted, expected, "{ranges}");
    }
}

#[test]
fn one_endpoints_change_mentions_no_other() {
    let mut routing = routing();
    routing.apply(put_service("web", service("10.96.0.1")));
    let many = (2..1000).join(", ");
    routing.apply(put_slice("s", slice("web", &format!("1, {many}"))));
    let changes = routing.apply(put_slice("s", slice("web", &format!("1 unready, {many}"))));
    assert_eq!(changes.len(), 1);
    assert_eq!(changes[0].endpoints.len(), 1);
}

type Published = BTreeMap<PortId, (Arc<Route>, BTreeMap<Target, Membership>)>;

fn publish(ports: &mut Published, change: PortChange) {
    let (previous, mut endpoints) = ports.remove(&change.port).unzip();
    assert_eq!(previous, change.previous);
    let endpoints = endpoints.get_or_insert_default();
    for ((target, _), before) in change.endpoints.iter().zip(&change.before) {
        assert_eq!(endpoints.get(target).copied().unwrap_or_default(), *before);
    }
    endpoints.extend(change.endpoints);
    endpoints.retain(|_, membership| *membership != Membership::default());
    ports.extend(
        change
            .route
            .map(|route| (change.port, (route, endpoints.clone()))),
    );
}

/// A new `Routing` that is told only of the objects that exist now.
fn from_scratch(routing: &Routing) -> Routing {
    fn list<'a, T: Clone + 'a>(
        objects: impl IntoIterator<Item = (&'a ObjectName, &'a T)>,
    ) -> Change<T> {
        Change::Replace(
            objects
                .into_iter()
                .map(|(n, o)| (n.clone(), Some(o.clone())))
                .collect(),
        )
    }
    let mut fresh = Routing::new(routing.settings.clone());
    fresh.apply(Update::Node(Change::Put(
        name("node"),
        routing.node.clone(),
    )));
    fresh.apply(Update::Addresses(routing.interfaces.clone()));
    let dialled = routing
        .api_server()
        .iter()
        .map(|at| (at.ip, at.port).into());
    fresh.apply(Update::ApiServer(dialled.collect()));
    fresh.apply(Update::ServiceCidrs(list(&routing.service_cidrs)));
    fresh.apply(Update::Slices(list(&routing.slices)));
    let services = routing.services.iter();
    let services = services.map(|(name, service)| (name.clone(), Some(*service.clone())));
    fresh.apply(Update::Services(Change::Replace(services.collect())));
    fresh
}

#[test]
fn any_history_routes_as_a_build_from_scratch_does() {
    for seed in 0..100 {
        let (mut dice, mut routing) = (Dice(Rng::with_seed(seed)), Routing::new(settings()));
        let mut incremental = Published::new();
        for step in 0..60 {
            for change in routing.apply(dice.update()) {
                publish(&mut incremental, change);
            }
            let (fresh, mut expected) = (from_scratch(&routing), Published::new());
            fresh
                .everything()
                .for_each(|change| publish(&mut expected, change));
            assert_eq!(incremental, expected, "seed {seed}, step {step}");
            let shares = |routing: &Routing| -> BTreeMap<_, _> {
                routing
                    .everything()
                    .map(|it| (it.port, it.shares))
                    .collect()
            };
            assert_eq!(shares(&routing), shares(&fresh), "seed {seed}, step {step}");
            assert_eq!(routing.sizes(), fresh.sizes(), "seed {seed}, step {step}");
        }
    }
}

#[test]
fn any_history_in_steps_does_too_and_never_gives_a_frontend_to_two_ports() {
    let mut steps = 0;
    for seed in 0..100 {
        let mut dice = Dice(Rng::with_seed(seed));
        let settings = || Settings {
            node_port_addresses: NodePortAddresses::default(),
            ..settings()
        };
        let mut at_once = Routing::new(settings());
        let mut in_steps = Routing::new(settings());
        let mut published = Published::new();
        let mut take = |changes: Vec<PortChange>| {
            for change in changes {
                publish(&mut published, change);
            }
            let frontends = published.values().flat_map(|(route, _)| &route.frontends);
            let is_shared_out = frontends.map(|(frontend, _)| frontend).all_unique();
            assert!(is_shared_out, "seed {seed}");
        };
        for _ in 0..60 {
            let update = dice.update();
            at_once.apply(update.clone());
            take(in_steps.begin(update, dice.0.usize(..3)).changes);
            take(in_steps.go_on(dice.0.usize(..3)));
        }
        while in_steps.is_behind(None) {
            take(in_steps.go_on(1));
            steps += 1;
        }
        let mut expected = Published::new();
        for change in from_scratch(&at_once).everything() {
            publish(&mut expected, change);
        }
        assert_eq!(published, expected, "seed {seed}");
        assert_eq!(in_steps.sizes(), at_once.sizes(), "seed {seed}");
    }
    assert!(steps > 0);
}

#[test]
fn a_list_removes_what_it_lacks_and_keeps_what_it_could_not_read() {
    let mut routing = routing();
    routing.apply(put_service("gone", service("10.96.0.1")));
    routing.apply(put_service("bad", service("10.96.0.2")));
    let list = vec![
        (name("bad"), None),
        (name("new"), Some(service("10.96.0.3"))),
    ];
    routing.apply(Update::Services(Change::Replace(list)));
    let served = routing
        .everything()
        .map(|change| change.port.service)
        .sorted();
    assert_eq!(served.collect_vec(), [name("bad"), name("new")]);
}
