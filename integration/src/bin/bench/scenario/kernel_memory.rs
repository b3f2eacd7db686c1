//! The kernel memory that Sluice's tables take.
//!
//! The kernel keeps no such figure, so this is the growth of its allocations on the
//! whole machine. To rise above their noise, agents fill several new nodes and are then
//! killed, and the growth is divided among the nodes.

use std::thread::sleep;
use std::time::Duration;

use sluice_integration::{Proxy, wait_within};

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::stats::Unit;
use crate::usage;

pub fn measure(rig: &Rig, report: &mut Report, copies: u32) {
    let node = |_| {
        let mut node = rig.bed.client_of(&rig.bed.a);
        node.name.clone_from(&rig.bed.a.name);
        node
    };
    let nodes: Vec<_> = (0..copies).map(node).collect();
    let before = settled();
    for node in &nodes {
        let agent = Proxy::spawn(&rig.bed.control, node, &Contender::Sluice.launch());
        wait_within(Duration::from_secs(600), "the table to be loaded", || {
            let status = agent.health("/healthz").status;
            (status == 200).then_some(()).ok_or(status)
        });
    }
    let each = (settled() - before) / f64::from(copies);
    report.figure(format!("kernel memory, {}", rig.shape), Unit::Bytes, each);
}

/// The kernel frees in the background, and says nothing when it is done.
fn settled() -> f64 {
    const STEADY: f64 = 64.0 * 1024.0;
    let mut last = usage::kernel();
    for _ in 0..10 {
        sleep(Duration::from_millis(500));
        let earlier = std::mem::replace(&mut last, usage::kernel());
        if (last - earlier).abs() < STEADY {
            return last;
        }
    }
    eprintln!("         warning: the kernel's memory does not settle; is the machine busy?");
    last
}
