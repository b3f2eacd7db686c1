//! Finds what would break on this node, and says how to fix it.

mod api;
mod features;
mod finding;
mod firewall;
pub mod monitor;
mod neighbours;
mod routing;

use sluice_engine::problems::describe;
use sluice_engine::routing::Routing;

pub use self::finding::{Finding, Severity};
pub use self::firewall::{Firewalls, NODE_PORTS};
use crate::cluster::Client;
use crate::config::Config;
use crate::kernel::Socket;

pub async fn all(config: &Config) -> Vec<Finding> {
    let mut findings = features::check(config);
    // If nftables cannot be read, that is among the findings already.
    let neighbours = Socket::open().and_then(|mut socket| neighbours::check(&mut socket));
    findings.extend(neighbours.unwrap_or_default());
    let routing = ask_api(config, &mut findings).await;
    if let Err(error) = &routing {
        let problem = "cannot use the API server";
        findings.push(Finding::error(problem, describe(&**error)));
    }
    match firewall::check(config, routing.ok().flatten().as_ref()) {
        Ok(found) => findings.extend(found),
        Err(error) => findings.push(Finding::error("cannot read the firewall", describe(&error))),
    }
    findings
}

/// Returns how the cluster would be routed, if its objects can be listed.
async fn ask_api(config: &Config, findings: &mut Vec<Finding>) -> anyhow::Result<Option<Routing>> {
    let client = Client::new(config).await?;
    let of_api = api::check(config, &client, api::Depth::Everything).await?;
    let is_usable = of_api
        .iter()
        .all(|finding| finding.severity != Severity::Error);
    findings.extend(of_api);
    if !is_usable {
        return Ok(None);
    }
    let (of_routing, routing) = routing::check(config, &client).await?;
    findings.extend(of_routing);
    Ok(Some(routing))
}
