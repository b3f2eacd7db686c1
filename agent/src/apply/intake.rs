//! Takes one update through routing and the tables, and notes all that must follow the commit.

use std::time::Instant;

use sluice_engine::event::{Origin, Sample, Stamp};
use sluice_engine::routing::{Change, Mismatch, PortChange, Update};
use sluice_engine::table::{Diff, Found};
use sluice_proto::admin::Omission;

use super::{Applier, gate};
use crate::admin::Draft;

impl Applier {
    pub(super) fn update(&mut self, update: Update, event: Option<(Origin, Stamp)>) {
        let taken = Instant::now();
        self.report.metrics.compatible.taken(&update);
        self.gate.note(&update);
        let about_host = !matches!(update, Update::Services(_) | Update::Slices(_));
        let changed_slice = match &update {
            Update::Slices(Change::Put(name, slice)) if self.routing.slice(name) != Some(slice) => {
                Some(slice.family)
            }
            _ => None,
        };
        let changes = self.routing.apply(update);
        let mut diffs: [Diff; 2] = Default::default();
        for change in &changes {
            self.plan(change, &mut diffs[change.port.family as usize]);
        }
        if about_host {
            self.follow_host();
        }

        // What happens before the first write is no change: it is where things start.
        if self.is_writer && self.gate.is_open() {
            // Without a table, there is no telling which elements would have changed.
            let effective = match self.tables {
                Some(_) => diffs.iter().any(|diff| !diff.is_empty()),
                None => !changes.is_empty(),
            };
            let (origin, stamp) = event.unzip();
            if let Some(stamp) = stamp.filter(|_| !about_host) {
                let sample = Sample {
                    stamp,
                    taken,
                    effective,
                    slice: changed_slice,
                };
                self.pending.add_sample(sample, &changes, &diffs);
            }
            let received = stamp.map_or(taken, |stamp| stamp.received);
            for changes in changes.chunk_by(|a, b| a.port.service == b.port.service) {
                let cause = (origin.clone(), received, effective);
                self.pending
                    .add_draft(Draft::new(changes, &self.routing, cause));
            }
        }
        self.pending.add_changes(&changes, diffs);
        self.aftercare.learn(changes);
    }

    /// Called before the tables are rewritten, so that a late Node closes no NodePort that serves.
    pub(super) fn inherit(&mut self, found: &[Found]) {
        if self.routing.lacks_node_ips() {
            let frontends = found.iter().flat_map(Found::frontends);
            self.update(Update::Inherited(frontends.collect()), None);
        }
        self.report_node();
    }

    fn plan(&mut self, change: &PortChange, diff: &mut Diff) {
        let port = &change.port;
        if change.is_rerouted() {
            self.conflicts.set(port, denied_frontends(change));
        }
        let mut tables = self.tables.iter_mut().flatten();
        if let Some(table) = tables.find(|table| table.family() == port.family) {
            table.apply(change, diff);
            self.overflows.set(port, table.overflow(port));
        }
    }

    fn follow_host(&mut self) {
        self.pending.addresses = true;
        self.report.health.set_leaving(self.routing.is_leaving());
        self.report_node();
    }

    fn report_node(&mut self) {
        // Until this agent writes, NodePorts answer where the table says.
        let mismatches = match self.is_writer && self.gate.is_open() {
            true => self.routing.mismatches(),
            false => Vec::new(),
        };
        let closed = mismatches.iter().any(Mismatch::closes_node_ports);
        self.report.health.set_node_ports_closed(closed);
        let describe = |mismatch: &Mismatch| format!("{mismatch}: {}", mismatch.fix());
        let mut problems: Vec<_> = mismatches.iter().map(describe).collect();
        if self.gate.has_heard_of_node() {
            problems.extend(gate::node_problem(&self.config, self.routing.node()));
        }
        self.node_problems.set(&(), problems);
    }
}

/// A sentence for each frontend that a port asks for and does not get.
fn denied_frontends(change: &PortChange) -> Vec<String> {
    let Some(route) = &change.route else {
        return Vec::new();
    };
    let service = &change.port.service;
    let mut denied = Vec::new();
    for (frontend, winner) in &route.conflicts {
        denied.push(format!(
            "Service {service} does not get {frontend}: Service {winner} has it"
        ));
    }
    for (frontend, omission) in &route.omitted {
        // That is a problem of the node, and not of each Service.
        if *omission != Omission::NoNodePortAddress {
            denied.push(format!(
                "Service {service} does not get {frontend}: {omission}"
            ));
        }
    }
    denied
}
