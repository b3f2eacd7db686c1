//! Times changes, one at a time. All times are in seconds.
//!
//! Each change replaces one endpoint of another slice. A pause follows it, so the
//! next finds the machine idle and its caches cold, as a change in a real cluster does.

use std::sync::mpsc::Receiver;
use std::thread::sleep;
use std::time::{Duration, Instant};

use sluice_integration::{Metrics, Proxy, eventually, wait_for};

use crate::bare;
use crate::commits::Commits;
use crate::rig::Rig;
use crate::stats::median;
use crate::workload::Change;

const PAUSE: Duration = Duration::from_millis(10);

pub const STAGES: [&str; 4] = ["decode", "queue", "plan", "commit"];

/// One change as others see it.
pub struct Outside {
    /// From the start of the API request until a bare watch on the node has read the event.
    pub watch: f64,
    /// From the same start until the kernel announces the commit with the new endpoint in it.
    pub commit: f64,
    pub objects: u32,
    pub service: u32,
}

/// One change by Sluice's own metrics, and the same elements without Sluice.
pub struct Inside {
    pub total: f64,
    pub stages: [f64; 4],
    pub bare: f64,
}

pub struct Stopwatch<'a> {
    pub rig: &'a mut Rig,
    commits: Commits,
    arrivals: Receiver<Instant>,
    timed: u32,
}

impl<'a> Stopwatch<'a> {
    /// Any other change to a slice calls for [`Self::pass_over_event`].
    pub fn new(rig: &'a mut Rig) -> Self {
        let mut stopwatch = Self {
            commits: Commits::listen(&rig.station.node.netns),
            arrivals: rig.reader().watch(),
            timed: 0,
            rig,
        };
        // The first event of a watch is slower than the rest.
        stopwatch.time(|| ());
        stopwatch
    }

    pub fn pass_over_event(&self) {
        self.arrival();
    }

    fn arrival(&self) -> Instant {
        let arrived = self.arrivals.recv_timeout(Duration::from_secs(60));
        arrived.expect("the event on the bare watch")
    }

    /// `after` runs once the commit is known, before the check and the pause.
    pub fn time<T>(&mut self, after: impl FnOnce() -> T) -> (Outside, T) {
        let change = self.rig.workload.change();
        let began = self.rig.writer.write(&change);
        let commit = self.commits.wait_for(change.new);
        let outside = Outside {
            watch: (self.arrival() - began).as_secs_f64(),
            commit: (commit.at - began).as_secs_f64(),
            objects: commit.objects,
            service: change.slice.service,
        };
        let extra = after();
        spot_check(self.rig, &change, self.timed);
        self.timed += 1;
        sleep(PAUSE);
        (outside, extra)
    }
}

/// Checks by packet that every tenth change is in force. Finding one endpoint among
/// thousands takes thousands of connections, so there it is fewer.
fn spot_check(rig: &Rig, change: &Change, number: u32) {
    let pool = rig.shape.endpoints;
    if number.is_multiple_of((pool / 50).max(10))
        && let Err(error) = rig.station.check(change, pool)
    {
        panic!("a change was timed, but {error}");
    }
}

pub fn outside(rig: &mut Rig, changes: u32) -> Vec<Outside> {
    let mut stopwatch = Stopwatch::new(rig);
    (0..changes).map(|_| stopwatch.time(|| ()).0).collect()
}

pub fn median_commit(series: &[Outside]) -> f64 {
    median(series.iter().map(|change| change.commit))
}

/// Neither a watch nor a listener runs meanwhile: waking them would be charged to the agent.
/// Each change is repeated on a bare table of the same size, after the same pause.
pub fn inside(rig: &mut Rig, agent: &Proxy, changes: u32) -> Vec<Inside> {
    let (table, _) = bare::Table::load(&rig.workload, usize::MAX);
    let mut meter = Meter::new(rig, agent);
    let time = |number| {
        let change = rig.workload.change();
        sleep(PAUSE);
        rig.writer.write(&change);
        sleep(PAUSE);
        let (total, stages) = meter.next();
        spot_check(rig, &change, number);
        sleep(PAUSE);
        Inside {
            total,
            stages,
            bare: table.apply(&change).as_secs_f64(),
        }
    };
    (0..changes).map(time).collect()
}

pub fn median_total(series: &[Inside]) -> f64 {
    median(series.iter().map(|change| change.total))
}

/// Reads single samples off the agent's histograms, as the growth of their sums.
pub struct Meter<'a> {
    agent: &'a Proxy,
    last: Metrics,
}

impl<'a> Meter<'a> {
    const COUNT: &'static str = "sluice_apply_latency_seconds_count";

    pub fn new(rig: &mut Rig, agent: &'a Proxy) -> Self {
        // Metrics follow the commit, so those of the last change may be yet to come.
        // They are in once the agent has counted a later write that changes nothing.
        const IDLE: &str = "sluice_events_without_effect_total";
        let before = agent.metric(IDLE);
        rig.touch();
        eventually("the agent to count a write", || agent.metric(IDLE) > before);
        let last = Self::scrape(agent, |_| true);
        Self { agent, last }
    }

    /// The total and the stages of the one change since the last call.
    pub fn next(&mut self) -> (f64, [f64; 4]) {
        let expected = self.last.sum(Self::COUNT) + 1.0;
        let now = Self::scrape(self.agent, |count| count == expected);
        let growth = |series: &str| now.sum(series) - self.last.sum(series);
        let stage = |stage| {
            growth(&format!(
                "sluice_apply_stage_seconds_sum{{stage={stage:?}}}"
            ))
        };
        let sample = (
            growth("sluice_apply_latency_seconds_sum"),
            STAGES.map(stage),
        );
        self.last = now;
        sample
    }

    fn scrape(agent: &Proxy, wanted: impl Fn(f64) -> bool) -> Metrics {
        wait_for("the agent to count a change", || {
            let metrics = agent.metrics();
            let count = metrics.sum(Self::COUNT);
            // A scrape can fall between the histograms of one change.
            let mut stages = metrics.select("sluice_apply_stage_seconds_count");
            let whole = stages.all(|stage| stage.value == count);
            drop(stages);
            (whole && wanted(count)).then_some(metrics).ok_or(count)
        })
    }
}
