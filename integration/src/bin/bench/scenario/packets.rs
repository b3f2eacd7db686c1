//! What the rules cost a packet, from one pod to another on the same node.
//!
//! The first packet is timed as the whole TCP handshake, to Services all over the
//! table. Throughput is that of one open connection. Two nodes with the same wiring take
//! turns, so that the machine's moods hit both alike. The proxies have ended by then.

use sluice_integration::Proxy;

use crate::report::Report;
use crate::rig::Contender;
use crate::run::{Plan, Run};
use crate::station::Station;
use crate::stats::Target::{AtLeast, AtMost};
use crate::stats::Unit::{BytesPerSecond, Seconds};
use crate::stats::median;
use crate::workload::Shape;

/// The medians of two nodes.
pub struct Speeds {
    pub handshakes: [f64; 2],
    pub throughputs: [f64; 2],
}

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let other = Station::on(&rig.bed.b);
    for rival in Contender::UNLIMITED {
        let proxy = Proxy::spawn(&rig.bed.control, &other.node, &rival.launch());
        rig.wait_for_all_services(&other, &proxy);
        drop(proxy);
        for (sluice, failover) in [("Sluice", "disabled"), ("Sluice with failover", "enabled")] {
            let launch = Contender::Sluice
                .launch()
                .flag(&format!("--failover={failover}"));
            drop(rig.start(&launch));
            let speeds = race(plan, [(&rig.station, rig.shape), (&other, rig.shape)]);
            // "No slower", with room for noise.
            let measure = format!("handshake, {sluice} / {rival}");
            report
                .ratio(measure, Seconds, speeds.handshakes)
                .target(AtMost(1.03));
            let measure = format!("throughput, {sluice} / {rival}");
            report
                .ratio(measure, BytesPerSecond, speeds.throughputs)
                .target(AtLeast(0.97));
        }
        other.node.netns.nft("flush ruleset");
    }
}

pub fn race(plan: Plan, nodes: [(&Station, Shape); 2]) -> Speeds {
    let medians = |rounds: Vec<[f64; 2]>| [0, 1].map(|n| median(rounds.iter().map(|r| r[n])));
    let mut rng = fastrand::Rng::with_seed(0);
    let mut connect = |(node, shape): (&Station, Shape)| node.connect(rng.u32(..shape.services));
    // An endpoint's first connection makes its counter, which is paid for once.
    for node in (0..plan.count(30_000)).flat_map(|_| nodes) {
        connect(node);
    }
    let handshakes = (0..plan.count(10_000))
        .map(|_| nodes.map(|node| connect(node).handshake.as_secs_f64()))
        .collect();
    let throughputs = (0..plan.count(200))
        .map(|_| nodes.map(|node| connect(node).throughput(500)))
        .collect();
    Speeds {
        handshakes: medians(handshakes),
        throughputs: medians(throughputs),
    }
}
