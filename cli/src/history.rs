//! Each pod's life, from a Service's pods and slices and the nodes' journals. It has no clock.
//!
//! Those arrive on separate connections, so in any order.

mod life;

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use jiff::Timestamp;
use sluice_proto::admin::{Entry, Port};

pub use self::life::{Exit, Life, Listing, Move, Transition};
use crate::clock::Offset;
use crate::cluster::pod::{Identity, Pod};
use crate::cluster::slice::{Conditions, Endpoint, Slice, State};
use crate::fleet::journal::News;

#[derive(Debug, Default)]
pub struct History {
    /// Slices and moves count only for these.
    ports: Vec<Port>,
    /// In the order of their first appearance.
    pub pods: Vec<Life>,
    pub slices: BTreeMap<String, Slice>,
    pub nodes: BTreeMap<String, Node>,
    /// They name only an address, and can arrive before the pod that has it.
    moves: Vec<Move>,
}

#[derive(Debug, Default)]
pub struct Node {
    /// `None` if it has never been followed.
    pub offset: Option<Offset>,
    /// Up to this time, some of its moves are unknown.
    pub gap: Option<Timestamp>,
    /// The last reason why moves may be late or missing.
    pub doubt: Option<String>,
}

/// A slice changed whether one of a pod's addresses may be used.
pub struct Relisting {
    pub pod: Identity,
    pub ip: IpAddr,
    pub before: State,
    /// `None` if it was removed.
    pub conditions: Option<Conditions>,
}

impl History {
    pub fn new(ports: Vec<Port>) -> Self {
        Self {
            ports,
            ..Self::default()
        }
    }

    /// For a pod that was there first: its earlier exits are left out.
    pub fn begin_with(&mut self, at: Timestamp, pod: Pod) {
        self.entry(&pod.id).status = Some(pod.clone());
        self.put_pod(at, pod);
    }

    pub fn put_pod(&mut self, at: Timestamp, pod: Pod) -> Vec<Transition> {
        let offset = pod.id.node.as_ref().and_then(|node| self.offset(node));
        self.entry(&pod.id).update(at, pod, offset)
    }

    pub fn delete_pod(&mut self, at: Timestamp, pod: Pod) -> Vec<Transition> {
        let id = pod.id.clone();
        self.entry(&id).note_deletion(at);
        let transitions = self.put_pod(at, pod);
        let life = self.entry(&id);
        life.gone.get_or_insert(at);
        life.status = None;
        transitions
    }

    /// A deleted slice is put without endpoints.
    pub fn put_slice(&mut self, at: Timestamp, mut slice: Slice) -> Vec<Relisting> {
        let mut ports = slice.ports.iter();
        if !ports.any(|(port, _)| self.ports.contains(port)) {
            slice.endpoints.clear();
        }
        let old = self.slices.remove(&slice.name).unwrap_or_default();
        let new = &slice.endpoints;
        let removed = old.endpoints.iter().filter(|e| !new.contains(e));
        let added = new.iter().filter(|e| !old.endpoints.contains(e));
        let touched = removed.chain(added).cloned().collect_vec();
        if !slice.endpoints.is_empty() {
            self.slices.insert(slice.name.clone(), slice);
        }
        let relistings = touched.iter().filter_map(|e| self.relist(at, e)).collect();
        for life in &mut self.pods {
            life.note_listing(at);
        }
        relistings
    }

    fn relist(&mut self, at: Timestamp, endpoint: &Endpoint) -> Option<Relisting> {
        let pod = endpoint.identity();
        let ip = endpoint.ip;
        let all = self.slices.values().flat_map(|slice| &slice.endpoints);
        let own = all.filter(|other| other.ip == ip && other.pod == endpoint.pod);
        let conditions = own.map(|own| own.conditions).min_by_key(|c| c.state());

        // The slices' watch can be ahead of the pods'.
        let life = self.entry(&pod);
        life.add_address(at, ip);
        if endpoint.conditions.terminating {
            life.note_deletion(at);
        }
        let before = State::of(match conditions {
            Some(conditions) => life.listed.insert(ip, conditions),
            None => life.listed.remove(&ip),
        });
        (before != State::of(conditions)).then_some(Relisting {
            pod,
            ip,
            before,
            conditions,
        })
    }

    pub fn hear(&mut self, now: Timestamp, name: &str, news: &News) {
        let node = self.nodes.entry(name.to_owned()).or_default();
        let mut note_gap = |why: &str| {
            node.gap = Some(now);
            node.doubt = Some(why.to_owned());
        };
        match news {
            News::Following(offset) => node.offset = Some(*offset),
            News::Lost(why) => node.doubt = Some(why.clone()),
            News::Gap(gap) => note_gap(&gap.to_string()),
            // A history says how the API's changes spread. A suspension can end at any time.
            News::Entry(entry, _) if entry.suspension.is_some() => {}
            News::Entry(entry, offset) => {
                if entry.applied.is_none() {
                    note_gap("its kernel rejected a change");
                } else if entry.omitted_moves > 0 {
                    note_gap("its journal left out some moves");
                }
                self.add_moves(now, name, entry, *offset);
            }
        }
    }

