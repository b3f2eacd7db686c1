//! Lists and watches the API's objects, and turns them into updates for routing.

mod backoff;
mod client;
mod convert;
mod watch;

use std::sync::Arc;

use futures_util::future::join4;

pub use client::{Client, Error, read_whole};
pub use convert::Resource;

use crate::apply::Queue;
use crate::config::Config;
use crate::report::Metrics;
use crate::routing::{Node, Service, ServiceCidr, Slice};

/// Runs for ever: no answer of the API server ends it.
pub async fn follow(client: Client, config: Arc<Config>, queue: Queue, metrics: Arc<Metrics>) {
    let context = watch::Context {
        client,
        config,
        queue,
        metrics,
    };
    join4(
        watch::follow::<Slice>(context.clone()),
        watch::follow::<Service>(context.clone()),
        watch::follow::<ServiceCidr>(context.clone()),
        watch::follow::<Node>(context),
    )
    .await;
}
