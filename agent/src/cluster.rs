//! Lists and watches the API's objects, and turns them into updates for routing.

mod client;
mod connections;
mod convert;
mod credentials;
mod dialled;
mod kubeconfig;
pub mod list;
mod transport;
mod watch;

use std::sync::Arc;

use sluice_engine::routing::{Node, ObjectName, Service, ServiceCidr, Slice};
use sluice_engine::watch::Warning;
use tokio::sync::mpsc;

pub use client::{Client, Error, read_whole};
pub use convert::{Resource, read};
pub use dialled::resolve;

use crate::config::Config;
use crate::observe::Metrics;
use crate::queue::Queue;

/// Starts tasks that no answer of the API server ends: one for each kind, so that an event polls no other.
pub fn follow(
    client: Client,
    config: Arc<Config>,
    queue: Queue,
    metrics: Arc<Metrics>,
    warnings: mpsc::Sender<(ObjectName, Warning)>,
) {
    metrics.include(&client.requests);
    tokio::spawn(dialled::follow(client.clone(), queue.clone()));
    let context = watch::Context {
        client,
        config,
        queue,
        metrics,
        warnings,
    };
    tokio::spawn(watch::follow::<Slice>(context.clone()));
    tokio::spawn(watch::follow::<Service>(context.clone()));
    tokio::spawn(watch::follow::<ServiceCidr>(context.clone()));
    tokio::spawn(watch::follow::<Node>(context));
}
