//! Frontends that no Service gets.

use sluice_proto::admin::Omission;

use super::*;

/// Gives a Service a load balancer at this address, and returns why it is left out.
fn omission(routing: &mut Routing, address: &str, port: u16) -> Option<Omission> {
    let mut web = Service {
        cluster_ips: vec![ip("10.96.0.9"), ip("fd00:96::9")],
        load_balancer_ips: vec![ip(address)],
        ..service("10.96.0.9")
    };
    web.ports[0].port = port;
    routing.apply(put_service("web", web));
    let web = name("web");
    let routes = routing
        .routes_of(&web)
        .map(|(_, route)| route)
        .collect_vec();
    let mut served = routes.iter().flat_map(|route| &route.frontends);
    let is_served = served.any(|(own, _)| *own == frontend(address, port));
    let omitted = routes.iter().flat_map(|route| &route.omitted).next();
    assert_eq!(is_served, omitted.is_none());
    omitted.map(|&(_, omission)| omission)
}

#[test]
fn what_the_node_or_the_agent_needs_is_left_out() {
    let mut routing = routing();
    let checked = Service {
        health_check_port: Some(31_000),
        ..service("10.96.0.2")
    };
    routing.apply(put_service("checked", checked));
    routing.apply(put_slice("api", slice("kubernetes", "1, 2 unready")));
    routing.apply(Update::ApiServer(vec!["192.0.2.1:6443".parse().unwrap()]));
    for (address, port, expected) in [
        ("127.0.0.9", 80, Some(Omission::SpecialAddress)),
        ("::1", 80, Some(Omission::SpecialAddress)),
        ("0.0.0.0", 80, Some(Omission::SpecialAddress)),
        ("169.254.1.1", 80, Some(Omission::SpecialAddress)),
        ("fe80::1", 80, Some(Omission::SpecialAddress)),
        ("224.0.0.18", 80, Some(Omission::SpecialAddress)),
        ("ff02::1", 80, Some(Omission::SpecialAddress)),
        ("255.255.255.255", 67, Some(Omission::SpecialAddress)),
        ("192.0.2.1", 6443, Some(Omission::ApiServer)),
        ("192.0.2.1", 443, None),
        ("10.1.0.2", 8080, Some(Omission::ApiServer)),
        ("192.168.9.1", 10_256, Some(Omission::AgentPort)),
        ("203.0.113.1", 10_256, None),
        ("192.168.0.1", 31_000, Some(Omission::HealthCheckPort)),
        ("192.168.9.1", 31_000, None),
        ("192.168.0.1", 443, None),
    ] {
        assert_eq!(
            omission(&mut routing, address, port),
            expected,
            "{address} {port}"
        );
    }
}

#[test]
fn an_agent_that_dials_a_cluster_ip_keeps_it() {
    let mut routing = routing();
    routing.apply(Update::ApiServer(vec!["10.96.0.1:80".parse().unwrap()]));
    let changes = routing.apply(put_service("kubernetes", service("10.96.0.1")));
    let expected = [(frontend("10.96.0.1", 80), Exposure::ClusterIp)];
    assert_eq!(changes[0].route.as_ref().unwrap().frontends, expected);
}
