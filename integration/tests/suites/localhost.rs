//! NodePorts on localhost, which the agent relays.

mod connections;
mod hand_over;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::{
    Bed, Endpoint, Family, Frontend, Host, Ips, Launch, Node, Outcome, Program, Protocol, Proxy,
    Service, eventually, eventually_eq,
};
use sluice_proto::admin;

tests![
    iptables_mode_answers_as_kube_proxy_does,
    a_cidr_selects_loopback_as_it_does_for_kube_proxy,
    the_keyword_opens_both_families_in_any_mode,
    localhost_alone_serves_under_either_policy,
    other_settings_leave_localhost_closed,
    a_taken_port_is_reported_and_tried_again,
    a_host_network_endpoint_keeps_its_port,
    a_neighbour_never_reaches_the_relay,
];

pub fn all_tests() -> Vec<libtest_mimic::Trial> {
    let all = [tests(), connections::tests(), hand_over::tests()];
    all.into_iter().flatten().collect()
}

const PORT: u16 = 30_080;
const UNBOUND: &str = r#"sluice_problems{kind="bind"}"#;

/// Debian gives the host's own name this address.
const HOST_NAME: Ips = Ips {
    v4: Ipv4Addr::new(127, 0, 1, 1),
    ..Ips::LOOPBACK
};

fn iptables_mode(program: Program) -> Launch {
    Launch::of(program).config(json!({"mode": "iptables", "iptables": {"minSyncPeriod": "1ms"}}))
}

fn start(launch: &Launch) -> Bed {
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, launch);
    bed
}

fn web() -> Service {
    Service::new("web").node_port_at(PORT)
}

fn local_client(node: &Node) -> Host {
    node.known_as(Ips::LOOPBACK)
}

fn both_families() -> Frontend {
    Ips::LOOPBACK.port(PORT).protocol(Protocol::Tcp)
}

fn ipv4(ips: Ips) -> Frontend {
    ips.port(PORT).protocol(Protocol::Tcp).family(Family::V4)
}

/// A port opens and closes just after the commit.
#[track_caller]
fn wait_until_open(client: &Host, frontend: &Frontend, open: bool) {
    for target in frontend {
        eventually(&format!("{target:?} to be open: {open}"), || {
            let mut flow = client.flow(target);
            match flow.connect_within(Duration::from_millis(200)) {
                Ok(()) => open,
                Err(outcome) => !open && outcome.is_refusal(),
            }
        });
    }
}

/// What the admin API says of the TCP port in IPv4.
fn shown(agent: &Proxy) -> Value {
    let routing = agent.get(admin::PORT, "/v1/services/default/web").json();
    let mut ports = sluice_integration::json::items(&routing["ports"]);
    let port = ports.find(|port| port["protocol"] == "TCP" && port["family"] == "IPv4");
    port.expect("a TCP port")["localhost"].clone()
}

fn iptables_mode_answers_as_kube_proxy_does() {
    for program in [Program::KubeProxy, Program::Sluice] {
        let bed = start(&iptables_mode(program));
        let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
        let client = local_client(&bed.a);
        let localhost = ipv4(Ips::LOOPBACK).and(&ipv4(HOST_NAME));

        let served = bed.serve(&web(), [near.endpoint(), far.endpoint()]);
        wait_until_open(&client, &localhost, true);
        client.assert_reaches(&localhost, &[&near, &far]);
        bed.a.assert_reaches(&localhost, &[&near, &far]);
        client.assert_refused(&both_families().family(Family::V6));

        // Neither policy narrows the pool of a client on the node.
        for service in [web().external_local(), web().internal_local()] {
            bed.set_service(&service);
            client.assert_reaches(&localhost, &[&near, &far]);
        }
        bed.set_endpoints(&served, [near.endpoint()]);
        client.assert_seen_as(&localhost, bed.a.pod_gateway());

        bed.set_endpoints(&served, [near.endpoint().unready()]);
        wait_until_open(&client, &localhost, false);
        bed.set_endpoints(&served, [far.endpoint().draining()]);
        wait_until_open(&client, &localhost, true);

        let mut open = client.flow(localhost.target(Family::V4, Protocol::Tcp));
        assert_eq!(open.ask().backend(), Some("far"), "{program:?}");
        bed.api.delete(&served.path());
        bed.sync();
        wait_until_open(&client, &localhost, false);
        assert_eq!(open.ask().backend(), Some("far"), "{program:?}");

        let route_localnet = bed.a.netns.sysctl("ipv4/conf/all/route_localnet");
        assert_eq!(route_localnet == "1", program == Program::KubeProxy);
    }
}

fn a_cidr_selects_loopback_as_it_does_for_kube_proxy() {
    for program in [Program::KubeProxy, Program::Sluice] {
        let cidrs = json!({"nodePortAddresses": ["0.0.0.0/1", "128.0.0.0/1"]});
        let bed = start(&iptables_mode(program).config(cidrs));
        let (client, backend) = (local_client(&bed.a), bed.a.pod("backend"));
        bed.serve(&web(), [backend.endpoint()]);
        wait_until_open(&client, &ipv4(Ips::LOOPBACK), true);
        client.assert_reaches(&ipv4(Ips::LOOPBACK), &[&backend]);
        client.assert_refused(&ipv4(HOST_NAME));
    }
}

