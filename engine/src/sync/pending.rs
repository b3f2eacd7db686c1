//! What must follow the next commit. It outlives a failed one.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use sluice_proto::netlink::{Family, Protocol};

use super::batches::Written;
use super::desired::Effect;
use super::output::{Applied, CheckUpdate};
use super::set_aside::SetAside;
use super::unfinished::Unfinished;
use crate::event::{Origin, Sample, Stamp};
use crate::failover::Suspension;
use crate::flows::Suspects;
use crate::journal::{Entries, Entry};
use crate::pins::Sweep;
use crate::routing::{Mode, ObjectName, PortChange, Routing};
use crate::table::Found;

/// While commits fail, the oldest samples are kept: they are the ones that tell.
const MOST_SAMPLES: usize = 16_384;

#[derive(Debug, Default)]
pub struct Pending {
    is_dirty: bool,
    suspects: Suspects,
    /// The node's addresses may have changed.
    addresses: bool,
    health_checks: HashSet<(ObjectName, Family)>,
    /// Each with the Service that it is about.
    samples: Vec<(Sample, Option<ObjectName>)>,
    journal: Entries,
}

impl Pending {
    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    pub fn add_update(
        &mut self,
        effect: &Effect,
        source: Option<(Origin, Stamp)>,
        effective: bool,
        routing: &Routing,
        taken: Instant,
    ) {
        self.is_dirty = true;
        self.addresses |= effect.about_host;
        for change in &effect.changes {
            self.add_news(change, routing);
        }
        for service in &effect.deferred {
            self.add_health_checks(service);
        }
        let (origin, stamp) = source.unzip();
        if let Some(stamp) = stamp
            && !effect.about_host
            && self.samples.len() < MOST_SAMPLES
        {
            let sample = Sample {
                stamp,
                taken,
                effective,
                slice: effect.slice,
            };
            let changed = effect.changes.first().map(|change| &change.port.service);
            let service = effect.deferred.first().or(changed);
            self.samples.push((sample, service.cloned()));
        }
        let received = stamp.map_or(taken, |stamp| stamp.received);
        for changes in effect.changes.chunk_by(is_same_service) {
            let service = changes[0].port.service.clone();
            let entry = Entry::new(
                service,
                changes,
                routing,
                origin.clone(),
                received,
                effective,
            );
            self.journal.push(entry);
        }
    }

    /// For a later step of updates that were too large for one.
    pub fn add_step(
        &mut self,
        changes: &[PortChange],
        effective: bool,
        unfinished: &Unfinished,
        routing: &Routing,
    ) {
        self.is_dirty = true;
        for change in changes {
            self.add_news(change, routing);
        }
        for changes in changes.chunk_by(is_same_service) {
            let service = changes[0].port.service.clone();
            if let Some((origin, received)) = unfinished.event(&service) {
                let entry = Entry::new(service, changes, routing, origin, received, effective);
                self.journal.push(entry);
            }
        }
    }

    pub fn add_suspension(
        &mut self,
        suspension: Suspension,
        changes: &[PortChange],
        effective: bool,
        routing: &Routing,
    ) {
        self.is_dirty = true;
        for change in changes {
            self.add_change(change);
            // Its clients are about to repeat their SYNs, so this cannot be deferred.
            if change.loses_endpoint() {
                for &(frontend, _) in change.route.iter().flat_map(|route| &route.frontends) {
                    self.suspects.note_rerouted(frontend);
                }
            }
        }
        let service = suspension.port.service.clone();
        let at = suspension.until.unwrap_or(suspension.since);
        let mut entry = Entry::new(service, changes, routing, None, at, effective);
        entry.suspension = Some(Box::new(suspension));
        self.journal.push(entry);
    }

    /// For a change from which nothing follows.
    pub fn add_unjournalled(&mut self) {
        self.is_dirty = true;
    }

    /// While the table was wrong, any flow may have gone astray.
    pub fn add_everything(&mut self, routing: &Routing, found: &[Found]) {
        self.addresses = true;
        for frontend in found.iter().flat_map(Found::frontends) {
            self.suspects.note_gone(frontend);
        }
        for change in routing.everything() {
            self.add_change(&change);
        }
    }

    /// For a Service with writes that are held, or deferred.
    pub fn add_health_checks(&mut self, service: &ObjectName) {
        for family in Family::ALL {
            self.health_checks.insert((service.clone(), family));
        }
    }

    pub fn suspects(&mut self) -> &mut Suspects {
        &mut self.suspects
    }

    fn add_news(&mut self, change: &PortChange, routing: &Routing) {
        self.add_change(change);
        if routing.settings().mode == Mode::Iptables {
            self.add_unserved_flows(change);
        }
    }

    fn add_change(&mut self, change: &PortChange) {
        self.suspects.note(change);
        let mut routes = change.route.iter().chain(&change.previous);
        if routes.any(|route| route.health_check_port.is_some()) {
            let port = &change.port;
            self.health_checks
                .insert((port.service.clone(), port.family));
        }
    }

    /// In iptables mode, some flows pass a frontend without endpoints untranslated.
    /// Those of UDP would stay so for as long as their client sends.
    fn add_unserved_flows(&mut self, change: &PortChange) {
        let mut both = change.endpoints.iter().zip(&change.before);
        let gains_endpoint = both.any(|((_, now), before)| now.serving && !before.serving);
        if gains_endpoint && change.port.name.protocol == Protocol::Udp {
            for &(frontend, _) in change.route.iter().flat_map(|route| &route.frontends) {
                self.suspects.note_rerouted(frontend);
            }
        }
    }

    /// Derives all that follows a commit from what the kernel took, and what it did not.
    pub fn apply(
        mut self,
        written: Written,
        set_aside: &SetAside,
        unfinished: &mut Unfinished,
        routing: &Routing,
    ) -> Applied {
        self.addresses |= unfinished.is_about_host();
        for service in unfinished.exchange(&mut self.journal, &mut self.samples, routing) {
            self.add_health_checks(&service);
        }
        self.addresses &= !unfinished.is_about_host();

        let mut sweeps = BTreeMap::<ObjectName, Sweep>::new();
        for pool in written.shrunk_pools {
            let service = pool.service().clone();
            let sweep = sweeps.entry(service.clone()).or_insert(Sweep::new(service));
            sweep.pools.insert(pool);
        }

        let mut samples = Vec::new();
        for (sample, service) in self.samples {
            match &service {
                Some(service) if set_aside.has(service) => {}
                Some(service) if let Some(sweep) = sweeps.get_mut(service) => {
                    sweep.samples.push((sample, written.sent));
                }
                _ => samples.push(sample),
            }
        }
        for entry in &mut self.journal.newest {
            entry.set_aside = set_aside.has(&entry.service);
        }

        let mut checks = Vec::new();
        if self.addresses {
            checks.push(CheckUpdate::Addresses(routing.addresses().to_vec()));
        }
        for (service, family) in self.health_checks {
            let is_written = set_aside.is_written(&service, family, routing);
            let check = routing.health_check(&service, family, is_written);
            checks.push(CheckUpdate::Service(service, family, check));
        }
        Applied {
            sent: written.sent,
            samples,
            journal: self.journal,
            checks,
            sweeps: sweeps.into_values().collect(),
            suspects: self.suspects,
        }
    }
}

fn is_same_service(a: &PortChange, b: &PortChange) -> bool {
    a.port.service == b.port.service
}
