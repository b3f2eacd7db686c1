//! Services that claim one external IP are created, and then deleted, the oldest first.
//!
//! So each deletion gives the address to another Service, and all the rest lose it to that one.

use serde_json::json;
use sluice_integration::{Family, Service, plan};

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::stats::Target::AtMost;
use crate::stats::Unit::{Count, Seconds};
use crate::usage;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.shape(2, 2));
    let [few, many] = [30, 300].map(|rivals| plan.count(rivals));
    let (_, with_few) = delete_rivals(rig, few);
    let (lines, with_many) = delete_rivals(rig, many);
    let measure = format!("log lines while {many} rival Services are deleted");
    report
        .figure(measure, Count, lines as f64)
        .target(AtMost(many.into()));
    let measure = format!("CPU for a deletion, among {many} rivals / {few}");
    // "In proportion", with room for noise.
    report
        .ratio(measure, Seconds, [with_many, with_few])
        .target(AtMost(1.5));
}

/// Returns the lines that the agent has logged meanwhile, and its CPU time for each deletion.
fn delete_rivals(rig: &mut Rig, count: u32) -> (usize, f64) {
    let agent = rig.start(&Contender::Sluice.launch());
    let spec = json!({"externalIPs": [plan::PUBLIC.nth(1).v4], "ports": [{"port": 80}]});
    // Within one second, the first name counts as the oldest.
    let rival = |number| Service::new(&format!("rival-{number:03}")).single_stack(Family::V4);
    let create = |number| rig.bed.api.put_service(&rival(number).spec(spec.clone()));
    let rivals = Vec::from_iter((0..count).map(create));
    let conflicts = r#"sluice_problems{kind="conflict"}"#;
    agent.wait_for_metric(conflicts, (count - 1).into());
    agent.wait_for_line(&[&format!("{} does not get", rivals[rivals.len() - 1].name())]);

    let lines = |log: &str| log.lines().filter(|line| line.contains("rival-")).count();
    let earlier = lines(&agent.log());
    let before = usage::cpu(&agent);
    for rival in &rivals {
        rig.bed.api.delete(&rival.path());
    }
    // Reading the metric costs more than many deletions, so it is not what ends the count.
    rig.catch_up();
    let spent = usage::cpu(&agent) - before;
    agent.wait_for_metric(conflicts, 0.0);
    // An agent that ends writes the rest of its log.
    let logged = lines(&agent.terminate().output) - earlier;
    (logged, spent / f64::from(count))
}
