//! Clients that tie up the HTTP servers, and ports that are taken.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use sluice_integration::{Bed, Host, Ips, Proxy};

use super::scene::{Scene, sluice};

tests![
    slow_huge_and_many_requests_delay_nothing,
    taken_ports_delay_nothing_and_are_bound_later,
];

/// The agent's stated limits.
const CONNECTIONS: usize = 512;
const HEAD_BYTES: usize = 16 << 10;
const CONNECTION_TIME: Duration = Duration::from_secs(10);

/// Begins a request, and leaves its head unfinished.
fn dawdle(node: &Host) -> TcpStream {
    let connect = || TcpStream::connect((Ips::LOOPBACK.v4, Proxy::HEALTH_PORT));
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
    agent.wait_for_metric(r#"sluice_problems{kind="bind"}"#, 0.0);
    scene.stop_traffic();
}
