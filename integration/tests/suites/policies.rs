//! Internal and external traffic policies.

use serde_json::json;
use sluice_integration::{Bed, Endpoint, Host, Launch, Service, plan};

tests![
    internal_local_keeps_cluster_ip_traffic_on_the_node,
    internal_local_falls_back_on_its_own_then_drops_then_refuses,
    external_local_keeps_outside_clients_on_the_node_with_their_address,
    external_local_falls_back_on_its_own_then_drops_then_refuses,
    pods_and_the_node_take_a_short_cut_past_external_local,
    both_policies_local_leave_the_short_cut_open,
    external_local_applies_to_the_external_ips_of_a_cluster_ip_service,
    external_local_serves_host_network_pods,
    a_host_network_pod_may_be_its_own_frontend,
    masquerade_all_does_not_override_external_local,
    policy_edits_apply_at_once,
];

fn internal_local_keeps_cluster_ip_traffic_on_the_node() {
    let bed = Bed::start();
    let ([client, near, nameless], far) =
        (bed.a.pods(["client", "near", "nameless"]), bed.b.pod("far"));
    let endpoints = [near.endpoint(), far.endpoint(), Endpoint::at(nameless.ips)];
    let web = bed.serve(&Service::new("web").exposed().internal_local(), endpoints);
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        from.assert_reaches(&web.cluster_ip(), &[&near]);
        from.assert_reaches(&web.external(&bed.a), &[&near, &far, &nameless]);
    }
    bed.b.assert_reaches(&web.cluster_ip(), &[&far]);
    client.assert_seen_as(&web.cluster_ip(), client.ips);
    bed.outside
        .assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());
}

fn internal_local_falls_back_on_its_own_then_drops_then_refuses() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let service = Service::new("web").exposed().internal_local();
    let web = bed.serve(&service, [near.endpoint().draining(), far.endpoint()]);
    client.assert_reaches(&web.cluster_ip(), &[&near]);
    client.assert_reaches(&web.load_balancer(), &[&far]);

    for remote in [far.endpoint(), far.endpoint().draining()] {
        bed.set_endpoints(&web, [near.endpoint().stopped(), remote]);
        client.assert_dropped(&web.cluster_ip());
        bed.a.assert_dropped(&web.cluster_ip());
    }

    bed.set_endpoints(&web, [far.endpoint().stopped()]);
    client.assert_refused(&web.cluster_ip());
}

fn external_local_keeps_outside_clients_on_the_node_with_their_address() {
    let bed = Bed::start();
    let ([one, two], far) = (bed.a.pods(["one", "two"]), bed.b.pod("far"));
    let endpoints = [one.endpoint(), two.endpoint(), far.endpoint()];
    let web = bed.serve(&Service::new("web").exposed().external_local(), endpoints);
    bed.outside
        .assert_reaches(&web.external(&bed.a), &[&one, &two]);
    bed.outside
        .assert_seen_as(&web.external(&bed.a), bed.outside.ips);
    bed.client_of(&bed.b)
        .assert_reaches(&web.external(&bed.b), &[&far]);
    bed.outside
        .assert_reaches(&web.cluster_ip(), &[&one, &two, &far]);

    // Another node is an outside client like any other.
    bed.b.assert_reaches(&web.node_port(&bed.a), &[&one, &two]);
    bed.b.assert_seen_as(&web.node_port(&bed.a), bed.b.ips);
}

fn external_local_falls_back_on_its_own_then_drops_then_refuses() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let service = Service::new("web").exposed().external_local();
    let web = bed.serve(&service, [near.endpoint().draining(), far.endpoint()]);
    let external = web.external(&bed.a);
    bed.outside.assert_reaches(&external, &[&near]);
    client.assert_reaches(&external.and(&web.cluster_ip()), &[&far]);

    for remote in [far.endpoint(), far.endpoint().draining()] {
        bed.set_endpoints(&web, [near.endpoint().stopped(), remote]);
        bed.outside.assert_dropped(&external);
    }

    bed.set_endpoints(&web, [far.endpoint().stopped()]);
    bed.outside.assert_refused(&external);
}

