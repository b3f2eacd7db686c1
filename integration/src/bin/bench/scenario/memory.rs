//! The agent's resident memory, as `VmRSS` and `VmHWM` give it.
//!
//! It is read when every Service forwards, and after each of two storms of changes.
//! The first storm fills buffers, caches and the journal, which holds 1,365 such changes.
//! Growth during the second, which is three times as long, would be a leak.
//!
//! A second agent restarts on that table, and so reads it back. An audit also plans a
//! second table, so a third agent gets a short `syncPeriod`, and is read after its first
//! audit and its eighth. The peak is the highest of all agents'.

use std::time::Duration;

use serde_json::json;
use sluice_integration::wait_within;

use super::kernel_memory;
use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::stats::MIB;
use crate::stats::Target::AtMost;
use crate::stats::Unit::Bytes;
use crate::usage;

const STORM: u32 = 1500;

pub fn usual(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let peak = sluice(rig, report, plan.count(STORM), 16.0 * MIB);
    report.figure("peak", Bytes, peak);
    kernel_memory::measure(rig, report, plan.count(8));
    for rival in Contender::UNLIMITED {
        let proxy = rig.start(&rival.launch());
        let measure = format!("resident, {rival}, without its children");
        report.figure(measure, Bytes, usage::resident(&proxy));
    }
}

pub fn large(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.large());
    let peak = sluice(rig, report, plan.count(STORM), 48.0 * MIB);
    report
        .figure("peak", Bytes, peak)
        .target(AtMost(96.0 * MIB));
    kernel_memory::measure(rig, report, 2);
}

/// Returns the peak.
fn sluice(rig: &mut Rig, report: &mut Report, storm: u32, most: f64) -> f64 {
    let agent = rig.start(&Contender::Sluice.launch());
    // The start has connected to each Service, and the agent keeps a count for each.
    wait_within(Duration::from_secs(120), "the counters to be read", || {
        let counted = agent.metric("sluice_connections_total");
        (counted >= f64::from(rig.shape.services))
            .then_some(())
            .ok_or(counted)
    });
    let measure = format!("resident after the start, {}", rig.shape);
    report
        .figure(measure, Bytes, usage::resident(&agent))
        .target(AtMost(most));
    let [warm, churned] = [storm, 3 * storm].map(|changes| {
        rig.storm(changes);
        usage::resident(&agent)
    });
    let measure = format!("resident after {} changes", 4 * storm);
    report.figure(&measure, Bytes, churned).target(AtMost(most));
    let measure = format!("{measure} / after {storm}");
    // "No growth", but for a few pages that the allocator touches late.
    report
        .ratio(measure, Bytes, [churned, warm])
        .target(AtMost(1.02));
    let peak = usage::peak(&agent);
    drop(agent);

    let agent = rig.start_beside_rules(&Contender::Sluice.launch());
    report
        .figure("resident after a restart", Bytes, usage::resident(&agent))
        .target(AtMost(most));
    let peak = peak.max(usage::peak(&agent));
    drop(agent);

    let soon = json!({"nftables": {"syncPeriod": "200ms"}});
    let agent = rig.start(&Contender::Sluice.launch().config(soon));
    for (count, when) in [(1.0, "an audit"), (8.0, "eight audits")] {
        wait_within(Duration::from_secs(600), when, || {
            let running = usage::is_working(&agent, super::audit::THREAD);
            let audits = agent.metric("sluice_audits_total");
            (audits >= count && !running).then_some(()).ok_or(audits)
        });
        let measure = format!("resident after {when}");
        report
            .figure(measure, Bytes, usage::resident(&agent))
            .target(AtMost(most));
    }
    peak.max(usage::peak(&agent))
}
