//! Decides who gets traffic: objects in, routes and endpoints out.
//!
//! This module knows nothing of sockets, clocks or nftables. The work for an
//! update is proportional to the object in it, not to the cluster.

mod balancing;
mod claims;
mod deferred;
mod endpoints;
#[cfg(any(test, feature = "fake"))]
pub mod fixtures;
mod health;
mod host;
mod mismatch;
mod node;
mod objects;
mod ports;
mod queries;
mod relay;
mod reserved;
mod route;
mod selection;
mod sizes;
#[cfg(test)]
mod tests;
mod work;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use balancing::Balancing;
pub use balancing::{BUCKETS, Balance, DEFAULT_WEIGHT, Draw, Hash, Member, PoolShares, Shares};
use claims::{Claimant, Claims};
pub use endpoints::Endpoints;
pub use health::HealthCheck;
pub use host::{
    Addresses, DetectLocal, Detector, Marking, Mode, NodePortAddresses, Resets, Settings, Shape,
};
pub use mismatch::Mismatch;
pub use objects::{
    Change, Endpoint, Failover, Hint, Location, Node, ObjectName, Policy, PortName, Service,
    ServiceCidr, ServicePort, Slice, State, Update,
};
use ports::{Ports, Seen, Sources};
pub use ports::{Snapshot, Step};
pub use relay::Relay;
use reserved::Reserved;
pub use route::{Exposure, Frontend, Membership, PortChange, PortId, Route, Target};
pub use sizes::Sizes;

#[derive(Debug)]
pub struct Routing {
    settings: Settings,
    /// Boxed, because up to half of a map's room is empty.
    services: HashMap<ObjectName, Box<Service>>,
    slices: HashMap<ObjectName, Slice>,
    service_cidrs: BTreeMap<ObjectName, ServiceCidr>,
    /// As the API has it now.
    listed_node: Option<Node>,
    /// The last that was known. It outlives the Node, and fills in what a new one lacks so far.
    node: Node,
    interfaces: Vec<IpAddr>,
    /// What the kernel is known to be able to do.
    resets: Option<Resets>,
    can_hash: bool,

    shapes: Vec<Shape>,
    addresses: Vec<Addresses>,
    reserved: Reserved,
    claims: Claims,
    ports: Ports,
    balancing: Balancing,
}

impl Routing {
    pub fn new(settings: Settings) -> Self {
        let mut routing = Self {
            reserved: Reserved::new(settings.listeners.clone()),
            settings,
            services: HashMap::new(),
            slices: HashMap::new(),
            service_cidrs: BTreeMap::new(),
            node: Node::default(),
            listed_node: None,
            interfaces: Vec::new(),
            resets: None,
            can_hash: false,
            shapes: Vec::new(),
            addresses: Vec::new(),
            claims: Claims::default(),
            ports: Ports::default(),
            balancing: Balancing::default(),
        };
        routing.follow_host();
        routing
    }

    /// Takes an update in, and returns what it changes.
    pub fn apply(&mut self, update: Update) -> Vec<PortChange> {
        self.begin(update, usize::MAX).changes
    }

    /// The same, but the ports that exceed this work, in elements, wait for [`Self::go_on`].
    pub fn begin(&mut self, update: Update, most_work: usize) -> Step {
        match update {
            Update::Services(change) => {
                for (name, service) in change.edits(self.services.keys()) {
                    self.set_service(name, service);
                }
            }
            Update::Slices(change) => {
                for (name, slice) in change.edits(self.slices.keys()) {
                    self.set_slice(name, slice);
                }
            }
            Update::ServiceCidrs(change) => {
                for (name, cidr) in change.edits(self.service_cidrs.keys()) {
                    self.service_cidrs.remove(&name);
                    self.service_cidrs.extend(cidr.map(|cidr| (name, cidr)));
                }
                self.follow_host();
            }
            Update::Node(change) => self.set_node(change),
            Update::Addresses(interfaces) => {
                let affected = self.reserved.set_interfaces(&interfaces);
                self.reconsider(&affected);
                self.interfaces = interfaces;
                self.follow_host();
            }
            Update::ApiServer(addresses) => {
                let affected = self.reserved.set_dialled(&addresses);
                self.reconsider(&affected);
            }
        }
        self.step(Ports::publish, most_work)
    }

    pub fn go_on(&mut self, most_work: usize) -> Vec<PortChange> {
        self.step(Ports::publish_deferred, most_work).changes
    }

    /// Whether one Service, or any, has ports that wait for [`Self::go_on`].
    pub fn is_behind(&self, service: Option<&ObjectName>) -> bool {
        let deferred = self.ports.deferred();
        service.map_or(!deferred.is_empty(), |service| deferred.has(service))
    }

    pub fn services_behind(&self) -> impl Iterator<Item = &ObjectName> {
        self.ports.deferred().services()
    }

