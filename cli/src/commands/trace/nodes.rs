//! What the nodes' journals have said, on the plugin's clock.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::admin::{Entry, Reason};

use super::change::Version;
use crate::clock::{Offset, Window, seconds};

/// How long to keep what no change refers to: the pod's side may be seen later.
const MEMORY_SECONDS: f64 = 120.0;

#[derive(Debug, Default)]
pub struct Node {
    pub offset: Option<Offset>,
    /// Up to this time, some of its moves are unknown.
    pub gap: Option<Timestamp>,
}

/// One node's handling of one version of a slice.
#[derive(Debug)]
pub struct Receipt {
    pub received: Window,
    /// `None` if the kernel rejected it.
    pub applied: Option<Window>,
    pub moves: Vec<(IpAddr, Reason)>,
    /// The journal has left out some moves.
    pub abridged: bool,
}

/// The last time that a node stopped sending to an address.
#[derive(Clone, Copy, Debug)]
pub struct Departure {
    pub at: Window,
    pub reason: Reason,
}

/// When it was last added to, and something for each node.
type ByNode<T> = (Timestamp, HashMap<String, T>);

#[derive(Debug, Default)]
pub struct Nodes {
    pub all: BTreeMap<String, Node>,
    receipts: HashMap<Version, ByNode<Receipt>>,
    departures: HashMap<IpAddr, ByNode<Departure>>,
}

impl Nodes {
    pub fn record(&mut self, now: Timestamp, node: &str, entry: Entry, offset: Offset) {
        let applied = entry.applied.map(|applied| offset.translate(applied));
        let moves = entry
            .moves
            .iter()
            .map(|step| (step.address.ip(), step.reason));
        let receipt = Receipt {
            received: offset.translate(entry.received),
            moves: moves.sorted().dedup().collect(),
            abridged: entry.omitted_moves > 0,
            applied,
        };
        // The address can leave in any entry: a fallback ends when another pod turns ready.
        for &(ip, reason) in receipt
            .moves
            .iter()
            .filter(|(_, reason)| !reason.gets_traffic())
        {
            if let Some(at) = applied {
                note(
                    self.departures.entry(ip).or_default(),
                    now,
                    node,
                    Departure { at, reason },
                );
            }
        }
        if receipt.abridged || applied.is_none() {
            self.all.entry(node.to_owned()).or_default().gap = Some(now);
        }
        if let Some(slice) = entry.object.filter(|object| object.kind == "EndpointSlice") {
            let version = (slice.name, slice.resource_version);
            note(
                self.receipts.entry(version).or_default(),
                now,
                node,
                receipt,
            );
        }
    }

    pub fn receipt(&self, version: &Version, node: &str) -> Option<&Receipt> {
        self.receipts.get(version)?.1.get(node)
    }

    pub fn has_applied(&self, version: &Version, node: &str) -> bool {
        self.receipt(version, node)
            .is_some_and(|receipt| receipt.applied.is_some())
    }

    pub fn departure(&self, ip: IpAddr, node: &str) -> Option<Departure> {
        self.departures.get(&ip)?.1.get(node).copied()
    }

    /// Whether each node that has ever been followed has reported on this version.
    pub fn have_answered(&self, version: &Version) -> bool {
        let mut followed = self.all.iter().filter(|(_, node)| node.offset.is_some());
        followed.all(|(name, _)| self.receipt(version, name).is_some())
    }

    pub fn forget(&mut self, now: Timestamp, versions: &[&Version], addresses: &[&IpAddr]) {
        let recent = |at: Timestamp| seconds(at, now) < MEMORY_SECONDS;
        self.receipts
            .retain(|version, (at, _)| recent(*at) || versions.contains(&version));
        self.departures
            .retain(|ip, (at, _)| recent(*at) || addresses.contains(&ip));
    }
}

fn note<T>(record: &mut ByNode<T>, now: Timestamp, node: &str, value: T) {
    record.0 = now;
    record.1.insert(node.to_owned(), value);
}
