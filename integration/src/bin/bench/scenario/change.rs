//! One replaced endpoint, in a quiet cluster.
//!
//! From outside, each write is timed twice: to a bare watch on the node, and to the
//! kernel's notification of the commit. The agent's own figure for the same changes
//! must account for the difference. A second series, without those observers, sets the
//! agent's figure against a bare netlink commit. [`crate::series`] has the details.
//!
//! kube-proxy then takes Sluice's place. Each change follows on the heels of the last
//! one's commit, so with the default rate limit it waits for most of a second.

use crate::chart::Breakdown;
use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::series::{self, Meter, Outside, STAGES, Stopwatch, median_commit};
use crate::stats::Target::{AtLeast, AtMost, Between};
use crate::stats::Unit::{Count, Seconds};
use crate::stats::{median, percentile};

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let (size, agent) = (rig.shape, rig.start(&Contender::Sluice.launch()));

    let mut meter = Meter::new(rig, &agent);
    let mut stopwatch = Stopwatch::new(rig);
    // The stopwatch has warmed up with a change of its own.
    meter.next();
    let timed = (0..plan.count(1000)).map(|_| stopwatch.time(|| meter.next().0));
    let (outside, own): (Vec<_>, Vec<_>) = timed.unzip();
    drop(stopwatch);
    let watch = |percent| percentile(outside.iter().map(|change| change.watch), percent);
    let commit = |percent| percentile(outside.iter().map(|change| change.commit), percent);
    for (name, percent, most) in [("median", 50, 1.15), ("p99", 99, 1.5)] {
        let measure = format!("write to commit / to a bare watch, {name}, {size}");
        let times = [commit(percent), watch(percent)];
        report.ratio(measure, Seconds, times).target(AtMost(most));
    }
    let lag = median(outside.iter().map(|change| change.commit - change.watch));
    let measure = "agent's metric / bare watch to commit, same changes";
    report.ratio(measure, Seconds, [median(own.iter().copied()), lag]);
    let claimed = outside
        .iter()
        .zip(own)
        .map(|(change, own)| change.watch + own);
    let measure = "bare watch + agent's metric / write to commit";
    report
        .ratio(measure, Seconds, [median(claimed), commit(50)])
        .target(Between(0.9, 1.1));
    elements(report, &outside);

    let inside = series::inside(rig, &agent, plan.count(300));
    let bare_commit = median(inside.iter().map(|change| change.bare));
    let times = [series::median_total(&inside), bare_commit];
    report
        .ratio("event to acknowledgement / bare commit", Seconds, times)
        .target(AtMost(4.0));
    let stage = |(n, name)| (name, median(inside.iter().map(|change| change.stages[n])));
    let stages: Vec<_> = (0..).zip(STAGES).map(stage).collect();
    for &(name, time) in &stages {
        report.figure(format!("stage: {name}"), Seconds, time);
    }
    report.breakdown = Some(Breakdown {
        size: size.to_string(),
        delivery: watch(50),
        stages,
        bare_commit,
    });
    drop(agent);

    for (rival, changes) in [
        (Contender::Nftables, 40),
        (Contender::Iptables, 40),
        (Contender::Defaults, 7),
    ] {
        let _proxy = rig.start(&rival.launch());
        let theirs = median_commit(&series::outside(rig, plan.count(changes)));
        let measure = format!("write to commit, {rival} / Sluice");
        let row = report.ratio(measure, Seconds, [theirs, commit(50)]);
        if rival == Contender::Nftables {
            row.target(AtLeast(30.0));
        }
    }
}

/// The count is the kernel's. The bare commit writes two, so more would also make it unfair.
pub fn elements(report: &mut Report, series: &[Outside]) {
    let most = percentile(series.iter().map(|change| change.objects.into()), 100);
    report
        .figure("elements written for a change, at most", Count, most)
        .target(AtMost(5.0));
}
