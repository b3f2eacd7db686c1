//! The counts of connections and refusals, against real packets.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use serde_json::json;
use sluice_integration::{Bed, Endpoint, Family, Host, Node, Protocol, Served, Service};
use sluice_integration::{eventually_eq, plan, wait_within};
use sluice_proto::admin::{self as api, Refusal};

use crate::admin::client::{get, sluice};

tests![
    each_connection_counts_once_for_its_frontend_and_endpoint,
    each_refusal_has_its_reason_and_its_client,
    connections_are_open_unanswered_or_abandoned,
    totals_outlast_endpoints_whose_counters_are_deleted,
    a_restart_counts_from_zero_and_totals_outlast_the_table,
    a_flood_of_clients_is_bounded_and_still_counted,
    what_does_not_fit_is_served_and_reported,
    services_get_series_on_request_and_up_to_a_cap,
];

fn answer(bed: &Bed, node: &Node, service: &Served) -> api::Traffic {
    let path = format!("/v1/traffic?service=default/{}", service.name());
    get(&bed.proxy(node), &path)
}

fn traffic(bed: &Bed, service: &Served) -> api::ServiceTraffic {
    answer(bed, &bed.a, service).services.remove(0)
}

fn connect(from: &Host, service: &Served, count: usize) {
    let target = service.cluster_ip().target(Family::V4, Protocol::Tcp);
    for _ in 0..count {
        from.answer(target);
    }
}

fn each_connection_counts_once_for_its_frontend_and_endpoint() {
    let bed = Bed::start_with(&sluice());
    let ([client, near], far) = (bed.a.pods(["client", "near"]), bed.b.pod("far"));
    let host = bed.a.host_pod("host", plan::TARGET_PORT);
    let pods = [&near, &far, &host];
    let web = bed.serve(
        &Service::new("web").exposed(),
        pods.map(|pod| pod.endpoint()),
    );
    let mut expected = BTreeMap::<_, u64>::new();
    for from in [&client, &bed.a, &bed.outside] as [&Host; _] {
        for target in &web.cluster_ip().and(&web.external(&bed.a)) {
            for _ in 0..3 {
                let mut flow = from.flow(target);
                let backend = flow.ask().backend().expect("an answer").to_owned();
                // Later packets of a connection are no new connection.
                assert_eq!(flow.ask().backend(), Some(&*backend));
                let pod = pods.iter().find(|pod| pod.name == backend).expect("a pod");
                let key = (
                    target.address,
                    target.protocol.to_string(),
                    pod.ips.get(target.family()),
                );
                *expected.entry(key).or_default() += 1;
            }
        }
    }
    let seen = traffic(&bed, &web);
    let pair = |it: &api::EndpointTraffic| {
        (
            (it.frontend, it.protocol.clone(), it.address.ip()),
            it.counts.new,
        )
    };
    assert_eq!(
        BTreeMap::from_iter(seen.endpoints.iter().map(pair)),
        expected
    );
    assert_eq!(
        Vec::from_iter(seen.frontends.iter().map(|it| it.counts.new)),
        [9; 24]
    );
    assert_eq!((seen.counts.new, seen.counts.refused), (216, [].into()));
    assert_eq!(
        answer(&bed, &bed.b, &web).services[0].counts,
        api::Counts::default()
    );
}

fn each_refusal_has_its_reason_and_its_client() {
    let bed = Bed::start_with(&sluice());
    let (client, far) = (bed.a.pod("client"), bed.b.pod("far"));
    let empty = bed.serve(&Service::new("empty"), []);
    let web = bed.serve(&Service::new("web"), [far.endpoint()]);
    let local = bed.serve(&Service::new("local").internal_local(), [far.endpoint()]);
    let ranges = bed.outside.ips.alone().cidrs();
    let guarded = Service::new("guarded").exposed().source_ranges(ranges);
    let guarded = bed.serve(&guarded, [far.endpoint()]);
    for (service, dialled, reason) in [
        (&empty, empty.cluster_ip(), Refusal::NoEndpoint),
        (&web, web.cluster_ip().port(81), Refusal::UndefinedPort),
        (&local, local.cluster_ip(), Refusal::LocalPolicy),
        (&guarded, guarded.load_balancer(), Refusal::SourceRange),
    ] {
        let mut expected = Vec::new();
        for from in [&client, &bed.a] as [&Host; _] {
            match reason {
                Refusal::NoEndpoint | Refusal::UndefinedPort => from.assert_refused(&dialled),
                _ => from.assert_dropped(&dialled),
            }
            for target in &dialled {
                let source = from.ips.get(target.family());
                expected.push((
                    source,
                    target.address,
                    target.protocol.to_string(),
                    reason,
                    1,
                ));
            }
        }
        let seen = traffic(&bed, service);
        assert_eq!(
            (seen.counts.new, seen.counts.refused),
            (0, [(reason, 12)].into())
        );
        assert!(seen.clients.iter().all(|it| it.seconds_ago < 100.0));
        let fields = |it: api::Client| {
            (
                it.address,
                it.destination,
                it.protocol,
                it.reason,
                it.packets,
            )
        };
        let mut clients = Vec::from_iter(seen.clients.into_iter().map(fields));
        clients.sort();
        expected.sort();
        assert_eq!(clients, expected);
    }
    let metric = |reason| {
        bed.proxy(&bed.a)
            .metric(&format!("sluice_refusals_total{{reason=\"{reason}\"}}"))
    };
    assert_eq!(["local_policy", "source_range"].map(metric), [12.0; 2]);
}

