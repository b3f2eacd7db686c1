//! The client's requests, and which pod got each.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use sluice_proto::admin::Flow;
use sluice_proto::drill::{Connection, Operation, Traffic};

use super::timeline::owner;
use crate::clock::{Offset, seconds};
use crate::drill::receipt::format::{Lane, counts_as_failure};

/// How far an entry's event may be from the opening of its connection. The client takes longer to come round to a port.
const NEARBY_SECONDS: f64 = 10.0;

/// All times are by the plugin's clock.
#[derive(Debug, Default)]
pub struct Requests {
    pub all: Vec<Operation>,
    /// Of those that count.
    pub failures: usize,
    /// Each request that began earlier is among them, but for the slow ones.
    pub answered_until: Option<Timestamp>,
    excused: Option<Timestamp>,
    /// By source port and destination: when conntrack made an entry, and for which endpoint.
    flows: HashMap<(u16, SocketAddr), Vec<(Timestamp, IpAddr)>>,
}

impl Requests {
    pub fn add(&mut self, mut operation: Operation, offset: Offset) {
        let Operation {
            started,
            ended,
            connection,
            lost,
            ..
        } = &mut operation;
        for time in [started, ended, &mut connection.opened]
            .into_iter()
            .chain(lost)
        {
            *time = offset.translate(*time).middle();
        }
        let early = operation.traffic != Traffic::Slow && Some(operation.started) <= self.excused;
        if early && operation.outcome.is_failure() {
            return;
        }
        self.failures += usize::from(counts_as_failure(operation.traffic, operation.outcome));
        self.all.push(operation);
    }

    pub fn add_flow(&mut self, at: Timestamp, flow: &Flow) {
        let entries = self.flows.entry((flow.source.port(), flow.destination));
        entries.or_default().push((at, flow.endpoint.ip()));
    }

    /// Drops the failures so far, and those still under way from that time. Returns their number.
    pub fn excuse(&mut self) -> usize {
        self.excused = self.last_failure().map(|failure| failure.ended);
        self.all.retain(|operation| !operation.outcome.is_failure());
        std::mem::take(&mut self.failures)
    }

    pub fn last_failure(&self) -> Option<&Operation> {
        self.all
            .iter()
            .rfind(|operation| counts_as_failure(operation.traffic, operation.outcome))
    }

    /// Where conntrack sent a connection.
    pub fn pod_behind<'a>(&self, connection: &Connection, lanes: &'a [Lane]) -> Option<&'a Lane> {
        let entries = self
            .flows
            .get(&(connection.source_port, connection.destination))?;
        let apart = |at: Timestamp| seconds(connection.opened, at).abs();
        let &(at, ip) = entries
            .iter()
            .min_by(|a, b| apart(a.0).total_cmp(&apart(b.0)))?;
        let place = owner(lanes, ip, at).filter(|_| apart(at) < NEARBY_SECONDS)?;
        Some(&lanes[place])
    }

    pub fn pod_of<'a>(&self, operation: &Operation, lanes: &'a [Lane]) -> Option<&'a Lane> {
        let at = |ip| Some(&lanes[owner(lanes, ip, operation.connection.opened)?]);
        let named = || {
            let value = operation.pod_header.as_deref()?.trim();
            let ip = value.parse().or(value.parse().map(|a: SocketAddr| a.ip()));
            let by_name = || {
                lanes
                    .iter()
                    .find(|l| l.pod.name == value || l.pod.uid == value)
            };
            ip.map_or_else(|_| by_name(), at)
        };
        match operation.traffic {
            Traffic::Direct => at(operation.connection.destination.ip()),
            _ => self.pod_behind(&operation.connection, lanes).or_else(named),
        }
    }
}
