//! A bounded number of open connections.

use std::collections::VecDeque;

use tokio::task::JoinHandle;

/// Past the limit the oldest is closed, so that idle clients cannot shut a probe out.
pub struct Connections {
    limit: fn() -> usize,
    open: VecDeque<JoinHandle<()>>,
}

impl Connections {
    pub fn new(limit: fn() -> usize) -> Self {
        Self {
            limit,
            open: VecDeque::new(),
        }
    }

    /// Returns when no more descriptors are open than the limit allows.
    pub async fn spawn(&mut self, connection: impl Future<Output = ()> + Send + 'static) {
        self.open.push_back(tokio::spawn(connection));
        if !self.is_over_limit() {
            return;
        }
        // In a burst, most have not been read yet and need only a turn to finish.
        tokio::task::yield_now().await;
        while self.is_over_limit()
            && let Some(oldest) = self.open.pop_front()
        {
            oldest.abort();
            drop(oldest.await);
        }
    }

    fn is_over_limit(&mut self) -> bool {
        self.open.retain(|connection| !connection.is_finished());
        self.open.len() > (self.limit)()
    }
}
