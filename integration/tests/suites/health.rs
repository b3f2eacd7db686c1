//! The proxy's own health, and that of Services with a health check port.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};
use sluice_integration::bed::User;
use sluice_integration::network::Response;
use sluice_integration::{
    Bed, Family, Host, Ips, Launch, Protocol, Proxy, Resource, Service, Slice, eventually,
    eventually_eq, plan, wait_for,
};

tests![
    healthz_and_livez_answer_as_kube_proxy_does,
    healthz_fails_until_the_first_commit,
    healthz_fails_on_a_node_that_is_going_away,
    healthz_fails_from_a_nodes_deletion_until_it_is_back,
    the_metrics_port_tells_the_mode_and_the_configuration,
    a_health_check_port_counts_local_ready_addresses,
    a_health_check_port_counts_each_family_on_its_own,
    a_health_check_port_listens_on_the_node_port_addresses_while_it_is_needed,
    a_health_check_port_has_one_listener_for_the_addresses_of_a_family,
];

#[track_caller]
fn assert_json_headers(response: &Response) {
    assert_eq!(response.headers["content-type"], "application/json");
    assert_eq!(response.headers["x-content-type-options"], "nosniff");
}

/// Replaces every timestamp with `"time"`, so that bodies can be compared.
fn mask_times(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(name, field)| (name, mask_times(field)))
            .collect(),
        Value::String(text) if text.parse::<jiff::Timestamp>().is_ok() => "time".into(),
        other => other,
    }
}

fn healthz_and_livez_answer_as_kube_proxy_does() {
    let bed = Bed::start();
    let family = json!({"lastUpdated": "time", "healthy": true});
    let livez = json!({
        "lastUpdated": "time",
        "currentTime": "time",
        "healthy": true,
        "status": {"IPv4": family, "IPv6": family},
    });
    let mut healthz = livez.clone();
    healthz["nodeEligible"] = true.into();
    for (path, body) in [("/livez", livez), ("/healthz", healthz)] {
        // A load balancer asks from outside, in either family.
        for ip in bed.a.ips.both() {
            let response = bed
                .outside
                .get((ip, Proxy::HEALTH_PORT).into(), path)
                .expect("an answer");
            assert_eq!(
                (response.status, mask_times(response.json())),
                (200, body.clone())
            );
            assert_json_headers(&response);
        }
    }
}

fn healthz_fails_until_the_first_commit() {
    let bed = Bed::without_proxies();
    // Without permission to list, it never has anything to commit.
    let agent = bed.spawn_proxy(&bed.a, &Launch::default().user(User::Nobody));
    assert_eq!(agent.health("/healthz").status, 503);
    assert_eq!(agent.health("/livez").status, 200);
    agent.terminate();

    let agent = bed.start_proxy(&bed.a, &Launch::default());
    eventually_eq("the status", 200, || agent.health("/healthz").status);
}

fn healthz_fails_on_a_node_that_is_going_away() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [backend.endpoint()],
    );
    let (agent, node) = (bed.proxy(&bed.a), Resource::Nodes.named(&bed.a.name));
    let taint = |key| json!({"spec": {"unschedulable": true, "taints": [{"key": key, "effect": "PreferNoSchedule"}]}});
    let assert_ineligible = || {
        eventually_eq("the status", 503, || agent.health("/healthz").status);
        let body = agent.health("/healthz").json();
        assert_eq!([&body["nodeEligible"], &body["healthy"]], [false, true]);
        assert_eq!(agent.health("/livez").status, 200);
        wait_for_count(
            &bed.outside,
            (bed.a.ips.v4, web.health_check_port()).into(),
            1,
        );
    };

    bed.api
        .patch(&node, &taint("ToBeDeletedByClusterAutoscaler"));
    assert_ineligible();

    bed.api
        .patch(&node, &taint("node.kubernetes.io/unschedulable"));
    eventually_eq("the status", 200, || agent.health("/healthz").status);

    bed.api.patch(
        &node,
        &json!({"metadata": {"finalizers": ["a.example/hold"]}}),
    );
    bed.api.delete(&node);
    assert_ineligible();
}