    /// Takes the Node's IPs from where an earlier run served NodePorts, until the Node tells.
    pub fn inherit(&mut self, frontends: impl Iterator<Item = Frontend>) -> Vec<PortChange> {
        let lacks_ips = self.settings.node_port_addresses.primary && self.node.ips.is_empty();
        if lacks_ips && !self.is_behind(None) {
            self.inherit_node_ips(&Vec::from_iter(frontends));
        }
        self.publish()
    }

    /// Takes an endpoint out of a port's pools, or puts it back.
    pub fn set_suspended(
        &mut self,
        id: &PortId,
        target: Target,
        suspended: bool,
    ) -> Vec<PortChange> {
        self.ports.set_suspended(id, target, suspended);
        self.publish()
    }

    /// From now on, the shapes have failover's rules whenever a Service uses it.
    pub fn allow_failover(&mut self, resets: Resets) {
        self.resets = Some(resets);
        self.follow_features();
    }

    /// Says whether the kernel takes the rules that hash. If so, the shapes have them from now on.
    pub fn set_hashing(&mut self, is_supported: bool) -> Vec<PortChange> {
        self.can_hash = is_supported;
        self.balancing.set_kernel_lacks_hash(!is_supported);
        self.publish()
    }

    pub fn shares(&self, id: &PortId) -> Option<Arc<Shares>> {
        self.balancing.shares(id)
    }

    pub fn wants_hashing(&self) -> bool {
        self.balancing.wants_hashing()
    }

    /// Moves slow start on. Endpoints that became ready before the first call count as warm.
    pub fn advance(&mut self, now: Instant) -> Vec<PortChange> {
        self.balancing.advance(now);
        self.publish()
    }

    /// When [`Self::advance`] will next change a share.
    pub fn next_step(&self) -> Option<Instant> {
        self.balancing.next_step()
    }

    fn follow_features(&mut self) {
        let is_used = self.ports.sizes().ports_with_failover > 0;
        for shape in &mut self.shapes {
            shape.failover = self.resets.filter(|_| is_used);
            shape.hashing = self.can_hash;
        }
    }

    fn publish(&mut self) -> Vec<PortChange> {
        self.step(Ports::publish, usize::MAX).changes
    }

    fn step(&mut self, publish: fn(&mut Ports, &Sources<'_>, usize) -> Step, work: usize) -> Step {
        let sources = Sources {
            slices: &self.slices,
            zone: self.node.zone.as_ref(),
            route: &|id| {
                let service = self.services.get(&id.service)?;
                let claimant = Claimant::find(id, service, &self.addresses)?;
                Some(self.claims.route(&claimant, &self.reserved))
            },
        };
        let mut step = publish(&mut self.ports, &sources, work);
        if !self.is_behind(None) {
            self.claims.forget_released();
        }
        // A port outlives its Service until its step comes.
        let created = |id: &PortId| {
            self.services
                .get(&id.service)
                .map_or(i64::MAX, |it| it.created)
        };
        self.balancing
            .follow(&mut step.changes, &self.ports, created);
        self.follow_features();
        step
    }

    fn set_service(&mut self, name: ObjectName, service: Option<Service>) {
        let old = self.services.remove(&name).map(|service| *service);
        if old != service {
            let claimants = |service| Claimant::all(&name, service, &self.addresses);
            for claimant in old.iter().flat_map(claimants) {
                self.ports.reroute(self.claims.withdraw(&claimant));
            }
            for claimant in service.iter().flat_map(claimants) {
                self.ports.reroute(self.claims.stake(&claimant));
            }
            let [from, to] = [&old, &service].map(|service| service.as_ref()?.health_check_port);
            let affected = self.reserved.move_health_check(from, to, &self.addresses);
            self.reconsider(&affected);
        }
        self.services
            .extend(service.map(|service| (name, Box::new(service))));
    }

    fn set_slice(&mut self, name: ObjectName, mut slice: Option<Slice>) {
        let old = self.slices.remove(&name);
        // The ports and the journal keep these names, so each version's would be another copy.
        if let (Some(old), Some(new)) = (&old, &mut slice)
            && (&old.service, &old.ports) == (&new.service, &new.ports)
        {
            new.service = old.service.clone();
            new.ports.clone_from_slice(&old.ports);
        }
        if old != slice {
            let zone = self.node.zone.clone();
            let seen = Seen { slice: old, zone };
            self.ports.replace_slice(&name, seen, slice.as_ref());
        }
        let affected = self.reserved.set_slice(&name, slice.as_ref());
        self.reconsider(&affected);
        self.slices.extend(slice.map(|slice| (name, slice)));
    }

    /// Routes the ports again that ask for frontends which were reserved or released.
    fn reconsider(&mut self, frontends: &[Frontend]) {
        self.ports.reroute(self.claims.claimants(frontends));
    }
}
