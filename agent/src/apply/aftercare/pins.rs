//! The thread that sweeps the pins of endpoints that have left.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use sluice_engine::event::Sample;
use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::routing::Suspects;
use sluice_engine::table::Pool;

use super::{Failures, flows, long_pause};
use crate::kernel::{Socket, pins};
use crate::process::spawn_vital;
use crate::report::Metrics;

/// While sweeps fail, the samples of the oldest commits are kept: they are the ones that tell.
const MOST_WAITING: usize = 4096;

/// The work that follows one commit.
pub struct Sweep {
    pub pools: Vec<Pool>,
    pub suspects: Suspects,
    pub samples: Vec<Sample>,
    pub sent: Instant,
}

/// Events that count as applied once their pools have been swept.
struct Waiting {
    pools: Vec<Pool>,
    samples: Vec<Sample>,
    sent: Instant,
}

struct Sweeper {
    socket: Socket,
    cleaner: flows::Handle,
    failures: Arc<Mutex<Failures>>,
    metrics: Arc<Metrics>,
    problems: Problems<Pool>,
    failed: BTreeSet<Pool>,
    retry: Option<Instant>,
    waiting: Vec<Waiting>,
    /// Flows can follow the pins of `failed`, so these are cleared again when the pins have gone.
    suspects: Suspects,
}

pub fn start(
    socket: Socket,
    cleaner: flows::Handle,
    failures: Arc<Mutex<Failures>>,
    metrics: Arc<Metrics>,
) -> anyhow::Result<Sender<Sweep>> {
    let (sender, sweeps) = mpsc::channel();
    let sweeper = Sweeper {
        socket,
        cleaner,
        failures,
        problems: Problems::new(&metrics.board, ProblemKind::Kernel),
        metrics,
        failed: BTreeSet::new(),
        retry: None,
        waiting: Vec::new(),
        suspects: Suspects::default(),
    };
    spawn_vital("pins", move || sweeper.run(&sweeps))?;
    Ok(sender)
}

impl Sweeper {
    fn run(mut self, sweeps: &Receiver<Sweep>) -> anyhow::Result<()> {
        loop {
            let first = match self.retry {
                None => Some(sweeps.recv()?),
                Some(retry) => sweeps.recv_timeout(retry - Instant::now()).ok(),
            };
            self.turn(first.into_iter().chain(sweeps.try_iter()).collect());
        }
    }

    fn turn(&mut self, sweeps: Vec<Sweep>) {
        let began = Instant::now();
        let pools = sweeps.iter().flat_map(|sweep| &sweep.pools);
        let mut pools: BTreeSet<_> = pools.cloned().collect();
        if self.retry.take_if(|retry| *retry <= began).is_some() {
            pools.extend(self.failed.iter().cloned());
        }
        let had_failed = self.failed.clone();
        for pool in pools {
            self.sweep(pool);
        }
        if !had_failed.is_subset(&self.failed) {
            self.cleaner.clear(self.suspects.clone());
        }
        for sweep in sweeps {
            self.pass_on(sweep);
        }
        self.count_applied();

        if self.failed.is_empty() {
            self.retry = None;
            self.suspects = Suspects::default();
        } else if self.retry.is_none() {
            self.retry = Some(Instant::now() + long_pause(began.elapsed()));
        }
        let services = self.failed.iter().map(|pool| pool.service().clone());
        self.failures.lock().unwrap().pins = services.collect();
    }

    fn sweep(&mut self, pool: Pool) {
        let swept = &self.metrics.pins_swept;
        match pins::sweep(&mut self.socket, &pool, |count| swept.inc_by(count as u64)) {
            Ok(()) => {
                self.problems.set(&pool, []);
                self.failed.remove(&pool);
            }
            Err(error) => {
                let (service, why) = (pool.service(), describe(&error));
                let problem = format!("cannot sweep affinity pins of Service {service}: {why}");
                self.problems.set(&pool, [problem]);
                self.failed.insert(pool);
            }
        }
    }

    fn pass_on(&mut self, sweep: Sweep) {
        if sweep.pools.iter().any(|pool| self.failed.contains(pool)) {
            self.suspects.merge(sweep.suspects.clone());
        } else {
            self.suspects.refresh(&sweep.suspects);
        }
        self.cleaner.clear(sweep.suspects);
        if !sweep.samples.is_empty() {
            self.waiting.push(Waiting {
                pools: sweep.pools,
                samples: sweep.samples,
                sent: sweep.sent,
            });
        }
    }

    fn count_applied(&mut self) {
        let is_swept = |waiting: &mut Waiting| {
            let mut pools = waiting.pools.iter();
            pools.all(|pool| !self.failed.contains(pool))
        };
        for done in self.waiting.extract_if(.., is_swept) {
            self.metrics.applied(done.samples, done.sent);
        }
        self.waiting.truncate(MOST_WAITING);
    }
}
