//! Removes the rules of a kube-proxy that has stopped.
//!
//! They would answer for deleted Services, enforce old source ranges, and take over whenever the
//! lease of Sluice's table runs out.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_proto::netlink::Family;
use tracing::info;

use super::absence::{Absence, Step};
use super::rules::{self, Mode};
use super::{Activity, presence};
use crate::config::Config;
use crate::kernel::{self, Socket};
use crate::observe::Observer;
use crate::process::spawn_vital;
use crate::serve::Port;

const POLL: Duration = Duration::from_secs(1);

/// A look at a large ruleset is followed by a pause this many times as long.
const PAUSE: u32 = 50;

/// Starts the thread that does so. The monitor must ignore `socket`.
pub fn remove_leftovers(
    socket: Socket,
    config: Arc<Config>,
    activity: Arc<Activity>,
    observer: Observer,
    metrics_port: Port,
) -> io::Result<()> {
    let mut problems = Problems::new(&observer.board, ProblemKind::Kernel);
    let mut remover = Remover {
        socket,
        absence: Absence::new(config.sync_period),
        config,
        activity,
        observer,
        metrics_port,
    };
    spawn_vital("leftovers", move || {
        loop {
            let began = Instant::now();
            let failure = remover.turn().err().map(|error| {
                format!(
                    "cannot look for, or remove, the rules of a stopped kube-proxy: {}; \
                     `kube-proxy --cleanup` removes them",
                    describe(&*error)
                )
            });
            problems.set(&(), failure);
            std::thread::sleep(POLL.max(began.elapsed() * PAUSE));
        }
    })
}

struct Remover {
    socket: Socket,
    absence: Absence,
    config: Arc<Config>,
    activity: Arc<Activity>,
    observer: Observer,
    metrics_port: Port,
}

impl Remover {
    fn turn(&mut self) -> anyhow::Result<()> {
        let found = self.look();
        let step = found.as_ref().map_or(Step::Wait, |(step, _)| *step);
        self.metrics_port.set_free(step == Step::OfferPort);
        let (_, rules) = found?;
        if step == Step::RemoveRules {
            for (family, mode) in rules {
                self.remove(family, mode)?;
            }
        }
        Ok(())
    }

    fn look(&mut self) -> anyhow::Result<(Step, Vec<(Family, Mode)>)> {
        // An offer that an error interrupts begins again.
        let mut absence =
            std::mem::replace(&mut self.absence, Absence::new(self.config.sync_period));
        let health = &self.observer.health;
        let is_serving = health.is_live() && health.last_updated().is_some();
        let mut found = Vec::new();
        if is_serving {
            for family in kernel::families() {
                let modes = rules::modes(&mut self.socket, family)?;
                found.extend(modes.into_iter().map(|mode| (family, mode)));
            }
        }
        if found.is_empty() {
            return Ok((Step::Wait, found));
        }
        let visible = presence::is_visible(&self.config)?;
        let step = absence.step(visible, &self.activity.record(), Instant::now());
        self.absence = absence;
        Ok((step, found))
    }

    fn remove(&mut self, family: Family, mode: Mode) -> anyhow::Result<()> {
        let chains = self.socket.chains(family)?;
        for (table, operations) in rules::removal(mode, &chains) {
            self.socket.commit_to(family, &table, operations)?;
        }
        info!("kube-proxy has stopped; removed its {mode} rules for {family}");
        Ok(())
    }
}
