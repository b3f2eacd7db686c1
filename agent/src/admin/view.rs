//! Routing's state, in the admin API's terms.

use std::net::IpAddr;

use sluice_proto::admin as api;
use sluice_proto::netlink::Protocol;
use tokio::sync::oneshot;

use crate::report::ip_family;
use crate::routing::{Exposure, Frontend, ObjectName, Policy, PortId, Route, Routing, Target};

/// Something that only the owner of the routing state can answer.
#[derive(Debug)]
pub enum Question {
    Service(ObjectName, oneshot::Sender<ServiceView>),
    Endpoint(IpAddr, oneshot::Sender<api::EndpointRouting>),
}

/// A Service's routing without the kernel's side, and the frontends to ask it about, in order.
pub type ServiceView = (api::ServiceRouting, Vec<Frontend>);

impl Question {
    /// `is_applied` says whether the kernel has caught up with one Service, or with all.
    pub fn answer(self, routing: &Routing, is_applied: impl Fn(Option<&ObjectName>) -> bool) {
        // An asker that has gone needs no answer.
        match self {
            Self::Service(name, reply) => {
                let routes: Vec<_> = routing.routes_of(&name).collect();
                let frontends = routes.iter().flat_map(|(_, route)| &route.frontends);
                let frontends = frontends.map(|&(frontend, _)| frontend).collect();
                let ports = routes
                    .iter()
                    .map(|(id, route)| port_routing(routing, id, route));
                let (applied, ports) = (is_applied(Some(&name)), ports.collect());
                drop(reply.send((api::ServiceRouting { applied, ports }, frontends)));
            }
            Self::Endpoint(ip, reply) => {
                let listings = routing
                    .listings_of(ip)
                    .map(|(id, route, target)| api::Listing {
                        service: id.service.to_string(),
                        port: port(id),
                        endpoint: endpoint(routing, id, route, target),
                    });
                let (applied, listings) = (is_applied(None), listings.collect());
                drop(reply.send(api::EndpointRouting { applied, listings }));
            }
        }
    }
}

fn port_routing(routing: &Routing, id: &PortId, route: &Route) -> api::PortRouting {
    let conflicts = route
        .conflicts
        .iter()
        .map(|(frontend, winner)| api::Conflict {
            address: (frontend.ip, frontend.port).into(),
            winner: winner.to_string(),
        });
    let frontends = route.frontends.iter();
    api::PortRouting {
        port: port(id),
        affinity_seconds: route.affinity.map(|timeout| timeout.as_secs()),
        frontends: frontends
            .map(|&(at, exposure)| frontend(route, at, exposure))
            .collect(),
        conflicts: conflicts.collect(),
        endpoints: routing
            .targets(id)
            .map(|t| endpoint(routing, id, route, t))
            .collect(),
    }
}

fn frontend(route: &Route, frontend: Frontend, exposure: Exposure) -> api::Frontend {
    let (main, outside) = route.pools_of(exposure);
    let ranges = route.guard(exposure).unwrap_or_default();
    api::Frontend {
        address: (frontend.ip, frontend.port).into(),
        kind: match exposure {
            Exposure::ClusterIp => api::FrontendKind::ClusterIp,
            Exposure::LoadBalancer => api::FrontendKind::LoadBalancer,
            Exposure::ExternalIp => api::FrontendKind::ExternalIp,
            Exposure::NodePort => api::FrontendKind::NodePort,
        },
        pool: pool(main),
        outside_pool: outside.map(pool),
        source_ranges: ranges.iter().map(ToString::to_string).collect(),
        kernel: None,
    }
}

fn endpoint(routing: &Routing, id: &PortId, route: &Route, target: Target) -> api::Endpoint {
    let reason = |policy| (pool(policy), routing.reason(id, target, policy));
    api::Endpoint {
        address: target.into(),
        pools: route.pools().map(reason).collect(),
    }
}

pub fn port(id: &PortId) -> api::Port {
    api::Port {
        port_name: id.name.name.to_string(),
        protocol: protocol(id.name.protocol),
        family: ip_family(id.family).to_owned(),
    }
}

pub fn protocol(protocol: Protocol) -> String {
    protocol.to_string().to_uppercase()
}

pub fn pool(policy: Policy) -> api::Pool {
    match policy {
        Policy::Cluster => api::Pool::Cluster,
        Policy::Local => api::Pool::Local,
    }
}