fn connections_are_open_unanswered_or_abandoned() {
    const PORT: u16 = 9000;
    let bed = Bed::start_with(&sluice());
    let (client, [frozen, silent]) = (bed.a.pod("client"), bed.b.pods(["frozen", "silent"]));
    // It never accepts, as a frozen process does not.
    let listen = || TcpListener::bind(("::", PORT));
    let _listener = frozen.netns.enter(listen).expect("a free port");
    let stuck = bed.serve(&Service::new("stuck"), [frozen.endpoint().port(PORT)]);
    let lost = bed.serve(&Service::new("lost"), [silent.endpoint()]);
    silent.fall_silent();
    let mut kept = Vec::new();
    for family in Family::BOTH {
        let address = stuck.cluster_ip().target(family, Protocol::Tcp).address;
        for number in 0..5 {
            let stream = client.netns.enter(|| TcpStream::connect(address));
            let mut stream = stream.expect("the kernel's handshake");
            stream.write_all(b"?").expect("room to write");
            if number < 2 {
                kept.push(stream);
            }
        }
    }
    client.assert_dropped(&lost.cluster_ip().protocol(Protocol::Tcp));

    let now = |it: &api::Counts| [it.open, it.unanswered, it.abandoned];
    eventually_eq("the connections", [4, 0, 6], || {
        now(&traffic(&bed, &stuck).counts)
    });
    assert_eq!(now(&traffic(&bed, &lost).counts), [0, 2, 0]);
    // The endpoints' node has entries for them too.
    assert_eq!(now(&answer(&bed, &bed.b, &stuck).node), [0; 3]);
    let all: api::Traffic = get(&bed.proxy(&bed.a), "/v1/traffic?namespace=default");
    let piles = all
        .services
        .iter()
        .filter(|it| it.service == "default/stuck");
    let piles = piles.flat_map(|it| &it.endpoints).map(|it| now(&it.counts));
    assert_eq!(Vec::from_iter(piles), [[2, 0, 3]; 2]);

    let path = format!("/v1/flows?endpoint={}", frozen.ips.v4);
    let flows: api::Flows = get(&bed.proxy(&bed.b), &path);
    let flows = flows
        .flows
        .iter()
        .filter(|flow| flow.endpoint.port() == PORT);
    let closing = Vec::from_iter(flows.map(|flow| flow.closing));
    assert_eq!(closing, [false, false, true, true, true]);
}

fn totals_outlast_endpoints_whose_counters_are_deleted() {
    let bed = Bed::start_with(&sluice());
    let [client, old, new] = bed.a.pods(["client", "old", "new"]);
    let web = bed.serve(&Service::new("web"), [old.endpoint()]);
    connect(&client, &web, 7);
    bed.set_endpoints(&web, [new.endpoint()]);
    connect(&client, &web, 4);
    wait_within(Duration::from_secs(200), "the counter to go", || {
        let set = bed.a.netns.nft("list set ip sluice counted-connections");
        let has = |pod: &Host| set.contains(&format!("{} . 8080", pod.ips.v4));
        (has(&new) && !has(&old)).then_some(()).ok_or(set.clone())
    });
    bed.set_endpoints(&web, [old.endpoint()]);
    connect(&client, &web, 2);
    let seen = traffic(&bed, &web);
    assert_eq!([seen.counts.new, seen.frontends[0].counts.new], [13; 2]);
    assert_eq!(bed.proxy(&bed.a).metric("sluice_repairs_total"), 0.0);
}

fn a_restart_counts_from_zero_and_totals_outlast_the_table() {
    let bed = Bed::start_with(&sluice());
    let [client, pod] = bed.a.pods(["client", "pod"]);
    let web = bed.serve(&Service::new("web"), [pod.endpoint()]);
    connect(&client, &web, 9);
    bed.proxy(&bed.a).kill();
    bed.start_proxy(&bed.a, &sluice());
    assert_eq!(traffic(&bed, &web).counts.new, 0);
    connect(&client, &web, 3);
    assert_eq!(traffic(&bed, &web).counts.new, 3);

    bed.a.netns.nft("delete table ip sluice");
    bed.proxy(&bed.a)
        .wait_for_metric("sluice_repairs_total", 1.0);
    bed.sync();
    connect(&client, &web, 2);
    assert_eq!(traffic(&bed, &web).counts.new, 5);
}

