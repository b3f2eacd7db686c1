//! Tells operators what is going on: metrics, health, problems and Events.
//!
//! Its servers run on a thread of their own, and hold no lock that a commit needs for long.

mod checks;
mod compatible;
mod events;
mod health;
pub mod http;
mod latency;
mod metrics;
mod port;
pub mod probe;
mod routes;

use std::sync::Arc;

use tokio::sync::mpsc;

pub use checks::CheckUpdate;
pub use compatible::{Extent, ip_family};
pub use health::Health;
pub use http::SERVER_NAME;
pub use metrics::{Feed, Metrics};

use crate::admin::{Admin, Journal};
use crate::cluster::Client;
use crate::config::Config;

/// What the agent's threads report through.
#[derive(Clone)]
pub struct Report {
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub journal: Arc<Journal>,
    pub checks: mpsc::UnboundedSender<CheckUpdate>,
}

impl Report {
    /// Also returns the other end of `checks`, for [`Self::serve`].
    pub fn new(config: &Config) -> (Self, mpsc::UnboundedReceiver<CheckUpdate>) {
        let (checks, updates) = mpsc::unbounded_channel();
        let report = Self {
            metrics: Arc::new(Metrics::new()),
            health: Arc::new(Health::new(config.sync_period * 2)),
            journal: Arc::default(),
            checks,
        };
        (report, updates)
    }

    /// Runs every server. It returns only if a port is taken and that is fatal.
    pub async fn serve(
        self,
        config: Arc<Config>,
        client: Client,
        configz: serde_json::Value,
        updates: mpsc::UnboundedReceiver<CheckUpdate>,
        admin: Admin,
    ) -> http::BindError {
        let events = events::Recorder::start(client, config.clone(), self.health.clone());
        let servers = http::Servers::new(self.metrics.clone(), events);
        tokio::spawn(checks::serve(servers.clone(), self.health.clone(), updates));
        if let Some(address) = config.admin_address {
            admin.start(servers.clone(), address);
        }
        routes::serve(servers, &config, self.metrics, self.health, configz).await
    }
}
