//! The client's requests, and which pod got each.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::admin::Flow;
use sluice_proto::drill::{Connection, Operation, Traffic};

use crate::clock::{Offset, seconds};
use crate::drill::receipt::format::counts_as_failure;
use crate::history::{History, Life};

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

pub struct Request {
    pub operation: Operation,
    /// The UID of the pod that got it, if that is known.
    pub pod: Option<String>,
    /// The endpoints that its connection had tried before that one.
    pub tried_before: Vec<IpAddr>,
}

impl Requests {
    pub fn add(&mut self, mut operation: Operation, offset: Offset) {
        let translate = |time| offset.translate(time).middle();
        operation.started = translate(operation.started);
        operation.ended = translate(operation.ended);
        operation.connection.opened = translate(operation.connection.opened);
        operation.lost = operation.lost.map(translate);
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
        let mut all = self.all.iter();
        all.rfind(|operation| counts_as_failure(operation.traffic, operation.outcome))
    }

    /// Where conntrack sent a connection.
    pub fn pod_behind<'a>(&self, connection: &Connection, pods: &'a History) -> Option<&'a Life> {
        let &(at, ip) = self.attempts(connection).last()?;
        pods.owner(ip, at)
    }

    /// A connection has a conntrack entry for each endpoint that it has tried.
    fn attempts(&self, connection: &Connection) -> Vec<(Timestamp, IpAddr)> {
        let key = (connection.source_port, connection.destination);
        let entries = self.flows.get(&key).into_iter().flatten().copied();
        let is_nearby = |&(at, _): &_| seconds(connection.opened, at).abs() < NEARBY_SECONDS;
        entries.filter(is_nearby).sorted().collect()
    }

    pub fn pod_of<'a>(&self, operation: &Operation, pods: &'a History) -> Option<&'a Life> {
        let connection = &operation.connection;
        if operation.traffic == Traffic::Direct {
            return pods.owner(connection.destination.ip(), connection.opened);
        }
        if let Some(pod) = self.pod_behind(connection, pods) {
            return Some(pod);
        }
        let header = operation.pod_header.as_deref()?.trim();
        let address = header.parse::<SocketAddr>().map(|address| address.ip());
        let is_named = |pod: &&Life| pod.id.name == header || pod.id.uid == header;
        match address.or(header.parse()) {
            Ok(ip) => pods.owner(ip, connection.opened),
            Err(_) => pods.pods.iter().find(is_named),
        }
    }

    /// Each with its pod, in the order in which they were sent.
    pub fn finish(mut self, pods: &History) -> Vec<Request> {
        let mut all = std::mem::take(&mut self.all);
        all.sort_by_key(|operation| operation.id);
        let request = |operation: Operation| {
            let mut attempts = self.attempts(&operation.connection);
            attempts.pop();
            Request {
                pod: self.pod_of(&operation, pods).map(|pod| pod.id.uid.clone()),
                tried_before: attempts.into_iter().map(|(_, ip)| ip).collect(),
                operation,
            }
        };
        all.into_iter().map(request).collect()
    }
}
