//! `loadBalancerSourceRanges`.

use serde_json::json;
use sluice_integration::{Bed, Family, Host, Service, Subnet, plan};
use sluice_proto::admin::{self, FrontendKind, ServiceRouting};

tests![
    ranges_guard_load_balancer_ips_alone_against_every_client,
    strangers_are_dropped_even_without_endpoints,
    ranges_may_overlap_repeat_and_change,
    a_family_without_a_range_is_closed,
    the_older_annotation_is_left_to_the_load_balancer,
    a_permitted_node_may_come_from_the_load_balancer_ip,
];

fn guarded(ranges: &[Subnet]) -> Service {
    Service::new("web")
        .exposed()
        .source_ranges(ranges.iter().flat_map(|range| range.cidrs()))
}

fn ranges_guard_load_balancer_ips_alone_against_every_client() {
    let bed = Bed::start();
    let ([pod, backend], stranger) = (bed.a.pods(["pod", "backend"]), bed.client_of(&bed.a));
    let service = guarded(&[bed.outside.ips.alone()]);
    for service in [service.clone(), service.external_local()] {
        let web = bed.serve(&service, [backend.endpoint()]);
        bed.outside
            .assert_reaches(&web.load_balancer(), &[&backend]);
        let unguarded = web
            .cluster_ip()
            .and(&web.external_ip())
            .and(&web.node_port(&bed.a));
        for from in [&stranger, &pod, &bed.a] as [&Host; _] {
            from.assert_dropped(&web.load_balancer());
            from.assert_reaches(&unguarded, &[&backend]);
        }
    }
}

fn strangers_are_dropped_even_without_endpoints() {
    let bed = Bed::start();
    let web = bed.serve(&guarded(&[bed.outside.ips.alone()]), []);
    bed.outside.assert_refused(&web.load_balancer());
    bed.client_of(&bed.a).assert_dropped(&web.load_balancer());
}

fn ranges_may_overlap_repeat_and_change() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let [below, first, last, above] =
        [127, 128, 159, 160].map(|n| bed.outside.add_addresses("eth0", plan::LAN.nth(n)));
    let (wide, narrow) = (plan::LAN.part(4, 5), plan::LAN.part(8, 4));
    let with_host_bits = Subnet {
        base: wide.nth(5),
        ..wide
    };
    let untidy = [narrow, with_host_bits, narrow]
        .into_iter()
        .flat_map(Subnet::cidrs);
    let service = Service::new("web")
        .exposed()
        .source_ranges(untidy.map(|cidr| format!(" {cidr} ")));
    let web = bed.serve(&service, [backend.endpoint()]).load_balancer();
    let check = |permitted: &[&Host], strangers: &[&Host]| {
        permitted
            .iter()
            .for_each(|from| from.assert_reaches(&web, &[&backend]));
        strangers.iter().for_each(|from| from.assert_dropped(&web));
    };
    check(&[&first, &last], &[&below, &above]);

    bed.set_service(&guarded(&[narrow, above.ips.alone()]));
    check(&[&first, &above], &[&last]);

    bed.set_service(&guarded(&[narrow]).source_ranges(["0.0.0.0/0", "::/0"].map(str::to_owned)));
    check(&[&below, &last], &[]);

    bed.set_service(&guarded(&[]));
    check(&[&below, &last], &[]);
}

fn a_family_without_a_range_is_closed() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let agent = bed.proxy(&bed.a);
    for (listed, closed, everyone) in [
        (Family::V4, Family::V6, "::/0"),
        (Family::V6, Family::V4, "0.0.0.0/0"),
    ] {
        let service = guarded(&[]).source_ranges([plan::LAN.cidr(listed)]);
        let web = bed.serve(&service, [backend.endpoint()]);
        let balancer = web.load_balancer();
        for from in [&bed.outside, &bed.a] as [&Host; _] {
            from.assert_dropped(&balancer.family(closed));
            from.assert_reaches(
                &balancer.family(listed).and(&web.external_ip()),
                &[&backend],
            );
        }
        agent.wait_for_line(&["default/web", "loadBalancerSourceRanges", everyone]);
        let routing = agent.get(admin::PORT, "/v1/services/default/web").json();
        let routing: ServiceRouting = serde_json::from_value(routing).expect("a routing");
        let frontends = routing.ports.iter().flat_map(|port| &port.frontends);
        let marked = frontends.filter(|frontend| frontend.closed);
        let marked = marked.map(|frontend| (frontend.kind, Family::of(frontend.address.ip())));
        assert_eq!(
            Vec::from_iter(marked),
            [(FrontendKind::LoadBalancer, closed); 3]
        );

        bed.set_service(&service.source_ranges([plan::LAN.cidr(listed), everyone.to_owned()]));
        bed.outside.assert_reaches(&balancer, &[&backend]);
    }
}

fn the_older_annotation_is_left_to_the_load_balancer() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let key = "service.beta.kubernetes.io/load-balancer-source-ranges";
    let metadata = json!({"metadata": {"annotations": {key: plan::SPARE.cidr(Family::V4)}}});
    let web = bed.serve(&guarded(&[]).with(metadata), [backend.endpoint()]);
    bed.outside
        .assert_reaches(&web.load_balancer(), &[&backend]);
}

fn a_permitted_node_may_come_from_the_load_balancer_ip() {
    let bed = Bed::start();
    let (backend, vip) = (bed.a.pod("backend"), plan::PUBLIC.nth(9));
    let holder = bed.a.add_addresses("lo", vip);
    bed.serve(
        &guarded(&[bed.a.ips.alone()]).load_balancer(vip),
        [backend.endpoint()],
    );
    holder.assert_reaches(&vip.port(80), &[&backend]);

    bed.set_service(&guarded(&[bed.b.ips.alone()]).load_balancer(vip));
    holder.assert_dropped(&vip.port(80));
}