fn the_keyword_opens_both_families_in_any_mode() {
    let addresses = json!({"nodePortAddresses": ["primary", "localhost"]});
    let bed = start(&Launch::of(Program::Sluice).config(addresses));
    let (client, backend) = (local_client(&bed.a), bed.b.pod("backend"));
    let served = bed.serve(&web(), [backend.endpoint()]);
    wait_until_open(&client, &both_families(), true);
    client.assert_reaches(&both_families(), &[&backend]);
    bed.a.assert_reaches(&both_families(), &[&backend]);
    bed.outside
        .assert_reaches(&served.node_port(&bed.a), &[&backend]);
}

fn localhost_alone_serves_under_either_policy() {
    let launch = Launch::of(Program::Sluice).config(json!({"nodePortAddresses": ["localhost"]}));
    let bed = start(&launch);
    let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
    let client = local_client(&bed.a);
    let served = bed.serve(&web(), [near.endpoint(), far.endpoint()]);
    wait_until_open(&client, &both_families(), true);
    client.assert_reaches(&both_families(), &[&near, &far]);
    bed.outside
        .assert_refused(&served.node_port(&bed.a).protocol(Protocol::Tcp));

    bed.set_service(&web().internal_local().external_local());
    for target in &both_families() {
        eventually("the Cluster pool", || {
            client.answer(target).backend == "far"
        });
    }
    client.assert_reaches(&both_families(), &[&near, &far]);
    bed.a.assert_reaches(&served.cluster_ip(), &[&near]);

    let checked = bed.run_proxy(&bed.a, &launch.flag("--check"));
    assert!(checked.status.success(), "{checked:?}");
}

fn other_settings_leave_localhost_closed() {
    let off = json!({"localhostNodePorts": false});
    for config in [
        json!({"mode": "iptables", "iptables": off}),
        json!({"mode": "iptables", "nodePortAddresses": ["primary"]}),
        json!({"mode": "ipvs"}),
        json!({"nodePortAddresses": ["primary", "localhost"], "iptables": off}),
    ] {
        let bed = start(&Launch::of(Program::Sluice).config(config.clone()));
        let backend = bed.a.pod("backend");
        let served = bed.serve(&web(), [backend.endpoint()]);
        bed.a.assert_reaches(&served.node_port(&bed.a), &[&backend]);
        assert_eq!(shown(&bed.proxy(&bed.a)), json!([]), "{config}");
        local_client(&bed.a).assert_refused(&both_families());
    }
}

fn bind_wildcard(node: &Node) -> io::Result<TcpListener> {
    let bind = || TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT));
    node.netns.enter(bind)
}

fn a_taken_port_is_reported_and_tried_again() {
    let bed = start(&iptables_mode(Program::Sluice));
    let (agent, backend) = (bed.proxy(&bed.a), bed.a.pod("backend"));
    let squatter = bind_wildcard(&bed.a).expect("a free port");
    let served = bed.serve(&web(), [backend.endpoint()]);
    let state = |listening| json!([{"address": "127.0.0.1:30080", "listening": listening}]);
    agent.wait_for_line(&["default/web", "127.0.0.1:30080", "in use"]);
    agent.wait_for_metric(UNBOUND, 1.0);
    eventually("an Event on the Service", || {
        bed.api.events_of_proxies().iter().any(|event| {
            event["reason"] == "FailedToStartLocalhostNodePort"
                && event["regarding"]["name"] == "web"
        })
    });
    assert_eq!(shown(&agent), state(false));
    bed.outside
        .assert_reaches(&served.node_port(&bed.a), &[&backend]);

    drop(squatter);
    agent.wait_for_metric(UNBOUND, 0.0);
    eventually_eq("the admin API", state(true), || shown(&agent));
    local_client(&bed.a).assert_reaches(&ipv4(Ips::LOOPBACK), &[&backend]);
}

fn a_host_network_endpoint_keeps_its_port() {
    let bed = start(&iptables_mode(Program::Sluice));
    let (client, far) = (local_client(&bed.a), bed.b.host_pod("far", PORT));
    let served = bed.serve(&web(), [far.endpoint()]);
    wait_until_open(&client, &ipv4(Ips::LOOPBACK), true);
    assert!(bind_wildcard(&bed.a).is_err());

    let starting = Endpoint::at(bed.a.ips).port(PORT);
    bed.set_endpoints(&served, [far.endpoint(), starting.unready()]);
    eventually("a free port", || bind_wildcard(&bed.a).is_ok());
}

/// The table's guard would hide a listener that takes a neighbour's packets.
fn a_neighbour_never_reaches_the_relay() {
    let bed = start(&iptables_mode(Program::Sluice));
    let backend = bed.a.pod("backend");
    for host in [&*bed.a, &bed.outside] {
        host.netns.set_sysctl("ipv4/conf/all/route_localnet", "1");
    }
    bed.outside.netns.ip(&format!(
        "address delete 127.0.0.1/8 dev lo\nroute add 127.0.0.0/8 via {}",
        bed.a.ips.v4
    ));
    bed.serve(&web(), [backend.endpoint()]);
    wait_until_open(&local_client(&bed.a), &ipv4(Ips::LOOPBACK), true);
    bed.outside.assert_dropped(&ipv4(Ips::LOOPBACK));

    // A stopped agent repairs nothing, and its kernel still completes handshakes.
    bed.proxy(&bed.a).signal(Signal::SIGSTOP);
    bed.a.netns.nft("delete table ip sluice");
    for ips in [Ips::LOOPBACK, bed.a.ips] {
        let target = ipv4(ips).target(Family::V4, Protocol::Tcp);
        assert_eq!(bed.outside.probe(target), Outcome::Reset, "{target:?}");
    }
    wait_until_open(&local_client(&bed.a), &ipv4(Ips::LOOPBACK), true);
}
