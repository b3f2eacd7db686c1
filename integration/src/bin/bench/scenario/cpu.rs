//! The CPU time of a proxy and its children, in user and kernel mode.
//!
//! In the storm, four writers replace endpoints as fast as the API server lets them,
//! and the count ends when a packet shows the last change. A slow proxy takes many
//! changes in one sync, which lowers its cost for each.
//!
//! The idle time is too short to hold one of Sluice's audits or kube-proxy's full syncs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Run;
use crate::report::Report;
use crate::rig::Contender;
use crate::stats::Target::AtLeast;
use crate::stats::Unit::Seconds;
use crate::usage;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let (changes, idle) = (
        plan.count(2000),
        Duration::from_millis(plan.count(5000).into()),
    );
    let mut per_change = |contender: Contender, report: &mut Report| {
        let proxy = rig.start(&contender.launch());
        let (before, began) = (usage::cpu(&proxy), Instant::now());
        rig.storm(changes);
        let (spent, took) = (usage::cpu(&proxy) - before, began.elapsed());
        let measure = format!("time for {changes} changes, {contender}");
        report.figure(measure, Seconds, took.as_secs_f64());

        // What follows the last sync is not idleness.
        sleep(idle / 5);
        let before = usage::cpu(&proxy);
        sleep(idle);
        let share = (usage::cpu(&proxy) - before) / idle.as_secs_f64();
        report.figure(
            format!("CPU in an idle second, {contender}"),
            Seconds,
            share,
        );
        spent / f64::from(changes)
    };
    let ours = per_change(Contender::Sluice, report);
    for rival in Contender::UNLIMITED {
        let times = [per_change(rival, report), ours];
        let row = report.ratio(format!("CPU per change, {rival} / Sluice"), Seconds, times);
        if rival == Contender::Nftables {
            row.target(AtLeast(20.0));
        }
    }
}
