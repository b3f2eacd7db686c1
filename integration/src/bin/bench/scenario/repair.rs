//! From another program's deletion of the table until every Service forwards again.
//!
//! The clock starts as the deletion is sent, and stops at the agent's last commit.
//! A connection to each Service confirms the repair.

use std::thread::sleep;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Batch, Name, Operation};

use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::stats::Unit::Seconds;
use crate::stats::median;
use crate::{commits, netlink};

/// The agent paces its repairs to one a second.
const PAUSE: Duration = Duration::from_secs(1);

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let agent = rig.start(&Contender::Sluice.launch());
    let netns = &rig.station.node.netns;
    let (socket, mut batch) = (netlink::open(netns, 0), Batch::new(1));
    batch.push(Family::Ip, &Name::fixed("sluice"), &Operation::DeleteTable);
    let deletion = batch.finish();
    let round = |_| {
        sleep(PAUSE);
        let mut began = Instant::now();
        let repaired = commits::last_during(netns, || {
            began = Instant::now();
            netlink::ask(&socket, &deletion);
            rig.wait_for_all_services(&rig.station, &agent);
        });
        (repaired - began).as_secs_f64()
    };
    let measure = format!("repair of a deleted table, {}", rig.shape);
    report.figure(measure, Seconds, median((0..plan.count(7)).map(round)));
}