    fn add_moves(&mut self, heard: Timestamp, node: &str, entry: &Entry, offset: Offset) {
        let Some(applied) = entry.applied else {
            return;
        };
        let moves = entry.moves.iter();
        let moves = moves.filter(|one| self.ports.contains(&one.port));
        self.moves.extend(moves.map(|one| Move {
            node: node.to_owned(),
            ip: one.address.ip(),
            pool: one.pool,
            entered: one.entered,
            reason: one.reason,
            at: offset.translate(applied),
            heard,
        }));
    }

    pub fn offset(&self, node: &str) -> Option<Offset> {
        self.nodes.get(node)?.offset
    }

    pub fn pod(&self, uid: &str) -> Option<&Life> {
        self.pods.iter().find(|life| life.id.uid == uid)
    }

    /// The pod that had an address at a time. Addresses are used again.
    pub fn owner(&self, ip: IpAddr, at: Timestamp) -> Option<&Life> {
        let has_it = |life: &&Life| life.id.addresses.contains(&ip);
        let owners = self.pods.iter().filter(has_it);
        let by_then = owners.clone().filter(|life| life.addressed <= Some(at));
        let latest = by_then.max_by_key(|life| life.addressed);
        latest.or_else(|| owners.min_by_key(|life| life.addressed))
    }

    /// The last time that an address left a pool, on each node. That can be in any entry: a
    /// fallback ends when another pod turns ready.
    pub fn departures(&self, ip: IpAddr) -> impl Iterator<Item = &Move> {
        let departures = self.moves.iter().filter(|one| one.ip == ip && !one.entered);
        let by_node = departures.into_grouping_map_by(|one| &one.node);
        let last = by_node.max_by_key(|_, one| (one.heard, one.reason));
        last.into_values()
    }

    /// Gives each move to its pod, once all pods are known. `was_routed` says which were at first.
    pub fn assign_moves(&mut self, was_routed: impl Fn(&Life) -> bool) {
        for one in std::mem::take(&mut self.moves) {
            // A node that lags may drop an address that a newer pod has by now.
            let is_routed = |life: &Life| {
                let last = life.moves_in(&one.node, one.pool).next_back();
                last.map_or(was_routed(life), |last| last.entered)
            };
            let mut pods = self.pods.iter().filter(|_| !one.entered);
            let dropped = pods.find(|life| life.id.addresses.contains(&one.ip) && is_routed(life));
            if let Some(life) = dropped.or_else(|| self.owner(one.ip, one.at.latest)) {
                self.entry(&life.id.clone()).moves.push(one);
            }
        }
    }

    /// Bounds the memory of a history that goes on. Moves of the `wanted` addresses stay.
    pub fn forget(&mut self, before: Timestamp, wanted: &[IpAddr]) {
        let is_needed = |one: &Move| one.heard > before || wanted.contains(&one.ip);
        self.moves.retain(is_needed);
        self.pods.retain_mut(|life| {
            life.listings.retain(|listing| listing.at > before);
            life.exits.retain(|exit| exit.at.latest > before);
            life.status.is_some() || !life.listed.is_empty()
        });
    }

    fn entry(&mut self, id: &Identity) -> &mut Life {
        let known = self.pods.iter().position(|life| life.id.uid == id.uid);
        let index = known.unwrap_or(self.pods.len());
        if known.is_none() {
            self.pods.push(Life {
                id: id.clone(),
                ..Life::default()
            });
        }
        &mut self.pods[index]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;
    use crate::cluster::fixtures::{pods, port, slice};

    fn named(name: &str, endpoints: &str) -> Slice {
        let name = name.to_owned();
        Slice {
            name,
            ..slice(endpoints)
        }
    }

    #[test]
    fn a_pod_that_changes_slices_stays_listed() {
        let mut history = History::new(vec![port()]);
        assert_eq!(history.put_slice(at(0), named("a", "1")).len(), 1);
        assert!(history.put_slice(at(1), named("b", "1")).is_empty());
        assert!(history.put_slice(at(2), named("a", "")).is_empty());
        assert_eq!(history.put_slice(at(3), named("b", "")).len(), 1);
        assert_eq!(Listing::withdrawal(&history.pods[0].listings), Some(at(3)));
    }

    #[test]
    fn a_pod_is_forgotten_once_it_is_gone_and_unlisted() {
        let mut history = History::new(vec![port()]);
        history.put_slice(at(0), slice("1, 2"));
        for pod in pods("1, 2, 3") {
            history.begin_with(at(0), pod);
        }
        for pod in pods("1, 2") {
            history.delete_pod(at(1), pod);
        }
        history.put_slice(at(2), slice("2"));
        history.forget(at(3), &[]);
        let names = history.pods.iter().map(|life| &life.id.name).collect_vec();
        assert_eq!(names, ["web-2", "web-3"]);
        assert!(history.pods.iter().all(|life| life.listings.is_empty()));
    }
}
