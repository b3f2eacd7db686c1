//! The real API server and etcd: frozen, killed, restored, and cut off.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_integration::bed::{ControlPlane, Lease, User};
use sluice_integration::network::ruleset::{
    DROP, NfChainPolicy, NfFamily, NfHook, Table, tcp_port,
};
use sluice_integration::{
    Bed, Process, Protocol, Proxy, Service, Slice, eventually, sandbox, wait_for, wait_within,
};

use super::relay::{Fault, Relay};
use super::scene::{Scene, sluice};

tests![
    a_frozen_then_restarted_server_with_new_tokens_is_caught_up_with,
    a_restored_etcd_wins,
    a_restored_etcd_that_has_passed_the_agents_version_wins,
    a_watch_that_dies_silently_is_replaced_within_15_seconds,
];

const AGE: &str = r#"sluice_data_age_seconds{resource="endpointslices"}"#;
const ERRORS: &str = r#"sluice_api_errors_total{resource="endpointslices"}"#;
const LISTS: &str = r#"sluice_api_lists_total{resource="endpointslices"}"#;

/// Longer than the agent's longest pause between attempts.
const RECOVERY: Duration = Duration::from_secs(40);

fn write_tokens(file: &Path, proxy_token: &str) {
    let admin = format!("{},admin,admin,system:masters", User::Admin.token());
    let proxy = format!("{proxy_token},system:kube-proxy,proxy,proxies");
    fs::write(file, format!("{admin}\n{proxy}\n")).expect("write tokens");
}

/// Has the agent take its token from a file, as it does in a pod.
fn use_token_file(agent: &Proxy, token: &Path) {
    let read = |path: &Path| -> Value {
        serde_json::from_slice(&fs::read(path).expect("a file")).expect("JSON")
    };
    let config = read(&agent.directory.path().join("config.json"));
    let path = config["clientConnection"]["kubeconfig"].as_str();
    let path = Path::new(path.expect("a kubeconfig"));
    let mut kubeconfig = read(path);
    kubeconfig["users"][0]["user"] = json!({"tokenFile": token});
    fs::write(path, kubeconfig.to_string()).expect("write a kubeconfig");
}

fn a_frozen_then_restarted_server_with_new_tokens_is_caught_up_with() {
    let directory = sandbox::directory();
    let [accepted, presented] = ["accepted", "presented"].map(|name| directory.path().join(name));
    write_tokens(&accepted, &User::Proxy.token());
    fs::write(&presented, User::Proxy.token()).expect("write a token");
    let control = Lease::private(&[&format!("--token-auth-file={}", accepted.display())]);
    let mut scene = Scene::on(Bed::around(control), &sluice());
    let agent = scene.agent();
    use_token_file(&agent, &presented);

    scene.bed.control.api_server.signal(Signal::SIGSTOP);
    eventually("the data to age", || agent.metric(AGE) > 2.0);
    assert_eq!(agent.health("/healthz").status, 200);
    scene.bed.control.api_server.signal(Signal::SIGCONT);
    let thawed = Instant::now();
    scene.assert_follows_changes();
    assert!(agent.metric(AGE) < thawed.elapsed().as_secs_f64());

    let (killed, errors) = (Instant::now(), agent.metric(ERRORS));
    scene.bed.control.api_server.kill();
    eventually("failed attempts", || agent.metric(ERRORS) >= errors + 3.0);
    assert_eq!(agent.health("/healthz").status, 200);
    // Other servers would go on writing, and so move etcd past the agent's version.
    scene.bed.control.store("/elsewhere", b"news");
    write_tokens(&accepted, "rotated");
    scene.bed.control.restart_api_server();
    scene.write_change();
    wait_within(RECOVERY, "the old token to be refused", || {
        let log = agent.log();
        log.contains("renew the token").then_some(()).ok_or(log)
    });
    // Six quick attempts, and then one in every few seconds at most.
    let (attempts, outage) = (agent.metric(ERRORS) - errors, killed.elapsed());
    let most = 7.0 + outage.as_secs_f64() / 3.0;
    assert!(attempts <= most, "{attempts} attempts in {outage:?}");
    assert!(agent.metric(AGE) >= outage.as_secs_f64());

    // The new server's cache begins after the agent's version, so its watch gets a real 410.
    let lists = agent.metric(LISTS);
    fs::write(&presented, "rotated").expect("write a token");
    scene.assert_caught_up();
    assert_eq!(agent.metric(LISTS), lists + 1.0);
    scene.stop_traffic();
}

/// Copies etcd's data as a snapshot of its disk would, and returns the command that serves the copy.
fn back_up(control: &ControlPlane, copy: &Path) -> std::process::Command {
    let process = PathBuf::from(format!("/proc/{}", control.etcd.id()));
    let line = fs::read_to_string(process.join("cmdline")).expect("a command line");
    let [from, to] = [&process.join("cwd/etcd"), copy].map(|path| path.display().to_string());
    control.etcd.signal(Signal::SIGSTOP);
    control.netns.run("cp", &["-r", &from, &to], "");
    control.etcd.signal(Signal::SIGCONT);
    let mut command = sandbox::command(&sandbox::program("etcd"));
    command
        .current_dir(copy)
        .args(line.split_terminator('\0').skip(1));
    command
}

