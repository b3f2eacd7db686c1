//! The thread that clears stale conntrack entries.
//!
//! A pass walks the machine's whole conntrack table, and some kernels take no packets
//! on that CPU meanwhile. So only passes for UDP, and thus for DNS, never wait.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, RecvError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::routing::{Frontend, PortChange, Routing, Serving, Suspects, Target};
use sluice_proto::conntrack::Filter;
use tracing::debug;

use super::{Failures, long_pause};
use crate::apply::{Event, Queue};
use crate::kernel::flows::Conntrack;
use crate::process::spawn_vital;
use crate::report::Metrics;

/// The pause after a pass, as a multiple of its time.
const REST: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(20);

/// Asks the loop whether an endpoint serves a frontend.
///
/// Few attempts go unanswered, so asking costs less than a copy of every TCP endpoint.
#[derive(Debug)]
pub struct Lookup {
    frontend: Frontend,
    target: Target,
    reply: Sender<bool>,
}

impl Lookup {
    pub fn answer(self, routing: &Routing) {
        let serves = routing.serves(self.frontend, self.target);
        self.reply.send(serves).expect("the cleaner never ends");
    }

    fn ask(queue: &Queue, frontend: Frontend, target: Target) -> bool {
        let (reply, answer) = mpsc::channel();
        queue.send_blocking(Event::Lookup(Self {
            frontend,
            target,
            reply,
        }));
        answer.recv().expect("the loop answers every lookup")
    }
}

enum Chore {
    Learn(PortChange),
    Clear(Suspects),
    /// There are deferred suspects now.
    Wake,
}

#[derive(Clone)]
pub struct Handle {
    chores: Sender<Chore>,
    /// Suspects that can wait. They gather here without waking the thread for each change.
    deferred: Arc<Mutex<Suspects>>,
}

impl Handle {
    pub fn learn(&self, change: PortChange) {
        self.send(Chore::Learn(change));
    }

    pub fn clear(&self, suspects: Suspects) {
        if suspects.is_empty() {
            return;
        }
        if !suspects.can_wait() {
            return self.send(Chore::Clear(suspects));
        }
        let mut deferred = self.deferred.lock().unwrap();
        if deferred.is_empty() {
            self.send(Chore::Wake);
        }
        deferred.merge(suspects);
    }

    fn send(&self, chore: Chore) {
        self.chores.send(chore).expect("the cleaner never ends");
    }
}

pub fn start(
    queue: Queue,
    failures: Arc<Mutex<Failures>>,
    metrics: Arc<Metrics>,
) -> anyhow::Result<Handle> {
    let (sender, chores) = mpsc::channel();
    let handle = Handle {
        chores: sender,
        deferred: Arc::default(),
    };
    let cleaner = Cleaner {
        conntrack: Conntrack::open()?,
        inbox: Inbox {
            chores,
            serving: Serving::default(),
            suspects: Suspects::default(),
        },
        deferred: handle.deferred.clone(),
        failed: Suspects::default(),
        rested: Instant::now(),
        deferred_until: Instant::now(),
        queue,
        failures,
        problems: Problems::new(&metrics.board, ProblemKind::Kernel),
        metrics,
    };
    spawn_vital("conntrack", move || cleaner.run())?;
    Ok(handle)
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
            Chore::Clear(suspects) => self.suspects.merge(suspects),
            Chore::Wake => {}
        }
    }

    fn catch_up(&mut self) {
        while let Ok(chore) = self.chores.try_recv() {
            self.take(chore);
        }
    }
}

struct Cleaner {
    conntrack: Conntrack,
    inbox: Inbox,
    deferred: Arc<Mutex<Suspects>>,
    /// They are tried again with the deferred ones.
    failed: Suspects,
    rested: Instant,
    deferred_until: Instant,
    queue: Queue,
    failures: Arc<Mutex<Failures>>,
    problems: Problems<()>,
    metrics: Arc<Metrics>,
}

