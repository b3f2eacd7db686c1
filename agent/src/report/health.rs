//! Whether the agent is doing its job. An API outage does not count against it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::Notify;

use super::port::Port;

#[derive(Debug)]
pub struct Health {
    /// How long a change may wait.
    patience: Duration,
    state: Mutex<State>,
    readiness: Notify,
    pub health_port: Port,
    pub metrics_port: Port,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    serving: bool,
    ready: bool,
    leaving: bool,
    node_ports_closed: bool,
    waiting_since: Option<Instant>,
    last_updated: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// No change has waited too long.
    pub live: bool,
    /// A table is translating packets: this run's, or an earlier one's.
    pub serving: bool,
    /// This process has programmed the node, or is standing by and has rehearsed its table.
    pub ready: bool,
    /// The node is not about to be deleted.
    pub eligible: bool,
    /// `nodePortAddresses` matches no address of the node.
    pub node_ports_closed: bool,
    pub last_updated: Option<Timestamp>,
}

impl Health {
    pub(super) fn new(patience: Duration) -> Self {
        Self {
            patience,
            state: Mutex::default(),
            readiness: Notify::new(),
            health_port: Port::default(),
            metrics_port: Port::default(),
        }
    }

    pub fn set_serving(&self) {
        self.state.lock().unwrap().serving = true;
    }

    pub fn set_standing_by(&self) {
        self.set_ready(&mut self.state.lock().unwrap());
    }

    fn set_ready(&self, state: &mut State) {
        if !std::mem::replace(&mut state.ready, true) {
            self.readiness.notify_waiters();
        }
    }

    /// Holds back requests that would compete with the first lists, but not for long.
    pub async fn start_is_over(&self) {
        const PATIENCE: Duration = Duration::from_secs(2);
        let ready = self.readiness.notified();
        if !self.status(Instant::now()).ready {
            // A start that is stuck needs its explanations all the more.
            let _ = tokio::time::timeout(PATIENCE, ready).await;
        }
    }

    pub fn set_leaving(&self, leaving: bool) {
        self.state.lock().unwrap().leaving = leaving;
    }

    pub fn set_node_ports_closed(&self, closed: bool) {
        self.state.lock().unwrap().node_ports_closed = closed;
    }

    /// There is work for the kernel. The wait counts from the oldest.
    pub fn set_waiting(&self, since: Instant) {
        self.state
            .lock()
            .unwrap()
            .waiting_since
            .get_or_insert(since);
    }

    pub fn set_updated(&self) {
        let mut state = self.state.lock().unwrap();
        self.set_ready(&mut state);
        (state.serving, state.waiting_since) = (true, None);
        state.last_updated = Some(Timestamp::now());
    }

    pub fn status(&self, now: Instant) -> Status {
        let state = *self.state.lock().unwrap();
        Status {
            live: state
                .waiting_since
                .is_none_or(|since| now - since < self.patience),
            serving: state.serving,
            ready: state.ready,
            eligible: !state.leaving,
            node_ports_closed: state.node_ports_closed,
            last_updated: state.last_updated,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_start_is_over_with_the_first_commit() {
        let health = Health::new(Duration::from_secs(60));
        let mut waiter = Box::pin(health.start_is_over());
        assert_eq!(waiter.as_mut().now_or_never(), None);
        health.set_updated();
        assert_eq!(waiter.now_or_never(), Some(()));
        assert_eq!(health.start_is_over().now_or_never(), Some(()));
    }

    #[test]
    fn the_oldest_waiting_change_decides_and_a_commit_clears_it() {
        let (health, start) = (Health::new(Duration::from_secs(60)), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(health.status(at(1000)).live, "an idle agent is live");
        health.set_waiting(at(0));
        health.set_waiting(at(30));
        assert!(health.status(at(59)).live);
        assert!(!health.status(at(60)).live);
        assert!(!health.status(at(60)).serving);
        health.set_updated();
        assert!(health.status(at(61)).live && health.status(at(61)).serving);
    }
}
