//! `sessionAffinity: ClientIP`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use sluice_integration::{
    Bed, Endpoint, Family, Frontend, Host, Pod, Protocol, Service, eventually, plan,
};

tests![
    each_client_keeps_one_endpoint_on_every_frontend,
    pins_work_in_the_local_pool_and_never_override_it,
    pins_work_with_host_network_pods,
    pins_survive_unrelated_changes,
    pins_leave_with_their_endpoint,
    a_pin_that_no_sweep_finds_deletes_itself,
    new_connections_renew_a_pin_and_idleness_ends_it,
    edits_apply_at_once,
];

const LONG: u32 = 600;

/// The backend of each client's address, by protocol.
pub type Pins = BTreeMap<(IpAddr, Protocol), String>;

/// Many clients, so that chance cannot pass for stickiness.
fn crowd(bed: &Bed) -> Vec<Host> {
    (150..166)
        .map(|n| bed.outside.add_addresses("eth0", plan::LAN.nth(n)))
        .collect()
}

/// Connects several times from each client to each target, which must all lead to one backend.
#[track_caller]
pub fn pins(clients: &[Host], frontend: &Frontend) -> Pins {
    let mut pins = Pins::new();
    let draws = 32_usize.div_ceil(clients.len());
    for client in clients {
        for target in frontend.into_iter().flat_map(|target| vec![target; draws]) {
            let backend = client.answer(target).backend;
            let key = (client.ips.get(target.family()), target.protocol);
            let pinned = pins.entry(key).or_insert_with(|| backend.clone());
            assert_eq!(*pinned, backend, "from {} to {target:?}", key.0);
        }
    }
    pins
}

fn backends(pins: &Pins) -> Vec<&str> {
    Vec::from_iter(pins.values().map(String::as_str).collect::<BTreeSet<_>>())
}

/// Asserts that in each family some client has moved.
#[track_caller]
fn assert_redrawn(before: &Pins, after: &Pins) {
    for family in Family::BOTH {
        let mut keys = before.keys().filter(|(ip, _)| Family::of(*ip) == family);
        assert!(
            keys.any(|key| before[key] != after[key]),
            "all {family} clients stayed"
        );
    }
}

fn each_client_keeps_one_endpoint_on_every_frontend() {
    let bed = Bed::start();
    let ([client, one, two], far) = (bed.a.pods(["client", "one", "two"]), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web").exposed().affinity(LONG),
        [&one, &two, &far].map(Pod::endpoint),
    );
    let frontends = web.cluster_ip().and(&web.external(&bed.a));
    let found = pins(&crowd(&bed), &frontends);
    assert_eq!(backends(&found), ["far", "one", "two"]);
    // Each port of the Service has pins of its own.
    assert!(
        found
            .iter()
            .any(|(&(ip, _), backend)| found[&(ip, Protocol::Tcp)] != *backend)
    );

    for from in [&client, &one, &bed.a] as [&Host; _] {
        pins(std::slice::from_ref(from), &frontends);
    }
}

fn pins_work_in_the_local_pool_and_never_override_it() {
    let bed = Bed::start();
    let ([client, one, two], far) = (bed.a.pods(["client", "one", "two"]), bed.b.pod("far"));
    let service = Service::new("web")
        .exposed()
        .external_local()
        .affinity(LONG);
    let web = bed.serve(&service, [&one, &two, &far].map(Pod::endpoint));
    let clients = crowd(&bed);
    assert_eq!(
        backends(&pins(&clients, &web.cluster_ip())),
        ["far", "one", "two"]
    );
    assert_eq!(
        backends(&pins(&clients, &web.external(&bed.a))),
        ["one", "two"]
    );
    pins(
        &[Host::clone(&client)],
        &web.cluster_ip().and(&web.external(&bed.a)),
    );

    bed.set_service(&service.internal_local());
    wait_for_backends(&clients, &web.cluster_ip(), &["one", "two"]);
}

fn pins_work_with_host_network_pods() {
    let bed = Bed::start();
    let (near, far) = (bed.a.host_pod("near", 9000), bed.b.host_pod("far", 9000));
    let web = bed.serve(
        &Service::new("web").exposed().affinity(LONG),
        [near.endpoint(), far.endpoint()],
    );
    let frontends = web.cluster_ip().and(&web.external(&bed.a));
    assert_eq!(backends(&pins(&crowd(&bed), &frontends)), ["far", "near"]);
    pins(&[Host::clone(&bed.a)], &frontends);
}

fn pins_survive_unrelated_changes() {
    let bed = Bed::start();
    let [one, two, three, four] = bed.a.pods(["one", "two", "three", "four"]);
    let service = Service::new("web").affinity(LONG);
    let web = bed.serve(&service, [one.endpoint(), two.endpoint()]);
    let clients = crowd(&bed);
    let before = pins(&clients, &web.cluster_ip());

    bed.set_endpoints(&web, [&three, &two, &four, &one].map(Pod::endpoint));
    bed.set_endpoints(&web, [&two, &four, &one].map(Pod::endpoint));
    let other = bed.serve(&Service::new("other").affinity(LONG), [one.endpoint()]);
    bed.api.delete(&other.path());
    let web = bed.set_service(&service.exposed());
    assert_eq!(
        pins(&clients, &web.cluster_ip().and(&web.load_balancer())),
        before
    );

    // The fallback keeps the same endpoints in the pool.
    bed.set_endpoints(
        &web,
        [&two, &four, &one]
            .map(Pod::endpoint)
            .map(Endpoint::draining),
    );
    assert_eq!(pins(&clients, &web.cluster_ip()), before);
}

