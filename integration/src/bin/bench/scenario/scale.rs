//! Whether a change, or a packet, costs more in a huge cluster or a huge Service.
//!
//! The time is the agent's own, from event to acknowledgement, as in [`super::change`].
//! The reference is 100 Services whose slices are as large. All of it runs on a real
//! API server: nothing is replayed.
//!
//! For the packets, the small cluster's node stays, with its rules, and takes turns
//! with the large one's as in [`super::packets`].

use super::{change, packets};
use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::series::{self, median_total};
use crate::stats::Target::{AtLeast, AtMost};
use crate::stats::Unit::{BytesPerSecond, Seconds};
use crate::workload::Shape;

pub fn many_services(run: &mut Run, report: &mut Report) {
    let (small, large) = (run.plan.shape(100, 2), run.plan.shape(50_000, 2));
    let reference = time(run, small);
    let small_node = run.rig(small).station.clone();
    judge(run, report, large, (small, reference));

    let plan = run.plan;
    let nodes = [(&*run.rig(large).station, large), (&*small_node, small)];
    let speeds = packets::race(plan, nodes);
    // "Flat", with room for noise.
    report
        .ratio(
            format!("handshake, {large} / {small}"),
            Seconds,
            speeds.handshakes,
        )
        .target(AtMost(1.1));
    let measure = format!("throughput, {large} / {small}");
    report
        .ratio(measure, BytesPerSecond, speeds.throughputs)
        .target(AtLeast(0.9));
}

pub fn many_endpoints(run: &mut Run, report: &mut Report) {
    let small = run.plan.shape(100, 100);
    let reference = time(run, small);
    let large = run.plan.shape(1, run.plan.count(5000));
    judge(run, report, large, (small, reference));
}

fn time(run: &mut Run, shape: Shape) -> f64 {
    let changes = run.plan.count(200);
    let rig = run.rig(shape);
    let agent = rig.start(&Contender::Sluice.launch());
    median_total(&series::inside(rig, &agent, changes))
}

fn judge(run: &mut Run, report: &mut Report, large: Shape, (small, reference): (Shape, f64)) {
    let changes = run.plan.count(200);
    let rig = run.rig(large);
    let agent = rig.start(&Contender::Sluice.launch());
    let times = [
        median_total(&series::inside(rig, &agent, changes)),
        reference,
    ];
    let measure = format!("event to acknowledgement, {large} / {small}");
    report.ratio(measure, Seconds, times).target(AtMost(1.5));

    let outside = series::outside(rig, changes / 2);
    let measure = format!("write to commit, {large}");
    report.figure(measure, Seconds, series::median_commit(&outside));
    change::elements(report, &outside);
}
