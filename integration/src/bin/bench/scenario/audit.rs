//! A change while an audit runs, against one while none does.
//!
//! The time is from API write to commit, as in [`super::change`]. The cluster is the large
//! one, where an audit lasts long enough to matter. A short `syncPeriod` brings audits on,
//! and a change counts if the audit's thread was at work both before and after it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::series::{self, Stopwatch, median_commit};
use crate::stats::Target::AtMost;
use crate::stats::Unit::Seconds;
use crate::usage;

/// The agent's name for the thread of an audit.
pub const THREAD: &str = "audit";

const PATIENCE: Duration = Duration::from_secs(600);

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let (rig, changes) = (run.rig(plan.large()), plan.count(100));
    let agent = rig.start(&Contender::Sluice.launch());
    let quiet = median_commit(&series::outside(rig, changes));
    drop(agent);

    let soon = json!({"nftables": {"syncPeriod": "100ms"}});
    let agent = rig.start(&Contender::Sluice.launch().config(soon));
    let auditing = || usage::is_working(&agent, THREAD);
    let (mut stopwatch, mut busy) = (Stopwatch::new(rig), Vec::new());
    let began = Instant::now();
    while busy.len() < changes as usize {
        assert!(began.elapsed() < PATIENCE, "too few changes met an audit");
        if auditing() {
            let (change, counts) = stopwatch.time(auditing);
            busy.extend(counts.then_some(change));
        } else {
            sleep(Duration::from_millis(1));
        }
    }
    let measure = format!(
        "write to commit, during an audit / quiet, {}",
        stopwatch.rig.shape
    );
    report
        .ratio(measure, Seconds, [median_commit(&busy), quiet])
        .target(AtMost(1.5));
}
