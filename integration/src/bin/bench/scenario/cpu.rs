//! The CPU time of a proxy and its children, in user and kernel mode.
//!
//! In the storm, four writers replace endpoints as fast as the API server lets them,
//! and the count ends when a packet shows the last change. A slow proxy takes many
//! changes in one sync, which lowers its cost for each. The proxies take three turns each,
//! because the machine's speed drifts, and the figures are medians.
//!
//! The idle time is too short to hold one of Sluice's audits or kube-proxy's full syncs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::stats::Target::AtLeast;
use crate::stats::Unit::Seconds;
use crate::stats::median;
use crate::usage;

/// In seconds.
struct Turn {
    storm: f64,
    per_change: f64,
    per_idle_second: f64,
}

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let changes = plan.count(2000);
    let idle = Duration::from_millis(plan.count(3000).into());
    let contenders = [Contender::Sluice, Contender::Nftables, Contender::Iptables];
    let round = |_| contenders.map(|contender| turn(rig, contender, changes, idle));
    let rounds: Vec<_> = (0..plan.count(3)).map(round).collect();
    let of = |n: usize, part: fn(&Turn) -> f64| median(rounds.iter().map(|round| part(&round[n])));
    for (n, contender) in contenders.into_iter().enumerate() {
        let measure = format!("time for {changes} changes, {contender}");
        report.figure(measure, Seconds, of(n, |turn| turn.storm));
        let measure = format!("CPU in an idle second, {contender}");
        report.figure(measure, Seconds, of(n, |turn| turn.per_idle_second));
        if contender != Contender::Sluice {
            let measure = format!("CPU per change, {contender} / Sluice");
            let times = [n, 0].map(|n| of(n, |turn| turn.per_change));
            let row = report.ratio(measure, Seconds, times);
            if contender == Contender::Nftables {
                row.target(AtLeast(20.0));
            }
        }
    }
}

fn turn(rig: &mut Rig, contender: Contender, changes: u32, idle: Duration) -> Turn {
    let proxy = rig.start(&contender.launch());
    let (before, began) = (usage::cpu(&proxy), Instant::now());
    rig.storm(changes);
    let (spent, took) = (usage::cpu(&proxy) - before, began.elapsed());

    // What follows the last sync is not idleness.
    sleep(idle / 3);
    let before = usage::cpu(&proxy);
    sleep(idle);
    Turn {
        storm: took.as_secs_f64(),
        per_change: spent / f64::from(changes),
        per_idle_second: (usage::cpu(&proxy) - before) / idle.as_secs_f64(),
    }
}
