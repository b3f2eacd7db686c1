//! Changes in a cluster where every tenth Service hashes, timed as in [`super::change`].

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

const EVERY: u32 = 10;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    annotate(rig, Some("hash-flow"));
    let _agent = rig.start(&Contender::Sluice.launch());
    let changes = series::outside(rig, plan.count(800)).into_iter();
    let (hashing, plain): (Vec<_>, Vec<_>) =
        changes.partition(|change| change.service.is_multiple_of(EVERY));
    for (kind, changes, most) in [("that hashes", hashing, 1.5), ("beside those", plain, 1.15)] {
        let watch = median(changes.iter().map(|change| change.watch));
        let measure = format!("write to commit / to a bare watch, a Service {kind}");
        report
            .ratio(measure, Seconds, [median_commit(&changes), watch])
            .target(AtMost(most));
        let elements = changes.iter().map(|it| f64::from(it.objects));
        report.figure("elements written for it", Count, median(elements));
    }
    annotate(rig, None);
}

fn annotate(rig: &Rig, balance: Option<&str>) {
    let patch = json!({"metadata": {"annotations": {"sluice/balance": balance}}});
    for service in (0..rig.shape.services).step_by(EVERY as usize) {
        let path = Resource::Services.named(&objects::service(rig.shape, service).name);
        rig.bed.api.patch(&path, &patch);
    }
}
