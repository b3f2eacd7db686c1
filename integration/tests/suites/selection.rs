//! Which endpoints get new connections.

use serde_json::json;
use sluice_integration::{Bed, Family, Protocol, Service, Slice, plan};

tests![
    only_ready_endpoints_get_connections,
    draining_endpoints_are_the_last_resort,
    each_nil_condition_defaults_on_its_own,
    the_healthiest_of_duplicate_entries_wins,
    slices_add_up_and_keep_their_own_ports,
    ports_match_by_name_and_protocol,
    only_an_endpoints_first_address_is_used,
    a_slice_joins_its_service_by_namespace_and_label,
    either_object_may_come_first_and_go_first,
    services_of_another_proxy_are_left_alone,
    services_without_a_cluster_ip_are_ignored,
];

fn only_ready_endpoints_get_connections() {
    let bed = Bed::start();
    let [client, ready, unready, starting, draining, stopped] = bed.a.pods([
        "client", "ready", "unready", "starting", "draining", "stopped",
    ]);
    let others = [
        starting
            .endpoint()
            .conditions(json!({"ready": false, "serving": true})),
        draining.endpoint().draining(),
        stopped.endpoint().stopped(),
    ];
    let with = |two: [_; 2]| two.into_iter().chain(others.clone());
    let web = bed.serve(
        &Service::new("web"),
        with([ready.endpoint(), unready.endpoint().unready()]),
    );
    client.assert_reaches(&web.cluster_ip(), &[&ready]);

    bed.set_endpoints(&web, with([ready.endpoint(), unready.endpoint()]));
    client.assert_reaches(&web.cluster_ip(), &[&ready, &unready]);

    bed.set_endpoints(&web, with([ready.endpoint().unready(), unready.endpoint()]));
    client.assert_reaches(&web.cluster_ip(), &[&unready]);
}

fn draining_endpoints_are_the_last_resort() {
    let bed = Bed::start();
    let [client, old, older, new] = bed.a.pods(["client", "old", "older", "new"]);
    let starting = new
        .endpoint()
        .conditions(json!({"ready": false, "serving": true}));
    let draining = [old.endpoint().draining(), older.endpoint().draining()];
    let web = bed.serve(
        &Service::new("web"),
        [&draining[..], std::slice::from_ref(&starting)].concat(),
    );
    client.assert_reaches(&web.cluster_ip(), &[&old, &older]);

    bed.set_endpoints(&web, [&draining[..], &[new.endpoint()]].concat());
    client.assert_reaches(&web.cluster_ip(), &[&new]);

    bed.set_endpoints(
        &web,
        [
            old.endpoint().draining(),
            older.endpoint().stopped(),
            starting.clone(),
        ],
    );
    client.assert_reaches(&web.cluster_ip(), &[&old]);

    bed.set_endpoints(&web, [old.endpoint().stopped(), starting]);
    client.assert_refused(&web.cluster_ip());
}

fn each_nil_condition_defaults_on_its_own() {
    let bed = Bed::start();
    let [client, blank, published, leaving] =
        bed.a.pods(["client", "blank", "published", "leaving"]);
    let leaving_entry = leaving
        .endpoint()
        .conditions(json!({"ready": false, "terminating": true}));
    let endpoints = [
        blank.endpoint().conditions(json!({})),
        // As `publishNotReadyAddresses` has it.
        published
            .endpoint()
            .conditions(json!({"ready": true, "serving": false, "terminating": true})),
        leaving_entry.clone(),
    ];
    let web = bed.serve(&Service::new("web"), endpoints);
    client.assert_reaches(&web.cluster_ip(), &[&blank, &published]);

    bed.set_endpoints(
        &web,
        [
            blank.endpoint().conditions(json!({"ready": false})),
            leaving_entry,
        ],
    );
    client.assert_reaches(&web.cluster_ip(), &[&leaving]);
}

fn the_healthiest_of_duplicate_entries_wins() {
    let bed = Bed::start();
    let [client, one, two] = bed.a.pods(["client", "one", "two"]);
    let web = bed.serve(
        &Service::new("web"),
        [one.endpoint().stopped(), two.endpoint()],
    );
    let second = Slice::new("web", [one.endpoint(), two.endpoint().stopped()]).named("second");
    bed.set_slice(&second);
    client.assert_reaches(&web.cluster_ip(), &[&one, &two]);

    bed.api.delete_slice(&second);
    bed.sync();
    client.assert_reaches(&web.cluster_ip(), &[&two]);
}

fn slices_add_up_and_keep_their_own_ports() {
    let bed = Bed::start();
    let client = bed.a.pod("client");
    let (low, high) = (bed.b.host_pod("low", 9000), bed.b.host_pod("high", 9001));
    let web = bed.serve(&Service::new("web"), [low.endpoint()]);
    bed.set_slice(&Slice::new("web", [high.endpoint()]).named("second"));
    client.assert_reaches(&web.cluster_ip(), &[&low, &high]);

    bed.set_endpoints(&web, []);
    client.assert_reaches(&web.cluster_ip(), &[&high]);
}

