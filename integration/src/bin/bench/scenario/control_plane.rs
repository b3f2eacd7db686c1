//! What the proxies of many nodes cost the API server.
//!
//! Each measurement has a new API server that has become idle. In the first, all proxies start at
//! once. For the second they are stopped while the server restarts, and then go on at once: the
//! server's own start would drown what they cost, and no back-off spreads them out.
//!
//! A measurement lasts until a new change to a Service and to a slice is in every node's kernel.
//! An idle server uses some CPU too, so Sluice's lasts at least as long as kube-proxy's did.
//! A second kube-proxy asks for streaming lists, as Sluice does, and shows what those cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use procfs::net::TcpState;
use sluice_integration::bed::ControlPlane;
use sluice_integration::{Node, Proxy};

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::stats::Target::AtMost;
use crate::stats::Unit::{Bytes, Count, Seconds};
use crate::usage;

const ALLOCATED: &str = "go_memstats_alloc_bytes_total";

struct Cost {
    took: Duration,
    cpu: f64,
    peak: f64,
    allocated: f64,
    connections: f64,
}

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let nodes = Vec::from_iter((0..plan.count(20)).map(|number| rig.bed.add_node(number)));
    let theirs = costs(rig, &nodes, Contender::Defaults, [Duration::ZERO; 2]);
    let lengths = theirs.each_ref().map(|cost| cost.took);
    let ours = costs(rig, &nodes, Contender::Sluice, lengths);
    let streaming = costs(rig, &nodes, Contender::Streaming, lengths);
    let occasions = [
        format!("{} proxies start", nodes.len()),
        "after its restart".to_owned(),
    ];
    for (n, occasion) in occasions.iter().enumerate() {
        let [ours, theirs, streaming] = [&ours[n], &theirs[n], &streaming[n]];
        let name = |what| format!("API server's {what}, {occasion}, Sluice / kube-proxy");
        for (what, unit, figures) in [
            ("CPU", Seconds, [ours.cpu, theirs.cpu]),
            ("peak memory", Bytes, [ours.peak, theirs.peak]),
            ("connections", Count, [ours.connections, theirs.connections]),
        ] {
            report.ratio(name(what), unit, figures).target(AtMost(1.0));
        }
        let measure = format!(
            "API server's CPU, {occasion}, Sluice / {}",
            Contender::Streaming
        );
        report.ratio(measure, Seconds, [ours.cpu, streaming.cpu]);
        // Unlike the peak, this does not depend on when the collector happens to run.
        report.ratio(
            name("allocations"),
            Bytes,
            [ours.allocated, theirs.allocated],
        );
        report.figure(
            format!("time measured, {occasion}"),
            Seconds,
            theirs.took.as_secs_f64(),
        );
    }
    // It now has more nodes and Services than its shape says.
    run.drop_rig();
}

/// Of the start, and of the API server's restart.
fn costs(rig: &mut Rig, nodes: &[Node], contender: Contender, least: [Duration; 2]) -> [Cost; 2] {
    let mut proxies = Vec::new();
    let start = measure(rig, least[0], |rig| {
        let spawn = |node: &Node| Proxy::spawn(&rig.bed.control, node, &contender.launch());
        proxies.extend(nodes.iter().map(spawn));
        rig.bed.sync_proxies(&proxies);
    });
    let signal = |signal| proxies.iter().for_each(|proxy| proxy.signal(signal));
    signal(Signal::SIGSTOP);
    let restart = measure(rig, least[1], |rig| {
        signal(Signal::SIGCONT);
        rig.bed.sync_proxies(&proxies);
    });
    drop(proxies);
    for node in nodes {
        node.netns.nft("flush ruleset");
    }
    [start, restart]
}

fn measure(rig: &mut Rig, least: Duration, work: impl FnOnce(&Rig)) -> Cost {
    rig.restart_api_server();
    let control = &rig.bed.control;
    let server = &control.api_server;
    let allocated = control.metrics().sum(ALLOCATED);
    usage::forget_peak(server);
    let (before, began) = (usage::cpu(server), Instant::now());
    work(rig);
    sleep(least.saturating_sub(began.elapsed()));
    Cost {
        took: began.elapsed(),
        cpu: usage::cpu(server) - before,
        peak: usage::peak(server),
        connections: connections(control) as f64,
        allocated: control.metrics().sum(ALLOCATED) - allocated,
    }
}

/// Those that nodes hold open. The server's own and the benchmark's are on loopback.
fn connections(control: &ControlPlane) -> usize {
    let process = control.api_server.proc();
    let sockets = [process.tcp(), process.tcp6()].map(|all| all.expect("the TCP sockets"));
    let held = sockets.iter().flatten().filter(|socket| {
        socket.state == TcpState::Established
            && socket.local_address.port() == ControlPlane::PORT
            && !socket.remote_address.ip().to_canonical().is_loopback()
    });
    held.count()
}
