//! A Node that is late, bare or gone, and settings that do not fit it.

use super::*;
use crate::routing::DetectLocal;

fn put_node(ips: &[&str], pod_cidrs: &[&str]) -> Update {
    let node = Node {
        ips: ips.iter().map(|text| ip(text)).collect(),
        pod_cidrs: pod_cidrs.iter().map(|text| text.parse().unwrap()).collect(),
        ..Node::default()
    };
    Update::Node(Change::Put(name("node"), node))
}

fn interfaces() -> Update {
    Update::Addresses(["192.168.0.1", "192.168.9.1", "fd00::1"].map(ip).into())
}

fn node_port_ips(routing: &Routing) -> String {
    let families = routing.addresses().iter();
    families.flat_map(|family| &family.node_ports).join(" ")
}

#[test]
fn a_node_that_comes_back_bare_keeps_what_was_known() {
    let mut routing = Routing::new(settings());
    routing.apply(interfaces());
    assert_eq!(node_port_ips(&routing), "");
    routing.apply(put_node(&["192.168.0.1", "fd00::1"], &["10.1.0.0/24"]));
    let shapes = routing.shapes().to_vec();

    routing.apply(Update::Node(Change::Remove(name("node"))));
    routing.apply(put_node(&[], &[]));
    assert_eq!(node_port_ips(&routing), "192.168.0.1 fd00::1");
    assert_eq!(routing.shapes(), shapes);

    routing.apply(put_node(&["192.168.9.1"], &[]));
    assert_eq!(node_port_ips(&routing), "192.168.9.1");
}

#[test]
fn a_bind_address_on_loopback_leaves_the_nodes_ip_the_primary_one() {
    let mut routing = Routing::new(Settings {
        bind_address: Some(ip("127.0.0.1")),
        ..settings()
    });
    routing.apply(interfaces());
    routing.apply(put_node(&["192.168.0.1"], &[]));
    assert_eq!(node_port_ips(&routing), "192.168.0.1");
}

#[test]
fn a_node_is_leaving_whenever_it_is_known_not_to_exist() {
    let none = || Update::Node(Change::Replace(Vec::new()));
    let mut routing = Routing::new(settings());
    assert!(!routing.is_leaving());
    for (update, leaving) in [
        (none(), true),
        (put_node(&[], &[]), false),
        (none(), true),
        (none(), true),
        (put_node(&[], &[]), false),
        (Update::Node(Change::Remove(name("node"))), true),
    ] {
        routing.apply(update.clone());
        assert_eq!(routing.is_leaving(), leaving, "{update:?}");
    }
}

#[test]
fn an_earlier_table_tells_the_primary_address_if_it_names_just_one() {
    for (inherited, expected) in [
        (
            vec![("192.168.0.1", 30_000), ("fd00::1", 30_000)],
            "192.168.0.1 fd00::1",
        ),
        (
            vec![("192.168.0.1", 30_000), ("192.168.9.1", 80)],
            "192.168.0.1",
        ),
        (
            vec![("192.168.0.1", 30_000), ("203.0.113.1", 30_000)],
            "192.168.0.1",
        ),
        (vec![("192.168.0.1", 30_000), ("192.168.9.1", 30_000)], ""),
        (vec![], ""),
    ] {
        let mut web = service("10.96.0.1");
        web.ports[0].node_port = Some(30_000);
        let mut routing = Routing::new(settings());
        routing.apply(interfaces());
        routing.apply(put_service("web", web));
        let frontends = inherited.iter().map(|&(ip, port)| frontend(ip, port));
        routing.inherit(frontends);
        assert_eq!(node_port_ips(&routing), expected, "{inherited:?}");
    }
}

#[test]
fn only_a_family_that_should_have_node_ports_is_missed() {
    let cidrs = |text: &str| {
        NodePortAddresses::of(text.split(' ').map(|cidr| cidr.parse().unwrap()).collect())
    };
    let dual = &["192.168.0.1", "fd00::1"][..];
    for (setting, node_ips, expected) in [
        (NodePortAddresses::PRIMARY, dual, vec![]),
        (NodePortAddresses::PRIMARY, &["192.168.0.1"], vec![]),
        (NodePortAddresses::PRIMARY, &["203.0.113.1"], vec![None]),
        (NodePortAddresses::PRIMARY, &[], vec![None]),
        (cidrs("10.0.0.0/8"), dual, vec![Some(Family::Ip)]),
        (cidrs("10.0.0.0/8 fc00::/8"), dual, vec![None]),
        (
            cidrs("192.168.0.0/16 fc00::/8"),
            dual,
            vec![Some(Family::Ip6)],
        ),
        (cidrs("192.168.0.0/16 fc00::/8"), &["192.168.0.1"], vec![]),
        (cidrs("192.168.0.0/16 ::1/128"), dual, vec![]),
        (cidrs("127.0.0.1/32 ::1/128"), dual, vec![None]),
    ] {
        let mut routing = Routing::new(Settings {
            node_port_addresses: setting.clone(),
            ..settings()
        });
        routing.apply(interfaces());
        routing.apply(put_node(node_ips, &[]));
        let expected = expected
            .into_iter()
            .map(|family| Mismatch::NoNodePortAddress {
                setting: setting.clone(),
                family,
            });
        assert_eq!(routing.mismatches(), expected.collect_vec(), "{node_ips:?}");
    }
}

#[test]
fn each_pod_cidr_must_lie_inside_the_cluster_cidr() {
    let mut routing = Routing::new(Settings {
        detect_local: DetectLocal::ClusterCidr(vec!["10.1.0.0/16".parse().unwrap()]),
        ..settings()
    });
    routing.apply(interfaces());
    for (pods, outside) in [
        ("10.1.7.0/24", false),
        ("10.2.7.0/24", true),
        ("10.0.0.0/8", true),
        ("fd00:1::/64", true),
    ] {
        routing.apply(put_node(&["192.168.0.1"], &[pods]));
        let expected = outside.then(|| Mismatch::PodCidrOutside(pods.parse().unwrap()));
        assert_eq!(routing.mismatches(), expected.as_slice());
    }
}
