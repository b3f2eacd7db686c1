//! What the settings, the Node and the interfaces together say about this node.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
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
    pub masquerade_all: bool,
    pub masquerade_priority: i32,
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
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodePortAddresses {
    Primary,
    /// A family without a CIDR answers on every address.
    Cidrs(Vec<IpNet>),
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
    pub detector: Option<Detector>,
    pub masquerade_all: bool,
    pub masquerade_priority: i32,
    pub service_cidrs: Vec<IpNet>,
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
}

impl Settings {
    pub(super) fn shape(&self, family: Family, node: &Node, service_cidrs: &[IpNet]) -> Shape {
        let first = |cidrs| of_family(cidrs, family).next().map(Detector::Cidr);
        Shape {
            family,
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
        let cidrs: Vec<IpNet> = match &self.node_port_addresses {
            NodePortAddresses::Primary => node_ip.map(IpNet::from).into_iter().collect(),
            NodePortAddresses::Cidrs(cidrs) => of_family(cidrs, family).collect(),
        };
        let all_selected = match &self.node_port_addresses {
            // An IP that is unknown selects nothing.
            NodePortAddresses::Primary => false,
            NodePortAddresses::Cidrs(_) => {
                cidrs.is_empty() || cidrs.iter().any(|cidr| cidr.prefix_len() == 0)
            }
        };
        // Each address multiplies the slots of every NodePort, so "all" leaves
        // out those that no client would use: one per pod, or one per Service.
        let selected = |ip: &IpAddr| match all_selected {
            true => !is_link_local(*ip) && !service_cidrs.iter().any(|cidr| cidr.contains(ip)),
            false => cidrs.iter().any(|cidr| cidr.contains(ip)),
        };
        let mut node_ports = interfaces.to_vec();
        node_ports.retain(|ip| Family::of(*ip) == family && !ip.is_loopback() && selected(ip));
        node_ports.sort();
        node_ports.dedup();
        Addresses {
            family,
            node_ip,
            node_ports,
            all_selected,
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
