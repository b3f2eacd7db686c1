//! Opens the sockets and starts the threads around the loop.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use sluice_engine::problems::{ProblemKind, Problems};
use sluice_engine::routing::Routing;
use tracing::info;

use super::{
    Aftercare, Applier, Auditor, Committer, Event, Gate, Lease, Pending, Queue, Repairs, Standby,
};
use crate::config::Config;
use crate::kernel::lock::Lock;
use crate::kernel::{self, Monitor, Socket};
use crate::kube_proxy::{self, Activity};
use crate::process::spawn_vital;
use crate::report::Report;

/// Fails if the kernel will not let the agent work. Nothing is written yet.
pub async fn start(
    config: Arc<Config>,
    report: Report,
    lock: &'static OnceLock<Lock>,
    activity: Arc<Activity>,
) -> anyhow::Result<Queue> {
    let (mut socket, sweeper) = (Socket::open()?, Socket::open()?);
    socket.generation()?;
    let families = kernel::families();
    for &family in &families {
        if socket.outline(family)?.is_serving() {
            report.health.set_serving();
        }
    }
    let renewer = Socket::open()?;
    let remover = Socket::open()?;
    let (monitor, listener) = Monitor::open(&[&socket, &sweeper, &renewer, &remover])?;
    let ((queue, receiver), metrics) = (Queue::new(), &report.metrics);

    let alarms = queue.clone();
    let heard = activity.clone();
    spawn_vital("monitor", move || {
        let error = listener.run(
            |change| heard.hear(change),
            |alarm| alarms.send_blocking(Event::Alarm(alarm)),
        );
        Err(error).context("cannot hear of changes to nftables")
    })?;
    let (rehearsed, may_take_over) = mpsc::channel();
    take_lock(lock, &queue, may_take_over).await?;
    kube_proxy::remove_leftovers(remover, config.clone(), activity.clone(), report.clone())?;

    let applier = Applier {
        routing: Routing::new(config.routing(families)),
        tables: None,
        found: None,
        pending: Pending::default(),
        questions: Vec::new(),
        gate: Gate::new(&config),
        is_writer: false,
        standby: Standby::new(rehearsed, metrics),
        lease: Lease::new(renewer, metrics),
        kube_proxy: activity,
        committer: Committer::new(socket, metrics.clone()),
        monitor,
        repairs: Repairs::new(metrics),
        auditor: Auditor::new(config.sync_period, queue.clone(), metrics.clone()),
        aftercare: Aftercare::start(sweeper, queue.clone(), metrics)?,
        conflicts: Problems::new(&metrics.board, ProblemKind::Conflict),
        overflows: Problems::new(&metrics.board, ProblemKind::Value),
        node_problems: Problems::new(&metrics.board, ProblemKind::Preflight),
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
async fn take_lock(
    lock: &'static OnceLock<Lock>,
    queue: &Queue,
    may_take_over: Receiver<()>,
) -> anyhow::Result<()> {
    const FAILURE: &str = "cannot make sure that no other agent runs on this node";
    if let Some(held) = Lock::try_acquire().context(FAILURE)? {
        lock.get_or_init(|| held);
        queue.send(Event::Locked).await;
        return Ok(());
    }
    info!("another agent is writing this node's table; standing by until it exits");
    let queue = queue.clone();
    Ok(spawn_vital("lock", move || {
        may_take_over.recv()?;
        let held = Lock::acquire().context(FAILURE)?;
        lock.get_or_init(|| held);
        info!("the other agent has exited; taking over");
        queue.send_blocking(Event::Locked);
        Ok(())
    })?)
}
