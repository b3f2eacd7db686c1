//! What routing decides for each port of a Service.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use sluice_proto::admin::Omission;
use sluice_proto::conntrack::Flow;
use sluice_proto::netlink::{Family, Protocol};

use super::{Balance, Failover, ObjectName, Policy, PortName, Shares};

/// One port of one Service in one family: the unit of routing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId {
    pub service: ObjectName,
    pub family: Family,
    pub name: PortName,
}

/// An address, protocol and port that clients connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub ip: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

impl Frontend {
    /// Where a flow's client sent its packets.
    pub fn of(flow: &Flow<'_>) -> Self {
        Self {
            ip: flow.destination.ip(),
            protocol: flow.protocol,
            port: flow.destination.port(),
        }
    }

    pub fn family(self) -> Family {
        Family::of(self.ip)
    }
}

impl From<Frontend> for SocketAddr {
    fn from(frontend: Frontend) -> Self {
        Self::new(frontend.ip, frontend.port)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", SocketAddr::from(*self), self.protocol)
    }
}

/// The address and port of an endpoint. It is smaller than a `SocketAddr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    pub ip: IpAddr,
    pub port: u16,
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self {
            ip: address.ip(),
            port: address.port(),
        }
    }
}

impl From<Target> for SocketAddr {
    fn from(target: Target) -> Self {
        Self::new(target.ip, target.port)
    }
}

/// Why a Service has a frontend. If it has several reasons, the earliest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
}

/// Everything about a port but its endpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub frontends: Vec<(Frontend, Exposure)>,
    /// Where the agent relays the NodePort. These are not in the table.
    pub localhost: Box<[Frontend]>,
    /// Frontends that the port asks for, and that another has. If this said which, a new winner
    /// would reroute every loser.
    pub conflicts: Vec<Frontend>,
    /// Frontends that the port asks for, and that nobody gets.
    pub omitted: Box<[(Frontend, Omission)]>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    pub affinity: Option<Duration>,
    pub health_check_port: Option<u16>,
    pub failover: Failover,
    pub balance: Balance,
    /// Disjoint sources that may use the load balancer IPs. `None` admits all.
    pub source_ranges: Option<Vec<IpNet>>,
}

impl Route {
    /// The pool of a frontend, and that of its outside clients if they get another.
    ///
    /// Under `externalTrafficPolicy: Local`, pods and the node still get the Cluster pool.
    pub fn pools_of(&self, exposure: Exposure) -> (Policy, Option<Policy>) {
        match (exposure, self.external_policy) {
            (Exposure::ClusterIp, _) => (self.internal_policy, None),
            (_, Policy::Cluster) => (Policy::Cluster, None),
            (_, Policy::Local) => (Policy::Cluster, Some(Policy::Local)),
        }
    }

    /// The pools that some frontend uses.
    pub fn pools(&self) -> impl Iterator<Item = Policy> {
        Policy::ALL.into_iter().filter(|&pool| {
            let mut pools = self
                .frontends
                .iter()
                .map(|&(_, exposure)| self.pools_of(exposure));
            pools.any(|(main, outside)| main == pool || outside == Some(pool))
        })
    }

    /// The sources that may use a frontend, if not all may. With none, nobody may.
    pub fn guard(&self, exposure: Exposure) -> Option<&[IpNet]> {
        let ranges = self.source_ranges.as_deref();
        ranges.filter(|_| exposure == Exposure::LoadBalancer)
    }
}

/// What an endpoint is good for. The default is an endpoint that is not listed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    pub in_cluster_pool: bool,
    pub in_local_pool: bool,
    /// It may keep its UDP flows, and the attempts that it has yet to answer.
    pub serving: bool,
    /// It serves by the API's account, and failover has found it dead.
    pub suspended: bool,
    /// It is ready, and its weight is not 0. Slow start counts from when that begins.
    pub wants_traffic: bool,
}

impl Membership {
    pub fn serves_by_api(self) -> bool {
        self.serving || self.suspended
    }

    pub fn is_in(self, pool: Policy) -> bool {
        match pool {
            Policy::Cluster => self.in_cluster_pool,
            Policy::Local => self.in_local_pool,
        }
    }
}

/// The news about one port.
#[derive(Clone, Debug)]
pub struct PortChange {
    pub port: PortId,
    /// `None` if the port is gone, and its endpoints with it.
    pub route: Option<Arc<Route>>,
    /// `None` if the port is new.
    pub previous: Option<Arc<Route>>,
    /// The endpoints whose membership may have changed. For a new port, all.
    pub endpoints: Vec<(Target, Membership)>,
    /// The membership that each of `endpoints` had. Empty for a new port.
    pub before: Vec<Membership>,
    /// How the pools are divided from now on. `None` without hashing, weights and slow start.
    pub shares: Option<Arc<Shares>>,
}

impl PortChange {
    pub fn is_rerouted(&self) -> bool {
        self.route != self.previous
    }

    /// What it was, and what it is now.
    pub fn failover(&self) -> [Failover; 2] {
        let routes = [&self.previous, &self.route];
        routes.map(|route| route.as_ref().map_or(Failover::Disabled, |it| it.failover))
    }

    /// Whether an endpoint has stopped serving.
    pub fn loses_endpoint(&self) -> bool {
        let mut both = self.endpoints.iter().zip(&self.before);
        both.any(|((_, now), before)| {
            // A suspended one still gets new flows while it is the last on this node.
            let was_last_resort = before.in_local_pool && !now.in_local_pool;
            (before.serving || was_last_resort) && !now.serving
        })
    }

    /// The endpoints that enter or leave a pool that is in use.
    ///
    /// One that the API withdraws while it is suspended leaves again, now for that reason.
    pub fn moves(&self) -> impl Iterator<Item = (Target, Policy)> {
        self.route
            .iter()
            .flat_map(|route| route.pools())
            .flat_map(|pool| {
                let before = self
                    .before
                    .iter()
                    .copied()
                    .chain(std::iter::repeat(Membership::default()));
                let both = self.endpoints.iter().zip(before);
                let moved = both.filter(move |((_, now), before)| {
                    let is_out = !now.in_cluster_pool && !now.in_local_pool && !now.suspended;
                    now.is_in(pool) != before.is_in(pool) || before.suspended && is_out
                });
                moved.map(move |(&(target, _), _)| (target, pool))
            })
    }
}