fn pins_leave_with_their_endpoint() {
    let bed = Bed::start();
    let [one, two, leaving] = bed.a.pods(["one", "two", "leaving"]);
    let all = [&one, &two, &leaving].map(Pod::endpoint);
    let web = bed.serve(
        &Service::new("web")
            .exposed()
            .external_local()
            .affinity(LONG),
        all.clone(),
    );
    let clients = crowd(&bed);
    let frontends = [web.cluster_ip(), web.load_balancer()];
    let observe = || {
        frontends
            .each_ref()
            .map(|frontend| pins(&clients, frontend))
    };
    let before = observe();

    bed.set_endpoints(&web, [one.endpoint(), two.endpoint()]);
    // No packet is sent meanwhile, so the pins have to go without being used.
    eventually("the endpoint to leave the ruleset", || {
        let ruleset = Family::BOTH.map(|family| bed.a.routing(family)).concat();
        !leaving
            .ips
            .both()
            .iter()
            .any(|ip| ruleset.contains(&ip.to_string()))
    });
    let after = observe();
    for (before, after) in before.iter().zip(&after) {
        assert_eq!(backends(before), ["leaving", "one", "two"]);
        assert_eq!(backends(after), ["one", "two"]);
        let kept = |(key, backend): (_, &String)| backend == "leaving" || after[key] == *backend;
        assert!(
            before.iter().all(kept),
            "other pins moved: {before:?} became {after:?}"
        );
    }

    bed.set_endpoints(&web, all);
    assert_eq!(observe(), after);
}

fn a_pin_that_no_sweep_finds_deletes_itself() {
    let bed = Bed::start();
    let [client, member, stranger] = bed.a.pods(["client", "member", "stranger"]);
    let web = bed.serve(&Service::new("web").affinity(LONG), [member.endpoint()]);
    // Being in another pool does not make it a member of this one.
    bed.serve(&Service::new("other").affinity(LONG), [stranger.endpoint()]);
    bed.proxy(&bed.a).terminate();

    let (from, to, port) = (client.ips, stranger.ips, plan::TARGET_PORT);
    let pool = "default/web/tcp/tcp";
    bed.a.netns.nft(&format!(
        "add element ip sluice pins/{pool} {{ {} : {} . {port} }}
         add element ip6 sluice pins/{pool} {{ {} : {} }}
         add element ip6 sluice pin-ports/{pool} {{ {} : {port} }}",
        from.v4, to.v4, from.v6, to.v6, from.v6
    ));
    for target in &web.cluster_ip().protocol(Protocol::Tcp) {
        let backends = [(); 2].map(|()| client.answer(target).backend);
        assert_eq!(backends, ["stranger", "member"]);
    }
}

/// Pins are swept just after the commit that the barrier waits for.
#[track_caller]
fn wait_for_backends(clients: &[Host], frontend: &Frontend, expected: &[&str]) {
    eventually("stale pins to go", || {
        let fits = |client: &Host| {
            frontend
                .into_iter()
                .all(|target| expected.contains(&&*client.answer(target).backend))
        };
        clients.iter().all(fits)
    });
    assert_eq!(backends(&pins(clients, frontend)), expected);
}

fn new_connections_renew_a_pin_and_idleness_ends_it() {
    const SECONDS: u32 = 2;
    let timeout = Duration::from_secs(SECONDS.into());
    let bed = Bed::start();
    let pods = bed.a.pods(["one", "two", "three"]);
    let clients = crowd(&bed);
    // The timeout is edited in, so this also shows that the edit applies.
    bed.serve(
        &Service::new("web").affinity(LONG),
        pods.each_ref().map(Pod::endpoint),
    );
    let web = bed
        .set_service(&Service::new("web").affinity(SECONDS))
        .cluster_ip();

    // Time is the subject here, so it has to pass.
    let (start, first) = (Instant::now(), pins(&clients, &web));
    while start.elapsed() < timeout * 3 / 2 {
        sleep(timeout / 8);
        assert_eq!(pins(&clients, &web), first);
    }
    sleep(timeout + timeout / 8);
    assert_redrawn(&first, &pins(&clients, &web));
}

fn edits_apply_at_once() {
    let bed = Bed::start();
    let [one, two] = bed.a.pods(["one", "two"]);
    let web = bed
        .serve(&Service::new("web"), [one.endpoint(), two.endpoint()])
        .cluster_ip();
    let clients = crowd(&bed);
    bed.set_service(&Service::new("web").affinity(LONG));
    let first = pins(&clients, &web);

    bed.set_service(&Service::new("web"));
    clients[0].assert_reaches(&web, &[&one, &two]);

    bed.set_service(&Service::new("web").affinity(LONG));
    assert_eq!(backends(&pins(&clients, &web)), backends(&first));
}
