//! How the loop is doing. Health, status and most metrics are views of this one value.

use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;

use crate::failover;
use crate::routing::Sizes;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct State {
    /// A table is translating packets: this run's, or an earlier one's.
    pub serving: bool,
    /// This process has programmed the node, or is standing by and has rehearsed its table.
    pub ready: bool,
    /// It does not have the lock, so another agent writes.
    pub standing_by: bool,
    /// The Node is about to be deleted, or does not exist.
    pub leaving: bool,
    /// `nodePortAddresses` matches no address of the node.
    pub node_ports_closed: bool,
    /// That is so, and this process has removed NodePorts which an earlier one served.
    pub has_closed_node_ports: bool,
    /// Since when the oldest work for the kernel has been waiting.
    pub waiting_since: Option<Instant>,
    /// As of the last commit.
    pub sizes: Sizes,
    pub counts: Counts,
    pub failover: failover::Counts,
}

impl State {
    /// Whether no work has waited too long. An API outage does not count against the agent.
    pub fn is_live(&self, now: Instant, sync_period: Duration) -> bool {
        let waited = self.waiting_since.map(|since| now - since);
        waited.is_none_or(|waited| waited < 2 * sync_period)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub commits: u64,
    pub commit_errors: u64,
    pub elements_written: u64,
    pub audits: u64,
    pub repairs_after_tampering: u64,
    pub repairs_after_rejection: u64,
    pub repairs_after_audit: u64,
    /// Leftovers that would not go, by family.
    pub cleanup_failures: [u64; Family::ALL.len()],
}

impl Counts {
    /// The repairs that wrote something, by cause.
    pub fn repairs(&self) -> [(&'static str, u64); 3] {
        [
            ("tampering", self.repairs_after_tampering),
            ("rejection", self.repairs_after_rejection),
            ("audit", self.repairs_after_audit),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_may_wait_for_two_sync_periods() {
        let start = Instant::now();
        let is_live = |waiting_since, seconds| {
            let state = State {
                waiting_since,
                ..State::default()
            };
            state.is_live(
                start + Duration::from_secs(seconds),
                Duration::from_secs(30),
            )
        };
        assert!(is_live(None, 1000));
        assert!(is_live(Some(start), 59));
        assert!(!is_live(Some(start), 60));
    }
}
