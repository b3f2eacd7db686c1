//! The desired state, and what is wrong with it. A standby keeps this, and nothing else.

use std::sync::Arc;
use std::time::Instant;

use sluice_proto::admin::Shortfall;
use sluice_proto::netlink::Family;

use super::conflicts::Conflicts;
use super::gate::node_problem;
use super::output::RelayUpdate;
use super::relays::Relays;
use super::removals;
use crate::problems::{Board, ProblemKind, Problems};
use crate::routing::{
    Change, Frontend, Mismatch, ObjectName, PortChange, PortId, Routing, Settings, Step, Update,
};
use crate::table::Found;

/// Writing this many elements takes a few milliseconds, and no change waits for much more.
const STEP: usize = 512;

pub struct Desired {
    pub routing: Routing,
    /// How much of a large piece of work is done before waiting events are taken, in elements.
    pub step: usize,
    node_name: String,
    has_heard_of_node: bool,
    /// Until this agent writes, NodePorts answer where an earlier table says.
    is_written: bool,
    node_ports_closed: bool,
    has_closed_node_ports: bool,
    relays: Relays,
    conflicts: Conflicts,
    shortfalls: Problems<PortId>,
    node_problems: Problems<()>,
}

/// What one update did to the desired state.
pub struct Effect {
    pub changes: Vec<PortChange>,
    /// The Services with changes that follow in later steps.
    pub deferred: Vec<ObjectName>,
    /// The update was about the node or the cluster, and not about a Service or a slice.
    pub about_host: bool,
    /// The family of the slice, if the update changed one.
    pub slice: Option<Family>,
}

impl Desired {
    pub fn new(node_name: String, settings: Settings, board: &Arc<Board>) -> Self {
        Self {
            routing: Routing::new(settings),
            step: STEP,
            node_name,
            has_heard_of_node: false,
            is_written: false,
            node_ports_closed: false,
            has_closed_node_ports: false,
            relays: Relays::default(),
            conflicts: Conflicts::new(board),
            shortfalls: Problems::new(board, ProblemKind::Value),
            node_problems: Problems::new(board, ProblemKind::Preflight),
        }
    }

    pub fn apply(&mut self, update: Update) -> Effect {
        self.has_heard_of_node |= matches!(update, Update::Node(_));
        let about_host = !matches!(update, Update::Services(_) | Update::Slices(_));
        let slice = match &update {
            Update::Slices(Change::Put(name, slice)) if self.routing.slice(name) != Some(slice) => {
                Some(slice.family)
            }
            _ => None,
        };
        // Until this agent writes, no change can wait for another.
        let most_work = if self.is_written {
            self.step
        } else {
            usize::MAX
        };
        let Step {
            changes, deferred, ..
        } = self.routing.begin(update, most_work);
        self.relays.note(&changes);
        self.conflicts.note(&changes, &self.routing);
        self.report_shortfalls(&changes);
        if about_host {
            self.report_node();
        }
        Effect {
            changes,
            deferred,
            about_host,
            slice,
        }
    }

    /// The next step of the updates that were too large for one.
    pub fn go_on(&mut self) -> Vec<PortChange> {
        let changes = self.routing.go_on(self.step);
        self.report_shortfalls(&changes);
        self.relays.note(&changes);
        self.conflicts.note(&changes, &self.routing);
        changes
    }

    /// Called before the tables are rewritten, so that a late Node closes no NodePort that serves.
    pub fn inherit(&mut self, found: &[Found]) {
        let served = Vec::from_iter(found.iter().flat_map(Found::frontends));
        self.inherit_addresses(&served);
        let is_first = !std::mem::replace(&mut self.is_written, true);
        self.report_node();
        if is_first && self.node_ports_closed {
            let removed = removals::unwanted(served.into_iter(), &self.routing);
            self.has_closed_node_ports =
                removals::include_closed_node_port(&removed, &self.routing);
        }
    }

    pub fn inherit_addresses(&mut self, served: &[Frontend]) {
        let changes = self.routing.inherit(served.iter().copied());
        self.relays.note(&changes);
        self.conflicts.note(&changes, &self.routing);
        self.report_shortfalls(&changes);
    }

    pub fn advance(&mut self, now: Instant) -> Vec<PortChange> {
        let changes = self.routing.advance(now);
        self.report_shortfalls(&changes);
        changes
    }

    pub fn set_hashing(&mut self, is_supported: bool) -> Vec<PortChange> {
        let changes = self.routing.set_hashing(is_supported);
        self.report_shortfalls(&changes);
        changes
    }

    pub fn relay_updates(&mut self) -> Vec<RelayUpdate> {
        self.relays.updates(&self.routing)
    }

    pub fn node_ports_closed(&self) -> bool {
        self.node_ports_closed
    }

    pub fn has_closed_node_ports(&self) -> bool {
        self.has_closed_node_ports
    }

    fn report_shortfalls(&mut self, changes: &[PortChange]) {
        for PortChange { port, shares, .. } in changes {
            let all = shares.iter().flat_map(|shares| shares.shortfalls());
            // That is a problem of the node, and not of each Service.
            let own = all.filter(|shortfall| *shortfall != Shortfall::KernelLacksHash);
            let messages = own.map(|shortfall| format!("Service {} {shortfall}", port.service));
            self.shortfalls.set(port, messages);
        }
    }

    fn report_node(&mut self) {
        let mut problems = Vec::new();
        if self.is_written {
            let mismatches = self.routing.mismatches();
            self.node_ports_closed = mismatches.iter().any(Mismatch::closes_node_ports);
            self.has_closed_node_ports &= self.node_ports_closed;
            for mismatch in mismatches {
                problems.push(format!("{mismatch}: {}", mismatch.fix()));
            }
        }
        if self.has_heard_of_node {
            problems.extend(node_problem(&self.node_name, &self.routing));
        }
        self.node_problems.set(&(), problems);
    }
}
