//! A change on a node where kube-proxy's rules still stand, against one on a clean node.
//!
//! Every commit walks all chains of all tables, and kube-proxy has a chain for each
//! endpoint. Both times are taken as in [`super::change`].

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::series::{self, median_commit, median_total};
use crate::stats::Unit::Seconds;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let time = |rig: &mut Rig| {
        let agent = rig.start_beside_rules(&Contender::Sluice.launch());
        let inside = median_total(&series::inside(rig, &agent, plan.count(60)));
        (
            inside,
            median_commit(&series::outside(rig, plan.count(100))),
        )
    };
    rig.clear();
    let clean = time(rig);
    for rival in Contender::UNLIMITED {
        drop(rig.start(&rival.launch()));
        let beside = time(rig);
        let measure = format!("event to acknowledgement, after {rival} / clean");
        report.ratio(measure, Seconds, [beside.0, clean.0]);
        let measure = format!("write to commit, after {rival} / clean");
        report.ratio(measure, Seconds, [beside.1, clean.1]);
    }
}
