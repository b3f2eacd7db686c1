//! The loop's latest state, for the threads that answer probes.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use sluice_engine::sync::State;
use tokio::sync::Notify;

#[derive(Debug)]
pub struct Health {
    sync_period: Duration,
    state: Mutex<State>,
    last_updated: Mutex<Option<Timestamp>>,
    readiness: Notify,
}

impl Health {
    pub(super) fn new(sync_period: Duration) -> Self {
        Self {
            sync_period,
            state: Mutex::default(),
            last_updated: Mutex::default(),
            readiness: Notify::new(),
        }
    }

    pub fn set_state(&self, state: State) {
        let old = std::mem::replace(&mut *self.state.lock().unwrap(), state);
        if state.ready && !old.ready {
            self.readiness.notify_waiters();
        }
    }

    pub fn state(&self) -> State {
        *self.state.lock().unwrap()
    }

    pub fn is_live(&self) -> bool {
        self.state().is_live(Instant::now(), self.sync_period)
    }

    pub fn set_updated(&self) {
        *self.last_updated.lock().unwrap() = Some(Timestamp::now());
    }

    /// When this process last brought the table up to date.
    pub fn last_updated(&self) -> Option<Timestamp> {
        *self.last_updated.lock().unwrap()
    }

    /// Holds back requests that would compete with the first lists, but not for long.
    pub async fn start_is_over(&self) {
        const PATIENCE: Duration = Duration::from_secs(2);
        let ready = self.readiness.notified();
        if !self.state().ready {
            // A start that is stuck needs its explanations all the more.
            let _ = tokio::time::timeout(PATIENCE, ready).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_start_is_over_once_the_agent_is_ready() {
        let health = Health::new(Duration::from_secs(30));
        let mut waiter = Box::pin(health.start_is_over());
        assert_eq!(waiter.as_mut().now_or_never(), None);
        health.set_state(State {
            ready: true,
            ..State::default()
        });
        assert_eq!(waiter.now_or_never(), Some(()));
        assert_eq!(health.start_is_over().now_or_never(), Some(()));
    }
}
