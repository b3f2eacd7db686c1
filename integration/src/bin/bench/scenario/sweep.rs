//! The time from API write to commit as the cluster grows, for the chart.
//!
//! The method is that of [`super::change`], on a cluster of its own for each size.
//! The bare watch is the one that ran beside Sluice.

use crate::chart::Point;
use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::series::{self, median_commit};
use crate::stats::{Unit, median};

const SERVICES: [u32; 4] = [100, 1000, 2000, 10_000];

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    for services in SERVICES {
        let rig = run.rig(plan.shape(services, 10));
        let size = rig.shape;
        let mut record = |line: String, seconds| {
            report.figure(format!("{line}, {size}"), Unit::Seconds, seconds);
            report.latency_by_size.push(Point {
                line,
                services: size.services,
                seconds,
            });
        };
        let mut time = |contender: Contender, changes| {
            let _proxy = rig.start(&contender.launch());
            series::outside(rig, plan.count(changes))
        };
        let ours = time(Contender::Sluice, 200);
        record(Contender::Sluice.to_string(), median_commit(&ours));
        record(
            "bare watch".to_owned(),
            median(ours.iter().map(|change| change.watch)),
        );
        if services <= plan.kube_proxy_limit {
            for rival in Contender::UNLIMITED {
                record(rival.to_string(), median_commit(&time(rival, 11)));
            }
        }
    }
}