fn healthz_fails_from_a_nodes_deletion_until_it_is_back() {
    let bed = Bed::start();
    let taints = [json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"})];
    let tainted = Resource::Nodes.named(&bed.a.name);
    bed.api
        .patch(&tainted, &json!({"spec": {"taints": taints}}));
    for node in [&bed.a, &bed.b] {
        let agent = bed.proxy(node);
        bed.api.delete(&Resource::Nodes.named(&node.name));
        agent.wait_for_line(&["there is no Node named"]);
        assert_eq!(agent.health("/healthz").status, 503);
        assert_eq!(agent.health("/livez").status, 200);

        bed.api.create(Resource::Nodes, &node.object());
        eventually_eq("the status", 200, || agent.health("/healthz").status);
    }
}

fn the_metrics_port_tells_the_mode_and_the_configuration() {
    let bed = Bed::start();
    let agent = bed.proxy(&bed.a);
    let get = |path| agent.get(Proxy::METRICS_PORT, path);
    assert_eq!(get("/proxyMode").body, "nftables");
    assert_eq!(get("/healthz").body, "ok");
    assert_eq!(get("/no-such-page").status, 404);
    let config = get("/configz").body;
    assert!(
        get("/configz").json()["kubeproxy.config.k8s.io"].is_object(),
        "{config}"
    );
    assert!(config.contains(&plan::PODS.cidr(Family::V6)), "{config}");

    bed.outside
        .assert_refused(&bed.a.ips.port(Proxy::METRICS_PORT).protocol(Protocol::Tcp));
}

/// Waits for the count, which changes just after the commit, and checks the whole response.
#[track_caller]
fn wait_for_count(client: &Host, address: SocketAddr, count: u32) {
    let response = wait_for(
        &format!("{count} local endpoints at {address}"),
        || match client.get(address, "/any/path") {
            Ok(response) if response.json()["localEndpoints"] == count => Ok(response),
            other => Err(other),
        },
    );
    let service = json!({"namespace": "default", "name": "web"});
    let body = json!({"service": service, "localEndpoints": count, "serviceProxyHealthy": true});
    assert_eq!(response.json(), body);
    assert_eq!(response.status, if count > 0 { 200 } else { 503 });
    assert_eq!(
        response.headers["x-load-balancing-endpoint-weight"],
        count.to_string()
    );
    assert_json_headers(&response);
}

fn a_health_check_port_counts_local_ready_addresses() {
    let bed = Bed::start();
    let ([one, two], far) = (bed.a.pods(["one", "two"]), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [one.endpoint(), two.endpoint()],
    );
    let expect = |node: &Host, count| {
        for ip in node.ips.both() {
            wait_for_count(&bed.outside, (ip, web.health_check_port()).into(), count);
        }
    };
    expect(&bed.a, 2);
    expect(&bed.b, 0);

    // The same address on another port is no further pod.
    let second = Slice::new("web", [one.endpoint().port(9000)]).named("second");
    bed.api.put_slice(&second);
    bed.set_endpoints(
        &web,
        [one.endpoint(), two.endpoint().unready(), far.endpoint()],
    );
    expect(&bed.a, 1);
    expect(&bed.b, 1);

    // A draining pod still gets traffic. The 503 is what makes the load balancer stop sending it.
    bed.api.delete_slice(&second);
    bed.set_endpoints(&web, [one.endpoint().draining(), far.endpoint()]);
    expect(&bed.a, 0);
    bed.outside.assert_reaches(&web.load_balancer(), &[&one]);
}

fn a_health_check_port_counts_each_family_on_its_own() {
    let everywhere = json!({"nodePortAddresses": ["0.0.0.0/0", "::/0"]});
    let bed = Bed::start_with(&Launch::default().config(everywhere));
    let backend = bed.a.pod("backend");
    let port = bed
        .set_service(&Service::new("web").exposed().external_local())
        .health_check_port();
    bed.api
        .put_slice_of(Family::V6, &Slice::new("web", [backend.endpoint()]));
    for ips in [bed.a.ips, bed.a.pod_gateway()] {
        wait_for_count(&bed.outside, (ips.v6, port).into(), 1);
        wait_for_count(&bed.outside, (ips.v4, port).into(), 0);
    }
}

fn a_health_check_port_listens_on_the_node_port_addresses_while_it_is_needed() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [backend.endpoint()],
    );
    let port = web.health_check_port();
    for ip in bed.a.ips.both() {
        wait_for_count(&bed.outside, (ip, port).into(), 1);
    }
    bed.outside
        .assert_refused(&bed.a.pod_gateway().port(port).protocol(Protocol::Tcp));

    bed.set_service(&Service::new("web").exposed());
    for ip in bed.a.ips.both() {
        eventually("the port to close", || {
            bed.outside.get((ip, port).into(), "/").is_err()
        });
    }
}

fn a_health_check_port_has_one_listener_for_the_addresses_of_a_family() {
    let range = plan::PUBLIC.part(1, 4);
    let bed = Bed::without_proxies();
    let launch = Launch::default().config(json!({"nodePortAddresses": range.cidrs()}));
    let agent = bed.start_proxy(&bed.a, &launch);
    let backend = bed.a.pod("backend");
    let web = Service::new("web").exposed().external_local();
    let port = bed.serve(&web, [backend.endpoint()]).health_check_port();
    let listeners = || {
        let tables = [agent.proc().tcp(), agent.proc().tcp6()];
        let sockets = tables.into_iter().flat_map(|table| table.expect("sockets"));
        let listening = sockets.filter(|socket| socket.state == procfs::net::TcpState::Listen);
        listening
            .filter(|socket| socket.local_address.port() == port)
            .count()
    };
    let wait_for_answers = |ips: Ips| {
        for ip in ips.both() {
            wait_for_count(&bed.outside, (ip, port).into(), 1);
        }
    };

    for number in 1..=3 {
        bed.a.add_addresses("eth0", range.nth(number));
        (1..=number).for_each(|number| wait_for_answers(range.nth(number)));
        assert_eq!(listeners(), 2);
    }
    for (client, ips) in [(&bed.outside, bed.a.ips), (&*bed.a, Ips::LOOPBACK)] {
        for ip in ips.both() {
            let answer = client.get((ip, port).into(), "/");
            let is_reset = |error: &io::Error| {
                matches!(
                    error.kind(),
                    ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
                )
            };
            assert!(
                matches!(&answer, Err(ureq::Error::Io(error)) if is_reset(error)),
                "{answer:?}"
            );
        }
    }

    // With one address left, the others do not even get a handshake.
    for number in 2..=3 {
        bed.a.remove_addresses("eth0", range.nth(number));
    }
    for ip in bed.a.ips.both() {
        eventually("the port to close", || {
            let outcome = bed.outside.netns.enter(|| TcpStream::connect((ip, port)));
            outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
    }
    wait_for_answers(range.nth(1));
}