impl Cleaner {
    fn run(mut self) -> anyhow::Result<()> {
        loop {
            self.await_work()?;
            let began = Instant::now();
            let with_deferred = self.has_deferred() && self.deferred_until <= began;
            let suspects = self.take_suspects(with_deferred);
            let had_failed = !self.failed.is_empty();
            self.pass(&suspects);

            let took = began.elapsed();
            self.rested = Instant::now() + (took * REST).min(LONGEST_REST);
            let begins_to_fail = !had_failed && !self.failed.is_empty();
            if with_deferred || begins_to_fail {
                self.deferred_until = Instant::now() + long_pause(took);
            }
        }
    }

    fn has_deferred(&self) -> bool {
        !self.failed.is_empty() || !self.deferred.lock().unwrap().is_empty()
    }

    /// When the next pass may begin, if there is work for one.
    fn due(&self) -> Option<Instant> {
        if self.inbox.suspects.has_udp() {
            Some(Instant::now())
        } else if !self.inbox.suspects.is_empty() {
            Some(self.rested)
        } else if self.has_deferred() {
            Some(self.deferred_until.max(self.rested))
        } else {
            None
        }
    }

    fn await_work(&mut self) -> Result<(), RecvError> {
        loop {
            self.inbox.catch_up();
            let chore = match self.due().map(|due| due - Instant::now()) {
                None => Some(self.inbox.chores.recv()?),
                Some(Duration::ZERO) => return Ok(()),
                Some(wait) => self.inbox.chores.recv_timeout(wait).ok(),
            };
            if let Some(chore) = chore {
                self.inbox.take(chore);
            }
        }
    }

    fn take_suspects(&mut self, with_deferred: bool) -> Suspects {
        let news = std::mem::take(&mut self.inbox.suspects);
        if !with_deferred {
            self.failed.refresh(&news);
            return news;
        }
        let mut suspects = std::mem::take(&mut self.failed);
        suspects.merge(std::mem::take(&mut self.deferred.lock().unwrap()));
        suspects.merge(news);
        suspects
    }

    /// Does all that can be done, and adds the rest to `failed`.
    fn pass(&mut self, suspects: &Suspects) {
        let mut reason = None;
        for filter in suspects.filters() {
            if let Err((frontends, why)) = self.clear(suspects, filter) {
                self.failed.merge(suspects.only(&frontends));
                reason = Some(why);
            }
        }
        self.failures.lock().unwrap().flows = self.failed.frontends().collect();
        if reason.is_some() || self.failed.is_empty() {
            let problem = reason.map(|why| format!("cannot clear stale flows: {why}"));
            self.problems.set(&(), problem);
        }
    }

    /// The error has the frontends that may still have stale flows, and the reason.
    fn clear(
        &mut self,
        suspects: &Suspects,
        filter: Filter,
    ) -> Result<(), (HashSet<Frontend>, String)> {
        let metrics = self.metrics.compatible.family(filter.family);
        let _timer = metrics.conntrack_pass.start_timer();
        let mut answers = HashMap::new();
        let mut serves = |frontend, target| {
            let ask = || Lookup::ask(&self.queue, frontend, target);
            *answers.entry((frontend, target)).or_insert_with(ask)
        };
        let cleared = self.conntrack.delete(filter, |flow| {
            self.inbox.catch_up();
            suspects.is_stale(flow, &self.inbox.serving, &mut serves)
        });
        metrics.conntrack_deleted.inc_by(cleared.deleted);
        debug!(
            "cleared {} stale {} flows of {}",
            cleared.deleted, filter.protocol, filter.family
        );
        if let Some(error) = cleared.dump_error {
            let is_covered = |frontend: &Frontend| {
                frontend.family() == filter.family && frontend.protocol == filter.protocol
            };
            let unseen = suspects.frontends().filter(is_covered);
            return Err((unseen.collect(), describe(&error)));
        }
        match cleared.delete_error {
            Some(error) => Err((cleared.undeleted, describe(&error))),
            None => Ok(()),
        }
    }
}
