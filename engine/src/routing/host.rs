//! What the settings, the Node and the interfaces together say about this node.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools;
use sluice_proto::netlink::Family;

use super::Node;

/// The settings that routing depends on.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The families that the kernel has.
    pub families: Vec<Family>,
    pub mode: Mode,
    pub bind_address: Option<IpAddr>,
    pub detect_local: DetectLocal,
    pub node_port_addresses: NodePortAddresses,
    /// Without it, no NodePort answers on localhost, whatever else is set.
    pub localhost_node_ports: bool,
    pub masquerade_all: bool,
    pub masquerade_priority: i32,
    /// The bit that `masqueradeBit` selects.
    pub masquerade_mark: u32,
    /// What the agent's own servers bind.
    pub listeners: Vec<SocketAddr>,
}

/// The mode of kube-proxy that the settings were written for. Sluice keeps that mode's reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DetectLocal {
    /// At most one CIDR of each family. A family without one has no detector.
    ClusterCidr(Vec<IpNet>),
    NodeCidr,
    BridgeInterface(String),
    InterfaceNamePrefix(String),
}

/// The addresses of the node on which NodePorts answer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePortAddresses {
    /// The Node's IP of each family.
    pub primary: bool,
    /// Without `primary`, a family that has no CIDR answers on every address.
    pub cidrs: Vec<IpNet>,
}

impl NodePortAddresses {
    pub const PRIMARY: Self = Self {
        primary: true,
        cidrs: Vec::new(),
    };
    /// What the keyword `localhost` stands for.
    pub const LOCALHOST: [IpNet; 2] = [
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 0)), 8),
        IpNet::new_assert(IpAddr::V6(Ipv6Addr::LOCALHOST), 128),
    ];
    /// What the keyword `all` stands for.
    pub const ALL: [IpNet; 2] = [
        IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0),
        IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0),
    ];

    pub fn of(cidrs: Vec<IpNet>) -> Self {
        Self {
            primary: false,
            cidrs,
        }
    }
}

impl fmt::Display for NodePortAddresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cidrs = self.cidrs.iter().join(", ");
        match (self.primary, self.cidrs.is_empty()) {
            (true, true) => f.write_str("primary"),
            (true, false) => write!(f, "primary, {cidrs}"),
            (false, true) => f.write_str("all"),
            (false, false) => f.write_str(&cidrs),
        }
    }
}

/// How a packet from a pod is recognised.
#[derive(Clone, Debug, PartialEq)]
pub enum Detector {
    Cidr(IpNet),
    Bridge(String),
    InterfacePrefix(String),
}

/// All that one family's rules depend on. Services change only elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub family: Family,
    pub mode: Mode,
    pub detector: Option<Detector>,
    pub masquerade_all: bool,
    pub masquerade_priority: i32,
    pub service_cidrs: Vec<IpNet>,
    pub marking: Option<Marking>,
    /// `None` while no Service uses failover, or the kernel cannot do it.
    pub failover: Option<Resets>,
    /// Not until a Service hashes, because those rules need a module of their own.
    pub hashing: bool,
}

/// How the rules keep a reset from a client, so that it sends its SYN again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resets {
    /// With a wrong acknowledgement number. A Linux client tries again within milliseconds.
    Rewritten,
    /// The client tries again after a second. A user namespace may not rewrite packets.
    Dropped,
}

/// Which forwarded connections get a packet mark, by which a firewall can accept them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Marking {
    pub mark: u32,
    /// Otherwise all that are translated.
    pub only_masqueraded: bool,
}

/// The node's addresses in one family.
#[derive(Clone, Debug, PartialEq)]
pub struct Addresses {
    pub family: Family,
    pub node_ip: Option<IpAddr>,
    /// Where NodePorts answer. Sorted.
    pub node_ports: Vec<IpAddr>,
    /// No setting narrows `node_ports`.
    pub all_selected: bool,
    /// The loopback addresses on which the agent relays TCP NodePorts. Sorted.
    pub localhost: Vec<IpAddr>,
    /// It also relays them on the rest of 127.0.0.0/8.
    pub all_loopback: bool,
}

