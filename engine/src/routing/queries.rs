//! What others can ask of routing. Nothing here changes it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use sluice_proto::admin::Reason;
use sluice_proto::netlink::{Family, Protocol};

use super::claims::Claimant;
use super::{
    Addresses, Endpoints, Exposure, Frontend, Membership, Mismatch, Node, ObjectName, Policy,
    PortChange, PortId, Route, Routing, Settings, Shape, Sizes, Slice, Snapshot, Target,
};

impl Routing {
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
}
