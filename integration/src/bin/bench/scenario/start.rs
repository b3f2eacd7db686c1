//! From the start of the process until every Service forwards.
//!
//! A connection to each Service confirms it. Sluice's clock stops at its last commit.
//! kube-proxy loads everything in one transaction and may repeat that, so its clock
//! stops at the first connection that succeeds.
//!
//! The reference is the sum of two things. One is the download of both lists, side by
//! side on new connections, unpaged and consistent, without decoding. The other is
//! [`crate::bare`]'s load of the same elements, in small batches or large, whichever is
//! faster. Starts and references take turns. A second reference has streaming lists, which the
//! agent asks for, and which the API server takes longer to send.
//!
//! For the restart, the agent is killed and one endpoint is replaced. The clock stops
//! when the next agent has committed that. At the larger size, the table also gets a slot that
//! no plan has. The kernel's count of elements then vouches for nothing, so the agent does
//! just what it does under a kernel that has no count.

use std::thread;
use std::time::Instant;

use sluice_integration::Resource;

use crate::client::Client;
use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::stats::Target::{AtLeast, AtMost};
use crate::stats::Unit::{Bytes, Count, Seconds};
use crate::stats::median;
use crate::{bare, commits};

pub fn usual(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.usual());
    let ours = sluice(rig, report, plan.count(7));
    for rival in Contender::UNLIMITED {
        let theirs = median((0..plan.count(3)).map(|_| kube_proxy(rig, rival)));
        let row = report.ratio(
            format!("cold start, {rival} / Sluice"),
            Seconds,
            [theirs, ours],
        );
        if rival == Contender::Nftables {
            row.target(AtLeast(10.0));
        }
    }
}

pub fn large(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.large());
    let cold = sluice(rig, report, plan.count(3));
    let stray = "add element ip sluice slots { 203.0.113.1 . tcp . 80 . 0 : 203.0.113.2 . 80 }";
    let uncounted = median((0..plan.count(3)).map(|_| {
        rig.station.node.netns.nft(stray);
        time_restart(rig).0
    }));
    let measure = "restart without the kernel's count of elements / cold start";
    report
        .ratio(measure, Seconds, [uncounted, cold])
        .target(AtMost(1.2));
}

fn sluice(rig: &mut Rig, report: &mut Report, rounds: u32) -> f64 {
    let size = rig.shape;
    // Kept to the end, or the kernel would be dismantling one during the next start.
    let mut tables = Vec::new();
    let round = |_| {
        let (listed, _) = download(rig, |client, list| client.download(list, ""));
        let (streamed, _) = download(rig, Client::stream);
        let [small, large, whole] = bare::BATCH_SIZES.map(|size| {
            let (table, load) = bare::Table::load(&rig.workload, size);
            tables.push(table);
            load.as_secs_f64()
        });
        [listed, streamed, small, large, whole, cold_start(rig)]
    };
    let rounds: Vec<_> = (0..rounds).map(round).collect();
    let [lists, streams, small, large, whole, start] =
        [0, 1, 2, 3, 4, 5].map(|n| median(rounds.iter().map(|round| round[n])));
    let load = small.min(large).min(whole);
    let measure = format!("cold start / bare download + bare load, {size}");
    report
        .ratio(measure, Seconds, [start, lists + load])
        .target(AtMost(1.5));
    report.ratio(
        "the same with streaming lists",
        Seconds,
        [start, streams + load],
    );
    report.ratio(
        "the same with a load in large batches",
        Seconds,
        [start, lists + large.min(whole)],
    );
    report.figure("bare download", Seconds, lists);
    report.figure("bare download of streaming lists", Seconds, streams);
    let (_, bytes) = download(rig, |client, list| client.download(list, ""));
    report.figure("size of the lists", Bytes, bytes);
    report.figure("bare load", Seconds, load);
    report.figure("bare load in large batches", Seconds, large.min(whole));
    restart(rig, report);
    start
}

/// The time, and the number of bytes.
fn download(rig: &Rig, fetch: fn(&Client, Resource) -> u64) -> (f64, f64) {
    let lists = [Resource::Services, Resource::Slices].map(|resource| (rig.reader(), resource));
    let began = Instant::now();
    let bytes: u64 = thread::scope(|scope| {
        let threads = lists.map(|(client, list)| scope.spawn(move || fetch(&client, list)));
        threads
            .map(|thread| thread.join().expect("a list"))
            .iter()
            .sum()
    });
    (began.elapsed().as_secs_f64(), bytes as f64)
}

pub fn cold_start(rig: &Rig) -> f64 {
    rig.clear();
    let mut began = Instant::now();
    let loaded = commits::last_during(&rig.station.node.netns, || {
        began = Instant::now();
        let agent = rig.spawn(&Contender::Sluice.launch());
        rig.wait_for_all_services(&rig.station, &agent);
    });
    (loaded - began).as_secs_f64()
}

fn kube_proxy(rig: &Rig, mode: Contender) -> f64 {
    rig.clear();
    let began = Instant::now();
    let proxy = rig.spawn(&mode.launch());
    rig.station.wait_for_service(0, || proxy.assert_running());
    let took = began.elapsed();
    rig.wait_for_all_services(&rig.station, &proxy);
    took.as_secs_f64()
}

/// The time, and the number of elements written.
fn time_restart(rig: &mut Rig) -> (f64, f64) {
    let change = rig.workload.change();
    rig.writer.write(&change);
    let (mut began, mut written) = (Instant::now(), 0.0);
    let committed = commits::last_during(&rig.station.node.netns, || {
        began = Instant::now();
        let agent = rig.spawn(&Contender::Sluice.launch());
        rig.station.wait_for_change(&change, rig.shape.endpoints);
        written = sluice_integration::wait_for("the agent to count its elements", || {
            let written = agent.metric("sluice_elements_written_total");
            (written > 0.0).then_some(written).ok_or(written)
        });
    });
    ((committed - began).as_secs_f64(), written)
}

fn restart(rig: &mut Rig, report: &mut Report) {
    let (took, written) = time_restart(rig);
    report.figure(
        "restart on a full table, one endpoint behind",
        Seconds,
        took,
    );
    report.figure("elements written by that restart", Count, written);
}
