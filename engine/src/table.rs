//! Decides what the kernel should hold: routes in, elements to write out.
//!
//! A change of endpoints rewrites set elements, and no rule. Only affinity has
//! chains and sets for each pool.

mod affinity;
mod backlog;
mod buckets;
mod damage;
mod diff;
mod found;
mod lease;
mod port;
mod rehearsal;
mod resync;
mod rules;
pub mod sets;
mod slots;
#[cfg(test)]
mod tests;
mod uneven;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element, Name};

pub use affinity::{MEMBERS, Pool, PoolId};
pub use backlog::{Backlog, Unwritten};
pub use damage::Damage;
use diff::Edit;
pub use diff::{Diff, Scope, Unit};
pub use found::Found;
pub use lease::renewal;
use port::Port;
pub use rehearsal::{in_parts, sample};
pub use resync::Leftovers;
pub use rules::{LOG_GROUP, note_as_retried};
use sets::SetId;

use crate::routing::{PortChange, PortId, Shape};

/// The table's name, in each family.
pub const NAME: Name = Name::fixed("sluice");

/// One family's table, as it will be once every [`Diff`] has been committed.
#[derive(Debug)]
pub struct Table {
    shape: Shape,
    /// Boxed, because up to half of a map's room is empty.
    ports: HashMap<PortId, Box<Port>>,
    /// How many ports each cluster IP has.
    cluster_ips: HashMap<IpAddr, u32>,
}

impl Table {
    /// Plans from scratch. Each endpoint keeps the slot that it has in `found`.
    pub fn adopt(shape: Shape, ports: impl Iterator<Item = PortChange>, found: &Found) -> Self {
        let mut table = Self {
            shape,
            ports: HashMap::new(),
            cluster_ips: HashMap::new(),
        };
        for change in ports.filter(|change| change.port.family == found.family()) {
            let Some(route) = change.route else { continue };
            let port = Port::adopt(route, &change.endpoints, change.shares.as_deref(), found);
            if let Some(ip) = port.cluster_ip() {
                *table.cluster_ips.entry(ip).or_default() += 1;
            }
            table.ports.insert(change.port, Box::new(port));
        }
        table
    }

    pub fn family(&self) -> Family {
        self.shape.family
    }

    pub fn apply(&mut self, change: &PortChange, diff: &mut Diff) {
        let id = &change.port;
        // New frontends must not get the many slots that a cap is about to take away, even in a diff.
        if let Some(port) = self
            .ports
            .get_mut(id)
            .filter(|port| port.sheds_slots(change))
        {
            port.update(change, diff);
            return self.reroute(change, diff);
        }
        self.reroute(change, diff);
        if let Some(port) = self.ports.get_mut(id) {
            port.update(change, diff);
        }
    }

    /// What the two routes have in common cancels out in the diff.
    fn reroute(&mut self, change: &PortChange, diff: &mut Diff) {
        if !change.is_rerouted() {
            return;
        }
        let id = &change.port;
        let [old, new] = change.differing_routes();
        let port = self.ports.remove(id).zip(old);
        let port = port.map(|(port, old)| Port::rerouted(Some(*port), old));
        if let Some(port) = &port {
            self.record(id, port, Edit::Delete, diff);
        }
        let Some((new, whole)) = new.zip(change.route.clone()) else {
            return;
        };
        let port = Port::rerouted(port, new);
        self.record(id, &port, Edit::Add, diff);
        let port = Port::rerouted(Some(port), whole);
        self.ports.insert(id.clone(), Box::new(port));
    }

    /// Rewrites the chains that differ under a new shape.
    pub fn reshape(&mut self, shape: &Shape) -> Option<Unit> {
        if self.shape == *shape {
            return None;
        }
        let old = rules::chains(&std::mem::replace(&mut self.shape, shape.clone()));
        let changed = rules::chains(shape).into_iter();
        let changed = changed.filter(|chain| !old.contains(chain));
        Unit::new(shape.family, Scope::Table, changed.flat_map(rules::refill))
    }

    /// A warning, if a port has more endpoints than slots.
    pub fn overflow(&self, id: &PortId) -> Option<String> {
        let (service, limit) = (&id.service, self.ports.get(id)?.exceeded_limit()?);
        Some(format!(
            "Service {service} has more endpoints than slots: only {limit} get traffic"
        ))
    }

    pub fn ports(&self) -> impl Iterator<Item = &PortId> {
        self.ports.keys()
    }

    /// Every pool that has affinity.
    pub fn pools(&self) -> impl Iterator<Item = Pool> {
        let pools = self.ports.iter().flat_map(|(id, port)| port.pools(id));
        pools.map(|(pool, _)| pool)
    }

    fn record(&mut self, id: &PortId, port: &Port, edit: Edit, diff: &mut Diff) {
        for (pool, timeout) in port.pools(id) {
            diff.pool(edit, pool, timeout);
        }
        port.elements(id, edit, diff);
        if let Some(ip) = port.cluster_ip() {
            self.count_port(ip, edit, diff);
        }
    }

    /// A cluster IP comes with its first port and goes with its last.
    fn count_port(&mut self, ip: IpAddr, edit: Edit, diff: &mut Diff) {
        match (self.cluster_ips.entry(ip), edit) {
            (Entry::Occupied(mut ports), Edit::Add) => *ports.get_mut() += 1,
            (Entry::Occupied(mut ports), Edit::Delete) if *ports.get() > 1 => *ports.get_mut() -= 1,
            (Entry::Occupied(last), Edit::Delete) => {
                last.remove();
                record_cluster_ip(ip, edit, diff);
            }
            (Entry::Vacant(first), _) => {
                first.insert(1);
                record_cluster_ip(ip, edit, diff);
            }
        }
    }
}

fn record_cluster_ip(ip: IpAddr, edit: Edit, diff: &mut Diff) {
    let element = Element::new(Concat::default().ip(ip));
    diff.element(edit, Scope::ClusterIp(ip), SetId::ClusterIps, element);
}
