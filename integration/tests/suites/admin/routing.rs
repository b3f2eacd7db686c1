//! What a node routes, by Service and by endpoint, and its flows.

use std::net::SocketAddr;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::{
    Bed, Family, Pod, Protocol, Proxy, Service, eventually, eventually_eq, plan,
};
use sluice_proto::admin::{self as api, FrontendKind, Pool, Reason};

use super::client::{get, sluice};

tests![
    a_service_shows_its_frontends_reasons_and_slots,
    the_kernels_side_is_read_from_the_kernel,
    an_endpoint_shows_every_place_that_lists_it,
    flows_show_who_is_connected_to_whom,
];

fn target(pod: &Pod, family: Family) -> SocketAddr {
    (pod.ips.get(family), plan::TARGET_PORT).into()
}

/// Whether the Service is applied, and its TCP port in one family.
fn tcp_port(agent: &Proxy, name: &str, family: Family) -> (bool, api::PortRouting) {
    let routing: api::ServiceRouting = get(agent, &format!("/v1/services/default/{name}"));
    let mut ports = routing.ports.into_iter();
    let port = ports.find(|p| p.port.protocol == "TCP" && p.port.family == family.to_string());
    (routing.applied, port.expect("a TCP port"))
}

fn a_service_shows_its_frontends_reasons_and_slots() {
    let bed = Bed::start_with(&sluice());
    let agent = bed.proxy(&bed.a);
    let ([near, sick, old], far) = (bed.a.pods(["near", "sick", "old"]), bed.b.pod("far"));
    let (balancer, external) = (plan::PUBLIC.nth(1), plan::PUBLIC.nth(2));
    let web = Service::new("web")
        .load_balancer(balancer)
        .external_ips(external);
    let web = web
        .external_local()
        .affinity(60)
        .source_ranges(plan::SPARE.cidrs());
    let endpoints = [
        near.endpoint(),
        sick.endpoint().unready(),
        old.endpoint().draining(),
        far.endpoint(),
    ];
    let web = bed.serve(&web, endpoints);
    bed.serve(&Service::new("younger").external_ips(external), []);

    for family in Family::BOTH {
        let (applied, port) = tcp_port(&agent, "web", family);
        assert_eq!((applied, port.affinity_seconds), (true, Some(60)));
        let reasons =
            |e: &api::Endpoint| (e.address, e.pools[&Pool::Cluster], e.pools[&Pool::Local]);
        let [near, sick, old, far] = [&near, &sick, &old, &far].map(|pod| target(pod, family));
        let expected = [
            (near, Reason::Ready, Reason::Ready),
            (sick, Reason::NotReady, Reason::NotReady),
            (old, Reason::Terminating, Reason::Terminating),
            (far, Reason::Ready, Reason::NotLocal),
        ];
        assert_eq!(Vec::from_iter(port.endpoints.iter().map(reasons)), expected);

        assert_eq!(port.frontends.len(), 4, "{port:?}");
        for (kind, frontend) in [
            (FrontendKind::ClusterIp, web.cluster_ip()),
            (FrontendKind::LoadBalancer, web.load_balancer()),
            (FrontendKind::ExternalIp, web.external_ip()),
            (FrontendKind::NodePort, web.node_port(&bed.a)),
        ] {
            let seen = port
                .frontends
                .iter()
                .find(|f| f.kind == kind)
                .expect("each kind");
            let (outside, guarded) = (
                kind != FrontendKind::ClusterIp,
                kind == FrontendKind::LoadBalancer,
            );
            let mut seen = seen.clone();
            seen.kernel
                .iter_mut()
                .for_each(|slots| slots.endpoints.sort());
            let expected = api::Frontend {
                address: frontend.target(family, Protocol::Tcp).address,
                kind,
                pool: Pool::Cluster,
                outside_pool: outside.then_some(Pool::Local),
                source_ranges: Vec::from_iter(guarded.then(|| plan::SPARE.cidr(family))),
                closed: false,
                kernel: Some(api::Slots {
                    endpoints: vec![near, far],
                    outside_endpoints: Vec::from_iter(outside.then_some(near)),
                    ..Default::default()
                }),
            };
            assert_eq!(seen, expected);
        }

        let conflict = api::Conflict {
            address: (external.get(family), plan::SERVICE_PORT).into(),
            winner: "default/web".to_owned(),
        };
        assert_eq!(tcp_port(&agent, "younger", family).1.conflicts, [conflict]);
    }
    let unknown: api::ServiceRouting = get(&agent, "/v1/services/default/unknown");
    assert_eq!((unknown.applied, unknown.ports), (true, vec![]));
}

