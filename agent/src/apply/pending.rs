//! What has been planned and not yet committed. It outlives a failed commit.

use std::collections::{HashSet, VecDeque};

use sluice_engine::event::Sample;
use sluice_engine::routing::{ObjectName, PortChange, Routing, Suspects};
use sluice_engine::table::Diff;
use sluice_proto::netlink::Family;

use crate::admin::Draft;
use crate::report::CheckUpdate;

/// While commits fail, the oldest samples are kept: they are the ones that tell.
const MOST_SAMPLES: usize = 16_384;

#[derive(Debug, Default)]
pub struct Pending {
    pub diffs: [Diff; Family::ALL.len()],
    pub suspects: Suspects,
    /// The node's addresses may have changed.
    pub addresses: bool,
    samples: Vec<Waiting>,
    drafts: VecDeque<Draft>,
    dropped_drafts: u64,
    health_checks: HashSet<(ObjectName, Family)>,
    dirty: bool,
}

#[derive(Debug)]
struct Waiting {
    sample: Sample,
    service: Option<ObjectName>,
    /// The event is in force only once the pins of the endpoints that left are gone.
    needs_sweep: bool,
}

impl Pending {
    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    pub fn add_changes(&mut self, changes: &[PortChange], diffs: [Diff; Family::ALL.len()]) {
        self.dirty = true;
        for (all, diff) in self.diffs.iter_mut().zip(diffs) {
            all.merge(diff);
        }
        for change in changes {
            self.suspects.note(change);
            let mut routes = change.route.iter().chain(&change.previous);
            if routes.any(|route| route.health_check_port.is_some()) {
                self.health_checks
                    .insert((change.port.service.clone(), change.port.family));
            }
        }
    }

    pub fn add_sample(&mut self, sample: Sample, changes: &[PortChange], diffs: &[Diff]) {
        if self.samples.len() < MOST_SAMPLES {
            self.samples.push(Waiting {
                sample,
                service: changes.first().map(|change| change.port.service.clone()),
                needs_sweep: diffs
                    .iter()
                    .any(|diff| diff.shrunk_pools().next().is_some()),
            });
        }
    }

    pub fn add_draft(&mut self, draft: Draft) {
        if self.drafts.len() == Draft::MOST {
            self.drafts.pop_front();
            self.dropped_drafts += 1;
        }
        self.drafts.push_back(draft);
    }

    /// The newest drafts, and how many came before them.
    pub fn take_drafts(&mut self) -> (VecDeque<Draft>, u64) {
        (
            std::mem::take(&mut self.drafts),
            std::mem::take(&mut self.dropped_drafts),
        )
    }

    /// The samples that are complete, and those that wait for a sweep.
    ///
    /// A Service that is set aside has not been applied, and gives none.
    pub fn take_samples(
        &mut self,
        is_aside: impl Fn(&ObjectName) -> bool,
    ) -> (Vec<Sample>, Vec<Sample>) {
        let (mut complete, mut waiting) = (Vec::new(), Vec::new());
        for Waiting {
            sample,
            service,
            needs_sweep,
        } in self.samples.drain(..)
        {
            match (service.as_ref().is_some_and(&is_aside), needs_sweep) {
                (true, _) => {}
                (false, true) => waiting.push(sample),
                (false, false) => complete.push(sample),
            }
        }
        (complete, waiting)
    }

    pub fn check_updates(self, routing: &Routing) -> impl Iterator<Item = CheckUpdate> {
        let addresses = self.addresses.then(|| routing.addresses().to_vec());
        let services = self.health_checks.into_iter().map(|(service, family)| {
            let check = routing.health_check(&service, family);
            CheckUpdate::Service(service, family, check)
        });
        addresses
            .map(CheckUpdate::Addresses)
            .into_iter()
            .chain(services)
    }
}
