//! NodePorts, external IPs and load balancer IPs.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::{
    Bed, Family, Frontend, Host, Ips, Launch, Protocol, Resource, Service, eventually_eq, plan,
};
use socket2::{Domain, Socket, Type};

tests![
    every_external_frontend_reaches_every_endpoint,
    external_frontends_masquerade_every_client,
    node_ports_answer_on_the_primary_addresses_by_default,
    node_ports_follow_the_nodes_primary_addresses,
    node_ports_stay_where_they_were_when_the_node_comes_back_bare,
    a_restart_beside_a_bare_node_keeps_the_node_ports_where_they_were,
    a_family_that_the_node_lacks_has_no_node_ports,
    localhost_closes_a_family_without_a_cidr,
    node_ports_follow_interface_addresses_inside_their_cidrs,
    node_ports_follow_an_address_whose_notification_was_lost,
    node_ports_on_all_addresses_leave_out_loopback,
    a_family_without_a_cidr_has_node_ports_on_all_addresses,
    a_file_for_iptables_mode_has_node_ports_on_all_addresses,
    only_ingress_ips_in_vip_mode_are_served,
    a_load_balancer_needs_no_node_port,
    edits_to_a_service_apply_at_once,
];

const SECONDARY: Ips = plan::LAN.nth(50);

fn with_node_port_addresses(addresses: &[String]) -> Bed {
    Bed::start_with(&Launch::default().config(json!({"nodePortAddresses": addresses})))
}

/// Asserts that the proxy lets packets for `port` through to the node's own sockets.
#[track_caller]
fn assert_untouched(client: &Host, owner: &Host, port: u16) {
    let _server = owner.listen(port);
    client.assert_reaches(&owner.ips.port(port), &[owner]);
}

/// Interface addresses come from the kernel, so the barrier does not cover them.
#[track_caller]
fn wait_until_served(client: &Host, frontend: &Frontend, served: bool) {
    for target in &frontend.protocol(Protocol::Tcp) {
        eventually_eq("being served", served, || {
            client
                .flow(target)
                .connect_within(Duration::from_millis(100))
                .is_ok()
        });
    }
}

fn every_external_frontend_reaches_every_endpoint() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web").exposed(),
        [near.endpoint(), far.endpoint()],
    );
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        from.assert_reaches(
            &web.external(&bed.a).and(&web.node_port(&bed.b)),
            &[&near, &far],
        );
    }
}

fn external_frontends_masquerade_every_client() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    for (backend, node_as_seen) in [(&near, bed.a.pod_gateway()), (&far, bed.a.ips)] {
        let web = bed.serve(&Service::new("web").exposed(), [backend.endpoint()]);
        for from in [&client, &near, &bed.a, &bed.outside] as [&Host; _] {
            from.assert_seen_as(&web.external(&bed.a), node_as_seen);
        }
    }
}

fn node_ports_answer_on_the_primary_addresses_by_default() {
    for setting in [vec![], vec!["primary".to_owned()]] {
        let bed = with_node_port_addresses(&setting);
        let (backend, secondary) = (bed.b.pod("backend"), bed.a.add_addresses("lo", SECONDARY));
        bed.outside.route(SECONDARY.alone(), bed.a.ips);
        let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
        bed.outside
            .assert_reaches(&web.node_port(&bed.a), &[&backend]);
        assert_untouched(&bed.outside, &secondary, web.node_port_number());
    }
}

fn node_ports_follow_the_nodes_primary_addresses() {
    let bed = Bed::start();
    let (backend, secondary) = (bed.a.pod("backend"), bed.a.add_addresses("eth0", SECONDARY));
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);

    // Internal addresses come first, wherever they stand in the list.
    let entries = |kind, ips: Ips| ips.both().map(|ip| json!({"type": kind, "address": ip}));
    let addresses = [
        entries("ExternalIP", bed.a.ips),
        entries("InternalIP", SECONDARY),
    ]
    .concat();
    bed.patch_node(&bed.a, &json!({"status": {"addresses": addresses}}));
    bed.outside
        .assert_reaches(&web.node_port(&secondary), &[&backend]);
    assert_untouched(&bed.outside, &bed.a, web.node_port_number());
}

/// Registers node `a` anew, without addresses.
fn register_bare(bed: &Bed) {
    bed.api.delete(&Resource::Nodes.named(&bed.a.name));
    let node = json!({"metadata": {"name": bed.a.name}});
    bed.api.create(Resource::Nodes, &node);
}

