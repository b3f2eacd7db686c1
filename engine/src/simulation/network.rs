//! The endpoints as the node's packets find them, whatever the API says.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_proto::conntrack::Flow;
use sluice_proto::netlink::Protocol;
use sluice_proto::packet::{Kind, Unreachable};

use crate::failover::{Notice, Probe, Reply};
use crate::routing::Frontend;

const ROUND_TRIP: Duration = Duration::from_micros(300);

#[derive(Default)]
pub struct Network {
    /// How each dead address replies.
    dead: BTreeMap<IpAddr, Reply>,
    revived: BTreeMap<IpAddr, Instant>,
    ever_lost: BTreeSet<IpAddr>,
    /// Silent on their ports, though their hosts still refuse elsewhere.
    pub overloaded: BTreeSet<IpAddr>,
    /// A policy admits only the endpoints' own ports.
    pub guards_other_ports: bool,
    /// A policy drops all packets of these clients.
    pub shut_out: BTreeSet<IpAddr>,
    /// A policy drops the node's probes of these endpoints.
    pub unprobed: BTreeSet<IpAddr>,
    /// Added to each round trip.
    pub delay: Duration,
    /// What the rules have logged, and no agent has read.
    pub notices: Vec<Notice>,
}

impl Network {
    pub fn kill(&mut self, ip: IpAddr, reply: Reply) {
        self.dead.insert(ip, reply);
        if reply != Reply::Refused {
            self.ever_lost.insert(ip);
        }
    }

    pub fn revive_all(&mut self, now: Instant) {
        for ip in std::mem::take(&mut self.dead).into_keys() {
            self.revived.insert(ip, now);
        }
    }

    pub fn was_dead_after(&self, ip: IpAddr, time: Instant) -> bool {
        self.dead.contains_key(&ip) || self.revived.get(&ip).is_some_and(|&at| at >= time)
    }

    /// Whether its host has ever stopped answering.
    pub fn was_lost(&self, ip: IpAddr) -> bool {
        self.ever_lost.contains(&ip)
    }

    /// The reply, and how long it takes.
    pub fn probe(&self, probe: Probe) -> (Reply, Duration) {
        let is_of_host = probe.target.port == 9;
        let reply = match self.dead.get(&probe.target.ip) {
            _ if self.unprobed.contains(&probe.target.ip) => Reply::Silent,
            _ if is_of_host && self.guards_other_ports => Reply::Silent,
            _ if is_of_host && self.overloaded.contains(&probe.target.ip) => Reply::Refused,
            Some(&reply) => reply,
            None => Reply::Answered,
        };
        match (probe.protocol, reply) {
            (Protocol::Udp, Reply::Silent | Reply::Answered) => (Reply::Answered, probe.patience()),
            (_, Reply::Silent) => (reply, probe.patience()),
            _ => (reply, ROUND_TRIP + self.delay),
        }
    }

    /// What the rules would log of a new flow. `None` if it meets no trouble.
    pub fn failure(&self, flow: &Flow<'_>, sequence: u32) -> Option<Notice> {
        let reply = match self.shut_out.contains(&flow.source.ip()) {
            true => Reply::Silent,
            false => *self.dead.get(&flow.reply_source.ip())?,
        };
        let kind = match (flow.protocol, reply) {
            (_, Reply::Unreachable) => Kind::Error(Unreachable::Host),
            (Protocol::Udp, Reply::Refused) => Kind::Error(Unreachable::Port),
            (Protocol::Udp, _) => Kind::Datagram,
            (_, Reply::Refused) => Kind::Reset,
            _ => Kind::Syn,
        };
        Some(Notice {
            kind,
            protocol: flow.protocol,
            client: flow.source,
            endpoint: flow.reply_source.into(),
            frontend: (kind != Kind::Reset).then(|| Frontend::of(flow)),
            sequence,
        })
    }
}
