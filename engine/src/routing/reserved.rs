//! Frontends that no Service may have, because the node or the agent needs them.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use sluice_proto::admin::Omission;
use sluice_proto::netlink::Protocol;

use super::host::{Addresses, is_link_local};
use super::{Frontend, ObjectName, Slice};

/// Each method that changes it returns the frontends that it may have reserved or released.
#[derive(Debug, Default)]
pub struct Reserved {
    /// What the agent's own servers bind.
    listeners: Vec<SocketAddr>,
    /// Those servers' addresses, with each wildcard spelt out. Sorted.
    own: Vec<Frontend>,
    dialled: Vec<Frontend>,
    /// The endpoints of the `kubernetes` Service, by slice.
    api_servers: BTreeMap<ObjectName, Vec<Frontend>>,
    /// How many Services have each `healthCheckNodePort`.
    health_checks: HashMap<u16, u32>,
}

impl Reserved {
    pub fn new(listeners: Vec<SocketAddr>) -> Self {
        let mut reserved = Self {
            listeners,
            ..Self::default()
        };
        reserved.set_interfaces(&[]);
        reserved
    }

    /// Why a frontend other than a cluster IP is left out, if it is.
    pub fn reason(&self, frontend: Frontend, addresses: &Addresses) -> Option<Omission> {
        let mut api_servers = self.api_servers.values().flatten().chain(&self.dialled);
        let is_health_check = frontend.protocol == Protocol::Tcp
            && self.health_checks.contains_key(&frontend.port)
            && addresses.node_ports.contains(&frontend.ip);
        if api_servers.any(|server| *server == frontend) {
            Some(Omission::ApiServer)
        } else if self.own.binary_search(&frontend).is_ok() {
            Some(Omission::AgentPort)
        } else if is_health_check {
            Some(Omission::HealthCheckPort)
        } else {
            None
        }
    }

    pub fn dialled(&self) -> &[Frontend] {
        &self.dialled
    }

    pub fn set_dialled(&mut self, addresses: &[SocketAddr]) -> Vec<Frontend> {
        let dialled = addresses.iter().map(|at| tcp(at.ip(), at.port()));
        replace(&mut self.dialled, dialled.collect())
    }

    pub fn set_interfaces(&mut self, interfaces: &[IpAddr]) -> Vec<Frontend> {
        let mut own = Vec::new();
        for listener in &self.listeners {
            if listener.ip().is_unspecified() {
                // Either wildcard listens in both families.
                own.extend(interfaces.iter().map(|&ip| tcp(ip, listener.port())));
            } else {
                own.push(tcp(listener.ip(), listener.port()));
            }
        }
        own.sort_unstable();
        replace(&mut self.own, own)
    }

    pub fn set_slice(&mut self, name: &ObjectName, slice: Option<&Slice>) -> Vec<Frontend> {
        let mut affected = self.api_servers.remove(name).unwrap_or_default();
        let is_api = |slice: &&Slice| slice.service.parts() == ("default", "kubernetes");
        let Some(slice) = slice.filter(is_api) else {
            return affected;
        };
        let mut servers = Vec::new();
        for (_, port) in &slice.ports {
            servers.extend(slice.endpoints.iter().map(|server| tcp(server.ip, *port)));
        }
        affected.extend(&servers);
        self.api_servers.insert(name.clone(), servers);
        affected
    }

    /// Follows one Service's `healthCheckNodePort`.
    pub fn move_health_check(
        &mut self,
        old: Option<u16>,
        new: Option<u16>,
        addresses: &[Addresses],
    ) -> Vec<Frontend> {
        if old == new {
            return Vec::new();
        }
        if let Some(port) = old
            && let Some(services @ 2..) = self.health_checks.remove(&port)
        {
            self.health_checks.insert(port, services - 1);
        }
        if let Some(port) = new {
            *self.health_checks.entry(port).or_default() += 1;
        }
        let mut affected = Vec::new();
        for &ip in addresses.iter().flat_map(|family| &family.node_ports) {
            affected.extend(old.into_iter().chain(new).map(|port| tcp(ip, port)));
        }
        affected
    }
}

/// Whether an address belongs to each node or link by itself, so that no Service can own it.
///
/// The API server refuses most of these as external IPs, and none as load balancer IPs.
pub fn is_special(ip: IpAddr) -> bool {
    let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    ip.is_loopback()
        || ip.is_unspecified()
        || ip.is_multicast()
        || is_link_local(ip)
        || is_broadcast
}

fn tcp(ip: IpAddr, port: u16) -> Frontend {
    Frontend {
        ip,
        protocol: Protocol::Tcp,
        port,
    }
}

/// Returns both the old frontends and the new.
fn replace(frontends: &mut Vec<Frontend>, new: Vec<Frontend>) -> Vec<Frontend> {
    let mut affected = std::mem::replace(frontends, new);
    affected.extend(&*frontends);
    affected
}
