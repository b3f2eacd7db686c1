//! Opens the sockets and starts the threads around the loop.

use std::sync::{Arc, OnceLock};

use anyhow::Context;
use tracing::{info, warn};

use super::{Aftercare, Applier, Auditor, Committer, Event, Gate, Pending, Queue, Repairs};
use crate::config::Config;
use crate::kernel::lock::Lock;
use crate::kernel::{self, Monitor, Socket};
use crate::process::spawn_vital;
use crate::report::{ProblemKind, Problems, Report};
use crate::routing::{Routing, Settings};

/// Fails if the kernel will not let the agent work. Nothing is written yet.
pub async fn start(
    config: Arc<Config>,
    report: Report,
    lock: &'static OnceLock<Lock>,
) -> anyhow::Result<Queue> {
    let (mut socket, sweeper) = (Socket::open()?, Socket::open()?);
    socket.generation()?;
    let families = kernel::families();
    for &family in &families {
        if socket.outline(family)?.is_serving() {
            report.health.set_serving();
        }
    }
    let (monitor, listener) = Monitor::open(&[&socket, &sweeper])?;
    let ((queue, receiver), metrics) = (Queue::new(), &report.metrics);

    let alarms = queue.clone();
    spawn_vital("monitor", move || {
        let error = listener.run(|alarm| alarms.send_blocking(Event::Alarm(alarm)));
        Err(error).context("cannot hear of changes to nftables")
    })?;
    take_lock(lock, &queue).await?;

    let applier = Applier {
        routing: Routing::new(Settings::new(&config, families)),
        tables: None,
        found: None,
        pending: Pending::default(),
        questions: Vec::new(),
        gate: Gate::new(&config),
        is_writer: false,
        committer: Committer::new(socket, metrics.clone()),
        monitor,
        repairs: Repairs::new(metrics),
        auditor: Auditor::new(config.sync_period, queue.clone(), metrics.clone()),
        aftercare: Aftercare::start(sweeper, metrics)?,
        conflicts: Problems::new(metrics, ProblemKind::Conflict),
        overflows: Problems::new(metrics, ProblemKind::Value),
        node_problems: Problems::new(metrics, ProblemKind::Preflight),
        report,
        config,
    };
    spawn_vital("apply", move || {
        // This thread has nothing else to do until the lists are in.
        crate::tuning::apply(&applier.config);
        receiver.run(applier).map(|never| match never {})
    })?;
    Ok(queue)
}

/// A free lock is announced before any update, so that a lone agent never counts as standing by.
async fn take_lock(lock: &'static OnceLock<Lock>, queue: &Queue) -> anyhow::Result<()> {
    const FAILURE: &str = "cannot make sure that no other agent runs on this node";
    if let Some(held) = Lock::try_acquire().context(FAILURE)? {
        lock.get_or_init(|| held);
        queue.send(Event::Locked).await;
        return Ok(());
    }
    info!("another agent is writing this node's table; standing by until it exits");
    let queue = queue.clone();
    Ok(spawn_vital("lock", move || {
        match Lock::acquire().context(FAILURE)? {
            Some(held) => {
                lock.get_or_init(|| held);
                info!("the other agent has exited; taking over");
            }
            None => warn!("what holds the socket @sluice is no agent; going on without the lock"),
        }
        queue.send_blocking(Event::Locked);
        Ok(())
    })?)
}
