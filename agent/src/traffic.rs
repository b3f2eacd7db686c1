//! The thread `traffic`: it reads the kernel's counters now and then. The admin API does so at once.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use sluice_engine::kernel::ReadError;
use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::routing::Routing;
use sluice_engine::traffic::{Ask, Traffic};

use crate::kernel::{self, Netfilter, Socket};
use crate::observe::Observer;
use crate::process::spawn_vital;
use crate::queue::Queue;

const PERIOD: Duration = Duration::from_secs(10);
/// With very many counters, the period grows to this many times the time that a reading takes.
const PAUSE: u32 = 100;

#[derive(Clone)]
pub struct Counters(Arc<Mutex<Reader>>);

pub struct Reader {
    pub traffic: Traffic,
    pub kernel: Netfilter,
    pub queue: Queue,
    /// `None` until what an earlier agent's table had counted has been set aside.
    pub since: Option<Timestamp>,
    observer: Observer,
}

impl Ask for Queue {
    fn ask<T: Send + 'static>(&self, question: impl FnOnce(&Routing) -> T + Send + 'static) -> T {
        self.read_blocking(|engine| question(engine.routing()))
    }
}

impl Counters {
    /// The monitor must ignore `socket`. `serving` says whether an earlier run's table is there.
    pub fn start(
        socket: Socket,
        serving: bool,
        queue: &Queue,
        observer: &Observer,
    ) -> std::io::Result<Self> {
        let counters = Self(Arc::new(Mutex::new(Reader {
            traffic: Traffic::new(kernel::families(), Instant::now()),
            kernel: socket.into(),
            queue: queue.clone(),
            since: (!serving).then(Timestamp::now),
            observer: observer.clone(),
        })));
        let own = counters.clone();
        let problems = Problems::new(&observer.board, ProblemKind::Kernel);
        spawn_vital("traffic", move || own.run(problems))?;
        Ok(counters)
    }

    /// Its holder may wait for the loop, so the loop must never call this.
    pub fn lock(&self) -> MutexGuard<'_, Reader> {
        self.0.lock().expect("a panic ends the process")
    }

    fn run(self, mut problems: Problems<()>) -> anyhow::Result<()> {
        // On Linux this lowers the priority of the calling thread alone.
        let _ = rustix::process::nice(10);
        loop {
            let began = Instant::now();
            let failure = self.lock().end_period().err();
            let problem = failure.map(|it| format!("cannot count traffic: {}", describe(&*it)));
            problems.set(&(), problem);
            thread::sleep((began.elapsed() * PAUSE).clamp(PERIOD, 6 * PERIOD));
        }
    }
}

impl Reader {
    /// Returns false until the agent is ready: no count could be given to its Service.
    pub fn refresh(&mut self) -> Result<bool, ReadError> {
        if self.since.is_none() {
            self.traffic.skip(&mut self.kernel)?;
            self.since = Some(Timestamp::now());
        }
        if !self.observer.health.state().ready {
            return Ok(false);
        }
        self.traffic.refresh(&mut self.kernel, &self.queue)?;
        self.observer.metrics.traffic.set(&self.traffic);
        Ok(true)
    }

    fn end_period(&mut self) -> Result<(), ReadError> {
        if !self.refresh()? {
            return Ok(());
        }
        self.traffic.begin_period(Instant::now());
        self.traffic.forget(&self.queue);
        match self.observer.health.state().standing_by {
            true => Ok(()),
            false => self.traffic.tidy(&mut self.kernel, &self.queue),
        }
    }
}
