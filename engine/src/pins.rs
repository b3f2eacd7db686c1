//! Deletes the affinity pins of endpoints that have left their pool.
//!
//! Until its stale pin has gone, a client whose flow is cleared starts another to the same
//! dead endpoint. So a Service's flows are cleared again after its sweep. Services take
//! turns, one batch each, so that a small one never waits for the end of a large one.

mod pool;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pool::{PoolSweep, Step};

use crate::event::Sample;
use crate::kernel::Kernel;
use crate::pace::long_pause;
use crate::problems::{Board, ProblemKind, Problems, describe};
use crate::routing::ObjectName;
use crate::table::Pool;

/// While sweeps fail, the oldest samples are kept: they are the ones that tell.
const MOST_SAMPLES: usize = 4096;

/// The work that follows a commit, for one Service.
#[derive(Debug)]
pub struct Sweep {
    service: ObjectName,
    pub pools: BTreeSet<Pool>,
    /// The events that are in force once it is done, each with the time at which its batch left.
    pub samples: Vec<(Sample, Instant)>,
}

impl Sweep {
    pub fn new(service: ObjectName) -> Self {
        Self {
            service,
            pools: BTreeSet::new(),
            samples: Vec::new(),
        }
    }

    fn merge(&mut self, later: Self) {
        self.pools.extend(later.pools);
        self.samples.extend(later.samples);
        self.samples.truncate(MOST_SAMPLES);
    }
}

/// What one step has achieved.
#[derive(Debug, Default)]
pub struct Progress {
    pub deleted: usize,
    /// The Service whose sweep is done.
    pub swept: Option<ObjectName>,
    pub samples: Vec<(Sample, Instant)>,
}

struct Running {
    /// A pool leaves it when it has been swept.
    sweep: Sweep,
    todo: Vec<PoolSweep>,
    failure: Option<String>,
    took: Duration,
}

pub struct Sweeper {
    /// Each with the time at which it may begin.
    waiting: BTreeMap<ObjectName, (Instant, Sweep)>,
    running: VecDeque<Running>,
    failed: HashSet<ObjectName>,
    problems: Problems<ObjectName>,
}

impl Sweeper {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            waiting: BTreeMap::new(),
            running: VecDeque::new(),
            failed: HashSet::new(),
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    pub fn add(&mut self, mut sweep: Sweep, mut due: Instant) {
        if let Some((its_due, mut earlier)) = self.waiting.remove(&sweep.service) {
            earlier.merge(sweep);
            sweep = earlier;
            due = due.min(its_due);
        }
        self.waiting.insert(sweep.service.clone(), (due, sweep));
    }

    /// The Services that may have stale pins which could not be deleted.
    pub fn failed(&self) -> &HashSet<ObjectName> {
        &self.failed
    }

    /// When the next step is due, if there is work for one.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        if !self.running.is_empty() {
            return Some(now);
        }
        self.waiting.values().map(|(due, _)| *due).min()
    }

    /// Reads one pool's pins, or deletes one batch of them.
    pub fn step(&mut self, kernel: &mut dyn Kernel) -> Progress {
        let began = kernel.now();
        self.begin_due(began);
        let mut progress = Progress::default();
        let Some(mut running) = self.running.pop_front() else {
            return progress;
        };
        if let Some(mut pool) = running.todo.pop() {
            match pool.step(kernel) {
                Ok(Step::Deleted(count)) => {
                    progress.deleted = count;
                    running.todo.push(pool);
                }
                Ok(Step::Done) => drop(running.sweep.pools.remove(pool.pool())),
                Err(error) => running.failure = Some(describe(&*error)),
            }
        }
        running.took += kernel.now() - began;
        if running.todo.is_empty() {
            self.finish(running, kernel.now(), &mut progress);
        } else {
            self.running.push_back(running);
        }
        progress
    }

    fn begin_due(&mut self, now: Instant) {
        if self.waiting.is_empty() {
            return;
        }
        let busy: HashSet<_> = self.running.iter().map(|it| &it.sweep.service).collect();
        let may_begin = |service: &ObjectName, (due, _): &mut (Instant, Sweep)| {
            *due <= now && !busy.contains(service)
        };
        let begun: Vec<_> = self.waiting.extract_if(.., may_begin).collect();
        for (_, (_, sweep)) in begun {
            self.running.push_front(Running {
                todo: sweep.pools.iter().cloned().map(PoolSweep::new).collect(),
                sweep,
                failure: None,
                took: Duration::ZERO,
            });
        }
    }

    fn finish(&mut self, running: Running, now: Instant, progress: &mut Progress) {
        let sweep = running.sweep;
        let service = sweep.service.clone();
        let Some(why) = running.failure else {
            self.problems.set(&service, []);
            self.failed.remove(&service);
            progress.swept = Some(service);
            progress.samples = sweep.samples;
            return;
        };
        let problem = format!("cannot sweep affinity pins of Service {service}: {why}");
        self.problems.set(&service, [problem]);
        self.failed.insert(service);
        self.add(sweep, now + long_pause(running.took));
    }
}
