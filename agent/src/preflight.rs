//! Finds what would break on this node, and says how to fix it.

mod api;
mod differences;
pub mod dry_run;
mod features;
mod firewall;
pub mod monitor;
mod neighbours;
mod routing;

use sluice_engine::problems::describe;
use sluice_engine::routing::Routing;
pub use sluice_proto::migrate::{Finding, Severity};

pub use self::firewall::{Firewalls, NODE_PORTS};
use self::routing::Slices;
use crate::cluster::Client;
use crate::config::Config;
use crate::kernel::{self, Socket};

struct Outcome {
    findings: Vec<Finding>,
    api_server: Option<String>,
    /// How the cluster would be routed, if its objects can be listed.
    routing: Option<Routing>,
}

pub async fn all(config: &Config) -> Vec<Finding> {
    let outcome = examine(config, Slices::OfApiServer, neighbours::check).await;
    outcome.findings
}

async fn examine(
    config: &Config,
    slices: Slices,
    check_neighbours: fn(&mut Socket) -> Result<Vec<Finding>, kernel::Error>,
) -> Outcome {
    let mut outcome = Outcome {
        findings: features::check(config),
        api_server: None,
        routing: None,
    };
    // If nftables cannot be read, that is among the findings already.
    let neighbours = Socket::open().and_then(|mut socket| check_neighbours(&mut socket));
    outcome.findings.extend(neighbours.unwrap_or_default());
    if let Err(error) = ask_api(config, slices, &mut outcome).await {
        let finding = Finding::error("cannot use the API server", describe(&*error));
        outcome.findings.push(finding);
    }
    if outcome.routing.as_ref().is_some_and(Routing::wants_hashing) {
        outcome.findings.extend(features::check_hashing(config));
    }
    let of_firewall = firewall::check(config, outcome.routing.as_ref())
        .unwrap_or_else(|error| vec![Finding::error("cannot read the firewall", describe(&error))]);
    outcome.findings.extend(of_firewall);
    outcome
}

async fn ask_api(config: &Config, slices: Slices, outcome: &mut Outcome) -> anyhow::Result<()> {
    let client = Client::new(config).await?;
    outcome.api_server = Some(client.server().to_string());
    let of_api = api::check(config, &client, api::Depth::Everything).await?;
    let is_usable = of_api
        .iter()
        .all(|finding| finding.severity != Severity::Error);
    outcome.findings.extend(of_api);
    if is_usable {
        let (of_routing, routing) = routing::check(config, &client, slices).await?;
        outcome.findings.extend(of_routing);
        outcome.routing = Some(routing);
    }
    Ok(())
}
