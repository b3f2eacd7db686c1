//! Frontends that would take the node's own ports, or lock the agent out.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::bed::ControlPlane;
use sluice_integration::{
    Bed, Endpoint, Family, Ips, Launch, Protocol, Proxy, Service, Slice, eventually, plan, sandbox,
};
use sluice_proto::admin;

tests![
    a_load_balancer_on_loopback_is_left_out,
    the_api_servers_address_is_left_out_also_when_it_is_dialled_by_name,
    the_endpoints_of_the_kubernetes_service_are_left_out,
    an_agent_frees_itself_from_an_earlier_table,
    the_nodes_own_address_is_served_but_for_its_health_ports,
];

const CONFLICTS: &str = r#"sluice_problems{kind="conflict"}"#;

/// What the admin API says is left out of the first port of the Service `web`.
fn omitted(agent: &Proxy) -> Value {
    let mut routing = agent.get(admin::PORT, "/v1/services/default/web").json();
    routing["ports"][0]["omitted"].take()
}

fn on_the_api_server() -> Service {
    Service::new("web")
        .port(ControlPlane::PORT)
        .external_ips(plan::API_SERVER)
}

fn a_load_balancer_on_loopback_is_left_out() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let loopback = bed.a.known_as(Ips::LOOPBACK);
    let _server = loopback.listen(80);
    let service = Service::new("web").load_balancer(Ips::LOOPBACK);
    let web = bed.serve(&service, [backend.endpoint()]);
    loopback.assert_reaches(&web.load_balancer(), &[&loopback]);
    bed.outside
        .assert_reaches(&web.node_port(&bed.a), &[&backend]);

    let agent = bed.proxy(&bed.a);
    agent.wait_for_line(&["default/web", "127.0.0.1:80", "loopback"]);
    agent.wait_for_metric(CONFLICTS, 6.0);
    let expected = json!([{"address": "127.0.0.1:80", "reason": "SpecialAddress"}]);
    assert_eq!(omitted(&agent), expected);

    bed.api.delete(&web.path());
    agent.wait_for_metric(CONFLICTS, 0.0);
}

fn the_api_servers_address_is_left_out_also_when_it_is_dialled_by_name() {
    let bed = Bed::without_proxies();
    let backend = bed.a.pod("backend");
    let directory = sandbox::directory();
    let hosts = directory.path().join("hosts");
    let entry = format!("{} {}\n", plan::API_SERVER.v4, ControlPlane::NAME);
    fs::write(&hosts, entry).expect("write a hosts file");
    let script = format!(r#"mount --bind {hosts:?} /etc/hosts && exec "$0" "$@""#);
    let master = format!(
        "--master=https://{}:{}",
        ControlPlane::NAME,
        ControlPlane::PORT
    );
    let by_name = Launch::default()
        .under(&["unshare", "--mount", "sh", "-c", &script])
        .flag(&master);

    let web = bed.serve(&on_the_api_server(), [backend.endpoint()]);
    for launch in [Launch::default(), by_name] {
        let checked = bed.run_proxy(&bed.a, &launch.clone().flag("--check"));
        let warning = format!("default/web does not get {}", ControlPlane::address());
        assert!(checked.output.contains(&warning), "{checked:?}");
        let agent = bed.start_proxy(&bed.a, &launch);
        let address = ControlPlane::address().to_string();
        let expected = json!([{"address": address, "reason": "ApiServer"}]);
        assert_eq!(omitted(&agent), expected);
        agent.wait_for_line(&["default/web", &address, "API server"]);
        let external = web.external_ip();
        let others = external
            .family(Family::V6)
            .and(&external.protocol(Protocol::Udp));
        bed.outside.route(plan::API_SERVER.alone(), bed.a.ips);
        bed.outside.assert_reaches(&others, &[&backend]);
        agent.terminate();
    }
}

fn the_endpoints_of_the_kubernetes_service_are_left_out() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let api_server = bed.b.pod("api-server");
    let service = Service::new("web")
        .port(plan::TARGET_PORT)
        .external_ips(api_server.ips);
    let web = bed.serve(&service, [backend.endpoint()]);
    let address = web.external_ip().protocol(Protocol::Tcp);
    client.assert_reaches(&address, &[&backend]);

    let ports = json!({"ports": [{"name": "https", "port": plan::TARGET_PORT}]});
    let slice = Slice::new("kubernetes", [Endpoint::at(api_server.ips)]);
    let slice = slice.named("api-servers").with(ports);
    bed.set_slice(&slice);
    let cluster_ip = plan::SERVICES.nth(1).port(443).family(Family::V4);
    client.assert_reaches(
        &address.and(&cluster_ip.protocol(Protocol::Tcp)),
        &[&api_server],
    );

    bed.api.delete_slice(&slice);
    bed.sync();
    client.assert_reaches(&address, &[&backend]);
}

fn an_agent_frees_itself_from_an_earlier_table() {
    let bed = Bed::without_proxies();
    let earlier = bed.start_proxy(&bed.a, &Launch::default());
    let web = bed.set_service(&on_the_api_server());
    // It must go on holding the lock, and not mend the table.
    earlier.signal(Signal::SIGSTOP);
    let frontend = format!("{} . tcp . {}", plan::API_SERVER.v4, ControlPlane::PORT);
    for set in ["frontends", "external"] {
        let command = format!("add element ip sluice {set} {{ {frontend} }}");
        bed.a.netns.nft(&command);
    }
    let address = web.external_ip().family(Family::V4).protocol(Protocol::Tcp);
    bed.a.assert_refused(&address);

    // As a standby it gets no lists, and so cannot rehearse.
    let agent = bed.spawn_proxy(&bed.a, &Launch::default());
    agent.wait_for_line(&["standing by"]);
    earlier.kill();
    agent.wait_for_line(&["in step with the cluster"]);
    let table = bed.a.routing(Family::V4);
    assert!(!table.contains(&frontend), "{table}");
    assert_eq!(agent.metric("sluice_commit_errors_total"), 0.0);
}

fn the_nodes_own_address_is_served_but_for_its_health_ports() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let checked = Service::new("checked").exposed().external_local();
    let checked = bed.serve(&checked, [backend.endpoint()]);
    let on_the_node = |port| Service::new("web").port(port).load_balancer(bed.a.ips);
    let web = bed.serve(&on_the_node(443), [backend.endpoint()]);
    bed.outside
        .assert_reaches(&web.load_balancer(), &[&backend]);

    for port in [Proxy::HEALTH_PORT, checked.health_check_port()] {
        bed.set_service(&on_the_node(port));
        for ip in bed.a.ips.both() {
            eventually("the agent's own answer", || {
                let response = bed.outside.get((ip, port).into(), "/healthz");
                response.is_ok_and(|response| response.status == 200)
            });
        }
    }

    bed.api.delete(&checked.path());
    bed.sync();
    bed.outside
        .assert_reaches(&bed.a.ips.port(checked.health_check_port()), &[&backend]);
}
