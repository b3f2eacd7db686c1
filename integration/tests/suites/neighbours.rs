//! Beside other programs' rules. Chains of equal priority run in an order that
//! depends on which came first, so each test runs in both orders.

use std::net::SocketAddr;

use sluice_integration::{
    Bed, Endpoint, Family, Host, Launch, Node, Protocol, Service, Slice, plan,
};

use crate::affinity::pins;

tests![
    a_masquerading_cni,
    pods_on_a_bridge,
    a_network_policy_sees_pod_addresses,
    a_host_port,
    node_local_dns,
];

/// Runs `check` on a bed that `prepare` furnished before the proxies started, and on one after.
fn in_both_orders<T>(prepare: impl Fn(&Bed) -> T, check: impl Fn(&Bed, T)) {
    for neighbour_first in [true, false] {
        let bed = Bed::without_proxies();
        let early = neighbour_first.then(|| prepare(&bed));
        bed.spawn_proxy(&bed.a, &Launch::default());
        bed.spawn_proxy(&bed.b, &Launch::default());
        bed.sync();
        check(&bed, early.unwrap_or_else(|| prepare(&bed)));
    }
}

/// Loads a fixture into both families, with the values of its `$VARIABLES` for each.
pub fn load<const N: usize>(
    node: &Node,
    fixture: &str,
    variables: impl Fn(Family) -> [(&'static str, String); N],
) {
    for (family, program) in [
        (Family::V4, "iptables-restore"),
        (Family::V6, "ip6tables-restore"),
    ] {
        let fill = |rules: String, (name, value): (_, String)| rules.replace(name, &value);
        let rules = variables(family).into_iter().fold(fixture.to_owned(), fill);
        node.netns.run(program, &["--noflush"], &rules);
    }
}

fn a_masquerading_cni() {
    let prepare = |bed: &Bed| {
        for node in [&bed.a, &bed.b] {
            load(
                node,
                include_str!("neighbours/masquerading-cni.rules"),
                |family| {
                    [
                        ("$PODS", plan::PODS.cidr(family)),
                        ("$NODE_PODS", node.pod_cidr.cidr(family)),
                    ]
                },
            );
        }
    };
    in_both_orders(prepare, |bed, ()| {
        let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
        let web = bed.serve(&Service::new("web").exposed(), [far.endpoint()]);
        client.assert_seen_as(&web.cluster_ip(), client.ips);
        client.assert_seen_as(&web.external(&bed.a), bed.a.ips);
        bed.outside
            .assert_seen_as(&web.cluster_ip().and(&web.external(&bed.a)), bed.a.ips);

        bed.serve(
            &Service::new("web").exposed().external_local(),
            [near.endpoint()],
        );
        bed.outside
            .assert_seen_as(&web.external(&bed.a), bed.outside.ips);
        near.assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());

        // Here the CNI masquerades, which ends the hook. Pins must have been written by then.
        let hosts = [bed.b.host_pod("one", 9000), bed.b.host_pod("two", 9001)];
        let sticky = bed.serve(&Service::new("sticky").affinity(600), [hosts[0].endpoint()]);
        bed.set_slice(&Slice::new("sticky", [hosts[1].endpoint()]).named("second"));
        client.assert_seen_as(&sticky.cluster_ip(), bed.a.ips);
        pins(&[Host::clone(&client)], &sticky.cluster_ip());
    });
}

fn pods_on_a_bridge() {
    let prepare = |bed: &Bed| ["client", "near"].map(|name| bed.a.bridged_pod(name));
    in_both_orders(prepare, |bed, [client, near]| {
        let far = bed.b.bridged_pod("far");
        let web = bed.serve(
            &Service::new("web").exposed(),
            [near.endpoint(), far.endpoint()],
        );
        let frontends = web.cluster_ip().and(&web.external(&bed.a));
        for from in [&client, &near, &bed.a, &bed.outside] as [&Host; _] {
            from.assert_reaches(&frontends, &[&near, &far]);
        }

        bed.set_endpoints(&web, [near.endpoint()]);
        client.assert_seen_as(&web.cluster_ip(), client.ips);
        near.assert_seen_as(&frontends, bed.a.bridge_gateway());

        bed.set_endpoints(&web, []);
        client.assert_refused(&frontends.and(&web.cluster_ip().port(81)));
        client.assert_dropped(&plan::SERVICES.nth(80).port(80));
    });
}

fn a_network_policy_sees_pod_addresses() {
    let prepare = |bed: &Bed| {
        let (friend, backend) = (bed.a.pod("friend"), bed.b.pod("backend"));
        for node in [&bed.a, &bed.b] {
            load(
                node,
                include_str!("neighbours/network-policy.rules"),
                |family| {
                    [("$FRIEND", &friend), ("$BACKEND", &backend)]
                        .map(|(name, pod)| (name, pod.ips.get(family).to_string()))
                },
            );
        }
        (friend, backend)
    };
    in_both_orders(prepare, |bed, (friend, backend)| {
        let (stranger, forbidden) = (bed.a.pod("stranger"), bed.b.pod("forbidden"));
        let web = bed
            .serve(&Service::new("web"), [backend.endpoint()])
            .cluster_ip();
        let other = bed
            .serve(&Service::new("other"), [forbidden.endpoint()])
            .cluster_ip();
        friend.assert_reaches(&web, &[&backend]);
        friend.assert_dropped(&other);
        stranger.assert_reaches(&other, &[&forbidden]);
        stranger.assert_dropped(&web);
    });
}

fn a_host_port() {
    const HOST_PORT: u16 = 8000;
    let prepare = |bed: &Bed| {
        let mapped = bed.a.pod("mapped");
        load(
            &bed.a,
            include_str!("neighbours/host-port.rules"),
            |family| {
                let pod = SocketAddr::new(mapped.ips.get(family), plan::TARGET_PORT);
                [("$POD_AND_PORT", pod.to_string())]
            },
        );
        mapped
    };
    in_both_orders(prepare, |bed, mapped| {
        let [client, backend] = bed.a.pods(["client", "backend"]);
        let web = bed.serve(
            &Service::new("web").port(HOST_PORT).exposed(),
            [backend.endpoint()],
        );
        for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
            from.assert_reaches(&web.cluster_ip().and(&web.external(&bed.a)), &[&backend]);
            from.assert_reaches(&bed.a.ips.port(HOST_PORT), &[&mapped]);
            // Another program's translation is not the proxy's to masquerade.
            from.assert_seen_as(&bed.a.ips.port(HOST_PORT), from.ips);
        }

        // One node translates to the other's host port, and that one on to the pod.
        bed.set_endpoints(&web, [Endpoint::at(bed.a.ips).port(HOST_PORT)]);
        bed.b.assert_reaches(&web.cluster_ip(), &[&mapped]);
    });
}

fn node_local_dns() {
    let address = plan::SERVICES.nth(10);
    let prepare = |bed: &Bed| {
        load(
            &bed.a,
            include_str!("neighbours/node-local-dns.rules"),
            |family| [("$DNS", address.get(family).to_string())],
        );
        bed.a.add_addresses("lo", address).listen(53)
    };
    in_both_orders(prepare, |bed, _cache| {
        let (client, server) = (bed.a.pod("client"), bed.b.pod("server"));
        let dns = bed.serve(
            &Service::new("dns").cluster_ips(address).port(53),
            [server.endpoint()],
        );
        let upstream = bed.serve(&Service::new("upstream").port(53), [server.endpoint()]);
        let queries = address
            .port(53)
            .protocol(Protocol::Udp)
            .and(&address.port(53).protocol(Protocol::Tcp));
        for from in [&client, &bed.a] as [&Host; _] {
            from.assert_reaches(&queries, &[&bed.a]);
        }
        bed.a.assert_reaches(&upstream.cluster_ip(), &[&server]);
        bed.b.assert_reaches(&queries, &[&server]);

        // The cache answers even while the Service would refuse.
        bed.set_endpoints(&dns, []);
        client.assert_reaches(&queries, &[&bed.a]);
    });
}