/// One datagram to each address, from one socket.
fn spray(from: &Host, addresses: impl Iterator<Item = SocketAddr>) {
    let socket = from.netns.enter(|| UdpSocket::bind((from.ips.v4, 0)));
    let socket = socket.expect("a socket");
    for address in addresses {
        socket.send_to(b"?", address).expect("room to send");
    }
}

fn a_flood_of_clients_is_bounded_and_still_counted() {
    let bed = Bed::start_with(&sluice());
    let client = bed.a.pod("client");
    let ips = plan::SERVICES.nth(80);
    let web = bed.serve(&Service::new("web").cluster_ips(ips), []);
    spray(&client, (10_000..15_000).map(|port| (ips.v4, port).into()));
    let refused = || traffic(&bed, &web).counts.refused;
    eventually_eq(
        "the refusals",
        [(Refusal::UndefinedPort, 5000)].into(),
        refused,
    );
    let seen = answer(&bed, &bed.a, &web);
    // The barrier has a place in the set whenever it has dialled its new port too early.
    let set = bed.a.netns.nft("list set ip sluice clients-undefined-port");
    let of_barrier = set.matches(" . tcp . ").count();
    assert_eq!(seen.services[0].clients.len() + of_barrier, 1024);
    assert_eq!(
        (seen.clients_omitted, seen.uncounted),
        (vec![Refusal::UndefinedPort], 0)
    );
}

fn what_does_not_fit_is_served_and_reported() {
    let bed = Bed::start_with(&sluice());
    let [client, pod] = bed.a.pods(["client", "pod"]);
    let web = bed.serve(&Service::new("web"), [pod.endpoint()]);
    let empty = bed.serve(&Service::new("empty"), []);
    // In the kernel's own words the sets are full, which would otherwise take 65,535 frontends.
    let mut table = bed.a.table(Family::V4);
    for (set, key) in [
        ("counted-connections", "192.0.2.1 . 1 . 192.0.2.1 . tcp . 1"),
        ("counted-no-endpoint", "192.0.2.1 . tcp . 1"),
    ] {
        let start = table.find(&format!("set {set} {{")).expect("the set");
        let size = start + table[start..].find("size 65535").expect("its size");
        let end = size + table[size..].find("\n\t}").expect("its end");
        let full = format!("size 1; flags dynamic,timeout; elements = {{ {key} }}");
        table.replace_range(size..end, &full);
    }
    bed.proxy(&bed.a).kill();
    bed.a.netns.nft("delete table ip sluice");
    bed.a.netns.nft(&table);
    let agent = bed.start_proxy(&bed.a, &sluice());
    let before = answer(&bed, &bed.a, &web).uncounted;

    connect(&client, &web, 3);
    client.assert_refused(&empty.cluster_ip().family(Family::V4));
    let seen = answer(&bed, &bed.a, &web);
    assert_eq!(
        (seen.uncounted - before, seen.services[0].counts.new),
        (6, 0)
    );
    assert_eq!(
        agent.metric("sluice_uncounted_total"),
        seen.uncounted as f64
    );
}

fn services_get_series_on_request_and_up_to_a_cap() {
    let bed = Bed::without_proxies();
    let [client, pod] = bed.a.pods(["client", "pod"]);
    let plain = bed.start_proxy(&bed.b, &sluice());
    let tcp = json!({"ports": [{"name": "tcp", "port": 80}]});
    let serve = |name| {
        bed.serve(
            &Service::new(name).spec(tcp.clone()),
            [Endpoint::at(pod.ips)],
        )
    };
    let services = ["one", "two", "three"].map(serve);
    bed.start_proxy(&bed.a, &sluice()).kill();
    // Not through the barrier, whose Service would take a place.
    let agent = bed.spawn_proxy(&bed.a, &sluice().flag("--service-metrics=2"));
    let is_ready = || get::<api::Status>(&agent, "/v1/status").ready;
    eventually_eq("the agent to be ready", true, is_ready);
    traffic(&bed, &services[0]);
    for (service, count) in services.iter().zip([2, 3, 9]) {
        connect(&client, service, count);
        connect(&bed.b, service, 1);
        traffic(&bed, service);
    }
    let metrics = agent.metrics();
    let series = metrics.select("sluice_service_connections_total");
    let series = series.map(|it| (&*it.labels["service_name"], it.value));
    assert_eq!(Vec::from_iter(series), [("one", 2.0), ("two", 3.0)]);
    let totals = ["sluice_connections_total", "sluice_services_without_series"];
    assert_eq!(totals.map(|name| metrics.sum(name)), [14.0, 1.0]);

    assert_eq!(answer(&bed, &bed.b, &services[0]).services[0].counts.new, 1);
    assert!(!plain.get(10249, "/metrics").body.contains("service_name"));
}
