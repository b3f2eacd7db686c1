//! Opens the sockets, and starts the loop and the threads around it.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use sluice_engine::sync::{CheckUpdate, Engine, Event, Rehearsal, Settings};
use tokio::sync::mpsc::UnboundedSender;
use tracing::info;

use super::apply::{self, Outputs};
use super::failover::Failover;
use super::workers::Workers;
use crate::config::Config;
use crate::firewall::Firewall;
use crate::kernel::lock::Lock;
use crate::kernel::{self, Monitor, Netfilter, Socket};
use crate::kube_proxy::{self, Activity};
use crate::observe::Observer;
use crate::process::spawn_vital;
use crate::queue::{Message, Queue};
use crate::serve::SharedPorts;
use crate::serve::relay::Relay;
use crate::traffic::Counters;

/// A running agent.
pub struct Agent {
    pub config: Arc<Config>,
    pub observer: Observer,
    pub queue: Queue,
    pub ports: SharedPorts,
    pub relay: Relay,
    pub kube_proxy: Arc<Activity>,
    pub counters: Counters,
}

/// Held until the process ends.
pub static LOCK: OnceLock<Lock> = OnceLock::new();

/// Fails if the kernel will not let the agent work.
pub async fn start(
    config: Arc<Config>,
    checks: UnboundedSender<Vec<CheckUpdate>>,
    relay: Relay,
) -> anyhow::Result<Agent> {
    let mut socket = Socket::open()?;
    socket.generation()?;
    let families = kernel::families();
    let mut serving = false;
    for &family in &families {
        serving |= socket.outline(family)?.is_serving();
    }
    let sweeper = Socket::open()?;
    let remover = Socket::open()?;
    let counter = Socket::open()?;
    let (monitor, listener) = Monitor::open(&[&socket, &sweeper, &remover, &counter])?;

    let (queue, receiver) = Queue::new();
    let observer = Observer::new(config.sync_period);
    let kube_proxy = Arc::<Activity>::default();
    let ports = SharedPorts::default();
    let firewall = Firewall::start(config.clone(), &observer)?;

    let alarms = queue.clone();
    let activity = kube_proxy.clone();
    let watcher = firewall.clone();
    spawn_vital("monitor", move || {
        let error = listener.run(
            |change| {
                activity.hear(change);
                watcher.hear(change);
            },
            |alarm| alarms.send_blocking(Event::Alarm(alarm)),
        );
        Err(error).context("cannot hear of changes to nftables")
    })?;
    let (rehearsed, rehearsals) = mpsc::channel();
    take_lock(&queue, rehearsals).await?;
    kube_proxy::remove_leftovers(
        remover,
        config.clone(),
        kube_proxy.clone(),
        observer.clone(),
        ports.metrics.clone(),
    )?;

    let settings = Settings {
        node_name: config.node_name.clone(),
        sync_period: config.sync_period,
        routing: config.routing(families),
    };
    let engine = Engine::new(settings, observer.board.clone(), serving, Instant::now());
    observer.health.set_state(engine.state());
    let kernel = Netfilter {
        socket,
        monitor: Some(monitor),
    };
    let outputs = Outputs {
        observer: observer.clone(),
        checks,
        relay: relay.clone(),
        workers: Workers::start(sweeper, &queue, &observer)?,
        failover: Failover::new(queue.clone(), observer.board.clone()),
        kube_proxy: kube_proxy.clone(),
        firewall,
        rehearsed,
    };
    let series = config.service_metrics.into();
    observer.metrics.traffic.allow_services(series);
    let counters = Counters::start(counter, serving, &queue, &observer)?;
    let tuned = config.clone();
    spawn_vital("apply", move || {
        // This thread has nothing else to do until the lists are in.
        crate::tuning::apply(&tuned);
        apply::run(engine, kernel, receiver, &outputs).map(|never| match never {})
    })?;
    Ok(Agent {
        config,
        observer,
        queue,
        ports,
        relay,
        kube_proxy,
        counters,
    })
}

/// A free lock is announced before any update, so that a lone agent never counts as standing by.
async fn take_lock(queue: &Queue, rehearsals: Receiver<Rehearsal>) -> anyhow::Result<()> {
    const FAILURE: &str = "cannot make sure that no other agent runs on this node";
    if let Some(held) = Lock::try_acquire().context(FAILURE)? {
        LOCK.get_or_init(|| held);
        queue.send(Message::Event(Event::Locked)).await;
        return Ok(());
    }
    info!("another agent is writing this node's table; standing by until it exits");
    let queue = queue.clone();
    Ok(spawn_vital("lock", move || {
        let held = await_lock(&rehearsals).context(FAILURE)?;
        LOCK.get_or_init(|| held);
        info!("the other agent has exited; taking over");
        queue.send_blocking(Event::Locked);
        Ok(())
    })?)
}

/// Only a standby whose rehearsal has passed lets the writer know that it may go.
fn await_lock(rehearsals: &Receiver<Rehearsal>) -> Result<Lock, kernel::Error> {
    const POLL: Duration = Duration::from_millis(250);
    /// Longer than the kubelet takes to restart the writer, and shorter than the table's lease.
    const RESTART: Duration = Duration::from_secs(30);
    let mut last = None;
    let mut last_held = Instant::now();
    loop {
        last = rehearsals.recv_timeout(POLL).ok().or(last);
        let patience = match last {
            Some(Rehearsal::Passed) => return Lock::acquire(),
            Some(Rehearsal::Failed) => Duration::MAX,
            Some(Rehearsal::Declined) => RESTART,
            // It has no lists to rehearse with, and the table may be what blocks them.
            None => Duration::ZERO,
        };
        if !Lock::seems_free() {
            last_held = Instant::now();
        } else if last_held.elapsed() >= patience
            && let Some(held) = Lock::try_acquire()?
        {
            return Ok(held);
        }
    }
}
