//! What the loop hands out, in the order in which it happens.

use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;

use super::audit::Audit;
use super::state::State;
use crate::event::Sample;
use crate::failover::{Notice, Probe, Suspension};
use crate::flows::Suspects;
use crate::journal::Entries;
use crate::pins::Sweep;
use crate::routing::{Addresses, HealthCheck, ObjectName, PortId, Relay};

#[derive(Debug)]
pub enum Output {
    /// Comes before any work that may take long, and at the end of each turn.
    State(State),
    Synced(Synced),
    Applied(Applied),
    Relays(Vec<RelayUpdate>),
    /// Those that follow from no commit, but from a sweep of pins or from a probe.
    Suspects(Suspects),
    Failover(FailoverOrder),
    /// The newest of those that last, whenever one begins or ends.
    Suspensions(Vec<Suspension>),
    /// To be run on another thread, and answered with its findings.
    Audit(Audit),
    Rehearsed(Rehearsal),
}

#[derive(Clone, Copy, Debug)]
pub enum FailoverOrder {
    /// Hear of logged packets from now on. It comes once, before the others.
    Listen,
    /// To be answered with its reply.
    Probe(Probe),
    /// Delete this flow's conntrack entry, if it is still [`Notice::is_stuck`].
    Forget(Notice),
}

/// Whether a standby may take over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rehearsal {
    Passed,
    /// The kernel would not take its table.
    Failed,
    /// It would close the NodePorts. That is still better than a table which no agent keeps.
    Declined,
}

/// One attempt to bring a family's table up to date.
#[derive(Clone, Copy, Debug)]
pub struct Synced {
    pub family: Family,
    pub extent: Extent,
    pub began: Instant,
    pub took: Duration,
    pub failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// A start or a repair.
    Full,
    /// One batch of events.
    Partial,
}

/// All that follows from the kernel's acknowledgement.
#[derive(Debug)]
pub struct Applied {
    /// When the first batch left.
    pub sent: Instant,
    /// The events that are in force now. Others are, once their sweep is done.
    pub samples: Vec<Sample>,
    pub journal: Entries,
    pub checks: Vec<CheckUpdate>,
    /// One for each Service that may have stale pins.
    pub sweeps: Vec<Sweep>,
    pub suspects: Suspects,
}

/// News for the servers behind each `healthCheckNodePort`.
#[derive(Debug)]
pub enum CheckUpdate {
    Service(ObjectName, Family, Option<HealthCheck>),
    Addresses(Vec<Addresses>),
}

/// News for the relay behind NodePorts on localhost.
#[derive(Debug)]
pub struct RelayUpdate {
    pub port: PortId,
    /// `None` closes the port.
    pub relay: Option<Relay>,
}
