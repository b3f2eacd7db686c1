//! What the agent can be asked to do.

use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::Operation;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use crate::admin::Admin;
use crate::apply::{self, Event, Queue};
use crate::cluster::{self, Client};
use crate::config::{Config, Invocation};
use crate::hand_over::{Heir, await_heir};
use crate::kernel::flows::Conntrack;
use crate::kernel::lock::Lock;
use crate::kernel::{self, Socket};
use crate::preflight::{self, Severity};
use crate::report::{Health, ProblemKind, Problems, Report, probe};
use crate::routing::Update;
use crate::table::{self, Scope, Unit};
use crate::{logging, process, tuning};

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
    let client = Client::new(&config).await?;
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
    let queue = apply::start(config.clone(), report.clone(), &LOCK)?;
    if let Some(path) = &config.probe_socket {
        let listener = probe::listen(path).with_context(|| format!("cannot listen on {path:?}"))?;
        let health = report.health.clone();
        tokio::spawn(async move { probe::answer(listener, &health).await });
    }
    let admin = Admin::new(config.node_name.clone(), report.clone(), queue.clone());
    let servers = report
        .clone()
        .serve(config.clone(), invocation.configz(), checks, admin);
    let (metrics, checked) = (report.metrics.clone(), config.clone());
    process::spawn_vital("report", move || {
        let mut findings = Problems::new(&metrics, ProblemKind::Preflight);
        let check = async {
            findings.set(
                &(),
                preflight::at_start(&checked)
                    .await
                    .iter()
                    .map(ToString::to_string),
            );
            std::future::pending().await
        };
        let failure =
            runtime()?.block_on(async { tokio::select!(e = servers => e, e = check => e) });
        Err(failure).context("bindAddressHardFail is set")
    })?;
    tokio::spawn(cluster::follow(
        client,
        config.clone(),
        queue.clone(),
        report.metrics,
    ));

    let report_addresses = async |all| {
        queue
            .send(Event::Update(Update::Addresses(all), None))
            .await
    };
    let file_changed = async {
        match &invocation.file {
            Some(file) => file.changed().await,
            None => std::future::pending().await,
        }
    };
    let terminated = async {
        terminate.recv().await;
        hand_over(&config, &report.health, &queue).await;
    };
    tokio::select! {
        Err(error) = kernel::addresses::follow(report_addresses) => {
            return Err(error).context("cannot follow the addresses of the node's interfaces");
        }
        () = file_changed => {
            info!("the configuration file has changed; restarting");
            return Err(process::restart()).context("cannot restart");
        }
        () = terminated => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; the rules stay in the kernel until `sluice --cleanup`");
    Ok(())
}

/// Returns when it is time to exit and leave the rules.
async fn hand_over(config: &Config, health: &Health, queue: &Queue) {
    const HEALTH_PORT: u16 = 10256;
    let patience = config.hand_over;
    let Some(lock) = LOCK.get().filter(|_| !patience.is_zero()) else {
        return;
    };
    info!("waiting up to {patience:?} for another agent or proxy to take over");
    let address = config
        .healthz_address
        .unwrap_or((Ipv4Addr::LOCALHOST, HEALTH_PORT).into());
    match tokio::time::timeout(patience, await_heir(lock, health, address)).await {
        Ok(Heir::Agent) => info!("another agent is standing by"),
        Ok(Heir::OtherProxy) => {
            info!("another proxy serves this node");
            queue.send(Event::Retire).await;
            std::future::pending().await
        }
        Err(_) => warn!("nobody has taken over, and the rules will shadow a later kube-proxy"),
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
    delete_tables(&mut Socket::open()?)
}

/// The caller holds the lock.
pub fn delete_tables(socket: &mut Socket) -> anyhow::Result<()> {
    /// Long enough for any packet that is inside the table to leave it.
    const DRAIN: Duration = Duration::from_millis(100);
    let (mut closings, mut units) = (Vec::new(), Vec::new());
    for family in Family::ALL {
        let found = socket.outline(family)?;
        closings.extend(found.close());
        let delete = found.exists().then_some(Operation::DeleteTable);
        units.extend(Unit::new(family, Scope::Table, delete));
    }
    if units.is_empty() {
        info!("Sluice has no tables on this node");
        return Ok(());
    }
    // A table's sets vanish before its rules do, which would refuse a few connections.
    if !closings.is_empty() {
        socket
            .commit(&closings)
            .context("cannot close the tables")?;
        std::thread::sleep(DRAIN);
    }
    socket.commit(&units).context("cannot delete the tables")?;
    for unit in units {
        info!("deleted the table {} {}", unit.family, table::NAME);
    }
    Ok(())
}

/// Sets the sysctls and the OOM score.
pub fn tune(config: &Config) {
    // Conntrack's sysctls exist only once it is loaded. If it cannot be, they say so.
    let _ = Conntrack::probe();
    tuning::apply(config);
}

fn runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}
