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
mod objects;
mod ports;
mod relay;
mod reserved;
mod route;
mod selection;
mod sizes;
#[cfg(test)]
mod tests;
mod work;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use sluice_proto::admin::Reason;
use sluice_proto::netlink::{Family, Protocol};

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

    /// Every port, as if it were new.
    pub fn everything(&self) -> impl Iterator<Item = PortChange> {
        self.snapshots().map(Snapshot::change)
    }

    /// Every port, for another thread to look at.
    pub fn snapshots(&self) -> impl Iterator<Item = Snapshot> {
        self.ports.snapshots().map(|port| self.with_shares(port))
    }

    fn with_shares(&self, mut snapshot: Snapshot) -> Snapshot {
        snapshot.shares = self.balancing.shares(&snapshot.port);
        snapshot
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn families(&self) -> impl Iterator<Item = Family> {
        self.settings.families.iter().copied()
    }

    /// One for each family that is served.
    pub fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// One for each family that is served.
    pub fn addresses(&self) -> &[Addresses] {
        &self.addresses
    }

    pub fn node(&self) -> Option<&Node> {
        self.listed_node.as_ref()
    }

    /// The last that were known.
    pub fn node_ips(&self) -> &[IpAddr] {
        &self.node.ips
    }

    /// Whether the Node is about to be deleted, or does not exist.
    pub fn is_leaving(&self) -> bool {
        self.node.leaving
    }

    pub fn mismatches(&self) -> Vec<Mismatch> {
        Mismatch::all(&self.settings, &self.node, &self.addresses)
    }

    /// Where this agent dials the API server.
    pub fn api_server(&self) -> &[Frontend] {
        self.reserved.dialled()
    }

    /// `None` if nothing is served there.
    pub fn route_of(&self, frontend: Frontend) -> Option<(&PortId, &Route, Exposure)> {
        let id = self.claims.winner(frontend)?;
        let route = self.ports.route(id)?;
        let &(_, exposure) = route.frontends.iter().find(|(own, _)| *own == frontend)?;
        Some((id, route, exposure))
    }

    pub fn route(&self, id: &PortId) -> Option<&Route> {
        self.ports.route(id)
    }

    pub fn endpoints(&self, id: &PortId) -> Option<&Endpoints> {
        self.ports.endpoints(id)
    }

    pub fn membership(&self, id: &PortId, target: Target) -> Membership {
        let endpoints = self.ports.endpoints(id);
        endpoints
            .map(|all| all.membership(target))
            .unwrap_or_default()
    }

    /// Whether one of the node's interfaces has this address.
    pub fn is_own(&self, ip: IpAddr) -> bool {
        self.interfaces.contains(&ip)
    }

    pub fn slice(&self, name: &ObjectName) -> Option<&Slice> {
        self.slices.get(name)
    }

    pub fn routes_of<'a>(
        &'a self,
        name: &'a ObjectName,
    ) -> impl Iterator<Item = (PortId, &'a Route)> {
        let service = self.services.get(name).into_iter();
        let claimants = service.flat_map(|service| Claimant::all(name, service, &self.addresses));
        claimants
            .filter_map(|claimant| Some((claimant.id.clone(), self.ports.route(&claimant.id)?)))
    }

    /// The TCP ports of the same Service and family.
    pub fn tcp_ports_beside<'a>(&'a self, port: &'a PortId) -> impl Iterator<Item = PortId> {
        let ports = self.routes_of(&port.service).map(|(id, _)| id);
        ports.filter(|id| id.family == port.family && id.name.protocol == Protocol::Tcp)
    }

    pub fn frontends_of<'a>(&'a self, name: &'a ObjectName) -> impl Iterator<Item = Frontend> {
        let frontends = self.routes_of(name).flat_map(|(_, route)| &route.frontends);
        frontends.map(|&(frontend, _)| frontend)
    }

    pub fn snapshot(&self, id: &PortId) -> Option<Snapshot> {
        self.ports.snapshot(id).map(|port| self.with_shares(port))
    }

    /// Every port that has an endpoint at this address. It looks at all ports.
    pub fn listings_of(&self, ip: IpAddr) -> impl Iterator<Item = (&PortId, &Route, Target)> {
        let ports = self.ports.published();
        ports.flat_map(move |(id, route, all)| all.at(ip).map(move |target| (id, route, target)))
    }

    pub fn reason(&self, id: &PortId, target: Target, pool: Policy) -> Reason {
        let endpoints = self.ports.endpoints(id);
        endpoints.map_or(Reason::Removed, |endpoints| endpoints.reason(target, pool))
    }

    pub fn has_port(&self, id: &PortId) -> bool {
        self.ports.endpoints(id).is_some()
    }

    /// The port that gets a frontend, or else the one that has yet to give it up.
    pub fn owner(&self, frontend: Frontend) -> Option<&PortId> {
        self.claims.winner(frontend).or_else(|| {
            let id = self.claims.released_by(frontend)?;
            let mut frontends = self.ports.route(id)?.frontends.iter();
            frontends.any(|(own, _)| *own == frontend).then_some(id)
        })
    }

    /// The Services that have the frontends which these ports lose.
    pub fn winners(&self, ports: &[Snapshot]) -> HashMap<Frontend, ObjectName> {
        let lost = ports.iter().flat_map(|port| &port.route.conflicts);
        lost.filter_map(|&frontend| Some((frontend, self.owner(frontend)?.service.clone())))
            .collect()
    }

    pub fn has_service(&self, name: &ObjectName) -> bool {
        self.services.contains_key(name)
    }

    /// The Services that have these cluster IPs. Unless there are none, it looks at all Services.
    pub fn owners_of(&self, ips: &HashSet<IpAddr>) -> HashMap<IpAddr, &ObjectName> {
        let mut owners = HashMap::new();
        if ips.is_empty() {
            return owners;
        }
        for (name, service) in &self.services {
            for &ip in service.cluster_ips.iter().filter(|ip| ips.contains(ip)) {
                owners.insert(ip, name);
            }
        }
        owners
    }

    pub fn sizes(&self) -> Sizes {
        Sizes {
            services: self.services.len(),
            ..self.ports.sizes()
        }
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

    fn set_node(&mut self, change: Change<Node>) {
        let node = match change {
            Change::Put(_, node) => Some(node),
            Change::Remove(_) => None,
            Change::Replace(mut nodes) => match nodes.pop() {
                Some((_, None)) => return,
                listed => listed.and_then(|(_, node)| node),
            },
        };
        self.listed_node.clone_from(&node);
        let Some(mut node) = node else {
            self.node.leaving = true;
            return;
        };
        // A Node that registers anew gets these later, from other controllers.
        if node.ips.is_empty() {
            node.ips.clone_from(&self.node.ips);
        }
        if node.pod_cidrs.is_empty() {
            node.pod_cidrs.clone_from(&self.node.pod_cidrs);
        }
        if node.zone != self.node.zone {
            for (name, slice) in &self.slices {
                let seen = Seen {
                    slice: Some(slice.clone()),
                    zone: self.node.zone.clone(),
                };
                self.ports.replace_slice(name, seen, Some(slice));
            }
        }
        self.node = node;
        self.follow_host();
    }

    fn inherit_node_ips(&mut self, frontends: &[Frontend]) {
        let ports = self.services.values().flat_map(|service| &service.ports);
        let node_ports: HashSet<_> = ports
            .filter_map(|port| Some((port.name.protocol, port.node_port?)))
            .collect();
        let is_node_port = |frontend: &&Frontend| {
            node_ports.contains(&(frontend.protocol, frontend.port))
                && self.interfaces.contains(&frontend.ip)
                && self.claims.winner(**frontend).is_none()
        };
        for family in Family::ALL {
            let served = frontends
                .iter()
                .filter(|frontend| frontend.family() == family);
            let mut ips = served.filter(is_node_port).map(|frontend| frontend.ip);
            // Of several addresses, there is no telling which is the primary one.
            self.node.ips.extend(ips.all_equal_value().ok());
        }
        self.follow_host();
    }

    /// Derives the shapes and addresses again, and moves the frontends that depend on them.
    fn follow_host(&mut self) {
        let cidrs = self.service_cidrs.values().flat_map(|object| &object.cidrs);
        let cidrs: Vec<_> = cidrs.copied().collect();
        let (settings, node) = (&self.settings, &self.node);
        let families = || settings.families.iter().copied();
        self.shapes = families()
            .map(|f| settings.shape(f, node, &cidrs))
            .collect();

        let addresses = families().map(|f| settings.addresses(f, node, &self.interfaces, &cidrs));
        let old = std::mem::replace(&mut self.addresses, addresses.collect());
        if old == self.addresses {
            return;
        }
        let pairs = || old.iter().zip(&self.addresses);
        let gone = Vec::from_iter(pairs().map(|(old, new)| old.differing_from(new)));
        let come = Vec::from_iter(pairs().map(|(old, new)| new.differing_from(old)));
        for (name, service) in &self.services {
            let before = Claimant::all(name, service, &gone);
            for (before, now) in before.zip(Claimant::all(name, service, &come)) {
                if now.depends_on_host() {
                    self.ports.reroute(self.claims.restake(&before, &now));
                }
            }
        }
    }
}
