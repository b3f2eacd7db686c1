//! Tells operators what is going on: metrics, health, problems and Events.
//!
//! Its servers run on a thread of their own, and hold no lock that a commit needs for long.

mod checks;
mod compatible;
mod events;
mod health;
mod http;
mod latency;
mod metrics;
pub mod probe;
mod problems;
mod routes;

use std::error::Error;
use std::sync::Arc;

use tokio::sync::mpsc;

pub use checks::CheckUpdate;
pub use compatible::Extent;
pub use health::Health;
pub use http::SERVER_NAME;
pub use latency::{Sample, Stamp};
pub use metrics::{Feed, Metrics};
pub use problems::{ProblemKind, Problems};
pub use routes::NEVER;

use crate::config::Config;

/// What the agent's threads report through.
#[derive(Clone)]
pub struct Report {
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub checks: mpsc::UnboundedSender<CheckUpdate>,
}

impl Report {
    /// Also returns the servers, to be run on a runtime. They end only on a fatal error.
    pub fn new(
        config: Arc<Config>,
        configz: serde_json::Value,
    ) -> (Self, impl Future<Output = http::BindError>) {
        let (checks, updates) = mpsc::unbounded_channel();
        let report = Self {
            metrics: Arc::new(Metrics::new()),
            health: Arc::new(Health::new(config.sync_period * 2)),
            checks,
        };
        let (metrics, health) = (report.metrics.clone(), report.health.clone());
        let servers = async move {
            let events = events::Recorder::start(config.clone());
            let servers = http::Servers::new(metrics.clone(), events);
            tokio::spawn(checks::serve(servers.clone(), health.clone(), updates));
            routes::serve(servers, &config, metrics, health, configz).await
        };
        (report, servers)
    }
}

/// An error and its causes, on one line.
pub fn describe(error: &dyn Error) -> String {
    let mut causes = std::iter::successors(Some(error), |&error| error.source());
    let mut line = causes.next().map(ToString::to_string).unwrap_or_default();
    for cause in causes.map(ToString::to_string) {
        // Some libraries already quote their source.
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}
