//! What has happened to one pod. All times are by the plugin's clock.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use sluice_proto::admin::{Pool, Reason};

use crate::clock::{Offset, Window};
use crate::cluster::pod::{self, Identity, Pod};
use crate::cluster::slice::{Conditions, State};

#[derive(Debug, Default)]
pub struct Life {
    /// With every address that it has had: a pod that has ended may give them up.
    pub id: Identity,
    /// `None` if only the slices tell of it, or if it is gone.
    pub status: Option<Pod>,
    /// When it was first seen with an address.
    pub addressed: Option<Timestamp>,
    pub ready: Option<Timestamp>,
    pub deleted: Option<Timestamp>,
    pub gone: Option<Timestamp>,
    /// How the slices list each of its addresses now.
    pub listed: BTreeMap<IpAddr, Conditions>,
    pub listings: Vec<Listing>,
    pub exits: Vec<Exit>,
    /// Empty until the history assigns them.
    pub moves: Vec<Move>,
}

/// How the slices list a pod from then on.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    pub at: Timestamp,
    /// `None` once they do not.
    pub conditions: Option<Conditions>,
}

#[derive(Debug)]
pub struct Exit {
    pub status: pod::Exit,
    pub at: Window,
}

/// An address entered or left a pool in a node's kernel.
#[derive(Debug)]
pub struct Move {
    pub node: String,
    pub ip: IpAddr,
    pub pool: Pool,
    pub entered: bool,
    pub reason: Reason,
    pub at: Window,
    /// When the journal's entry arrived.
    pub heard: Timestamp,
}

/// A difference between two statuses of a pod.
#[derive(Debug)]
pub enum Transition {
    Deleted,
    Exited(pod::Exit),
    Ready,
    Unready,
}

impl Life {
    /// `offset` is that of the pod's node.
    pub(super) fn update(
        &mut self,
        at: Timestamp,
        pod: Pod,
        offset: Option<Offset>,
    ) -> Vec<Transition> {
        self.id.name.clone_from(&pod.id.name);
        self.id.node.clone_from(&pod.id.node);
        for &ip in &pod.id.addresses {
            self.add_address(at, ip);
        }
        if pod.ready {
            keep_earliest(&mut self.ready, at);
        }
        let before = self.status.take();
        let mut transitions = Vec::new();
        if pod.deleting {
            self.note_deletion(at);
            if before.as_ref().is_some_and(|before| !before.deleting) {
                transitions.push(Transition::Deleted);
            }
        }
        for exit in &pod.exits {
            // A restart's exit stays in the pod's status, and must count once.
            let is_known = before.iter().any(|before| before.exits.contains(exit))
                || self.exits.iter().any(|known| known.status == *exit);
            if is_known {
                continue;
            }
            self.add_exit(at, exit, offset);
            // A pod that a new label brings in has a past, which is no transition.
            if before.is_some() {
                transitions.push(Transition::Exited(exit.clone()));
            }
        }
        match (before.is_some_and(|before| before.ready), pod.ready) {
            (false, true) => transitions.push(Transition::Ready),
            (true, false) => transitions.push(Transition::Unready),
            _ => {}
        }
        self.status = Some(pod);
        transitions
    }

    pub(super) fn add_address(&mut self, at: Timestamp, ip: IpAddr) {
        keep_earliest(&mut self.addressed, at);
        if !self.id.addresses.contains(&ip) {
            self.id.addresses.push(ip);
        }
    }

    pub(super) fn note_deletion(&mut self, at: Timestamp) {
        keep_earliest(&mut self.deleted, at);
    }

    /// Adds a listing, if the best of its addresses is now listed differently.
    pub(super) fn note_listing(&mut self, at: Timestamp) {
        let conditions = self.listed.values().copied().min_by_key(|c| c.state());
        if self.listings.last().and_then(|last| last.conditions) != conditions {
            self.listings.push(Listing { at, conditions });
        }
    }

    /// Without the kubelet's stamp, it is only known to lie between the last event and `seen`.
    fn add_exit(&mut self, seen: Timestamp, exit: &pod::Exit, offset: Option<Offset>) {
        let since = self.deleted.or(self.addressed).unwrap_or(seen);
        let stamped = offset.and_then(|offset| exit.window(offset, seen));
        let mut at = stamped.unwrap_or(Window {
            earliest: since,
            latest: seen,
        });
        at.narrow(since);
        let status = exit.clone();
        self.exits.push(Exit { status, at });
    }

    pub fn state(&self, ip: IpAddr) -> State {
        State::of(self.listed.get(&ip).copied())
    }

    pub fn is_ready_at(&self, time: Timestamp) -> bool {
        let listing = self.listings.iter().rfind(|listing| listing.at <= time);
        listing.is_some_and(Listing::is_ready)
    }

    /// A node's Local pool takes only that node's pods.
    pub fn may_join(&self, node: &str, pool: Pool) -> bool {
        pool != Pool::Local || self.id.node.as_deref() == Some(node)
    }

    /// Without a move to go by, the slices stand in.
    pub fn is_routed_at(&self, node: &str, pool: Pool, time: Timestamp) -> bool {
        let mut moves = self.moves_in(node, pool);
        if let Some(last) = moves.rfind(|one| one.at.middle() <= time) {
            return last.entered;
        }
        match self.moves_in(node, pool).next() {
            Some(first) => !first.entered,
            None => self.may_join(node, pool) && self.is_ready_at(time),
        }
    }

    /// When it left a node's pool, unless it has entered it again.
    pub fn unrouted(&self, node: &str, pool: Pool) -> Option<Window> {
        let last = self.moves_in(node, pool).next_back()?;
        (!last.entered).then_some(last.at)
    }

    pub fn moves_in(&self, node: &str, pool: Pool) -> impl DoubleEndedIterator<Item = &Move> {
        let moves = self.moves.iter();
        moves.filter(move |one| one.node == node && one.pool == pool)
    }
}

impl Listing {
    /// When the slices last ceased to list a pod as ready.
    pub fn withdrawal(listings: &[Self]) -> Option<Timestamp> {
        let last_ready = listings.iter().rposition(Self::is_ready)?;
        Some(listings.get(last_ready + 1)?.at)
    }

    fn is_ready(&self) -> bool {
        self.conditions.is_some_and(|conditions| conditions.ready)
    }
}

/// Each watch has its own queue, so what was seen first can be told second.
fn keep_earliest(time: &mut Option<Timestamp>, at: Timestamp) {
    *time = Some(time.map_or(at, |known| known.min(at)));
}