fn ports_match_by_name_and_protocol() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let web = bed.set_service(&Service::new("web")).cluster_ip();
    let ports = json!([
        {"name": "tcp", "protocol": "TCP", "port": plan::TARGET_PORT},
        {"name": "udp", "protocol": "SCTP", "port": plan::TARGET_PORT},
        {"name": "other", "protocol": "UDP", "port": plan::TARGET_PORT},
        {"name": "sctp", "protocol": "SCTP"},
    ]);
    bed.set_slice(&Slice::new("web", [backend.endpoint()]).with(json!({"ports": ports})));
    client.assert_reaches(&web.protocol(Protocol::Tcp), &[&backend]);
    client.assert_refused(
        &web.protocol(Protocol::Udp)
            .and(&web.protocol(Protocol::Sctp)),
    );

    // The empty name is a name, and `targetPort` is the slice controller's business.
    let unnamed = Service::new("unnamed").spec(json!({"ports": [{"port": 80, "targetPort": 1}]}));
    let unnamed = bed.set_service(&unnamed).cluster_ip();
    let ports = json!({"ports": [{"port": plan::TARGET_PORT}]});
    bed.set_slice(&Slice::new("unnamed", [backend.endpoint()]).with(ports));
    client.assert_reaches(&unnamed.protocol(Protocol::Tcp), &[&backend]);
}

fn only_an_endpoints_first_address_is_used() {
    let bed = Bed::start();
    let [client, first, second] = bed.a.pods(["client", "first", "second"]);
    let web = bed.set_service(&Service::new("web"));
    for family in Family::BOTH {
        let addresses = json!({"addresses": [first.ips.get(family), second.ips.get(family)]});
        bed.api.put_slice_of(
            family,
            &Slice::new("web", [first.endpoint().with(addresses)]),
        );
    }
    bed.sync();
    client.assert_reaches(&web.cluster_ip(), &[&first]);
}

fn a_slice_joins_its_service_by_namespace_and_label() {
    let bed = Bed::start();
    let [client, own, stray] = bed.a.pods(["client", "own", "stray"]);
    let web = bed.serve(&Service::new("web"), [own.endpoint()]);
    let other = bed.set_service(&Service::new("other"));
    let slice = |name| Slice::new("web", [stray.endpoint()]).named(name);
    let metadata = |name, patch| slice(name).with(json!({"metadata": patch}));
    for ignored in [
        metadata("abroad", json!({"namespace": "kube-system"})),
        metadata(
            "headless",
            json!({"labels": {"service.kubernetes.io/headless": ""}}),
        ),
        metadata(
            "orphan",
            json!({"labels": {"kubernetes.io/service-name": ""}}),
        ),
        slice("names")
            .with(json!({"addressType": "FQDN", "endpoints": [{"addresses": ["a.example"]}]})),
    ] {
        bed.api.put_slice(&ignored);
    }
    bed.sync();
    client.assert_reaches(&web.cluster_ip(), &[&own]);

    bed.set_slice(&slice("orphan"));
    client.assert_reaches(&web.cluster_ip(), &[&own, &stray]);

    bed.set_slice(&Slice::new("other", [stray.endpoint()]).named("orphan"));
    client.assert_reaches(&web.cluster_ip(), &[&own]);
    client.assert_reaches(&other.cluster_ip(), &[&stray]);
}

fn either_object_may_come_first_and_go_first() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let slice = Slice::new("web", [backend.endpoint()]);
    bed.set_slice(&slice);
    let web = bed.set_service(&Service::new("web"));
    client.assert_reaches(&web.cluster_ip(), &[&backend]);

    bed.api.delete(&web.path());
    bed.sync();
    client.assert_dropped(&web.cluster_ip());

    let web = bed.set_service(&Service::new("web"));
    client.assert_reaches(&web.cluster_ip(), &[&backend]);

    bed.api.delete_slice(&slice);
    bed.sync();
    client.assert_refused(&web.cluster_ip());
}

fn services_of_another_proxy_are_left_alone() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let ours = Service::new("web").exposed();
    let web = bed.serve(&ours, [backend.endpoint()]);
    let frontends = web.cluster_ip().and(&web.load_balancer());
    bed.outside.assert_reaches(&frontends, &[&backend]);

    let labels = json!({"labels": {"service.kubernetes.io/service-proxy-name": ""}});
    bed.set_service(&ours.clone().with(json!({"metadata": labels})));
    bed.outside.assert_dropped(&frontends);

    bed.set_service(&ours);
    bed.outside.assert_reaches(&frontends, &[&backend]);
}

fn services_without_a_cluster_ip_are_ignored() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let service = |name, n| Service::new(name).external_ips(plan::PUBLIC.nth(n));
    let alias =
        json!({"type": "ExternalName", "externalName": "a.example", "ipFamilyPolicy": null});
    let ignored = [
        service("headless", 1).spec(json!({"clusterIP": "None"})),
        service("alias", 2).spec(alias),
    ];
    for service in ignored {
        bed.outside
            .assert_dropped(&bed.serve(&service, [backend.endpoint()]).external_ip());
    }
    let plain = bed.serve(&service("plain", 3), [backend.endpoint()]);
    bed.outside
        .assert_reaches(&plain.external_ip(), &[&backend]);
}
