//! Clients that tie up the HTTP servers, ports that are taken, and too few descriptors.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_integration::{Bed, Host, Ips, Proxy, Served, Service, eventually, sandbox};
use sluice_proto::admin;

use super::relay::{Fault, Relay};
use super::scene::{Scene, sluice};

tests![
    slow_huge_and_many_requests_delay_nothing,
    taken_ports_delay_nothing_and_are_bound_later,
    health_check_ports_past_the_descriptor_limit_wait_for_room,
];

/// The agent's stated limits.
const CONNECTIONS: usize = 512;
const HEAD_BYTES: usize = 16 << 10;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

const UNBOUND: &str = r#"sluice_problems{kind="bind"}"#;

/// Begins a request, and leaves its head unfinished.
fn dawdle(node: &Host) -> TcpStream {
    dawdle_at(node, Proxy::HEALTH_PORT)
}

fn dawdle_at(node: &Host, port: u16) -> TcpStream {
    let connect = || TcpStream::connect((Ips::LOOPBACK.v4, port));
    let mut stream = node.netns.enter(connect).expect("a connection");
    stream
        .write_all(b"GET /healthz HTTP/1.1\r\nX-Slow: ")
        .expect("room to write");
    stream
}

/// What the agent said before it closed the connection. `None` if it is still open.
fn last_words(mut stream: &TcpStream, patience: Duration) -> Option<String> {
    let mut words = Vec::new();
    stream.set_read_timeout(Some(patience)).expect("a timeout");
    match stream.read_to_end(&mut words) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        _ => Some(String::from_utf8_lossy(&words).into_owned()),
    }
}

fn slow_huge_and_many_requests_delay_nothing() {
    const EXCESS: usize = 8;
    let mut scene = Scene::start();
    let (agent, node, soon) = (scene.agent(), &scene.bed.a, CONNECTION_TIME / 2);
    assert_eq!(agent.health("/healthz").status, 200);

    let mut huge = dawdle(node);
    // The agent may hang up before all of it is written.
    let _ = huge.write_all(&vec![b'x'; 4 * HEAD_BYTES]);
    let refusal = last_words(&huge, soon).expect("a quick refusal");
    assert!(refusal.starts_with("HTTP/1.1 431"), "{refusal:?}");

    let crowd = Vec::from_iter((0..CONNECTIONS + EXCESS).map(|_| dawdle(node)));
    let (began, newest) = (Instant::now(), crowd.last().expect("a crowd"));
    for oldest in &crowd[..EXCESS] {
        assert_eq!(last_words(oldest, soon).as_deref(), Some(""));
    }
    scene.assert_follows_changes();
    assert_eq!(agent.health("/healthz").status, 200);
    assert!(agent.metric("sluice_commits_total") > 0.0);
    // So none of that had to wait for the crowd to time out.
    assert_eq!(last_words(newest, Duration::from_millis(1)), None);

    assert!(last_words(newest, CONNECTION_TIME + soon).is_some());
    assert!(began.elapsed() < CONNECTION_TIME + soon);
    scene.stop_traffic();
}

fn taken_ports_delay_nothing_and_are_bound_later() {
    let bed = Bed::without_proxies();
    let ports = [Proxy::HEALTH_PORT, Proxy::METRICS_PORT];
    let take = |port| {
        bed.a
            .netns
            .enter(|| TcpListener::bind((Ips::LOOPBACK.v4, port)))
    };
    let squatters = ports.map(|port| take(port).expect("a free port"));
    let mut scene = Scene::on(bed, &sluice());
    let agent = scene.agent();
    for port in ports {
        agent.wait_for_line(&["cannot listen", &port.to_string()]);
    }
    scene.assert_follows_changes();

    drop(squatters);
    assert_eq!(agent.health("/healthz").status, 200);
    agent.wait_for_metric(UNBOUND, 0.0);
    agent.wait_for_line(&["now listening", &Proxy::HEALTH_PORT.to_string()]);
    scene.stop_traffic();
}

/// It has a health check port in each family.
fn balanced(number: u32) -> Service {
    let spec = json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false});
    let service = Service::new(&format!("balanced-{number}"));
    service.spec(spec).external_local()
}

fn health_check_ports_past_the_descriptor_limit_wait_for_room() {
    const PORTS: u32 = 500;
    const ROOM: u32 = 240;
    let bed = Bed::without_proxies();
    let services = Vec::from_iter((0..PORTS / 2).map(|n| bed.api.put_service(&balanced(n))));
    let relay = Relay::start(&bed.api, &bed.a);
    let directory = sandbox::directory();
    let socket = format!("--probe-socket={}/probe", directory.path().display());
    let launch = sluice()
        .under(&["prlimit", "--nofile=512:512"])
        .flag(&socket)
        .config(json!({
            "nftables": {"syncPeriod": "300ms"},
            "nodePortAddresses": ["0.0.0.0/0", "::/0"],
        }));
    let agent = bed.start_proxy(&bed.a, &relay.launch(launch));
    agent.wait_for_metric(UNBOUND, (PORTS - ROOM).into());
    agent.wait_for_line(&["default/balanced-", "limit of 512 open files"]);

    let is_served = |service: &Served, ip| {
        let address = (ip, service.health_check_port()).into();
        bed.a.get(address, "/").is_ok()
    };
    let served = services
        .iter()
        .filter(|s| is_served(s, bed.a.ips.v4.into()));
    let ports = served.map(Served::health_check_port);
    let ports = ports.chain([Proxy::HEALTH_PORT, admin::PORT].repeat(200));
    let _crowd = Vec::from_iter(ports.map(|port| dawdle_at(&bed.a, port)));

    // The watches end, and the API server has to be dialled again.
    relay.set(Fault::Down);
    relay.set(Fault::None);
    bed.sync();
    let audits = agent.metric("sluice_audits_total");
    eventually("an audit", || agent.metric("sluice_audits_total") > audits);
    assert_eq!(agent.health("/livez").status, 200);
    let probe = sluice().without_file().flag(&socket);
    let probed = bed.run_proxy(&bed.a, &probe.flag("--probe=live"));
    assert!(probed.status.success(), "{probed:?}");
    assert!(!agent.log().contains("Too many open files"));

    let (kept, deleted) = services.split_at(ROOM as usize / 2);
    for service in deleted {
        bed.api.delete(&service.path());
    }
    agent.wait_for_metric(UNBOUND, 0.0);
    for service in kept {
        let both = bed.a.ips.both().map(|ip| is_served(service, ip));
        assert_eq!(both, [true; 2], "{}", service.name());
    }
}
