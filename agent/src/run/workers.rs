//! The threads for slow work, which the loop never waits for: audits, pins and flows.

mod inbox;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvError, Sender};
use std::thread;
use std::time::Instant;

use sluice_engine::flows::{Cleaner, Suspects, Verdict};
use sluice_engine::pins::{Sweep, Sweeper};
use sluice_engine::sync::{Audit, Event};

use self::inbox::Inbox;
use crate::kernel::flows::Conntrack;
use crate::kernel::{Netfilter, Socket};
use crate::observe::Observer;
use crate::process::spawn_vital;
use crate::queue::Queue;

const NEVER_ENDS: &str = "a worker never ends";

pub struct Workers {
    audits: Sender<Audit>,
    sweeps: Sender<Vec<Sweep>>,
    suspects: Arc<Inbox>,
}

impl Workers {
    /// The monitor must ignore `sweeper`.
    pub fn start(sweeper: Socket, queue: &Queue, observer: &Observer) -> anyhow::Result<Self> {
        let worker = || Worker {
            queue: queue.clone(),
            observer: observer.clone(),
        };
        let (audits, received) = mpsc::channel();
        let auditor = worker();
        let socket = Socket::open()?;
        spawn_vital("audit", move || auditor.audit(socket.into(), &received))?;

        let suspects = Arc::<Inbox>::default();
        let received = suspects.clone();
        let cleaner = worker();
        let conntrack = Conntrack::open()?;
        spawn_vital("conntrack", move || {
            cleaner.clear_flows(conntrack, &received)
        })?;

        let (sweeps, received) = mpsc::channel();
        let pins = worker();
        spawn_vital("pins", move || pins.sweep_pins(sweeper.into(), &received))?;
        Ok(Self {
            audits,
            sweeps,
            suspects,
        })
    }

    pub fn audit(&self, audit: Audit) {
        self.audits.send(audit).expect(NEVER_ENDS);
    }

    pub fn sweep_pins(&self, sweeps: Vec<Sweep>) {
        if !sweeps.is_empty() {
            self.sweeps.send(sweeps).expect(NEVER_ENDS);
        }
    }

    pub fn clear_flows(&self, suspects: Suspects) {
        self.suspects.add(suspects);
    }
}

struct Worker {
    queue: Queue,
    observer: Observer,
}

impl Worker {
    fn audit(self, mut kernel: Netfilter, audits: &Receiver<Audit>) -> anyhow::Result<()> {
        // On Linux this lowers the priority of the calling thread alone.
        let _ = rustix::process::nice(10);
        loop {
            let audit = audits.recv()?;
            // The allocator keeps a thread's memory, here a second table, until the thread ends.
            let findings = thread::scope(|scope| {
                let running =
                    thread::Builder::new().spawn_scoped(scope, || audit.run(&mut kernel))?;
                running.join().expect("a panic ends the process")
            });
            self.queue.send_blocking(Event::Audited(findings));
        }
    }

    fn sweep_pins(
        self,
        mut kernel: Netfilter,
        sweeps: &Receiver<Vec<Sweep>>,
    ) -> anyhow::Result<()> {
        let metrics = &self.observer.metrics;
        let mut sweeper = Sweeper::new(&self.observer.board);
        let mut reported = HashSet::new();
        loop {
            for sweep in receive(sweeps, sweeper.due(Instant::now()))?.flatten() {
                sweeper.add(sweep, Instant::now());
            }
            let progress = sweeper.step(&mut kernel);
            metrics.pins_swept.inc_by(progress.deleted as u64);
            metrics.applied(progress.samples);
            if let Some(service) = progress.swept {
                self.queue.send_blocking(Event::Swept(service));
            }
            if reported != *sweeper.failed() {
                reported.clone_from(sweeper.failed());
                self.queue.send_blocking(Event::PinsLeft(reported.clone()));
            }
        }
    }

    fn clear_flows(self, mut conntrack: Conntrack, suspects: &Inbox) -> anyhow::Result<()> {
        let mut cleaner = Cleaner::new(&self.observer.board, Instant::now());
        let mut reported = HashSet::new();
        let mut ask = |frontend, target| {
            self.queue
                .read_blocking(move |engine| Verdict::of(engine.routing(), frontend, target))
        };
        loop {
            cleaner.add(suspects.take(cleaner.due(Instant::now())));
            let now = Instant::now();
            if cleaner.due(now).is_none_or(|due| due > now) {
                continue;
            }
            for dump in cleaner.pass(&mut conntrack, &mut ask) {
                let metrics = &self.observer.metrics;
                metrics.compatible.cleared(&dump);
                metrics.connections_reset.inc_by(dump.established);
            }
            if reported != *cleaner.failed() {
                reported.clone_from(cleaner.failed());
                self.queue.send_blocking(Event::FlowsLeft(reported.clone()));
            }
        }
    }
}

/// Waits for an item or the deadline, and then takes all that are there.
fn receive<T>(
    receiver: &Receiver<T>,
    deadline: Option<Instant>,
) -> Result<impl Iterator<Item = T>, RecvError> {
    let first = match deadline {
        None => Some(receiver.recv()?),
        Some(deadline) => receiver.recv_timeout(deadline - Instant::now()).ok(),
    };
    Ok(first.into_iter().chain(receiver.try_iter()))
}
