//! The endpoints that have been found dead, and their way back. Nothing of this is stored.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use itertools::Itertools;
use sluice_proto::admin::Evidence;
use sluice_proto::netlink::Protocol;
use tracing::{info, warn};

use super::probes::{Probe, Probes, Reply};
use super::{Counts, ModeCounts};
use crate::routing::{Membership, ObjectName, PortChange, PortId, Target};

const BETWEEN_TCP_PROBES: Duration = Duration::from_secs(1);
/// Linux sends one ICMP error a second to each address, for all ports. A probe that gets none seems answered.
const BETWEEN_UDP_PROBES: Duration = Duration::from_secs(3);
const MOST_PROBES_AT_ONCE: usize = 32;

const MOST_LISTED: usize = 100;

/// A suspension ends by itself too, in case the endpoint is back and no probe can show it.
/// If it is still dead, retries protect its clients until it is suspended again.
const LONGEST: Duration = Duration::from_secs(300);
/// The API notices a lost node before this is over.
const LONGEST_IF_PROBES_MAY_BE_DROPPED: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Suspension {
    pub port: PortId,
    pub target: Target,
    pub evidence: Evidence,
    pub since: Instant,
    /// `None` while it lasts.
    pub until: Option<Instant>,
    /// The Service only observes, so the endpoint keeps its traffic.
    pub observed: bool,
}

struct Record {
    suspension: Suspension,
    probe: Probe,
    next_probe: Instant,
    expiry: Instant,
}

#[derive(Default)]
pub struct Suspensions {
    records: BTreeMap<PortId, BTreeMap<Target, Record>>,
    news: Vec<Suspension>,
    counts: Counts,
}

impl Suspensions {
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn has(&self, port: &PortId, target: Target) -> bool {
        self.records
            .get(port)
            .is_some_and(|of_port| of_port.contains_key(&target))
    }

    pub fn count(&self, port: &PortId) -> usize {
        self.records.get(port).map_or(0, BTreeMap::len)
    }

    pub fn begin(&mut self, suspension: Suspension, probe: Probe, is_probed_fairly: bool) {
        let Suspension {
            port,
            target,
            evidence,
            since,
            ..
        } = suspension.clone();
        if self.has(&port, target) {
            return;
        }
        let verb = if suspension.observed {
            "would suspend"
        } else {
            "suspended"
        };
        warn!("{verb} {}: {evidence}", describe(&suspension));
        let counts = self.counts_of(&suspension);
        counts.suspended += 1;
        match evidence {
            Evidence::Refused => counts.refused += 1,
            Evidence::Unreachable => counts.unreachable += 1,
            Evidence::Silent | Evidence::Unknown => counts.silent += 1,
        }
        self.news.push(suspension.clone());
        let longest = if is_probed_fairly {
            LONGEST
        } else {
            LONGEST_IF_PROBES_MAY_BE_DROPPED
        };
        let record = Record {
            suspension,
            probe,
            next_probe: since + between(probe),
            expiry: since + longest,
        };
        self.records.entry(port).or_default().insert(target, record);
    }

    /// Ends those that the API has overtaken.
    pub fn note(&mut self, change: &PortChange, now: Instant) {
        let Some(records) = self.records.get(&change.port) else {
            return;
        };
        let [before, mode] = change.failover();
        if before != mode {
            for target in Vec::from_iter(records.keys().copied()) {
                self.end(&change.port, target, "the Service has changed", now);
            }
            return;
        }
        let is_overtaken = |&&(target, membership): &&_| match records.get(&target) {
            Some(Record { suspension, .. }) => !lasts(suspension, membership),
            None => false,
        };
        for (target, _) in Vec::from_iter(change.endpoints.iter().filter(is_overtaken).copied()) {
            self.end(&change.port, target, "its slice has changed", now);
        }
    }

    /// Ends those whose probe was answered or whose time is up, and returns when to look again.
    pub fn look_for_recoveries(&mut self, probes: &mut Probes, now: Instant) -> Option<Instant> {
        let mut ended = Vec::new();
        let mut due = Vec::new();
        for record in self.records.values_mut().flat_map(BTreeMap::values_mut) {
            let Suspension {
                port,
                target,
                since,
                ..
            } = &record.suspension;
            if probes.reply(record.probe, *since) == Some(Reply::Answered) {
                ended.push((port.clone(), *target, "it has answered a probe"));
            } else if record.expiry <= now {
                ended.push((port.clone(), *target, "its time is up"));
            } else if record.next_probe <= now {
                due.push(record);
            }
        }
        for record in due
            .into_iter()
            .k_smallest_by_key(MOST_PROBES_AT_ONCE, |it| it.next_probe)
        {
            let pause = between(record.probe);
            record.next_probe = now + pause;
            // Services that share the endpoint share its probe.
            probes.ask(record.probe, now - pause / 2);
        }
        for (port, target, why) in ended {
            self.end(&port, target, why, now);
        }
        let records = self.records.values().flat_map(BTreeMap::values);
        records.map(|it| it.next_probe.min(it.expiry)).min()
    }

    pub fn take_news(&mut self) -> Vec<Suspension> {
        std::mem::take(&mut self.news)
    }

    pub fn newest(&self, service: Option<&ObjectName>) -> Vec<Suspension> {
        let ports = self.records.iter();
        let ports = ports.filter(|(port, _)| service.is_none_or(|name| *name == port.service));
        let records = ports.flat_map(|(_, records)| records.values());
        let all = records.map(|record| &record.suspension);
        all.k_smallest_by_key(MOST_LISTED, |it| Reverse(it.since))
            .cloned()
            .collect()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    fn end(&mut self, port: &PortId, target: Target, why: &str, now: Instant) {
        let Some(records) = self.records.get_mut(port) else {
            return;
        };
        let Some(Record { mut suspension, .. }) = records.remove(&target) else {
            return;
        };
        if records.is_empty() {
            self.records.remove(port);
        }
        info!("the suspension of {} is over: {why}", describe(&suspension));
        self.counts_of(&suspension).suspended -= 1;
        suspension.until = Some(now);
        self.news.push(suspension);
    }

    fn counts_of(&mut self, suspension: &Suspension) -> &mut ModeCounts {
        match suspension.observed {
            true => &mut self.counts.observe,
            false => &mut self.counts.enabled,
        }
    }
}

fn between(probe: Probe) -> Duration {
    match probe.protocol {
        Protocol::Udp => BETWEEN_UDP_PROBES,
        Protocol::Tcp | Protocol::Sctp => BETWEEN_TCP_PROBES,
    }
}

/// Routing knows nothing of a suspension that is only observed.
fn lasts(suspension: &Suspension, membership: Membership) -> bool {
    match suspension.observed {
        true => membership.serving,
        false => membership.suspended,
    }
}

fn describe(Suspension { port, target, .. }: &Suspension) -> String {
    let address = SocketAddr::from(*target);
    format!(
        "{address}/{} of Service {}",
        port.name.protocol, port.service
    )
}
