//! What would change if Sluice took this node from kube-proxy now.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use itertools::Itertools;
use sluice_engine::problems::describe;
use sluice_engine::routing::{DetectLocal, Frontend, Routing};
use sluice_engine::table;
use sluice_proto::migrate::{Difference, DryRun};
use tracing::info;

use super::routing::Slices;
use super::{Finding, differences, neighbours};
use crate::config::{Config, Invocation};
use crate::kernel::{self, Socket};
use crate::kube_proxy::frontends;

const POLL: Duration = Duration::from_secs(1);

pub async fn run(invocation: &Invocation) -> DryRun {
    let config = &invocation.config;
    // Before the list, so that a Service which is made meanwhile does not count as missing.
    let served = served_by_kube_proxy().await;
    let outcome = super::examine(config, Slices::All, neighbours::calico).await;
    let mut report = DryRun {
        findings: outcome.findings,
        api_server: outcome.api_server,
        config: invocation.without_defaults(),
        settings: settings(config),
        ..DryRun::default()
    };
    if frontends::is_in_ipvs_mode() {
        report.findings.push(Finding::warning(
            "`kube-proxy --cleanup` removes all virtual servers of IPVS, also those in excludeCIDRs, and \
             ends the connections that they carry",
            "drain the node first, if its clients do not connect again by themselves",
        ));
    }
    let Some(routing) = outcome.routing else {
        return report;
    };
    if let Err(error) = rehearse(&routing) {
        let problem = "the kernel refuses the table of this cluster";
        let finding = Finding::error(problem, describe(&*error));
        report.findings.push(finding);
    }
    let compared = async { compare(served?, &routing, config.sync_period).await };
    match compared.await {
        Ok(outcome) => (report.compared, report.differences) = outcome,
        Err(error) => {
            let problem = "cannot read kube-proxy's rules";
            let finding = Finding::error(problem, describe(&*error));
            report.findings.push(finding);
        }
    }
    report
}

async fn served_by_kube_proxy() -> anyhow::Result<BTreeSet<Frontend>> {
    frontends::read(&mut Socket::open()?, &kernel::addresses::all().await?)
}

fn rehearse(routing: &Routing) -> anyhow::Result<()> {
    let mut socket = Socket::open()?;
    for shape in routing.shapes() {
        for operations in table::in_parts(shape, routing.everything()) {
            socket.rehearse(shape.family, operations)?;
        }
    }
    Ok(())
}

/// Returns the number of frontends compared, and the differences. kube-proxy gets `patience` to
/// follow a change that the list has shown already.
async fn compare(
    mut served: BTreeSet<Frontend>,
    routing: &Routing,
    patience: Duration,
) -> anyhow::Result<(usize, Vec<Difference>)> {
    let deadline = Instant::now() + patience;
    loop {
        let found = differences::between(&served, routing);
        if !found.iter().any(differences::may_pass) || Instant::now() >= deadline {
            return Ok((served.len(), found));
        }
        info!("waiting for kube-proxy, which may have yet to follow a change");
        tokio::time::sleep(POLL).await;
        let still_served = served_by_kube_proxy().await?;
        served.retain(|frontend| still_served.contains(frontend));
    }
}

fn settings(config: &Config) -> BTreeMap<String, String> {
    let pods = match &config.detect_local {
        DetectLocal::ClusterCidr(cidrs) => format!("ClusterCIDR [{}]", cidrs.iter().join(", ")),
        DetectLocal::NodeCidr => "NodeCIDR".to_owned(),
        DetectLocal::BridgeInterface(name) => format!("BridgeInterface {name}"),
        DetectLocal::InterfaceNamePrefix(prefix) => format!("InterfaceNamePrefix {prefix}"),
    };
    let settings = [
        ("mode", format!("{:?}", config.mode).to_lowercase()),
        ("detectLocalMode", pods),
        ("masqueradeAll", config.masquerade_all.to_string()),
        ("nodePortAddresses", config.node_port_addresses.to_string()),
    ];
    settings
        .map(|(name, value)| (name.to_owned(), value))
        .into()
}
