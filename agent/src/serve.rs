//! The agent's servers: health ports, metrics, the admin API, NodePorts on localhost, and Kubernetes Events.
//!
//! They run on threads of their own, so that no commit holds up an answer.

mod admin;
mod checks;
mod events;
mod http;
mod port;
pub mod probe;
pub mod relay;
mod routes;

use std::sync::Arc;

use anyhow::Context;
use sluice_engine::routing::ObjectName;
use sluice_engine::sync::CheckUpdate;
use sluice_engine::watch::Warning;
use tokio::sync::mpsc;

pub use events::BACKLOG as EVENT_BACKLOG;
pub use http::SERVER_NAME;
pub use port::{Port, SharedPorts};

use crate::cluster::Client;
use crate::config::Config;
use crate::observe::Observer;
use crate::queue::Queue;
use crate::traffic::Counters;

/// What the servers answer from.
pub struct Sources {
    pub observer: Observer,
    pub queue: Queue,
    pub checks: mpsc::UnboundedReceiver<Vec<CheckUpdate>>,
    pub relay: relay::Orders,
    /// About Services' annotations.
    pub warnings: mpsc::Receiver<(ObjectName, Warning)>,
    pub configz: serde_json::Value,
    pub settings: serde_json::Value,
    pub counters: Counters,
}

/// Runs every server. It returns only if a port is taken and that is fatal.
pub async fn all(
    config: &Arc<Config>,
    client: &Client,
    ports: &SharedPorts,
    sources: Sources,
) -> http::BindError {
    let observer = sources.observer;
    let health = &observer.health;
    let events = events::Recorder::start(client.clone(), config.clone(), health.clone());
    tokio::spawn(events.clone().record_warnings(sources.warnings));
    let servers = http::Servers::new(observer.board.clone(), events);
    tokio::spawn(checks::serve(
        servers.clone(),
        health.clone(),
        sources.checks,
    ));
    let listening = relay::Listening::default();
    let started = relay::start(servers.clone(), listening.clone(), sources.relay);
    if let Err(error) = started.context("cannot start the relay for NodePorts on localhost") {
        crate::process::fail(&error);
    }
    if let Some(address) = config.admin_address {
        let sources = admin::Sources {
            node: config.node_name.clone(),
            settings: sources.settings,
            observer: observer.clone(),
            queue: sources.queue,
            counters: sources.counters,
            listening,
        };
        admin::start(servers.clone(), address, sources);
    }
    routes::serve(servers, config, ports, observer, sources.configz).await
}
