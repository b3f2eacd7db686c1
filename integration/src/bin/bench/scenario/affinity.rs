//! A change when every Service has `ClientIP` affinity, against one when none has.
//!
//! The time is from API write to the commit, as in [`super::change`]. The agent's own
//! figure is shown too, since it goes on until the old endpoint's pins are swept.

use super::kernel_memory;
use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::series::{self, median_commit, median_total};
use crate::stats::Target::AtMost;
use crate::stats::Unit::Seconds;
use crate::workload::Shape;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let shape = |affinity| Shape {
        affinity,
        ..plan.usual()
    };
    let [without, with] = [false, true].map(|affinity| {
        let rig = run.rig(shape(affinity));
        let agent = rig.start(&Contender::Sluice.launch());
        let outside = median_commit(&series::outside(rig, plan.count(200)));
        (
            outside,
            median_total(&series::inside(rig, &agent, plan.count(60))),
        )
    });
    let measure = format!("write to commit, {} / without", shape(true));
    report
        .ratio(measure, Seconds, [with.0, without.0])
        .target(AtMost(1.5));
    let measure = "event to end of sweep / to acknowledgement without";
    report.ratio(measure, Seconds, [with.1, without.1]);
    kernel_memory::measure(run.rig(shape(true)), report, plan.count(4));
}
