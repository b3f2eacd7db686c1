//! Compares the frontends that kube-proxy serves with how Sluice would route them.

use std::collections::{BTreeSet, HashMap, HashSet};

use sluice_engine::routing::{Exposure, Frontend, ObjectName, PortId, Routing};
use sluice_proto::admin::Omission;
use sluice_proto::migrate::Difference;
use sluice_proto::netlink::Protocol;

const NO_ENDPOINT: &str = "Sluice finds no endpoint for it";
const NO_SERVICE: &str = "no Service that Sluice serves has it";

/// Whether it would also be seen if kube-proxy had yet to follow a change.
pub fn may_pass(difference: &Difference) -> bool {
    matches!(&*difference.reason, NO_ENDPOINT | NO_SERVICE)
}

/// kube-proxy has endpoints for each frontend in `served`.
pub fn between(served: &BTreeSet<Frontend>, routing: &Routing) -> Vec<Difference> {
    let plan = Plan::of(routing);
    let differences = served.iter().filter_map(|&frontend| plan.judge(frontend));
    differences.collect()
}

/// What `Routing` does not look up by frontend.
struct Plan<'a> {
    routing: &'a Routing,
    with_endpoints: HashSet<PortId>,
    omitted: HashMap<Frontend, (ObjectName, Omission)>,
    /// A Service that asks for the frontend, and does not get it.
    losers: HashMap<Frontend, ObjectName>,
    relayed: HashMap<Frontend, ObjectName>,
    node_ports: HashMap<(Protocol, u16), ObjectName>,
}

impl<'a> Plan<'a> {
    fn of(routing: &'a Routing) -> Self {
        let mut plan = Self {
            routing,
            with_endpoints: HashSet::new(),
            omitted: HashMap::new(),
            losers: HashMap::new(),
            relayed: HashMap::new(),
            node_ports: HashMap::new(),
        };
        for snapshot in routing.snapshots() {
            let (route, service) = (&snapshot.route, &snapshot.port.service);
            for &(frontend, exposure) in &route.frontends {
                if exposure == Exposure::NodePort {
                    plan.add_node_port(frontend, service);
                }
            }
            for &(frontend, omission) in &route.omitted {
                if omission == Omission::NoNodePortAddress {
                    plan.add_node_port(frontend, service);
                }
                plan.omitted.insert(frontend, (service.clone(), omission));
            }
            for &frontend in &route.localhost {
                plan.add_node_port(frontend, service);
                plan.relayed.insert(frontend, service.clone());
            }
            for frontend in &route.conflicts {
                plan.losers.insert(*frontend, service.clone());
            }
            let endpoints = snapshot.memberships.list();
            if endpoints.iter().any(|(_, membership)| membership.serving) {
                plan.with_endpoints.insert(snapshot.port);
            }
        }
        plan
    }

    fn add_node_port(&mut self, frontend: Frontend, service: &ObjectName) {
        let port = (frontend.protocol, frontend.port);
        self.node_ports.insert(port, service.clone());
    }

    fn judge(&self, frontend: Frontend) -> Option<Difference> {
        let difference = |service: Option<&ObjectName>, lost, reason: &str| Difference {
            frontend: frontend.to_string(),
            service: service.map(ToString::to_string),
            lost,
            reason: reason.to_owned(),
        };
        let lost = |service, reason: &str| Some(difference(Some(service), true, reason));
        let differs = |service, reason: &str| Some(difference(Some(service), false, reason));
        if let Some((port, route, exposure)) = self.routing.route_of(frontend) {
            let service = &port.service;
            if route.guard(exposure).is_some_and(<[_]>::is_empty) {
                return lost(
                    service,
                    "loadBalancerSourceRanges has no range of its family",
                );
            }
            if !self.with_endpoints.contains(port) {
                return lost(service, NO_ENDPOINT);
            }
            let loser = self.losers.get(&frontend)?;
            let reason = format!("Service {loser} asks for it too, and would get no traffic there");
            return differs(service, &reason);
        }
        if let Some(service) = self.relayed.get(&frontend) {
            return differs(
                service,
                "the agent relays it, so its connections end with the agent",
            );
        }
        if let Some((service, omission)) = self.omitted.get(&frontend) {
            return lost(service, &omission.to_string());
        }
        let is_loopback = frontend.ip.is_loopback();
        match self.node_ports.get(&(frontend.protocol, frontend.port)) {
            Some(service) if is_loopback && frontend.protocol != Protocol::Tcp => {
                lost(service, "only TCP NodePorts answer on localhost")
            }
            Some(service) => lost(service, "NodePorts would not answer on this address"),
            None => Some(difference(None, true, NO_SERVICE)),
        }
    }
}