/// A running writer would repair the table at once. So it is frozen, and its successor is asked.
fn the_kernels_side_is_read_from_the_kernel() {
    let bed = Bed::without_proxies();
    let writer = bed.start_proxy(&bed.a, &sluice().flag("--admin-bind-address="));
    let [right, wrong] = bed.a.pods(["right", "wrong"]);
    let web = bed.serve(&Service::new("web"), [right.endpoint()]);
    let frontend = web.cluster_ip().target(Family::V4, Protocol::Tcp);
    let successor = bed.spawn_proxy(&bed.a, &sluice());
    eventually("the successor to stand by", || {
        get::<api::Status>(&successor, "/v1/status").ready
    });
    writer.signal(Signal::SIGSTOP);

    let seen = || {
        let (applied, mut port) = tcp_port(&successor, "web", Family::V4);
        assert_eq!(port.endpoints[0].address, target(&right, Family::V4));
        (
            applied,
            port.frontends.remove(0).kernel.map(|slots| slots.endpoints),
        )
    };
    let only = |pod| Some(vec![target(pod, Family::V4)]);
    assert_eq!(seen(), (false, only(&right)));
    let path = format!("/v1/endpoints/{}", right.ips.v4);
    assert!(!get::<api::EndpointRouting>(&successor, &path).applied);

    let key = format!(
        "{} . tcp . {}",
        frontend.address.ip(),
        frontend.address.port()
    );
    bed.a.netns.nft(&format!(
        "delete element ip sluice slots {{ {key} . 0 }}
         add element ip sluice slots {{ {key} . 0 : {} . {} }}",
        wrong.ips.v4,
        plan::TARGET_PORT
    ));
    assert_eq!(bed.a.probe(frontend).backend(), Some("wrong"));
    assert_eq!(seen(), (false, only(&wrong)));
    bed.a
        .netns
        .nft(&format!("delete element ip sluice frontends {{ {key} }}"));
    assert_eq!(seen(), (false, None));

    writer.kill();
    eventually_eq("the successor's view", (true, only(&right)), seen);
}

fn an_endpoint_shows_every_place_that_lists_it() {
    let bed = Bed::start_with(&sluice());
    let [pod, other] = bed.a.pods(["pod", "other"]);
    let one_port = |name| {
        let ports = json!([{"name": "tcp", "protocol": "TCP", "port": 80}]);
        Service::new(name).spec(json!({"ports": ports}))
    };
    bed.serve(&one_port("local").internal_local(), [pod.endpoint()]);
    bed.serve(&one_port("unrelated"), [other.endpoint()]);
    let web = bed.serve(&one_port("web"), [pod.endpoint().draining()]);

    let listings = |node, family| {
        let path = format!("/v1/endpoints/{}", pod.ips.get(family));
        let routing: api::EndpointRouting = get(&bed.proxy(node), &path);
        assert!(routing.applied);
        let show = |listing: api::Listing| {
            assert_eq!(listing.endpoint.address, target(&pod, family));
            format!("{} {:?}", listing.service, listing.endpoint.pools)
        };
        let mut lines = Vec::from_iter(routing.listings.into_iter().map(show));
        lines.sort();
        lines
    };
    let (local, fallback) = (
        "default/local {Local: Ready}",
        "default/web {Cluster: Fallback}",
    );
    assert_eq!(listings(&bed.a, Family::V4), [local, fallback]);
    assert_eq!(
        listings(&bed.b, Family::V6),
        ["default/local {Local: NotLocal}", fallback]
    );
    bed.set_endpoints(&web, []);
    assert_eq!(listings(&bed.a, Family::V4), [local]);
}

fn flows_show_who_is_connected_to_whom() {
    let bed = Bed::start_with(&sluice());
    let agent = bed.proxy(&bed.a);
    let [client, other, pod] = bed.a.pods(["client", "other", "pod"]);
    let web = bed.serve(&Service::new("web"), [pod.endpoint()]);
    for family in Family::BOTH {
        let open = |client: &Pod, protocol: Protocol| {
            let mut flow = client.flow(web.cluster_ip().target(family, protocol));
            assert_eq!(flow.ask().backend(), Some("pod"));
            let entry = api::Flow {
                protocol: protocol.to_string(),
                source: flow.source,
                destination: flow.target.address,
                endpoint: target(&pod, family),
                masqueraded_as: None,
                replied: true,
                closing: false,
                closed: false,
            };
            (flow, entry)
        };
        let ((connection, tcp), (_udp, udp)) =
            (open(&client, Protocol::Tcp), open(&other, Protocol::Udp));
        let flows = |query: &str| {
            let mut answer: api::Flows = get(&agent, &format!("/v1/flows?{query}"));
            assert_eq!(answer.omitted, 0);
            // The bed's own probes of new links go elsewhere.
            answer
                .flows
                .retain(|flow| flow.endpoint.port() == plan::TARGET_PORT);
            answer.flows.sort_by_key(|flow| flow.source);
            answer.flows
        };
        let [to_pod, to_other] = [&pod, &other].map(|p| format!("endpoint={}", p.ips.get(family)));
        let from_client = format!("source={}", client.ips.get(family));
        assert_eq!(flows(&to_pod), [tcp.clone(), udp.clone()]);
        assert_eq!(flows(&from_client), std::slice::from_ref(&tcp));
        assert_eq!(flows(&format!("{from_client}&{to_other}")), []);

        drop(connection);
        let is_open = |flow: &api::Flow| !flow.closed;
        let still_open = || Vec::from_iter(flows(&to_pod).into_iter().filter(is_open));
        eventually_eq("the open flows", vec![udp], still_open);
    }
}
