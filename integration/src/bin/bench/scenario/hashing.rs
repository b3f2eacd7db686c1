//! A change in a Service that hashes, timed as in [`super::change`].
//!
//! Every Service hashes, so the table is as large as that of 5,000 × 50 without hashing.

use serde_json::json;
use sluice_integration::Resource;

use crate::objects;
use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::series::{self, median_commit};
use crate::stats::Target::AtMost;
use crate::stats::Unit::{Count, Seconds};
use crate::stats::median;
use crate::workload::Shape;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let shape = Shape {
        services: plan.usual().services / 4,
        ..plan.usual()
    };
    let rig = run.rig(shape);
    let annotate = |value: Option<&str>, rig: &Rig| {
        let patch = json!({"metadata": {"annotations": {"sluice/balance": value}}});
        for service in 0..shape.services {
            let path = Resource::Services.named(&objects::service(shape, service).name);
            rig.bed.api.patch(&path, &patch);
        }
    };
    annotate(Some("hash-flow"), rig);
    let _agent = rig.start(&Contender::Sluice.launch());
    let changes = series::outside(rig, plan.count(300));
    let watch = median(changes.iter().map(|change| change.watch));
    let measure = format!("write to commit / to a bare watch, {shape} with hashing");
    report
        .ratio(measure, Seconds, [median_commit(&changes), watch])
        .target(AtMost(1.5));
    let elements = median(changes.iter().map(|change| change.objects.into()));
    report.figure("elements written for it", Count, elements);
    annotate(None, rig);
}
