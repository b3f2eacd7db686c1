//! What ends an agent that has been told to stop, and when it takes its tables with it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::{Bed, Ips, Node, Proxy, Service, eventually, plan, sandbox};

use super::injection;
use super::leftovers::in_a_pod;
use super::relay::{Fault, Relay};
use super::scene::{Scene, kube_proxy, sluice};

tests![
    an_answer_on_the_health_port_deletes_no_table,
    a_kube_proxy_that_has_not_synced_gets_no_node,
    a_kube_proxy_that_was_there_first_gets_a_quiet_node,
    an_edited_file_does_not_undo_sigterm,
    a_standby_that_cannot_write_is_neither_ready_nor_a_successor,
];

const IN_STEP: &str = "in step with the cluster";

fn has_tables(node: &Node) -> bool {
    node.netns.nft("list tables").matches("sluice").count() == 2
}

#[track_caller]
fn assert_nobody_takes_over(agent: &Proxy, node: &Node) {
    let finished = agent.terminate();
    assert!(finished.status.success(), "{finished:?}");
    assert!(
        finished.output.contains("nobody has taken over"),
        "{finished:?}"
    );
    assert!(has_tables(node));
}

/// Gives every request on the health port the same answer, until the result is dropped.
fn answer_health_checks(node: &Node, body: Value) -> impl Drop + use<> {
    struct Server(Arc<TcpListener>);
    impl Drop for Server {
        fn drop(&mut self) {
            // This ends the thread's `accept`.
            let _ = socket2::SockRef::from(&*self.0).shutdown(std::net::Shutdown::Both);
        }
    }
    let bind = || TcpListener::bind((Ips::LOOPBACK.v4, Proxy::HEALTH_PORT));
    let listener = Arc::new(node.netns.enter(bind).expect("a free port"));
    let server = Server(listener.clone());
    thread::spawn(move || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let head = BufReader::new(&stream).lines().map_while(Result::ok);
            head.take_while(|line| !line.is_empty()).for_each(drop);
            let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}");
        }
    });
    server
}

fn an_answer_on_the_health_port_deletes_no_table() {
    let bed = Bed::without_proxies();
    let backend = bed.a.pod("backend");
    let family = json!({"lastUpdated": "2026-01-02T03:04:05Z", "healthy": true});
    let synced = json!({"lastUpdated": "x", "status": {"IPv4": family, "IPv6": family}});
    for with_leftovers in [false, true] {
        if with_leftovers {
            bed.spawn_proxy(&bed.a, &kube_proxy("nftables"));
            eventually("kube-proxy's tables", || {
                bed.a.netns.nft("list tables").matches("kube-proxy").count() == 2
            });
            bed.proxy(&bed.a).kill();
        }
        let _server = answer_health_checks(&bed.a, synced.clone());
        let agent = bed.start_proxy(&bed.a, &sluice().flag("--hand-over=2s"));
        let name = format!("web-{with_leftovers}");
        let web = bed.serve(&Service::new(&name), [backend.endpoint()]);
        assert_nobody_takes_over(&agent, &bed.a);
        bed.a.assert_reaches(&web.cluster_ip(), &[&backend]);
    }
}

/// It runs and has its old rules, and the cluster is quiet.
fn a_kube_proxy_that_has_not_synced_gets_no_node() {
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &kube_proxy("nftables")).kill();
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);

    let closed = (plan::GATEWAY.v4, 6443).into();
    let unsynced = bed.spawn_proxy(&bed.a, &kube_proxy("nftables").server(closed));
    let agent = bed.spawn_proxy(&bed.a, &sluice().flag("--hand-over=3s"));
    agent.wait_for_line(&[IN_STEP]);
    assert_nobody_takes_over(&agent, &bed.a);
    unsynced.assert_running();
    bed.a.assert_reaches(&web.cluster_ip(), &[&backend]);
}

/// The agent never hears it commit.
fn a_kube_proxy_that_was_there_first_gets_a_quiet_node() {
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &kube_proxy("iptables"));
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    let agent = bed.spawn_proxy(&bed.a, &in_a_pod(sluice().flag("--hand-over=60s")));
    agent.wait_for_line(&[IN_STEP]);

    // `unshare` passes no signal on.
    let unshare = agent.proc().task_main_thread().expect("a thread");
    let children = unshare.children().expect("the agent's id");
    let pid = nix::unistd::Pid::from_raw(children[0].cast_signed());
    nix::sys::signal::kill(pid, Signal::SIGTERM).expect("a signal");
    let finished = agent.wait();
    assert!(finished.status.success(), "{finished:?}");
    assert!(!bed.a.netns.nft("list tables").contains("sluice"));
    bed.a.assert_reaches(&web.cluster_ip(), &[&backend]);
}

fn an_edited_file_does_not_undo_sigterm() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice().flag("--hand-over=3s"));
    agent.signal(Signal::SIGTERM);
    agent.wait_for_line(&["to take over"]);
    let path = agent.directory.path().join("config.json");
    let file = fs::read_to_string(&path).expect("a file");
    fs::write(path, file.replace("1ms", "2ms")).expect("an edit");

    let finished = agent.wait();
    assert!(finished.status.success(), "{finished:?}");
    assert_eq!(
        finished.output.matches("is starting").count(),
        1,
        "{finished:?}"
    );
}

fn a_standby_that_cannot_write_is_neither_ready_nor_a_successor() {
    let mut scene = Scene::on(Bed::without_proxies(), &sluice().flag("--hand-over=60s"));
    let (bed, old) = (&scene.bed, scene.agent());
    let directory = sandbox::directory();
    let socket = format!("--probe-socket={}/probe", directory.path().display());
    let standby = sluice().flag(&socket);
    let is_ready = || {
        let probe = standby.clone().flag("--probe=ready");
        bed.run_proxy(&bed.a, &probe).status.success()
    };

    // It gets its lists only when its writes have begun to fail.
    let relay = Relay::start(&bed.api, &bed.a);
    relay.set(Fault::Stalling);
    let broken = bed.spawn_proxy(&bed.a, &relay.launch(standby.clone()));
    broken.wait_for_line(&["standing by"]);
    let _tracer = injection::attach(&broken, "apply", "sendto", "error=EPERM");
    relay.set(Fault::None);
    broken.wait_for_line(&["rehearsal"]);
    assert!(!is_ready());
    old.signal(Signal::SIGTERM);
    old.wait_for_line(&["to take over"]);
    for _ in 0..3 {
        scene.assert_follows_changes();
    }
    old.assert_running();
    broken.kill();

    let working = bed.spawn_proxy(&bed.a, &standby);
    eventually("a standby that can write to be ready", is_ready);
    old.wait_for_line(&["another agent is standing by"]);
    working.wait_for_line(&[IN_STEP]);
    scene.assert_follows_changes();
    scene.stop_traffic();
}
