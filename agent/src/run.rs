//! Starts the agent's threads, wires them together, and stops. Nothing here decides a route.

mod apply;
mod failover;
mod hand_over;
mod start;
mod workers;

use std::os::unix::net;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sluice_engine::problems::describe;
use sluice_engine::routing::Update;
use sluice_proto::netlink::Family;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tracing::{info, warn};

use self::hand_over::{Successor, await_successor};
use self::start::{Agent, LOCK};
use crate::cluster::{self, Client};
use crate::config::{Config, Invocation};
use crate::observe::{Observer, logging};
use crate::process::{self, runtime};
use crate::queue::Message;
use crate::serve::relay::Relay;
use crate::serve::{self, Sources, probe};
use crate::{firewall, kernel, preflight};

/// How long connections to NodePorts on localhost may hold up a hand-over.
const DRAIN: Duration = Duration::from_secs(5);

/// Serves until a signal comes. The rules stay.
pub fn run(invocation: &Invocation) -> anyhow::Result<()> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(serve(invocation));
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn serve(invocation: &Invocation) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let config = Arc::new(invocation.config.clone());
    let client = tokio::select! {
        client = Client::new(&config) => client?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    let version = env!("CARGO_PKG_VERSION");
    info!(node = %config.node_name, api = %client.server(), "Sluice {version} is starting");
    if !kernel::families().contains(&Family::Ip6) {
        info!("IPv6 is disabled on this node, so only IPv4 is served");
    }
    process::raise_descriptor_limit();
    tokio::select! {
        // With nothing to wait for, nothing else is set up.
        biased;
        waited = firewall::wait_while_kube_proxy_is_needed(&config) => waited?,
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
        Err(error) = answer_as_starting(&config) => return Err(error),
        changed = file_changed(invocation) => {
            changed?;
            return Err(process::restart()).context("cannot restart");
        }
    }

    let (checks, check_updates) = mpsc::unbounded_channel();
    let (relay, orders) = Relay::new();
    let agent = start::start(config.clone(), checks, relay).await?;
    let (warner, warnings) = mpsc::channel(serve::EVENT_BACKLOG);
    let sources = Sources {
        observer: agent.observer.clone(),
        queue: agent.queue.clone(),
        checks: check_updates,
        relay: orders,
        warnings,
        configz: invocation.configz(),
        settings: invocation.settings(),
        counters: agent.counters.clone(),
    };
    start_servers(&agent, client.clone(), sources)?;
    let queue = &agent.queue;
    cluster::follow(
        client,
        config,
        queue.clone(),
        agent.observer.metrics.clone(),
        warner,
    );

    let report_addresses = async |all| queue.update(Update::Addresses(all), None).await;
    let mut addresses = pin!(kernel::addresses::follow(report_addresses));
    const NO_ADDRESSES: &str = "cannot follow the addresses of the node's interfaces";
    let terminated = tokio::select! {
        // A restart would forget a signal that came with the change.
        biased;
        _ = interrupt.recv() => false,
        _ = terminate.recv() => true,
        Err(error) = &mut addresses => return Err(error).context(NO_ADDRESSES),
        changed = file_changed(invocation) => {
            changed?;
            return Err(process::restart()).context("cannot restart");
        }
    };
    if terminated {
        tokio::select! {
            () = hand_over(&agent) => {}
            _ = interrupt.recv() => {}
            Err(error) = addresses => return Err(error).context(NO_ADDRESSES),
        }
    }
    info!("stopping; the rules stay, and give way to any other proxy within a minute");
    Ok(())
}

/// An agent that waits to start is alive, and not ready.
async fn answer_as_starting(config: &Config) -> anyhow::Result<()> {
    if let Some(listener) = listen_for_probes(config)? {
        let health = Observer::new(config.sync_period).health;
        probe::answer(UnixListener::from_std(listener)?, health).await;
    }
    Ok(())
}

fn listen_for_probes(config: &Config) -> anyhow::Result<Option<net::UnixListener>> {
    let listen = |path| probe::listen(path).with_context(|| format!("cannot listen on {path:?}"));
    config.probe_socket.as_deref().map(listen).transpose()
}

/// Returns when nothing is left to do before a restart.
async fn file_changed(invocation: &Invocation) -> anyhow::Result<()> {
    let Some(file) = &invocation.file else {
        return std::future::pending().await;
    };
    let changed = file.changed().await;
    changed.context("cannot follow the configuration file")?;
    info!("the configuration file has changed; restarting");
    // A signal still counts while the log is being written.
    Ok(tokio::task::spawn_blocking(logging::flush).await?)
}

/// Starts the thread that answers, which no commit ever holds up.
fn start_servers(agent: &Agent, client: Client, sources: Sources) -> anyhow::Result<()> {
    let config = agent.config.clone();
    let observer = agent.observer.clone();
    let ports = agent.ports.clone();
    let probes = listen_for_probes(&config)?;
    let serve = async move || {
        if let Some(listener) = probes {
            let listener = UnixListener::from_std(listener)?;
            tokio::spawn(probe::answer(listener, observer.health.clone()));
        }
        let failure = tokio::select! {
            Err(error) = preflight::monitor::run(&config, &client, &observer) => return Err(error.into()),
            failure = serve::all(&config, &client, &ports, sources) => failure,
        };
        Err(failure).context("bindAddressHardFail is set")
    };
    let work = move || runtime()?.block_on(serve());
    Ok(process::spawn_vital("report", work)?)
}

/// Returns when it is time to exit and leave the rules.
async fn hand_over(agent: &Agent) {
    let config = &agent.config;
    let patience = config.hand_over;
    let Some(lock) = LOCK.get().filter(|_| !patience.is_zero()) else {
        return;
    };
    info!("waiting up to {patience:?} for another agent or proxy to take over");
    let successor = await_successor(lock, config, &agent.kube_proxy, &agent.ports.health);
    match tokio::time::timeout(patience, successor).await {
        Ok(Ok(Successor::Agent)) => {
            info!("another agent is standing by");
            agent.relay.drain(DRAIN).await;
        }
        Ok(Ok(Successor::KubeProxy)) => {
            info!("kube-proxy serves this node");
            agent.queue.send(Message::Retire).await;
            std::future::pending().await
        }
        Ok(Err(error)) => warn!("cannot look for a successor: {}", describe(&error)),
        Err(_) => warn!("nobody has taken over, so the rules stay and no longer change"),
    }
}
