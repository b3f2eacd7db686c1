//! Whether affinity costs more when more Services have it.
//!
//! A start is timed as in [`super::start`]. One change replaces an endpoint, and the other gives
//! a Service affinity, which creates its pool. Each is timed twice: from the API write to the
//! kernel's notification, and by the agent's own metric, which goes on until pins are swept.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_integration::{Proxy, Resource};

use super::start;
use crate::commits::Commits;
use crate::objects::service_name;
use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::{Plan, Run};
use crate::series::{self, Meter, median_commit, median_total};
use crate::stats::Target::AtMost;
use crate::stats::Unit::Seconds;
use crate::stats::median;
use crate::workload::{Shape, cluster_ip};

/// The kernel frees a deleted pool in the background.
const PAUSE: Duration = Duration::from_millis(30);

const MEASURES: [(&str, f64); 5] = [
    ("cold start", 11.0),
    ("an endpoint, write to commit", 3.0),
    ("an endpoint, event to end of sweep", 3.0),
    ("a new pool, write to commit", 3.0),
    ("a new pool, event to acknowledgement", 3.0),
];

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let [few, many] = [200, 2000].map(|services| Shape {
        affinity: true,
        ..plan.shape(services, 10)
    });
    let [with_few, with_many] = [few, many].map(|shape| measure(run.rig(shape), plan));
    for (n, (what, most)) in MEASURES.into_iter().enumerate() {
        let measure = format!("{what}, {many} / {}", few.services);
        report
            .ratio(measure, Seconds, [with_many[n], with_few[n]])
            .target(AtMost(most));
    }
}

/// In the order of [`MEASURES`].
fn measure(rig: &mut Rig, plan: Plan) -> [f64; MEASURES.len()] {
    let start = median((0..plan.count(5)).map(|_| start::cold_start(rig)));
    let agent = rig.start(&Contender::Sluice.launch());
    let changes = plan.count(40);
    [
        start,
        median_commit(&series::outside(rig, changes)),
        median_total(&series::inside(rig, &agent, changes)),
        new_pools_from_outside(rig, changes),
        new_pools_from_inside(rig, &agent, changes),
    ]
}

fn new_pools_from_outside(rig: &Rig, changes: u32) -> f64 {
    let commits = Commits::listen(&rig.station.node.netns);
    let time = |service, affinity| {
        let began = set_affinity(rig, service, affinity);
        (commits.wait_for(cluster_ip(service)).at - began).as_secs_f64()
    };
    median((0..changes).map(|service| {
        time(service, "None");
        time(service, "ClientIP")
    }))
}

fn new_pools_from_inside(rig: &mut Rig, agent: &Proxy, changes: u32) -> f64 {
    let mut meter = Meter::new(rig, agent);
    let mut time = |service, affinity| {
        set_affinity(rig, service, affinity);
        sleep(PAUSE);
        meter.next().0
    };
    median((0..changes).map(|service| {
        time(service, "None");
        time(service, "ClientIP")
    }))
}

/// Returns when the request began.
fn set_affinity(rig: &Rig, service: u32, affinity: &str) -> Instant {
    let path = Resource::Services.named(&service_name(service));
    let patch = json!({"spec": {"sessionAffinity": affinity, "sessionAffinityConfig": null}});
    sleep(PAUSE);
    let began = Instant::now();
    rig.bed.api.patch(&path, &patch);
    began
}
