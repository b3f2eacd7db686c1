//! Leaves the node to a running kube-proxy, if only that can open the firewall.

use std::time::Duration;

use sluice_engine::firewall::opened_by_kube_proxy;
use sluice_engine::routing::Mode;
use tracing::{info, warn};

use crate::config::Config;
use crate::kernel::lock::Lock;
use crate::kernel::{self, Socket};
use crate::kube_proxy::presence;
use crate::preflight::{Finding, Firewalls, NODE_PORTS, Severity};

const POLL: Duration = Duration::from_secs(1);

/// Call it before the agent binds a port: kube-proxy is recognised by them.
pub async fn wait_while_kube_proxy_is_needed(config: &Config) -> anyhow::Result<()> {
    let mut reported = Vec::new();
    loop {
        let reasons = reasons_to_wait(config)?;
        if reasons.is_empty() {
            break;
        }
        for reason in reasons.iter().filter(|reason| !reported.contains(*reason)) {
            warn!("leaving this node to kube-proxy: {reason}");
        }
        reported = reasons;
        tokio::time::sleep(POLL).await;
    }
    if !reported.is_empty() {
        info!("the firewall is mended, or kube-proxy has stopped; taking the node");
    }
    Ok(())
}

fn reasons_to_wait(config: &Config) -> anyhow::Result<Vec<Finding>> {
    // Beside another agent, the node is Sluice's already.
    if config.mode == Mode::Nftables || !Lock::seems_free() || !presence::is_visible(config)? {
        return Ok(Vec::new());
    }
    let mut socket = Socket::open()?;
    let mut findings = Vec::new();
    for family in kernel::families() {
        let found = Firewalls::read(&mut socket, config, family)?;
        let mut ports = opened_by_kube_proxy(&found.legacy);
        ports.extend(opened_by_kube_proxy(&found.filter));
        // IPVS mode keeps the ports in an ipset. kube-proxy listens on each.
        if config.mode == Mode::Ipvs {
            let listening = presence::listening_ports()?.into_iter();
            ports.extend(listening.filter(|port| NODE_PORTS.contains(port)));
        }
        findings.extend(found.obstacles(&ports));
        findings.extend(found.before_the_start(&mut socket, &ports));
    }
    findings.retain(|finding| finding.severity == Severity::Error);
    Ok(findings)
}
