//! What the agent can be asked to do.

use std::io::Write;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, bail, ensure};
use sluice_engine::problems::describe;
use sluice_engine::routing::Update;
use sluice_proto::netlink::Family;
use tokio::net::UnixListener;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::{info, warn};

use crate::admin::Admin;
use crate::apply::{self, Event, Queue};
use crate::cluster::{self, Client};
use crate::config::{Config, Invocation};
use crate::hand_over::{Successor, await_successor};
use crate::kernel::lock::Lock;
use crate::kernel::{self, Socket};
use crate::kube_proxy::Activity;
use crate::preflight::{self, Severity};
use crate::report::{CheckUpdate, Health, Report, probe};
use crate::{logging, process};

/// Held until the process ends.
static LOCK: OnceLock<Lock> = OnceLock::new();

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
    let (node, api, version) = (
        &config.node_name,
        client.server(),
        env!("CARGO_PKG_VERSION"),
    );
    info!(%node, %api, "Sluice {version} is starting");
    if !kernel::families().contains(&Family::Ip6) {
        info!("IPv6 is disabled on this node, so only IPv4 is served");
    }
    process::raise_descriptor_limit();

    let (report, checks) = Report::new(&config);
    let kube_proxy = Arc::<Activity>::default();
    let queue = apply::start(config.clone(), report.clone(), &LOCK, kube_proxy.clone()).await?;
    start_reporting(
        invocation,
        &config,
        client.clone(),
        (report.clone(), checks),
        &queue,
    )?;
    cluster::follow(client, config.clone(), queue.clone(), report.metrics);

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
            () = hand_over(&config, &kube_proxy, &report.health, &queue) => {}
            _ = interrupt.recv() => {}
            Err(error) = addresses => return Err(error).context(NO_ADDRESSES),
        }
    }
    info!("stopping; the rules stay, and give way to any other proxy within a minute");
    Ok(())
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
fn start_reporting(
    invocation: &Invocation,
    config: &Arc<Config>,
    client: Client,
    (report, checks): (Report, UnboundedReceiver<CheckUpdate>),
    queue: &Queue,
) -> anyhow::Result<()> {
    let listen = |path| probe::listen(path).with_context(|| format!("cannot listen on {path:?}"));
    let probes = config.probe_socket.as_deref().map(listen).transpose()?;
    let admin = Admin::new(config.node_name.clone(), report.clone(), queue.clone());
    let (config, configz) = (config.clone(), invocation.configz());
    let serve = async move || {
        if let Some(listener) = probes {
            let listener = UnixListener::from_std(listener)?;
            tokio::spawn(probe::answer(listener, report.health.clone()));
        }
        let failure = tokio::select! {
            Err(error) = preflight::monitor::run(&config, &client, &report) => return Err(error.into()),
            failure = report.clone().serve(config.clone(), client.clone(), configz, checks, admin) => failure,
        };
        Err(failure).context("bindAddressHardFail is set")
    };
    let work = move || runtime()?.block_on(serve());
    Ok(process::spawn_vital("report", work)?)
}

/// Returns when it is time to exit and leave the rules.
async fn hand_over(config: &Config, kube_proxy: &Activity, health: &Health, queue: &Queue) {
    let patience = config.hand_over;
    let Some(lock) = LOCK.get().filter(|_| !patience.is_zero()) else {
        return;
    };
    info!("waiting up to {patience:?} for another agent or proxy to take over");
    let successor = await_successor(lock, config, kube_proxy, health);
    match tokio::time::timeout(patience, successor).await {
        Ok(Ok(Successor::Agent)) => info!("another agent is standing by"),
        Ok(Ok(Successor::KubeProxy)) => {
            info!("kube-proxy serves this node");
            queue.send(Event::Retire).await;
            std::future::pending().await
        }
        Ok(Err(error)) => warn!("cannot look for a successor: {}", describe(&error)),
        Err(_) => warn!("nobody has taken over, so the rules stay and no longer change"),
    }
}

/// Prints what would break on this node, and changes nothing.
pub fn check(config: &Config) -> anyhow::Result<()> {
    let findings = runtime()?.block_on(preflight::all(config));
    let mut out = std::io::stdout().lock();
    for finding in &findings {
        let [problem, fix] = [&finding.problem, &finding.fix].map(|text| logging::escape(text));
        writeln!(out, "{}: {problem}\n  fix: {fix}", finding.severity)?;
    }
    let errors = findings.iter().filter(|f| f.severity == Severity::Error);
    ensure!(errors.count() == 0, "this node is not ready for Sluice");
    match findings.is_empty() {
        true => writeln!(out, "Nothing stands in Sluice's way on this node.")?,
        false => writeln!(out, "Sluice can run on this node; see the warnings above.")?,
    }
    Ok(())
}

/// Deletes Sluice's tables, and nobody else's.
pub fn cleanup() -> anyhow::Result<()> {
    let Some(_lock) = Lock::try_acquire()? else {
        bail!("an agent is running on this node and would put its tables back: stop it first");
    };
    Ok(Socket::open()?.delete_tables()?)
}

fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}
