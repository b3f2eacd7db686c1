//! Takes one update through routing and the tables, and notes all that must follow the commit.

use std::time::Instant;

use super::{Applier, gate};
use crate::admin::{Draft, Origin};
use crate::report::{Sample, Stamp};
use crate::routing::{Change, PortChange, Update};
use crate::table::Diff;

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

    fn plan(&mut self, change: &PortChange, diff: &mut Diff) {
        let port = &change.port;
        if change.is_rerouted() {
            let conflicts = change.route.iter().flat_map(|route| &route.conflicts);
            self.conflicts.set(
                port,
                conflicts.map(|(frontend, winner)| {
                    format!(
                        "Service {} does not get {frontend}: Service {winner} has it",
                        port.service
                    )
                }),
            );
        }
        let mut tables = self.tables.iter_mut().flatten();
        if let Some(table) = tables.find(|table| table.family() == port.family) {
            table.apply(change, diff);
            self.overflows.set(port, table.overflow(port));
        }
    }

    fn follow_host(&mut self) {
        self.pending.addresses = true;
        let node = self.routing.node();
        self.report
            .health
            .set_leaving(node.is_some_and(|node| node.leaving));
        if self.gate.has_heard_of_node() {
            self.node_problems
                .set(&(), gate::node_problem(&self.config, node));
        }
    }
}
