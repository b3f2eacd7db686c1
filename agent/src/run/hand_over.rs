//! What `--hand-over` does between SIGTERM and the exit.
//!
//! The agent keeps working until someone else does. It deletes its tables only when the kernel
//! shows that kube-proxy serves: a wrong guess would cut the node off, whereas a table that
//! stays gives way by itself.

mod evidence;
mod health;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use evidence::{Evidence, FamilyEvidence, Verdict};
use sluice_engine::problems::describe;
use tracing::debug;

use crate::config::Config;
use crate::kernel::lock::Lock;
use crate::kernel::{self, Socket};
use crate::kube_proxy::{Activity, presence, rules};
use crate::serve::Port;

const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    /// Another agent is standing by, and will adopt the tables.
    Agent,
    KubeProxy,
}

pub async fn await_successor(
    lock: &Lock,
    config: &Config,
    activity: &Activity,
    health_port: &Port,
) -> Result<Successor, kernel::Error> {
    let began = Instant::now();
    let mut socket = Socket::open()?;
    loop {
        // First, so that an agent that was told to stop with this one has gone.
        tokio::time::sleep(POLL).await;
        if lock.is_awaited()? {
            return Ok(Successor::Agent);
        }
        match gather(&mut socket, config, activity, began).await {
            Err(error) => debug!("cannot look for kube-proxy: {}", describe(&*error)),
            Ok(evidence) => match evidence.verdict() {
                Verdict::Serves => return Ok(Successor::KubeProxy),
                Verdict::NeedsHealthPort => health_port.set_free(true),
                Verdict::DoesNotServe => health_port.set_free(false),
            },
        }
    }
}

async fn gather(
    socket: &mut Socket,
    config: &Config,
    activity: &Activity,
    began: Instant,
) -> anyhow::Result<Evidence> {
    let usual = SocketAddr::from((Ipv4Addr::LOCALHOST, presence::HEALTH_PORT));
    let address = config.healthz_address.unwrap_or(usual);
    let synced = match presence::listens_on(&[address.port()])? {
        true => health::synced_families(address).await,
        false => Vec::new(),
    };
    let visible = presence::is_visible(config)?;
    let record = activity.record();
    let mut families = Vec::new();
    for family in kernel::families() {
        if socket.has_services(family)? {
            families.push(FamilyEvidence {
                has_rules: !rules::modes(socket, family)?.is_empty(),
                has_committed: record.has_committed(family),
                is_behind: record.is_behind(family),
                reports_sync: synced.contains(&family),
            });
        }
    }
    let has_just_committed = record.last_commit().is_some_and(|commit| commit > began);
    Ok(Evidence {
        is_running: visible || has_just_committed,
        families,
    })
}
