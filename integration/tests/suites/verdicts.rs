//! Traffic that no endpoint can take: refused, dropped or left alone.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use sluice_integration::{
    Bed, Family, Host, Outcome, Protocol, Resource, Service, eventually_eq, plan,
};
use socket2::{Domain, Socket, Type};

tests![
    without_endpoints_every_frontend_refuses,
    tcp_is_refused_with_a_reset_and_the_rest_with_icmp,
    a_cluster_ip_refuses_what_it_does_not_define,
    unallocated_service_addresses_are_dropped,
    service_cidrs_are_followed_live,
    other_ports_of_external_addresses_are_untouched,
];

fn without_endpoints_every_frontend_refuses() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let cluster = Service::new("web").exposed();
    for service in [cluster.clone(), cluster.internal_local().external_local()] {
        let web = bed.serve(&service, [backend.endpoint().unready()]);
        // It would answer if the proxy let packets through to the node.
        let _squatter = bed.a.listen(web.node_port_number());
        for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
            from.assert_refused(&web.cluster_ip().and(&web.external(&bed.a)));
        }
    }
}

fn tcp_is_refused_with_a_reset_and_the_rest_with_icmp() {
    let bed = Bed::start();
    let client = bed.a.pod("client");
    let web = bed.serve(&Service::new("web").exposed(), []);
    let undefined = web.cluster_ip().port(81);
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        for target in &web.cluster_ip().and(&web.load_balancer()).and(&undefined) {
            let expected = match target.protocol {
                Protocol::Tcp => Outcome::Reset,
                Protocol::Udp | Protocol::Sctp => Outcome::Unreachable,
            };
            assert_eq!(from.probe(target), expected, "{} to {target:?}", from.name);
        }
    }
}

fn a_cluster_ip_refuses_what_it_does_not_define() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let ips = plan::SERVICES.nth(80);
    let tcp_only = json!({"ports": [{"name": "tcp", "port": 80}]});
    bed.serve(
        &Service::new("web").cluster_ips(ips).spec(tcp_only),
        [backend.endpoint()],
    );
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        from.assert_reaches(&ips.port(80).protocol(Protocol::Tcp), &[&backend]);
        from.assert_refused(&ips.port(80).protocol(Protocol::Udp));
        from.assert_refused(&ips.port(80).protocol(Protocol::Sctp));
        from.assert_refused(&ips.port(plan::TARGET_PORT));
    }
    for ip in ips.both() {
        let error = ping(&client, ip).expect_err("an echo from a cluster IP");
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "ping {ip}");
    }
}

pub fn ping(from: &Host, ip: IpAddr) -> std::io::Result<usize> {
    let address = SocketAddr::new(ip, 0);
    // An echo request with its checksum, which for IPv6 the kernel fills in.
    let (protocol, request) = match Family::of(ip) {
        Family::V4 => (socket2::Protocol::ICMPV4, [8, 0, 0xf7, 0xff, 0, 0, 0, 0]),
        Family::V6 => (socket2::Protocol::ICMPV6, [128, 0, 0, 0, 0, 0, 0, 0]),
    };
    let open = || Socket::new(Domain::for_address(address), Type::RAW, Some(protocol));
    let mut socket = from.netns.enter(open)?;
    match Family::of(ip) {
        Family::V4 => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
        Family::V6 => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
    }
    socket.set_read_timeout(Some(Duration::from_secs(3)))?;
    socket.connect(&address.into())?;
    socket.send(&request)?;
    socket.read(&mut [0; 128])
}

fn unallocated_service_addresses_are_dropped() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    // The gateway would answer if the node passed these packets on.
    let ips = plan::SERVICES.nth(80);
    let _upstream = bed.lan.gateway.add_addresses("lo", ips).listen(80);
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        from.assert_dropped(&ips.port(80));
    }

    bed.serve(&Service::new("web").cluster_ips(ips), [backend.endpoint()]);
    client.assert_reaches(&ips.port(80), &[&backend]);
}

fn service_cidrs_are_followed_live() {
    let bed = Bed::start();
    let (client, range) = (bed.a.pod("client"), plan::SPARE.part(0, 8));
    let upstream = bed.lan.gateway.add_addresses("lo", range.nth(1));
    let (_server, frontend) = (upstream.listen(80), upstream.ips.port(80));
    let wait_until_answered = |expected| {
        for target in &frontend.protocol(Protocol::Tcp) {
            eventually_eq("being answered", expected, || {
                let mut flow = client.flow(target);
                flow.connect_within(Duration::from_millis(100)).is_ok()
            });
        }
    };
    client.assert_reaches(&frontend, &[&upstream]);

    let object = json!({"metadata": {"name": "more"}, "spec": {"cidrs": range.cidrs()}});
    bed.api.create(Resource::ServiceCidrs, &object);
    wait_until_answered(false);
    client.assert_dropped(&frontend);

    bed.api.delete(&Resource::ServiceCidrs.named("more"));
    wait_until_answered(true);
}

fn other_ports_of_external_addresses_are_untouched() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let (external, balancer) = (plan::PUBLIC.nth(1), plan::PUBLIC.nth(2));
    let service = Service::new("web")
        .external_ips(external)
        .load_balancer(balancer);
    bed.serve(&service, [backend.endpoint()]);
    for ips in [external, balancer] {
        let owner = bed.lan.gateway.add_addresses("lo", ips);
        let _servers = [owner.listen(80), owner.listen(81)];
        for from in [&client, &bed.a] as [&Host; _] {
            from.assert_reaches(&ips.port(80), &[&backend]);
            from.assert_reaches(&ips.port(81), &[&owner]);
            from.assert_seen_as(&ips.port(81), from.ips);
        }
    }
}