/// Asserts that a NodePort and a health check port answer on the node's IPs of these families alone.
#[track_caller]
fn assert_open_only_in(bed: &Bed, families: &[Family]) {
    let backend = bed.a.pod("backend");
    let service = Service::new("checked").exposed().external_local();
    let web = bed.serve(&service, [backend.endpoint()]);
    let ports = |ips: Ips| {
        let both = ips
            .port(web.node_port_number())
            .and(&ips.port(web.health_check_port()));
        both.protocol(Protocol::Tcp)
    };
    for &family in families {
        wait_until_served(&bed.outside, &ports(bed.a.ips).family(family), true);
    }
    for family in Family::BOTH
        .into_iter()
        .filter(|family| !families.contains(family))
    {
        bed.outside.assert_refused(&ports(bed.a.ips).family(family));
    }
    bed.outside.assert_refused(&ports(bed.a.pod_gateway()));
}

fn node_ports_stay_where_they_were_when_the_node_comes_back_bare() {
    let bed = Bed::start();
    register_bare(&bed);
    bed.patch_node(&bed.a, &json!({}));
    assert_open_only_in(&bed, &Family::BOTH);
}

fn a_restart_beside_a_bare_node_keeps_the_node_ports_where_they_were() {
    // With an address of its own the agent does not wait for the Node's. IPv6 is still unknown.
    let bed = Bed::without_proxies();
    let launch = Launch::default().config(json!({"bindAddress": bed.a.ips.v4}));
    let agent = bed.start_proxy(&bed.a, &launch);
    bed.set_service(&Service::new("web").node_port());
    agent.terminate();
    register_bare(&bed);
    let agent = bed.spawn_proxy(&bed.a, &launch);
    agent.wait_for_line(&["in step with the cluster: wrote nothing"]);
    assert_open_only_in(&bed, &Family::BOTH);
}

fn a_family_that_the_node_lacks_has_no_node_ports() {
    let bed = Bed::start();
    let addresses = [json!({"type": "InternalIP", "address": bed.a.ips.v4})];
    bed.patch_node(&bed.a, &json!({"status": {"addresses": addresses}}));
    assert_open_only_in(&bed, &[Family::V4]);
}

fn localhost_closes_a_family_without_a_cidr() {
    let bed = with_node_port_addresses(&[plan::LAN.cidr(Family::V4), "localhost".to_owned()]);
    assert_open_only_in(&bed, &[Family::V4]);
}

fn node_ports_follow_interface_addresses_inside_their_cidrs() {
    let range = plan::PUBLIC.part(1, 4);
    let bed = with_node_port_addresses(&range.cidrs());
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
    let frontend = range.nth(1).port(web.node_port_number());
    assert_untouched(&bed.outside, &bed.a, web.node_port_number());
    bed.outside.assert_dropped(&frontend);

    bed.a.add_addresses("eth0", range.nth(1));
    wait_until_served(&bed.outside, &frontend, true);
    bed.outside.assert_reaches(&frontend, &[&backend]);

    bed.a.remove_addresses("eth0", range.nth(1));
    wait_until_served(&bed.outside, &frontend, false);
    bed.outside.assert_dropped(&frontend);
}

fn node_ports_follow_an_address_whose_notification_was_lost() {
    let range = plan::PUBLIC.part(1, 4);
    let bed = with_node_port_addresses(&range.cidrs());
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
    let agent = bed.proxy(&bed.a);

    agent.signal(Signal::SIGSTOP);
    // Each notification takes more than 512 bytes of the socket's buffer.
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None).expect("a socket");
    let buffer = socket.recv_buffer_size().expect("the default size");
    let ip = plan::SPARE.nth(1).v4;
    let flap = format!("address add {ip} dev lo\naddress delete {ip}/32 dev lo\n");
    bed.a.netns.ip(&flap.repeat(buffer / 512));
    let added = bed.a.add_addresses("eth0", range.nth(1));
    agent.signal(Signal::SIGCONT);
    wait_until_served(&bed.outside, &web.node_port(&added), true);

    // The subscription has outlived the overrun.
    bed.a.remove_addresses("eth0", added.ips);
    wait_until_served(&bed.outside, &web.node_port(&added), false);
}

