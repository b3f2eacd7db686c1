//! What a node must do with a set of objects. It shares no logic with `routing` or `table`.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use sluice_proto::netlink::{Family, Protocol};

use super::cluster::NODE_IP;
use crate::routing::{
    Balance, Change, Endpoint, Frontend, Location, ObjectName, Policy, Service, Slice, State,
    Target,
};

#[derive(Debug, Default)]
pub struct Objects {
    pub services: BTreeMap<ObjectName, Service>,
    pub slices: BTreeMap<ObjectName, Slice>,
    /// No two Services share an endpoint, and the protocols have different ports.
    pub suspended: BTreeSet<Target>,
}

/// Where one frontend's connections go.
#[derive(Debug)]
pub struct Destination {
    pub service: ObjectName,
    /// The pool of all clients, and that of outside clients if they have their own.
    pub lanes: [Option<(Policy, BTreeSet<Target>)>; 2],
    /// The endpoints that may keep their flows.
    pub serving: BTreeSet<Target>,
    pub balance: Balance,
    pub weights: BTreeMap<Target, u16>,
}

pub type Member = (Protocol, Policy, Target);

pub fn apply<T: Clone>(objects: &mut BTreeMap<ObjectName, T>, change: &Change<T>) {
    match change.clone() {
        Change::Put(name, object) => drop(objects.insert(name, object)),
        Change::Remove(name) => drop(objects.remove(&name)),
        Change::Replace(all) => {
            let all = all.into_iter();
            *objects = all.map(|(name, object)| (name, object.unwrap())).collect();
        }
    }
}

impl Objects {
    pub fn frontends(&self) -> BTreeMap<Frontend, Destination> {
        let mut frontends = BTreeMap::new();
        // Names are in the order of age, and the older Service keeps a contested address.
        for (name, service) in &self.services {
            for port in &service.ports {
                let protocol = port.name.protocol;
                let internal = [Some(service.internal_policy), None];
                let local = (service.external_policy == Policy::Local).then_some(Policy::Local);
                let external = [Some(Policy::Cluster), local];
                let mut wanted = Vec::new();
                wanted.extend(
                    service
                        .cluster_ips
                        .iter()
                        .map(|&ip| (ip, port.port, internal)),
                );
                wanted.extend(
                    service
                        .load_balancer_ips
                        .iter()
                        .map(|&ip| (ip, port.port, external)),
                );
                wanted.extend(port.node_port.map(|port| (NODE_IP, port, external)));
                for (ip, port, policies) in wanted {
                    let frontend = Frontend { ip, protocol, port };
                    let destination = || self.destination(name, frontend, policies);
                    frontends.entry(frontend).or_insert_with(destination);
                }
            }
        }
        frontends
    }

    /// Every endpoint in every pool that some frontend uses.
    pub fn members(&self) -> BTreeSet<Member> {
        let mut members = BTreeSet::new();
        for (frontend, destination) in self.frontends() {
            for (policy, targets) in destination.lanes.into_iter().flatten() {
                members.extend(
                    targets
                        .into_iter()
                        .map(|it| (frontend.protocol, policy, it)),
                );
            }
        }
        members
    }

    /// The number of local ready endpoints behind each health check port.
    pub fn health_checks(&self) -> BTreeMap<(ObjectName, Family), usize> {
        let mut checks = BTreeMap::new();
        for (name, service) in &self.services {
            if service.health_check_port.is_none() {
                continue;
            }
            for family in service.cluster_ips.iter().copied().map(Family::of) {
                let protocols = service.ports.iter().map(|port| port.name.protocol);
                let pools = protocols.flat_map(|it| self.advertised(name, family, it));
                let reached = BTreeSet::from_iter(pools.map(|target| target.ip));
                let counts = |it: &&Endpoint| it.state == State::Ready && reached.contains(&it.ip);
                let count = self.endpoints(name, family).filter(counts).count();
                checks.insert((name.clone(), family), count);
            }
        }
        checks
    }

    /// The Local pool, less the endpoints of weight 0 while a healthy one on another node has more.
    fn advertised(
        &self,
        name: &ObjectName,
        family: Family,
        protocol: Protocol,
    ) -> BTreeSet<Target> {
        let mut pool = self.pool(name, family, protocol, Policy::Local);
        let all = || {
            self.endpoints(name, family)
                .map(|it| (it, target(it, protocol)))
        };
        let is_better = |(it, target): (&Endpoint, Target)| {
            let is_healthy = it.state == State::Ready && !self.suspended.contains(&target);
            is_healthy && it.weight > 0 && it.location == Location::Elsewhere
        };
        if all().any(is_better) {
            pool.retain(|member| all().any(|(it, target)| target == *member && it.weight > 0));
        }
        pool
    }

    fn destination(
        &self,
        service: &ObjectName,
        frontend: Frontend,
        policies: [Option<Policy>; 2],
    ) -> Destination {
        let (family, protocol) = (frontend.family(), frontend.protocol);
        let pool = |policy| self.pool(service, family, protocol, policy);
        let mut serving = pool(Policy::Cluster);
        for endpoint in self.endpoints(service, family) {
            let target = target(endpoint, protocol);
            let serves = match endpoint.state {
                State::Ready | State::Draining => !self.suspended.contains(&target),
                State::Serving => true,
                State::Unready | State::Stopped => false,
            };
            if serves {
                serving.insert(target);
            }
        }
        Destination {
            service: service.clone(),
            lanes: policies.map(|policy| policy.map(|policy| (policy, pool(policy)))),
            serving,
            balance: self.services[service].balance,
            weights: self
                .endpoints(service, family)
                .map(|endpoint| (target(endpoint, protocol), endpoint.weight))
                .collect(),
        }
    }

    /// The first of these choices that is not empty.
    fn pool(
        &self,
        service: &ObjectName,
        family: Family,
        protocol: Protocol,
        policy: Policy,
    ) -> BTreeSet<Target> {
        let select = |((state, suspended), has_weight)| -> BTreeSet<Target> {
            self.endpoints(service, family)
                .filter(|it| it.state == state && (it.weight > 0) == has_weight)
                .filter(|it| policy == Policy::Cluster || it.location == Location::Here)
                .map(|it| target(it, protocol))
                .filter(|target| self.suspended.contains(target) == suspended)
                .collect()
        };
        let choices = [
            (State::Ready, false),
            (State::Draining, false),
            (State::Ready, true),
            (State::Draining, true),
        ];
        choices
            .into_iter()
            .cartesian_product([true, false])
            .map(select)
            .find(|pool| !pool.is_empty())
            .unwrap_or_default()
    }

    fn endpoints(&self, service: &ObjectName, family: Family) -> impl Iterator<Item = &Endpoint> {
        let slices = self.slices.values();
        slices
            .filter(move |slice| slice.service == *service && slice.family == family)
            .flat_map(|slice| &slice.endpoints)
    }
}

fn target(endpoint: &Endpoint, protocol: Protocol) -> Target {
    let port = match protocol {
        Protocol::Udp => 5353,
        _ => 8080,
    };
    Target {
        ip: endpoint.ip,
        port,
    }
}
