//! The connections that get another endpoint, one by one.

use std::collections::HashMap;

use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Concat, Element, Set};
use sluice_proto::packet::Kind;

use super::Notice;
use crate::routing::{Failover, PortId, Routing};
use crate::table::Pool;
use crate::table::sets::SetId;

/// After so many, a connection stays where it is: a slow endpoint must still be reached,
/// and a client that is shut out must still be refused.
const MOST_FOR_CONNECTION: u8 = 3;

/// Beyond this all are forgotten, which allows them a few more retries.
const MOST_CONNECTIONS: usize = 8192;

#[derive(Debug)]
pub struct Retry {
    /// Its conntrack entry is deleted, if it has one.
    pub notice: Notice,
    /// The keys to delete, each from all of its sets.
    pub keys: Vec<(Vec<Set>, Element)>,
}

#[derive(Default)]
pub struct Retries {
    /// By the sequence number of the SYN.
    counts: HashMap<u32, u8>,
    due: Vec<Retry>,
    refusals: Vec<(Family, Element)>,
    /// Each connection counts once.
    pub made: u64,
    pub observed: u64,
}

impl Retries {
    /// With `unpin`, the client also loses its affinity.
    pub fn add(&mut self, port: &PortId, notice: Notice, unpin: bool, routing: &Routing) {
        let Some(route) = routing.route(port) else {
            return;
        };
        let earlier = match (notice.protocol, notice.kind) {
            // The client has been told, and has given up.
            (Protocol::Tcp, Kind::Error(_)) if notice.is_refusal() => return,
            (Protocol::Tcp, _) => self.count(notice.sequence),
            _ => 0,
        };
        let is_new = earlier == 0 && notice.kind != Kind::Datagram;
        if route.failover == Failover::Observe {
            self.observed += u64::from(is_new);
            return;
        }
        self.made += u64::from(is_new);
        if earlier >= MOST_FOR_CONNECTION {
            return;
        }
        // A sampled datagram has not failed.
        let unpin = unpin && notice.kind != Kind::Datagram;
        let mut keys = Vec::new();
        if let Some(key) = retried_key(&notice) {
            keys.push((vec![SetId::Retried.set()], key));
        }
        for pool in route.pools().filter(|_| unpin && route.affinity.is_some()) {
            let client = Element::new(Concat::default().ip(notice.client.ip()));
            keys.push((Pool::new(port, pool).pins(), client));
        }
        self.due.push(Retry { notice, keys });
    }

    /// For a connection whose endpoint has no verdict yet. It gets only one such retry.
    pub fn add_early(&mut self, port: &PortId, notice: Notice, routing: &Routing) -> bool {
        let is_enabled = routing
            .route(port)
            .is_some_and(|route| route.failover == Failover::Enabled);
        let is_due =
            is_enabled && notice.kind == Kind::Reset && !self.counts.contains_key(&notice.sequence);
        if is_due {
            self.add(port, notice, false, routing);
        }
        is_due
    }

    /// For early retries that the verdict does not bear out. Their clients should not wait a second.
    pub fn take_back(&mut self, notices: &[Notice]) {
        for notice in notices {
            let family = Family::of(notice.endpoint.ip);
            self.refusals
                .extend(retried_key(notice).map(|key| (family, key)));
        }
    }

    pub fn take_refusals(&mut self) -> Vec<(Family, Element)> {
        std::mem::take(&mut self.refusals)
    }

    pub fn take(&mut self) -> Vec<Retry> {
        std::mem::take(&mut self.due)
    }

    /// Returns how often the connection has been counted before.
    fn count(&mut self, sequence: u32) -> u8 {
        if self.counts.len() >= MOST_CONNECTIONS {
            self.counts.clear();
        }
        let count = self.counts.entry(sequence).or_default();
        std::mem::replace(count, count.saturating_add(1))
    }
}

/// Without this key in `retried`, the rules keep the next reset or error from the client too.
fn retried_key(notice: &Notice) -> Option<Element> {
    let number = match (notice.protocol, notice.kind) {
        (Protocol::Tcp, Kind::Reset) => notice.sequence.wrapping_add(1),
        (Protocol::Tcp, Kind::Error(_)) => notice.sequence,
        _ => return None,
    };
    Some(Element::new(Concat::default().word(number)))
}
