//! The node's own probes. Everyone who asks about an endpoint shares them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Protocol;

use super::Notice;
use crate::routing::{PortId, Routing, Target};

/// Each takes a descriptor.
const MOST_RUNNING: usize = 512;

/// Longer than any decision waits for its other probes.
const MEMORY: Duration = Duration::from_secs(5);

/// For TCP, a handshake that is never completed. For UDP, an empty datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub protocol: Protocol,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// For UDP, this means that no ICMP error came.
    Answered,
    Refused,
    Unreachable,
    Silent,
    /// The node could not send it.
    Failed,
}

impl Reply {
    pub(super) fn is_from_host(self) -> bool {
        matches!(self, Self::Answered | Self::Refused)
    }
}

impl Probe {
    pub fn tcp(target: Target) -> Self {
        let protocol = Protocol::Tcp;
        Self { protocol, target }
    }

    /// Of the discard port. A pod whose accept queue is full is silent on its own port, and refuses here.
    pub(super) fn of_host(target: Target) -> Self {
        Self::tcp(Target { port: 9, ..target })
    }

    /// The probe that would fail at `target` as the notice's client did.
    ///
    /// Many UDP Services never reply, so their silence is tested at a TCP port of the same address.
    pub(super) fn for_notice(
        notice: &Notice,
        port: &PortId,
        target: Target,
        routing: &Routing,
    ) -> Option<Self> {
        if notice.protocol == Protocol::Tcp || notice.is_refusal() {
            let protocol = notice.protocol;
            return Some(Self { protocol, target });
        }
        let ports = routing.tcp_ports_beside(port);
        let targets = ports
            .flat_map(|id| routing.endpoints(&id))
            .flat_map(|all| all.at(target.ip));
        targets
            .min_by_key(|tcp| tcp.port != target.port)
            .map(Self::tcp)
    }

    /// How long to wait for a reply. TCP's ends well before a client sends its third SYN.
    /// UDP's is the time for which a flow stays with a dead endpoint, since a control takes all of it.
    pub fn patience(self) -> Duration {
        match self.protocol {
            Protocol::Udp => Duration::from_millis(20),
            Protocol::Tcp | Protocol::Sctp => Duration::from_millis(500),
        }
    }
}

#[derive(Default)]
struct Record {
    is_running: bool,
    last: Option<(Instant, Reply)>,
}

#[derive(Default)]
pub struct Probes {
    records: HashMap<Probe, Record>,
    running: usize,
    started: Vec<Probe>,
    count: u64,
}

impl Probes {
    /// The last reply, if it came at `since` or later.
    pub fn reply(&self, probe: Probe, since: Instant) -> Option<Reply> {
        let (at, reply) = self.records.get(&probe)?.last?;
        (at >= since).then_some(reply)
    }

    /// The same, but without such a reply it starts a probe, as soon as there is room.
    pub fn ask(&mut self, probe: Probe, since: Instant) -> Option<Reply> {
        let reply = self.reply(probe, since);
        if reply.is_none() {
            self.start(probe);
        }
        reply
    }

    pub fn start(&mut self, probe: Probe) {
        let record = self.records.entry(probe).or_default();
        if !record.is_running && self.running < MOST_RUNNING {
            record.is_running = true;
            self.running += 1;
            self.count += 1;
            self.started.push(probe);
        }
    }

    pub fn take_started(&mut self) -> Vec<Probe> {
        std::mem::take(&mut self.started)
    }

    pub fn take_reply(&mut self, probe: Probe, reply: Reply, now: Instant) {
        let record = self.records.entry(probe).or_default();
        self.running -= usize::from(std::mem::take(&mut record.is_running));
        record.last = Some((now, reply));
        // Failover may have been switched off, and then no scan comes.
        if self.records.len() > 8 * MOST_RUNNING {
            self.forget_old(now);
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        let is_recent = |(at, _)| now < at + MEMORY;
        self.records
            .retain(|_, record| record.is_running || record.last.is_some_and(is_recent));
    }

    pub fn count(&self) -> u64 {
        self.count
    }
}
