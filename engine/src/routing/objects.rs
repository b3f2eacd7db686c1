//! The API's objects, reduced to what routing needs. Every value in them is valid.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use sluice_proto::netlink::{Family, Protocol};

use super::Balance;

/// `namespace/name`, or the name alone for an object without a namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName(Arc<str>);

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Self {
        match namespace {
            "" => Self(name.into()),
            _ => Self([namespace, name].join("/").into()),
        }
    }

    /// The namespace and the name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What joins a port of a Service to a port of a slice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortName {
    pub protocol: Protocol,
    pub name: Arc<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// Seconds since 1970. The older Service wins a conflict.
    pub created: i64,
    /// At most one of each family.
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub load_balancer_ips: Vec<IpAddr>,
    /// The only sources that may use the load balancer IPs. `None` admits all.
    pub source_ranges: Option<Vec<IpNet>>,
    /// No two have the same name.
    pub ports: Vec<ServicePort>,
    pub internal_policy: Policy,
    pub external_policy: Policy,
    /// The timeout of `ClientIP` affinity.
    pub affinity: Option<Duration>,
    pub health_check_port: Option<u16>,
    pub failover: Failover,
    pub balance: Balance,
}

/// What to do about endpoints that die before the API knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failover {
    #[default]
    Disabled,
    /// Count what would be done, and change no packet.
    Observe,
    Enabled,
}

impl Failover {
    pub const ALL: [Self; 3] = [Self::Disabled, Self::Observe, Self::Enabled];

    /// As the annotation, the flag and the metrics spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::Observe => "observe",
            Self::Enabled => "enabled",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mode| mode.name() == name)
    }
}

impl Service {
    /// The load balancer IPs that are served, and whose family has no source range.
    pub fn closed_ips(&self) -> impl Iterator<Item = ClosedIp> {
        let is_closed = |ip: &IpAddr| {
            let is_kin = |other: IpAddr| Family::of(other) == Family::of(*ip);
            let lacks_range = |ranges: &Vec<IpNet>| !ranges.iter().map(IpNet::addr).any(is_kin);
            let is_served = self.cluster_ips.iter().copied().any(is_kin);
            is_served && self.source_ranges.as_ref().is_some_and(lacks_range)
        };
        let ips = self.load_balancer_ips.iter().copied();
        ips.filter(is_closed).map(ClosedIp)
    }
}

/// A load balancer IP that admits nobody. kube-proxy would admit everyone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClosedIp(IpAddr);

impl ClosedIp {
    pub fn fix(self) -> &'static str {
        match self.0 {
            IpAddr::V4(_) => "add an IPv4 range, or 0.0.0.0/0 to admit all",
            IpAddr::V6(_) => "add an IPv6 range, or ::/0 to admit all",
        }
    }
}

impl fmt::Display for ClosedIp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the load balancer IP {} admits nobody, \
             because loadBalancerSourceRanges has no range of its family",
            self.0
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: PortName,
    pub port: u16,
    pub node_port: Option<u16>,
}

/// A traffic policy. It also names the pool of endpoints that it selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Policy {
    Cluster,
    Local,
}

impl Policy {
    pub const ALL: [Self; 2] = [Self::Cluster, Self::Local];

    /// The most slots that the pool can have at each of its frontends.
    pub fn capacity(self) -> u32 {
        match self {
            Self::Cluster => 65_536,
            Self::Local => 1_024,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub service: ObjectName,
    pub family: Family,
    /// Sorted, like `endpoints`, so that two versions are compared in one pass.
    pub ports: Box<[(PortName, u16)]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub state: State,
    /// That of its slice.
    pub weight: u16,
    pub location: Location,
    pub node_hint: Hint,
    /// Kept by name, because the node's zone can change.
    pub zone_hints: Option<Arc<Vec<String>>>,
}

/// An endpoint's three conditions. Of an endpoint listed twice, the earlier state wins.
///
/// Terminating entries come last: the address has passed to a new pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Ready,
    /// Serving, but neither ready nor terminating.
    Serving,
    Unready,
    /// Serving and terminating.
    Draining,
    Stopped,
}

impl State {
    /// Each condition has its own default, whatever the others say.
    pub fn new(ready: Option<bool>, serving: Option<bool>, terminating: Option<bool>) -> Self {
        let [ready, serving] = [ready, serving].map(|condition| condition.unwrap_or(true));
        match (ready, serving, terminating.unwrap_or(false)) {
            (true, _, _) => Self::Ready,
            (false, true, false) => Self::Serving,
            (false, false, false) => Self::Unready,
            (false, true, true) => Self::Draining,
            (false, false, true) => Self::Stopped,
        }
    }
}

/// What an endpoint's `nodeName` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Location {
    Here,
    Unknown,
    Elsewhere,
}

/// Whom an endpoint's hints of one kind are meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hint {
    Us,
    Others,
    Absent,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// The `InternalIP` addresses, then the `ExternalIP` addresses.
    pub ips: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub zone: Option<String>,
    /// The node is about to be deleted, and load balancers should leave it.
    pub leaving: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceCidr {
    pub cidrs: Vec<IpNet>,
}

/// What a watch or a list says about objects of one kind.
#[derive(Clone, Debug)]
pub enum Change<T> {
    Put(ObjectName, T),
    Remove(ObjectName),
    /// Every object that exists. One that is `None` was unreadable, and stays as it was.
    Replace(Vec<(ObjectName, Option<T>)>),
}

impl<T> Change<T> {
    /// The objects to store, and with `None` those to remove.
    pub(super) fn edits<'a>(
        self,
        known: impl Iterator<Item = &'a ObjectName>,
    ) -> Vec<(ObjectName, Option<T>)> {
        match self {
            Self::Put(name, object) => vec![(name, Some(object))],
            Self::Remove(name) => vec![(name, None)],
            Self::Replace(mut objects) => {
                let listed: std::collections::HashSet<_> = objects.iter().map(|o| &o.0).collect();
                let gone = known.filter(|name| !listed.contains(name));
                let gone: Vec<_> = gone.map(|name| (name.clone(), None)).collect();
                objects.retain(|(_, object)| object.is_some());
                objects.extend(gone);
                objects
            }
        }
    }
}

/// News about the cluster or the node.
#[derive(Clone, Debug)]
pub enum Update {
    Services(Change<Service>),
    Slices(Change<Slice>),
    ServiceCidrs(Change<ServiceCidr>),
    Node(Change<Node>),
    /// Every address of the node's interfaces.
    Addresses(Vec<IpAddr>),
    /// Every address at which this agent dials the API server.
    ApiServer(Vec<SocketAddr>),
}
