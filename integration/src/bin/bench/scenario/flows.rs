//! A change while the agent clears stale UDP flows, against one while it does not.
//!
//! A pod sends one datagram on each of 200,000 flows to one more Service, whose only
//! endpoint is then replaced. Changes to other Services are timed from API write to commit,
//! as in [`super::change`], and count if the node's conntrack table still holds some of the
//! flows afterwards. That is repeated until there are enough samples.

use std::time::{Duration, Instant};

use sluice_integration::network::Netns;
use sluice_integration::{
    Endpoint, Family, Protocol, Proxy, Resource, Service, Slice, eventually, plan, wait_for,
};

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::series::{self, Outside, Stopwatch, median_commit};
use crate::stats::Target::AtMost;
use crate::stats::Unit::Seconds;
use crate::stats::median;

const NAME: &str = "dns";
const MOST_ROUNDS: u32 = 20;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let (rig, flows) = (run.rig(plan.usual()), plan.count(200_000));
    let agent = rig.start(&Contender::Sluice.launch());
    let quiet = median_commit(&series::outside(rig, plan.count(200)));

    let node = rig.station.node.netns.clone();
    // No flow may go by itself.
    node.set_sysctl("netfilter/nf_conntrack_udp_timeout", "3600");
    let service = rig
        .bed
        .api
        .put_service(&Service::new(NAME).single_stack(Family::V4));
    let frontend = service.cluster_ip().target(Family::V4, Protocol::Udp);
    set_endpoint(rig, 0);
    let routed = || rig.station.node.netns.nft("list set ip sluice upto-1");
    eventually("the Service", || {
        routed().contains(&frontend.address.ip().to_string())
    });

    let (mut busy, mut passes) = (Vec::new(), Vec::new());
    for round in 1..=MOST_ROUNDS {
        node.run("conntrack", &["--flush"], "");
        rig.station.open_udp_flows(frontend.address, flows);
        let held = entries(&node);
        assert!(
            held >= flows,
            "conntrack holds only {held} of {flows} flows"
        );
        passes.push(clear(rig, &agent, round, flows, &mut busy));
        if busy.len() >= plan.count(100) as usize {
            break;
        }
    }
    assert!(!busy.is_empty(), "the flows were gone before any change");
    let measure = format!("write to commit, while clearing {flows} flows / quiet");
    report
        .ratio(measure, Seconds, [median_commit(&busy), quiet])
        .target(AtMost(1.5));
    report.figure("time to clear them", Seconds, median(passes));

    let slice = Slice::new(NAME, []).object(Family::V4);
    rig.bed.api.delete(&Resource::Slices.path_of(&slice));
    rig.bed.api.delete(&service.path());
}

/// Makes all flows stale, and times changes until they are gone. Returns how long that took.
fn clear(rig: &mut Rig, agent: &Proxy, round: u32, flows: u32, busy: &mut Vec<Outside>) -> f64 {
    const DELETED: &str = "kubeproxy_conntrack_reconciler_deleted_entries_total";
    let (node, deleted) = (rig.station.node.netns.clone(), agent.metric(DELETED));
    let mut stopwatch = Stopwatch::new(rig);
    set_endpoint(stopwatch.rig, round);
    stopwatch.pass_over_event();
    let began = Instant::now();
    // The checks by packet leave entries too, but far fewer.
    while let (change, true) = stopwatch.time(|| entries(&node) > flows / 20) {
        assert!(began.elapsed() < Duration::from_secs(300), "the flows stay");
        busy.push(change);
    }
    wait_for("the agent to count the flows", || {
        let more = agent.metric(DELETED) - deleted;
        (more >= flows.into()).then_some(()).ok_or(more)
    });
    began.elapsed().as_secs_f64()
}

fn set_endpoint(rig: &Rig, round: u32) {
    let endpoint = Endpoint::at(plan::SPARE.nth(1 + round));
    rig.bed
        .api
        .put_slice_of(Family::V4, &Slice::new(NAME, [endpoint]));
}

fn entries(node: &Netns) -> u32 {
    let count = node.sysctl("netfilter/nf_conntrack_count");
    count.parse().expect("a number")
}
