//! When each version of a slice reached each node, on the plugin's clock.

use std::collections::HashMap;
use std::net::IpAddr;

use jiff::Timestamp;
use sluice_proto::admin::{Entry, Reason};

use super::change::Version;
use crate::clock::{Offset, Window};

/// One node's handling of one version of a slice.
#[derive(Debug)]
pub struct Delivery {
    pub received: Window,
    /// `None` if the kernel rejected it.
    pub applied: Option<Window>,
    pub moves: Vec<(IpAddr, Reason)>,
    /// The journal has left out some moves.
    pub abridged: bool,
}

/// By version: when a node last reported on it, and each node's report.
#[derive(Debug, Default)]
pub struct Deliveries(HashMap<Version, (Timestamp, HashMap<String, Delivery>)>);

impl Deliveries {
    pub fn record(&mut self, now: Timestamp, node: String, entry: Entry, offset: Offset) {
        let Some(slice) = entry.object.filter(|object| object.kind == "EndpointSlice") else {
            return;
        };
        let moves = entry.moves.iter().map(|one| (one.address.ip(), one.reason));
        let delivery = Delivery {
            received: offset.translate(entry.received),
            applied: entry.applied.map(|applied| offset.translate(applied)),
            moves: moves.collect(),
            abridged: entry.omitted_moves > 0,
        };
        let version = (slice.name, slice.resource_version);
        let (heard, by_node) = self.0.entry(version).or_default();
        *heard = now;
        by_node.insert(node, delivery);
    }

    pub fn get(&self, version: &Version, node: &str) -> Option<&Delivery> {
        self.0.get(version)?.1.get(node)
    }

    pub fn first_receipt(&self, version: &Version) -> Option<Timestamp> {
        let (_, by_node) = self.0.get(version)?;
        by_node.values().map(|it| it.received.middle()).min()
    }

    pub fn has_applied(&self, version: &Version, node: &str) -> bool {
        let delivery = self.get(version, node);
        delivery.is_some_and(|delivery| delivery.applied.is_some())
    }

    pub fn forget(&mut self, before: Timestamp, wanted: &[&Version]) {
        self.0
            .retain(|version, (heard, _)| *heard > before || wanted.contains(&version));
    }
}
