//! NodePorts on localhost, which the agent relays to a frontend.
//!
//! The table could translate them only under `route_localnet`, which opens the node's loopback
//! services to its neighbours.

use std::net::{Ipv4Addr, SocketAddr};

use super::{Exposure, Frontend, PortId, Route, Routing, Target};

/// How one port answers on localhost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relay {
    /// Where to listen. The wildcard stands for the whole of 127.0.0.0/8.
    pub addresses: Vec<SocketAddr>,
    /// What to dial, so that the table chooses the endpoint.
    pub frontend: SocketAddr,
}

impl Routing {
    /// Whether the port has a NodePort on localhost, with or without endpoints.
    pub fn is_on_localhost(&self, id: &PortId) -> bool {
        let route = self.ports.route(id);
        route.is_some_and(|route| !route.localhost.is_empty())
    }

    /// `None` if nothing should listen, so that clients are refused.
    pub fn relay(&self, id: &PortId) -> Option<Relay> {
        let route = self.ports.route(id)?;
        let node_port = route.localhost.first()?.port;
        let endpoints = self.ports.endpoints(id)?;
        let tally = endpoints.tally();
        if tally.ready + tally.draining == 0 {
            return None;
        }
        // A pod on the host's network could not bind its wildcard address beside a listener.
        let is_endpoint = |&ip| {
            let port = node_port;
            endpoints.winner(Target { ip, port }).is_some()
        };
        if self.node.ips.iter().any(is_endpoint) {
            return None;
        }
        let addresses = self.addresses.iter().find(|of| of.family == id.family)?;
        Some(Relay {
            addresses: match addresses.all_loopback {
                true => vec![(Ipv4Addr::UNSPECIFIED, node_port).into()],
                false => route.localhost.iter().map(socket_address).collect(),
            },
            frontend: socket_address(self.frontend_to_dial(route)?),
        })
    }

    /// A NodePort treats the node as kube-proxy treated a client on localhost: it gives the
    /// Cluster pool under either traffic policy, and masquerades.
    fn frontend_to_dial<'a>(&self, route: &'a Route) -> Option<&'a Frontend> {
        let of_kind = |kind| {
            let frontends = route.frontends.iter();
            frontends
                .filter_map(move |(frontend, exposure)| (*exposure == kind).then_some(frontend))
        };
        of_kind(Exposure::NodePort)
            .find(|frontend| self.node.ips.contains(&frontend.ip))
            .or_else(|| of_kind(Exposure::NodePort).next())
            .or_else(|| of_kind(Exposure::ClusterIp).next())
    }
}

fn socket_address(frontend: &Frontend) -> SocketAddr {
    SocketAddr::new(frontend.ip, frontend.port)
}