impl Settings {
    /// `None` in nftables mode, in which kube-proxy opens no firewall.
    pub fn marking(&self) -> Option<Marking> {
        let only_masqueraded = match self.mode {
            Mode::Iptables => true,
            // IPVS sends its connections on without passing `FORWARD`.
            Mode::Ipvs => false,
            Mode::Nftables => return None,
        };
        Some(Marking {
            mark: self.masquerade_mark,
            only_masqueraded,
        })
    }

    pub(super) fn shape(&self, family: Family, node: &Node, service_cidrs: &[IpNet]) -> Shape {
        let first = |cidrs| of_family(cidrs, family).next().map(Detector::Cidr);
        Shape {
            family,
            mode: self.mode,
            detector: match &self.detect_local {
                DetectLocal::ClusterCidr(cidrs) => first(cidrs),
                DetectLocal::NodeCidr => first(&node.pod_cidrs),
                DetectLocal::BridgeInterface(name) => Some(Detector::Bridge(name.clone())),
                DetectLocal::InterfaceNamePrefix(prefix) => {
                    Some(Detector::InterfacePrefix(prefix.clone()))
                }
            },
            masquerade_all: self.masquerade_all,
            masquerade_priority: self.masquerade_priority,
            service_cidrs: IpNet::aggregate(&of_family(service_cidrs, family).collect()),
            marking: self.marking(),
            failover: None,
            hashing: false,
        }
    }

    pub(super) fn addresses(
        &self,
        family: Family,
        node: &Node,
        interfaces: &[IpAddr],
        service_cidrs: &[IpNet],
    ) -> Addresses {
        let mut node_ips = self.bind_address.iter().chain(&node.ips).copied();
        let node_ip = node_ips.find(|&ip| Family::of(ip) == family && !ip.is_loopback());
        let setting = &self.node_port_addresses;
        let mut cidrs: Vec<_> = of_family(&setting.cidrs, family).collect();
        let is_unnamed = cidrs.is_empty() && !setting.primary;
        let all_selected = is_unnamed || cidrs.iter().any(|cidr| cidr.prefix_len() == 0);
        if setting.primary {
            // An IP that is unknown selects nothing.
            cidrs.extend(node_ip.map(IpNet::from));
        }
        let mut own: Vec<_> = interfaces.to_vec();
        own.retain(|ip| Family::of(*ip) == family);
        own.sort();
        own.dedup();
        let (mut localhost, mut node_ports): (Vec<_>, Vec<_>) =
            own.into_iter().partition(IpAddr::is_loopback);

        // Each address multiplies the slots of every NodePort, so "all" leaves
        // out those that no client would use: one per pod, or one per Service.
        let is_useful = |ip: &IpAddr| match self.mode {
            Mode::Nftables => !is_link_local(*ip) && !service_cidrs.iter().any(|c| c.contains(ip)),
            // In these modes, a real address may lie in a ServiceCIDR.
            Mode::Iptables | Mode::Ipvs => ip.is_ipv4() || !is_link_local(*ip),
        };
        let is_named = |ip: &IpAddr| cidrs.iter().any(|c| c.prefix_len() > 0 && c.contains(ip));
        node_ports.retain(|ip| is_named(ip) || all_selected && is_useful(ip));

        // Only iptables mode takes loopback for one address among others, and only in IPv4.
        let is_implied = self.mode == Mode::Iptables && family == Family::Ip;
        let all_loopback = self.localhost_node_ports && is_implied && all_selected;
        if all_loopback {
            localhost = vec![Ipv4Addr::LOCALHOST.into()];
        } else {
            cidrs.retain(|cidr| is_implied || cidr.addr().is_loopback());
            localhost
                .retain(|ip| self.localhost_node_ports && cidrs.iter().any(|c| c.contains(ip)));
        }
        Addresses {
            family,
            node_ip,
            node_ports,
            all_selected,
            localhost,
            all_loopback,
        }
    }
}

pub(super) fn of_family(cidrs: &[IpNet], family: Family) -> impl Iterator<Item = IpNet> {
    let cidrs = cidrs.iter().copied();
    cidrs.filter(move |cidr| Family::of(cidr.addr()) == family)
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}
