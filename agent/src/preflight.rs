//! Finds what would break on this node, and says how to fix it.

mod api;
mod features;
mod finding;
pub mod monitor;
mod neighbours;
mod routing;

use sluice_engine::problems::describe;

pub use self::finding::{Finding, Severity};
use crate::cluster::Client;
use crate::config::Config;
use crate::kernel::Socket;

pub async fn all(config: &Config) -> Vec<Finding> {
    let mut findings = features::check(config);
    // If nftables cannot be read, that is among the findings already.
    let neighbours = Socket::open().and_then(|mut socket| neighbours::check(&mut socket));
    findings.extend(neighbours.unwrap_or_default());
    if let Err(error) = ask_api(config, &mut findings).await {
        findings.push(Finding::error(
            "cannot use the API server",
            describe(&*error),
        ));
    }
    findings
}

async fn ask_api(config: &Config, findings: &mut Vec<Finding>) -> anyhow::Result<()> {
    let client = Client::new(config).await?;
    let of_api = api::check(config, &client, api::Depth::Everything).await?;
    let is_usable = of_api
        .iter()
        .all(|finding| finding.severity != Severity::Error);
    findings.extend(of_api);
    if is_usable {
        findings.extend(routing::check(config, &client).await?);
    }
    Ok(())
}