fn pods_and_the_node_take_a_short_cut_past_external_local() {
    let bed = Bed::start();
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [far.endpoint()],
    );
    let external = web.external(&bed.a);
    client.assert_seen_as(&external, client.ips);
    // From an address that node b has no route to, so that masquerading shows.
    bed.a
        .add_addresses("lo", plan::SPARE.nth(1))
        .assert_seen_as(&external, bed.a.ips);

    bed.set_endpoints(&web, [near.endpoint(), far.endpoint()]);
    client.assert_reaches(&external, &[&near, &far]);
    bed.a.assert_reaches(&external, &[&near, &far]);

    bed.set_endpoints(&web, [near.endpoint()]);
    near.assert_seen_as(&external, bed.a.pod_gateway());
}

fn both_policies_local_leave_the_short_cut_open() {
    let bed = Bed::start();
    let (client, far) = (bed.a.pod("client"), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web")
            .exposed()
            .external_local()
            .internal_local(),
        [far.endpoint()],
    );
    for from in [&client, &bed.a] as [&Host; _] {
        from.assert_dropped(&web.cluster_ip());
        from.assert_reaches(&web.external(&bed.a), &[&far]);
    }
}

fn external_local_applies_to_the_external_ips_of_a_cluster_ip_service() {
    let bed = Bed::start();
    let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
    let service = Service::new("web")
        .external_ips(plan::PUBLIC.nth(1))
        .external_local();
    let web = bed.serve(&service, [near.endpoint(), far.endpoint()]);
    bed.outside.assert_reaches(&web.external_ip(), &[&near]);
    bed.outside
        .assert_seen_as(&web.external_ip(), bed.outside.ips);
}

fn external_local_serves_host_network_pods() {
    let bed = Bed::start();
    let (near, far) = (bed.a.host_pod("near", 9000), bed.b.host_pod("far", 9000));
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [near.endpoint(), far.endpoint()],
    );
    bed.outside.assert_reaches(&web.external(&bed.a), &[&near]);
    bed.outside
        .assert_seen_as(&web.external(&bed.a), bed.outside.ips);
    bed.a.assert_reaches(&web.external(&bed.a), &[&near, &far]);
}

/// An ingress controller on the host's network, behind a load balancer that lists the nodes' addresses.
fn a_host_network_pod_may_be_its_own_frontend() {
    let bed = Bed::start();
    let (client, ingress) = (bed.a.pod("client"), bed.a.host_pod("ingress", 80));
    let service = Service::new("web").load_balancer(bed.a.ips);
    for service in [service.clone(), service.external_local()] {
        let web = bed.serve(&service, [ingress.endpoint()]);
        for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
            from.assert_reaches(&web.load_balancer(), &[&ingress]);
        }
    }
}

fn masquerade_all_does_not_override_external_local() {
    let bed =
        Bed::start_with(&Launch::default().config(json!({"nftables": {"masqueradeAll": true}})));
    let [client, near] = bed.a.pods(["client", "near"]);
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [near.endpoint()],
    );
    for from in [&client, &bed.outside] as [&Host; _] {
        from.assert_seen_as(&web.external(&bed.a), from.ips);
        from.assert_seen_as(&web.cluster_ip(), bed.a.pod_gateway());
    }
}

fn policy_edits_apply_at_once() {
    let bed = Bed::start();
    let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
    let cluster = Service::new("web").exposed();
    let web = bed.serve(&cluster, [near.endpoint(), far.endpoint()]);
    let (local, all): (&[&Host], &[&Host]) = (&[&near], &[&near, &far]);
    for (service, internal, external) in [
        (cluster.clone().external_local(), all, local),
        (cluster.clone().internal_local(), local, all),
        (
            cluster.clone().internal_local().external_local(),
            local,
            local,
        ),
        (cluster, all, all),
    ] {
        bed.set_service(&service);
        bed.outside.assert_reaches(&web.cluster_ip(), internal);
        bed.outside.assert_reaches(&web.external(&bed.a), external);
    }
}
