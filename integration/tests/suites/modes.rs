//! What kube-proxy's iptables and IPVS modes let through, and its nftables mode does not.

use serde_json::json;
use sluice_integration::{Bed, Family, Flow, Host, Launch, Protocol, Service, eventually_eq, plan};

use crate::verdicts::ping;

tests![
    a_host_in_a_service_cidr_is_reachable,
    a_node_in_a_service_cidr_has_node_ports,
    a_health_check_port_answers_in_both_families,
    iptables_mode_passes_on_what_a_cluster_ip_does_not_define,
    ipvs_mode_refuses_what_a_cluster_ip_does_not_define,
    in_iptables_mode_the_node_passes_external_ips_without_endpoints,
    in_iptables_mode_pods_pass_a_local_cluster_ip_without_endpoints,
];

fn launch(mode: &str) -> Launch {
    Launch::default().config(json!({"mode": mode}))
}

fn start(mode: &str) -> Bed {
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &launch(mode));
    bed
}

fn a_host_in_a_service_cidr_is_reachable() {
    let bed = Bed::without_proxies();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let host = bed.lan.gateway.add_addresses("lo", plan::SERVICES.nth(80));
    let _server = host.listen(80);
    let frontend = host.ips.port(80);
    // Each agent takes over the table of another mode.
    for mode in ["iptables", "nftables", "ipvs"] {
        let agent = bed.start_proxy(&bed.a, &launch(mode));
        for from in [&client, &bed.a] as [&Host; _] {
            if mode == "nftables" {
                from.assert_dropped(&frontend);
            } else {
                from.assert_reaches(&frontend, &[&host]);
                from.assert_seen_as(&frontend, from.ips);
            }
        }
        agent.kill();
    }

    // A Service that is given the address takes it over, with the flows that go there.
    bed.start_proxy(&bed.a, &launch("iptables"));
    let udp = frontend.protocol(Protocol::Udp);
    let mut flows = Vec::from_iter(udp.into_iter().map(|target| client.flow(target)));
    assert_flows_reach(&mut flows, &host);
    let web = Service::new("web").cluster_ips(host.ips);
    bed.serve(&web, [backend.endpoint()]);
    client.assert_reaches(&frontend, &[&backend]);
    assert_flows_reach(&mut flows, &backend);
}

#[track_caller]
fn assert_flows_reach(flows: &mut [Flow], host: &Host) {
    for flow in flows {
        eventually_eq("a flow's backend", Some(host.name.clone()), || {
            flow.ask().backend().map(str::to_owned)
        });
    }
}

fn a_node_in_a_service_cidr_has_node_ports() {
    let bed = Bed::without_proxies();
    let backend = bed.a.pod("backend");
    let node = bed.a.add_addresses("lo", plan::SERVICES.nth(80));
    bed.start_proxy(&bed.a, &launch("iptables"));
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);
    bed.outside
        .assert_reaches(&web.node_port(&node), &[&backend]);
}

fn a_health_check_port_answers_in_both_families() {
    let bed = start("iptables");
    let backend = bed.a.pod("backend");
    let web = Service::new("web").load_balancer(plan::PUBLIC.nth(1));
    let web = web.external_local().single_stack(Family::V6);
    let port = bed.serve(&web, [backend.endpoint()]).health_check_port();
    for ip in bed.a.ips.both() {
        eventually_eq("the local endpoints", Some(json!(1)), || {
            let response = bed.outside.get((ip, port).into(), "/healthz").ok()?;
            Some(response.json()["localEndpoints"].take())
        });
    }
}

fn iptables_mode_passes_on_what_a_cluster_ip_does_not_define() {
    let bed = start("iptables");
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let host = bed.lan.gateway.add_addresses("lo", plan::SERVICES.nth(80));
    let _servers = [host.listen(80), host.listen(81)];
    let web = Service::new("web").cluster_ips(host.ips);
    bed.serve(&web, [backend.endpoint()]);
    for from in [&client, &bed.a] as [&Host; _] {
        from.assert_reaches(&host.ips.port(80), &[&backend]);
        from.assert_reaches(&host.ips.port(81), &[&host]);
        for ip in host.ips.both() {
            ping(from, ip).expect("an echo from the host");
        }
    }
}

fn ipvs_mode_refuses_what_a_cluster_ip_does_not_define() {
    let bed = start("ipvs");
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    client.assert_refused(&web.cluster_ip().port(81));
}

fn in_iptables_mode_the_node_passes_external_ips_without_endpoints() {
    let bed = start("iptables");
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let owner = bed.lan.gateway.add_addresses("lo", plan::PUBLIC.nth(1));
    let _server = owner.listen(80);
    let frontend = owner.ips.port(80);
    let web = bed.serve(&Service::new("web").external_ips(owner.ips), []);
    // Masquerading would choose another of the node's addresses.
    let node = bed.a.known_as(bed.a.pod_gateway());
    node.assert_reaches(&frontend, &[&owner]);
    node.assert_seen_as(&frontend, node.ips);
    node.assert_refused(&web.cluster_ip());
    client.assert_refused(&frontend);

    let udp = frontend.protocol(Protocol::Udp);
    let mut flows = Vec::from_iter(udp.into_iter().map(|target| node.flow(target)));
    assert_flows_reach(&mut flows, &owner);
    bed.set_endpoints(&web, [backend.endpoint()]);
    node.assert_reaches(&frontend, &[&backend]);
    assert_flows_reach(&mut flows, &backend);
}

fn in_iptables_mode_pods_pass_a_local_cluster_ip_without_endpoints() {
    let bed = start("iptables");
    let client = bed.a.pod("client");
    let cache = bed.a.add_addresses("lo", plan::SERVICES.nth(80));
    let _server = cache.listen(80);
    let web = bed.serve(&Service::new("web").cluster_ips(cache.ips), []);
    client.assert_reaches(&web.cluster_ip(), &[&cache]);
    bed.a.assert_refused(&web.cluster_ip());
}