fn a_restored_etcd_wins() {
    let backup = sandbox::directory();
    let mut scene = Scene::on(Bed::around(Lease::private(&[])), &sluice());
    let doomed = scene
        .bed
        .serve(&Service::new("doomed"), [scene.far.endpoint()]);
    let (mut etcd, before) = (back_up(&scene.bed.control, backup.path()), scene.listing());

    // A backup is many versions old, and a starting server uses up a few.
    for _ in 0..51 {
        scene.write_change();
    }
    scene.bed.api.delete(&doomed.path());
    scene.bed.api.delete_slice(&Slice::new("doomed", []));
    scene
        .bed
        .serve(&Service::new("late"), [scene.near.endpoint()]);
    scene.assert_caught_up();

    let control = &mut scene.bed.control;
    control.api_server.kill();
    control.etcd.kill();
    control.etcd = Process::spawn("restored etcd", &control.netns, &mut etcd);
    control.restart_api_server();
    wait_within(RECOVERY, "the tables to go back too", || {
        scene.listing().matches(&before)
    });
    scene
        .client
        .assert_reaches(&doomed.cluster_ip(), &[&scene.far]);
    scene
        .client
        .assert_reaches(&scene.moving.cluster_ip(), &[&scene.near]);
    scene.write_change();
    scene.assert_follows_changes();
    scene.stop_traffic();
}

/// Node a's agent finds its watches broken. Node b's is behind a relay, and notices nothing.
fn a_restored_etcd_that_has_passed_the_agents_version_wins() {
    const VERSIONS: usize = 100;
    let backup = sandbox::directory();
    let mut bed = Bed::around(Lease::private(&[]));
    let relay = Relay::start(&bed.api, &bed.b);
    let hasty = sluice().config(json!({"configSyncPeriod": "1s"}));
    let away = bed.start_proxy(&bed.a, &sluice());
    let unaware = bed.start_proxy(&bed.b, &relay.launch(hasty));
    let [old, new] = bed.a.pods(["old", "new"]);
    let web = bed.serve(&Service::new("web"), [old.endpoint()]);
    let mut etcd = back_up(&bed.control, backup.path());

    // The restored server must start before the agents' versions, or it would answer 410.
    for _ in 0..VERSIONS {
        bed.control.store("/elsewhere", b"lost");
    }
    bed.set_endpoints(&web, [new.endpoint()]);
    bed.serve(&Service::new("late"), [new.endpoint()]);

    away.signal(Signal::SIGSTOP);
    relay.set(Fault::Hiding);
    let control = &mut bed.control;
    control.api_server.kill();
    control.etcd.kill();
    control.etcd = Process::spawn("restored etcd", &control.netns, &mut etcd);
    control.restart_api_server();
    for _ in 0..2 * VERSIONS {
        control.store("/elsewhere", b"news");
    }
    away.signal(Signal::SIGCONT);
    relay.set(Fault::None);

    let targets = web.cluster_ip().protocol(Protocol::Tcp);
    for (node, agent) in [(&bed.a, &away), (&bed.b, &unaware)] {
        for target in &targets {
            eventually("the old endpoint", || {
                node.answer(target).backend == old.name
            });
        }
        agent.wait_for_line(&["endpointslices differ from those watched"]);
        agent.wait_for_line(&["services differ from those watched"]);
        assert_eq!(agent.metric(LISTS), 2.0);
    }
    assert_eq!(unaware.metric(ERRORS), 0.0);
}

/// The local ports of the node's connections to the API server.
fn api_ports(scene: &Scene) -> Vec<u16> {
    let mut sockets = scene.agent().proc().tcp().expect("the TCP sockets");
    sockets.retain(|socket| socket.remote_address.port() == ControlPlane::PORT);
    assert!(!sockets.is_empty(), "no connection to the API server");
    Vec::from_iter(sockets.iter().map(|socket| socket.local_address.port()))
}

fn a_watch_that_dies_silently_is_replaced_within_15_seconds() {
    let mut scene = Scene::start();
    let agent = scene.agent();
    // As if a middlebox had forgotten these connections. New ones pass.
    let middlebox = Table::new(NfFamily::IP, "middlebox")
        .filter_chain(NfHook::Input, NfChainPolicy::Accept)
        .rule([
            tcp_port("sport", &[ControlPlane::PORT]),
            tcp_port("dport", &api_ports(&scene)),
            DROP,
        ]);
    scene.bed.a.netns.add_table(&middlebox);
    let died = Instant::now();
    scene.write_change();
    for target in &scene.moving.cluster_ip().protocol(Protocol::Tcp) {
        wait_for("the change", || match scene.client.answer(target).backend {
            name if name == scene.backend().name => Ok(()),
            name => Err(name),
        });
    }
    let took = died.elapsed();
    assert!(took < Duration::from_secs(15), "it took {took:?}");
    assert!(agent.metric(ERRORS) > 0.0, "the watch never died");
    scene.assert_follows_changes();
    scene.stop_traffic();
}
