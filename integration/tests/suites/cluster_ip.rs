//! Cluster IPs: who can reach them, and from which address they seem to come.

use serde_json::json;
use sluice_integration::{Bed, Endpoint, Family, Host, Launch, Protocol, Service, plan};

tests![
    pods_nodes_and_outside_clients_reach_every_endpoint,
    only_clients_that_are_no_pods_are_masqueraded,
    masquerade_all_covers_pods_too,
    without_a_cluster_cidr_nobody_is_masqueraded,
    a_pod_reaches_itself,
    a_pod_reaches_itself_without_a_node_name,
    a_pod_reaches_itself_when_its_node_name_is_spelt_differently,
    a_pod_reaches_itself_through_another_node,
    host_network_pods_are_endpoints,
    a_single_stack_service_is_served_in_its_family_alone,
    sctp_is_translated_in_conntrack,
    flags_work_without_a_file,
];

fn pods_nodes_and_outside_clients_reach_every_endpoint() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let web = bed.serve(&Service::new("web"), [near.endpoint(), far.endpoint()]);
    for from in [&client, &bed.a, &bed.b, &bed.outside] as [&Host; _] {
        from.assert_reaches(&web.cluster_ip(), &[&near, &far]);
    }
}

fn only_clients_that_are_no_pods_are_masqueraded() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    for (backend, node_as_seen) in [(&near, bed.a.pod_gateway()), (&far, bed.a.ips)] {
        let web = bed
            .serve(&Service::new("web"), [backend.endpoint()])
            .cluster_ip();
        client.assert_seen_as(&web, client.ips);
        bed.a.assert_seen_as(&web, node_as_seen);
        bed.outside.assert_seen_as(&web, node_as_seen);
    }
    // Traffic that is for no Service is left alone.
    bed.outside
        .assert_seen_as(&near.ips.port(plan::TARGET_PORT), bed.outside.ips);
}

fn masquerade_all_covers_pods_too() {
    let bed =
        Bed::start_with(&Launch::default().config(json!({"nftables": {"masqueradeAll": true}})));
    let (client, backend) = (bed.a.pod("client"), bed.b.pod("backend"));
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    client.assert_seen_as(&web.cluster_ip(), bed.a.ips);
    client.assert_seen_as(&backend.ips.port(plan::TARGET_PORT), client.ips);
}

fn without_a_cluster_cidr_nobody_is_masqueraded() {
    let bed = Bed::start_with(&Launch::default().config(json!({"clusterCIDR": null})));
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let web = bed
        .serve(&Service::new("web"), [backend.endpoint()])
        .cluster_ip();
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        from.assert_seen_as(&web, from.ips);
    }
    backend.assert_seen_as(&web, bed.a.pod_gateway());
}

fn a_pod_reaches_itself() {
    let bed = Bed::start();
    let [pod, other] = bed.a.pods(["pod", "other"]);
    let web = bed.serve(&Service::new("web"), [pod.endpoint()]);
    let twin = bed.serve(&Service::new("twin"), [pod.endpoint()]);
    pod.assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());

    // Leaving one Service must not take the hairpin away from the other.
    bed.set_endpoints(&twin, [other.endpoint()]);
    pod.assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());
    pod.assert_seen_as(&twin.cluster_ip(), pod.ips);
}

fn a_pod_reaches_itself_without_a_node_name() {
    let bed = Bed::start();
    let pod = bed.a.pod("pod");
    let web = bed.serve(&Service::new("web"), [Endpoint::at(pod.ips)]);
    pod.assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());
}

fn a_pod_reaches_itself_when_its_node_name_is_spelt_differently() {
    let bed = Bed::start();
    let pod = bed.a.pod("pod");
    let web = bed.serve(
        &Service::new("web"),
        [pod.endpoint().node("node-a.example.com")],
    );
    pod.assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());
}

fn a_pod_reaches_itself_through_another_node() {
    let bed = Bed::start();
    let [pod, neighbour] = bed.a.pods(["pod", "neighbour"]);
    let web = Service::new("web").node_port().external_local();
    let web = bed.serve(&web, [pod.endpoint()]).node_port(&bed.b);
    pod.assert_seen_as(&web, bed.b.ips);
    // Its address differs from the endpoint's in the last byte alone.
    let far = bed.b.pod("far");
    let web = bed
        .serve(&Service::new("plain"), [pod.endpoint()])
        .cluster_ip();
    neighbour.assert_seen_as(&web, neighbour.ips);
    // And this one in the last but one.
    far.assert_seen_as(&web, far.ips);
}

fn host_network_pods_are_endpoints() {
    let bed = Bed::start();
    let client = bed.a.pod("client");
    let (near, far) = (bed.a.host_pod("near", 9000), bed.b.host_pod("far", 9000));
    let web = bed.serve(&Service::new("web"), [near.endpoint(), far.endpoint()]);
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        from.assert_reaches(&web.cluster_ip(), &[&near, &far]);
    }
    client.assert_seen_as(&web.cluster_ip(), client.ips);
}

fn a_single_stack_service_is_served_in_its_family_alone() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    for (name, family, other) in [
        ("four", Family::V4, Family::V6),
        ("six", Family::V6, Family::V4),
    ] {
        let service = Service::new(name).single_stack(family).node_port();
        let web = bed.serve(&service, [backend.endpoint()]);
        let node_port = web.node_port(&bed.a);
        bed.outside.assert_reaches(
            &web.cluster_ip().and(&node_port.family(family)),
            &[&backend],
        );
        bed.outside
            .assert_refused(&node_port.family(other).protocol(Protocol::Tcp));
    }
}

fn sctp_is_translated_in_conntrack() {
    let bed = Bed::start();
    let (client, backend) = (bed.a.pod("client"), bed.b.pod("backend"));
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    for target in &web.cluster_ip().protocol(Protocol::Sctp) {
        client.answer(target);
        let (family, frontend) = (target.family(), target.address.ip());
        let entries = bed
            .a
            .conntrack(family, &format!("-p sctp --orig-dst {frontend}"));
        let (backend, client) = (backend.ips.get(family), client.ips.get(family));
        let reply = format!("src={backend} dst={client} sport={}", plan::TARGET_PORT);
        assert!(
            matches!(&entries[..], [entry] if entry.contains(&reply)),
            "{entries:?}"
        );
    }
}

fn flags_work_without_a_file() {
    let launch = Launch::default()
        .without_file()
        .flag("--proxy-mode=nftables")
        .flag("--conntrack-max-per-core=0")
        .flag(&format!("--cluster-cidr={}", plan::PODS));
    let bed = Bed::start_with(&launch);
    let (client, backend) = (bed.a.pod("client"), bed.b.pod("backend"));
    let web = bed
        .serve(&Service::new("web"), [backend.endpoint()])
        .cluster_ip();
    client.assert_seen_as(&web, client.ips);
    bed.outside.assert_seen_as(&web, bed.a.ips);
}
