//! One agent takes a node from another, as in a rolling update.

use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::{
    Bed, Family, Flow, Launch, Program, Protocol, Proxy, Service, Slice, Steady, eventually, plan,
    sandbox, wait_within,
};
use sluice_proto::admin;

use crate::affinity::pins;

tests![
    an_upgrade_and_a_rollback_keep_every_connection_and_pin,
    a_standby_names_what_it_would_remove,
    settings_that_close_the_node_ports_stall_a_rollout,
];

const IN_STEP: &str = "in step with the cluster";

/// Which comes first in a rolling update.
#[derive(Clone, Copy)]
enum First {
    Successor,
    Sigterm,
}

fn launch(program: Program) -> Launch {
    Launch::of(program).flag("--hand-over=60s")
}

/// Replaces the agent of node `a`, and returns when the successor has written its table.
#[track_caller]
fn replace(bed: &Bed, successor: Program, first: First) {
    let old = bed.proxy(&bed.a);
    let spawn = || bed.spawn_proxy(&bed.a, &launch(successor));
    let new = match first {
        First::Successor => {
            let new = spawn();
            new.wait_for_line(&["standing by"]);
            old.signal(Signal::SIGTERM);
            new
        }
        First::Sigterm => {
            old.signal(Signal::SIGTERM);
            old.wait_for_line(&["to take over"]);
            spawn()
        }
    };
    assert_handed_over(&old);
    new.wait_for_line(&[IN_STEP]);
}

#[track_caller]
fn assert_handed_over(agent: &Proxy) {
    let finished = agent.wait();
    assert!(finished.status.success(), "{finished:?}");
    assert!(
        finished.output.contains("another agent is standing by"),
        "{finished:?}"
    );
    // Had both written at once, it would have taken the other's writes for tampering.
    assert!(!finished.output.contains("repaired"), "{finished:?}");
}

fn an_upgrade_and_a_rollback_keep_every_connection_and_pin() {
    let bed = Bed::without_proxies();
    let [client, first, second] = bed.a.pods(["client", "first", "second"]);
    let far = bed.b.pod("far");
    let crowd = (150..158).map(|n| bed.outside.add_addresses("eth0", plan::LAN.nth(n)));
    let crowd = Vec::from_iter(crowd);
    let endpoints = || [&first, &second, &far].map(|pod| pod.endpoint());

    bed.start_proxy(&bed.a, &launch(Program::Released));
    // The release draws evenly, so each step also replaces buckets with slots, or the reverse.
    let web = Service::new("web").annotated("sluice/balance", "hash-flow");
    let web = bed.serve(&web, endpoints()).cluster_ip();
    let sticky = Service::new("sticky").affinity(3600);
    let sticky = bed.serve(&sticky, endpoints()).cluster_ip();
    let moving = bed.serve(&Service::new("moving"), []).cluster_ip();
    let plain = bed.serve(&Service::new("plain"), endpoints()).cluster_ip();
    let web = web.and(&plain);
    let pinned = pins(&crowd, &sticky);
    let mut flows = Vec::from_iter(web.into_iter().map(|target| client.flow(target)));
    flows.retain(|flow| flow.target.protocol != Protocol::Sctp);
    let answers = Vec::from_iter(flows.iter_mut().map(Flow::ask));
    assert!(answers.iter().all(|outcome| outcome.backend().is_some()));
    // The second client is an endpoint too, so some of its connections come back to it.
    let traffic = [&client, &first].map(|pod| Steady::start(pod, &web));

    for (successor, order, backend) in [
        (Program::Sluice, First::Successor, &second),
        (Program::Released, First::Successor, &far),
        (Program::Sluice, First::Sigterm, &second),
        (Program::Released, First::Sigterm, &far),
    ] {
        replace(&bed, successor, order);
        // Only the release's table has no lease, so each has replaced the other's rules.
        let has_lease = Family::BOTH.map(|family| bed.a.table(family).contains("lease"));
        assert_eq!(has_lease, [successor == Program::Sluice; 2]);
        bed.set_slice(&Slice::new("moving", [backend.endpoint()]));
        client.assert_reaches(&moving, &[backend]);
        assert_eq!(pins(&crowd, &sticky), pinned);
        assert_eq!(Vec::from_iter(flows.iter_mut().map(Flow::ask)), answers);
        for steady in &traffic {
            steady.wait_for_more(60);
            steady.take().assert_no_failures();
        }
    }
}

fn on_node_port_addresses(cidrs: [String; 2], socket: &Path) -> Launch {
    let launch = Launch::of(Program::Sluice).config(json!({"nodePortAddresses": cidrs}));
    launch.flag(&format!("--probe-socket={}", socket.display()))
}

fn is_ready(bed: &Bed, socket: &Path) -> bool {
    let probe = on_node_port_addresses(plan::LAN.cidrs(), socket).flag("--probe=ready");
    bed.run_proxy(&bed.a, &probe).status.success()
}

fn a_standby_names_what_it_would_remove() {
    let (bed, folder) = (Bed::without_proxies(), sandbox::directory());
    let socket = folder.path().join("probe");
    let second = bed.a.add_addresses("eth0", plan::PUBLIC.nth(9));
    let everywhere = Launch::of(Program::Sluice).config(json!({"nodePortAddresses": ["all"]}));
    bed.start_proxy(&bed.a, &everywhere);
    bed.set_service(&Service::new("web").node_port_at(30_080));

    let standby = bed.spawn_proxy(&bed.a, &on_node_port_addresses(plan::LAN.cidrs(), &socket));
    let line = standby.wait_for_line(&["would remove", &format!("{}:30080/tcp", second.ips.v4)]);
    assert!(!line.contains(&bed.a.ips.v4.to_string()), "{line}");
    eventually("the standby to be ready", || is_ready(&bed, &socket));
    let port = admin::standby_port(admin::PORT).expect("a port");
    assert!(
        standby
            .get(port, "/v1/status")
            .body
            .contains("would remove")
    );
}

fn settings_that_close_the_node_ports_stall_a_rollout() {
    let (bed, folder) = (Bed::without_proxies(), sandbox::directory());
    let socket = folder.path().join("probe");
    let old = bed.start_proxy(&bed.a, &launch(Program::Sluice));
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web").node_port(), [backend.endpoint()]);

    let new = bed.spawn_proxy(
        &bed.a,
        &on_node_port_addresses(plan::PUBLIC.cidrs(), &socket),
    );
    new.wait_for_line(&["will not take over", "nodePortAddresses"]);
    assert!(!is_ready(&bed, &socket));
    bed.outside
        .assert_reaches(&web.node_port(&bed.a), &[&backend]);

    old.kill();
    let restarted = bed.start_proxy(&bed.a, &launch(Program::Sluice));
    restarted.wait_for_line(&[IN_STEP]);

    // With no other agent for good it has to serve, and still holds up the next node.
    restarted.kill();
    wait_within(Duration::from_secs(90), "the standby to serve", || {
        let log = new.log();
        log.contains(IN_STEP).then_some(()).ok_or(log)
    });
    assert!(!is_ready(&bed, &socket));
    bed.a.add_addresses("eth0", plan::PUBLIC.nth(9));
    eventually("the agent to be ready", || is_ready(&bed, &socket));
}