fn node_ports_on_all_addresses_leave_out_loopback() {
    for setting in [&["0.0.0.0/0", "::/0"][..], &["all"]] {
        let bed = with_node_port_addresses(&Vec::from_iter(
            setting.iter().map(|&entry| entry.to_owned()),
        ));
        let backend = bed.a.pod("backend");
        let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
        let port = web.node_port_number();
        let secondary = bed.a.add_addresses("eth0", SECONDARY);
        wait_until_served(&bed.outside, &web.node_port(&secondary), true);
        for ips in [bed.a.ips, SECONDARY, bed.a.pod_gateway()] {
            bed.outside.assert_reaches(&ips.port(port), &[&backend]);
        }
        let loopback = bed.a.known_as(Ips::LOOPBACK);
        assert_untouched(&loopback, &loopback, port);
        assert_eq!(bed.a.netns.sysctl("ipv4/conf/all/route_localnet"), "0");
    }
}

fn a_family_without_a_cidr_has_node_ports_on_all_addresses() {
    for (limited, open) in [(Family::V4, Family::V6), (Family::V6, Family::V4)] {
        let bed = with_node_port_addresses(&[plan::LAN.cidr(limited)]);
        let backend = bed.a.pod("backend");
        let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
        let off_the_lan = bed.a.pod_gateway().port(web.node_port_number());
        wait_until_served(&bed.outside, &off_the_lan.family(open), true);
        bed.outside.assert_reaches(
            &web.node_port(&bed.a).and(&off_the_lan.family(open)),
            &[&backend],
        );
        bed.outside
            .assert_refused(&off_the_lan.family(limited).protocol(Protocol::Tcp));
    }
}

fn a_file_for_iptables_mode_has_node_ports_on_all_addresses() {
    let bed = Bed::without_proxies();
    let (backend, secondary) = (bed.a.pod("backend"), bed.a.add_addresses("eth0", SECONDARY));
    bed.start_proxy(
        &bed.a,
        &Launch::default().config(json!({"mode": "iptables"})),
    );
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
    bed.outside.assert_reaches(
        &web.node_port(&bed.a).and(&web.node_port(&secondary)),
        &[&backend],
    );
}

fn only_ingress_ips_in_vip_mode_are_served() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let (vip, proxied, requested) = (
        plan::PUBLIC.nth(1),
        plan::PUBLIC.nth(2),
        plan::PUBLIC.nth(3),
    );
    let entries = |ips: Ips, mode| {
        ips.both()
            .map(|ip| json!({"ip": ip, "ipMode": mode}))
            .to_vec()
    };
    let ingress = [
        entries(vip, "VIP"),
        entries(proxied, "Proxy"),
        vec![json!({"hostname": "a.example"})],
    ];
    let service = Service::new("web").spec(json!({"loadBalancerIP": requested.v4}));
    bed.serve(
        &service.clone().ingress(json!(ingress.concat())),
        [backend.endpoint()],
    );
    client.assert_reaches(&vip.port(80), &[&backend]);
    for ips in [proxied, requested] {
        assert_untouched(&client, &bed.lan.gateway.add_addresses("lo", ips), 80);
    }

    bed.set_service(&service.ingress(json!(entries(proxied, "VIP"))));
    client.assert_reaches(&proxied.port(80), &[&backend]);
    client.assert_dropped(&vip.port(80));
}

fn a_load_balancer_needs_no_node_port() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let service = Service::new("web")
        .exposed()
        .spec(json!({"allocateLoadBalancerNodePorts": false}));
    let web = bed.serve(&service, [backend.endpoint()]);
    assert_eq!(web.0.pointer("/spec/ports/0/nodePort"), None);
    bed.outside
        .assert_reaches(&web.load_balancer(), &[&backend]);
    assert_untouched(&bed.outside, &bed.a, 80);
}

fn edits_to_a_service_apply_at_once() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let first = bed.serve(
        &Service::new("web").external_ips(plan::PUBLIC.nth(1)),
        [backend.endpoint()],
    );
    bed.outside
        .assert_reaches(&first.external_ip(), &[&backend]);

    let edited = Service::new("web")
        .port(81)
        .external_ips(plan::PUBLIC.nth(2))
        .node_port_at(30_080);
    let second = bed.set_service(&edited);
    let frontends = second
        .cluster_ip()
        .and(&second.external_ip())
        .and(&second.node_port(&bed.a));
    bed.outside.assert_reaches(&frontends, &[&backend]);
    bed.outside.assert_refused(&first.cluster_ip());
    bed.outside
        .assert_dropped(&first.external_ip().and(&first.external_ip().port(81)));

    bed.set_service(&Service::new("web").port(81));
    bed.outside.assert_dropped(&second.external_ip());
    assert_untouched(&bed.outside, &bed.a, second.node_port_number());
}
