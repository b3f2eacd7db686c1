//! What operators can see: metrics, health, problems and the journal.
//!
//! Any thread may write here, and none holds a lock for long. This module imports no other.

mod compatible;
mod feeds;
mod health;
pub mod journal;
mod latency;
pub mod logging;
mod metrics;
mod registry;
mod requests;
mod suspensions;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use sluice_engine::problems::Board;

pub use compatible::ip_family;
pub use feeds::Feed;
pub use health::Health;
pub use journal::Journal;
pub use metrics::Metrics;
pub use requests::Requests;
pub use suspensions::Suspensions;

#[derive(Clone)]
pub struct Observer {
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub journal: Arc<Journal>,
    pub suspensions: Arc<Suspensions>,
    pub board: Arc<Board>,
}

impl Observer {
    pub fn new(sync_period: Duration) -> Self {
        let health = Arc::new(Health::new(sync_period));
        let board = Arc::<Board>::default();
        Self {
            metrics: Arc::new(Metrics::new(health.clone(), board.clone())),
            health,
            journal: Arc::default(),
            suspensions: Arc::default(),
            board,
        }
    }
}
