//! NodePorts on localhost.

use super::*;

fn settings_for(mode: Mode, entries: &str) -> Settings {
    let cidrs = entries
        .split_whitespace()
        .filter(|entry| *entry != "primary");
    Settings {
        mode,
        node_port_addresses: NodePortAddresses {
            primary: entries.contains("primary"),
            cidrs: cidrs.map(|cidr| cidr.parse().unwrap()).collect(),
        },
        ..settings()
    }
}

fn web() -> Service {
    let mut web = service("10.96.0.1");
    web.ports[0].node_port = Some(8080);
    web
}

/// The node 192.168.9.1, with one Service whose NodePort and target port are both 8080.
fn serve(settings: Settings, service: Service, endpoints: &str) -> Routing {
    let mut routing = Routing::new(settings);
    let interfaces = ["127.0.0.1", "::1", "192.168.0.1", "192.168.9.1"];
    routing.apply(Update::Addresses(interfaces.map(ip).into()));
    set_node_ip(&mut routing, "192.168.9.1");
    routing.apply(put_service("web", service));
    routing.apply(put_slice("web", slice("web", endpoints)));
    routing
}

fn set_node_ip(routing: &mut Routing, address: &str) {
    let node = Node {
        ips: vec![ip(address)],
        ..Node::default()
    };
    routing.apply(Update::Node(Change::Put(name("node"), node)));
}

fn relay(routing: &Routing) -> String {
    let relays = routing.snapshots().filter_map(|of| routing.relay(&of.port));
    let describe = |r: Relay| format!("{} to {}", r.addresses.iter().join(" "), r.frontend);
    relays.map(describe).join(", ")
}

#[test]
fn the_mode_and_the_addresses_decide_where_localhost_answers() {
    let whole = "0.0.0.0:8080 to 192.168.9.1:8080";
    let single = "127.0.0.1:8080 to 192.168.9.1:8080";
    for (mode, entries, expected) in [
        (Mode::Iptables, "", whole),
        (Mode::Iptables, "0.0.0.0/0", whole),
        (Mode::Iptables, "fd00::/8", whole),
        (Mode::Iptables, "0.0.0.0/1 128.0.0.0/1", single),
        (Mode::Iptables, "192.168.0.0/16", ""),
        (Mode::Iptables, "primary", ""),
        (Mode::Ipvs, "", ""),
        (Mode::Nftables, "0.0.0.0/0", ""),
        (Mode::Ipvs, "primary 127.0.0.0/8", single),
        (Mode::Nftables, "0.0.0.0/0 127.0.0.1/32", single),
        (
            Mode::Nftables,
            "127.0.0.0/8",
            "127.0.0.1:8080 to 10.96.0.1:80",
        ),
    ] {
        let mut settings = settings_for(mode, entries);
        let routing = serve(settings.clone(), web(), "1");
        assert_eq!(relay(&routing), expected, "{mode:?} {entries}");
        settings.localhost_node_ports = false;
        assert_eq!(relay(&serve(settings, web(), "1")), "");
    }
}

#[test]
fn nothing_listens_without_an_endpoint() {
    for (endpoints, listens) in [("", false), ("1 unready", false), ("1 draining", true)] {
        let routing = serve(settings_for(Mode::Iptables, ""), web(), endpoints);
        assert_eq!(!relay(&routing).is_empty(), listens, "{endpoints}");
    }
}

#[test]
fn a_port_that_the_node_needs_is_left_free() {
    let start = || serve(settings_for(Mode::Iptables, ""), web(), "1, 2 unready");
    let mut routing = start();
    set_node_ip(&mut routing, "10.1.0.2");
    assert_eq!(relay(&routing), "", "a pod on the host's network");

    for server in ["127.0.0.1:8080", "192.168.9.1:8080"] {
        let mut routing = start();
        routing.apply(Update::ApiServer(vec![server.parse().unwrap()]));
        assert_eq!(relay(&routing), "", "{server}");
    }
}

#[test]
fn localhost_alone_is_no_mismatch_and_still_gets_the_cluster_pool() {
    let local = Service {
        internal_policy: Policy::Local,
        ..web()
    };
    let settings = settings_for(Mode::Nftables, "127.0.0.0/8 ::1/128");
    let routing = serve(settings, local, "1");
    assert_eq!(routing.mismatches(), []);
    assert_eq!(relay(&routing), "127.0.0.1:8080 to 10.96.0.1:8080");
    let (_, route, exposure) = routing.route_of(frontend("10.96.0.1", 8080)).unwrap();
    assert_eq!(route.pools_of(exposure).0, Policy::Cluster);
    assert_eq!(*route.omitted, []);
}
