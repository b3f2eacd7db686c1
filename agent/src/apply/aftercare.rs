//! The slow work after a commit, on two threads that the loop never waits for.
//!
//! Pins are swept before flows are cleared. Otherwise a client's next packet
//! would follow its stale pin, and start a new flow to the same dead endpoint.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvError, Sender};
use std::time::{Duration, Instant};

use tracing::debug;

use crate::kernel::flows::Conntrack;
use crate::kernel::{Error, Socket, pins};
use crate::process::spawn_vital;
use crate::report::{Metrics, ProblemKind, Problems, Sample, describe};
use crate::routing::{PortChange, Serving, Suspects};
use crate::table::Pool;

const RETRY: Duration = Duration::from_secs(5);

/// A pass walks the machine's whole conntrack table, and some kernels take no packets on that CPU meanwhile.
const REST: u32 = 4;

pub struct Aftercare {
    sweeper: Sender<Sweep>,
    cleaner: Sender<Chore>,
}

struct Sweep {
    pools: Vec<Pool>,
    suspects: Suspects,
    samples: Vec<Sample>,
    sent: Instant,
}

enum Chore {
    Learn(PortChange),
    Clean(Suspects),
}

impl Aftercare {
    pub fn start(socket: Socket, metrics: &Arc<Metrics>) -> anyhow::Result<Self> {
        let ((sweeper, sweeps), (cleaner, chores)) = (mpsc::channel(), mpsc::channel());
        let (next, sweeper_metrics) = (cleaner.clone(), metrics.clone());
        spawn_vital("pins", move || {
            sweep(socket, &sweeps, &next, &sweeper_metrics)
        })?;
        let (conntrack, metrics) = (Conntrack::open()?, metrics.clone());
        let inbox = Inbox {
            chores,
            serving: Serving::default(),
            suspects: Suspects::default(),
        };
        spawn_vital("conntrack", move || clean(conntrack, inbox, &metrics))?;
        Ok(Self { sweeper, cleaner })
    }

    /// Called before the commit, so that a pass under way spares the flows of a new endpoint.
    pub fn learn(&self, changes: Vec<PortChange>) {
        for change in changes.into_iter().filter(Serving::is_concerned) {
            self.cleaner
                .send(Chore::Learn(change))
                .expect("the cleaner never ends");
        }
    }

    pub fn follow_up(
        &self,
        pools: Vec<Pool>,
        suspects: Suspects,
        samples: Vec<Sample>,
        sent: Instant,
    ) {
        if !(pools.is_empty() && suspects.is_empty() && samples.is_empty()) {
            let sweep = Sweep {
                pools,
                suspects,
                samples,
                sent,
            };
            self.sweeper.send(sweep).expect("the sweeper never ends");
        }
    }
}

fn sweep(
    mut socket: Socket,
    sweeps: &Receiver<Sweep>,
    cleaner: &Sender<Chore>,
    metrics: &Metrics,
) -> anyhow::Result<()> {
    let mut problems = Problems::new(metrics, ProblemKind::Kernel);
    loop {
        let mut due = vec![sweeps.recv()?];
        due.extend(sweeps.try_iter());
        for pool in due
            .iter()
            .flat_map(|sweep| &sweep.pools)
            .collect::<BTreeSet<_>>()
        {
            let swept = pins::sweep(&mut socket, pool).map(|n| metrics.pins_swept.inc_by(n as u64));
            let failure = swept.err().map(|error| describe(&error));
            problems.set(
                &(),
                failure.map(|why| format!("cannot sweep affinity pins: {why}")),
            );
        }
        for Sweep {
            suspects,
            samples,
            sent,
            ..
        } in due
        {
            metrics.applied(samples, sent);
            if !suspects.is_empty() {
                cleaner.send(Chore::Clean(suspects))?;
            }
        }
    }
}

struct Inbox {
    chores: Receiver<Chore>,
    serving: Serving,
    /// For the next pass.
    suspects: Suspects,
}

impl Inbox {
    fn take(&mut self, chore: Chore) {
        match chore {
            Chore::Learn(change) => self.serving.learn(change),
            Chore::Clean(suspects) => self.suspects.merge(suspects),
        }
    }

    /// Flows of UDP, and so of DNS, are never kept waiting.
    fn await_work(&mut self, rested: Instant) -> Result<(), RecvError> {
        while self.suspects.is_empty() {
            self.take(self.chores.recv()?);
        }
        while !self.suspects.has_udp()
            && let Some(rest) = rested.checked_duration_since(Instant::now())
            && let Ok(chore) = self.chores.recv_timeout(rest)
        {
            self.take(chore);
        }
        self.catch_up();
        Ok(())
    }

    fn catch_up(&mut self) {
        while let Ok(chore) = self.chores.try_recv() {
            self.take(chore);
        }
    }
}

fn clean(mut conntrack: Conntrack, mut inbox: Inbox, metrics: &Metrics) -> anyhow::Result<()> {
    let mut problems = Problems::new(metrics, ProblemKind::Kernel);
    let mut rested = Instant::now();
    loop {
        inbox.await_work(rested)?;
        let began = Instant::now();
        let mut suspects = std::mem::take(&mut inbox.suspects);
        let failure = pass(&mut conntrack, &suspects, &mut inbox, metrics).err();
        let failure = failure.map(|error| describe(&error));
        problems.set(
            &(),
            failure
                .iter()
                .map(|why| format!("cannot clear stale flows: {why}")),
        );
        if failure.is_some() {
            suspects.merge(std::mem::take(&mut inbox.suspects));
            inbox.suspects = suspects;
            std::thread::sleep(RETRY);
        }
        rested = Instant::now() + began.elapsed().min(RETRY) * REST;
    }
}

fn pass(
    conntrack: &mut Conntrack,
    suspects: &Suspects,
    inbox: &mut Inbox,
    metrics: &Metrics,
) -> Result<(), Error> {
    for filter in suspects.filters() {
        let metrics = metrics.compatible.family(filter.family);
        let _timer = metrics.conntrack_pass.start_timer();
        let deleted = conntrack.delete(filter, |flow| {
            inbox.catch_up();
            suspects.is_stale(flow, &inbox.serving)
        })?;
        metrics.conntrack_deleted.inc_by(deleted);
        debug!(
            "cleared {deleted} stale {} flows of {}",
            filter.protocol, filter.family
        );
    }
    Ok(())
}
