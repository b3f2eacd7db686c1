//! Settings that do not fit this node.

use std::fmt;

use ipnet::IpNet;
use sluice_proto::netlink::Family;

use super::host::of_family;
use super::{Addresses, Node, Settings};
use super::{DetectLocal, NodePortAddresses};

#[derive(Clone, Debug, PartialEq)]
pub enum Mismatch {
    /// NodePorts answer nowhere: in one family, or with `None` in any.
    NoNodePortAddress {
        setting: NodePortAddresses,
        family: Option<Family>,
    },
    /// `clusterCIDR` does not hold this pod CIDR of the Node.
    PodCidrOutside(IpNet),
}

impl Mismatch {
    pub(super) fn all(settings: &Settings, node: &Node, addresses: &[Addresses]) -> Vec<Self> {
        let setting = &settings.node_port_addresses;
        let no_address = |family| Self::NoNodePortAddress {
            setting: setting.clone(),
            family,
        };
        let mut all = Vec::new();
        let is_closed = addresses.iter().all(|family| family.node_ports.is_empty());
        if is_closed && !is_localhost_alone(setting, addresses) {
            all.push(no_address(None));
        } else {
            let dead = addresses.iter().filter(|family| is_dead(setting, family));
            all.extend(dead.map(|addresses| no_address(Some(addresses.family))));
        }
        if let DetectLocal::ClusterCidr(cluster) = &settings.detect_local {
            let is_outside = |pods: &&IpNet| !cluster.iter().any(|cidr| cidr.contains(*pods));
            let outside = node.pod_cidrs.iter().filter(is_outside);
            all.extend(outside.copied().map(Self::PodCidrOutside));
        }
        all
    }

    /// Whether traffic is lost for certain. A CNI with its own IPAM ignores the Node's pod CIDRs.
    pub fn closes_node_ports(&self) -> bool {
        matches!(self, Self::NoNodePortAddress { .. })
    }

    pub fn fix(&self) -> &'static str {
        match self {
            Self::NoNodePortAddress {
                setting: NodePortAddresses { primary: true, .. },
                ..
            } => {
                "the Node must list an IP that one of this node's interfaces has; \
                 or give a CIDR that holds such an address"
            }
            Self::NoNodePortAddress { .. } => {
                "give `primary`, or a CIDR that holds an address of this node other than loopback"
            }
            Self::PodCidrOutside(_) => {
                "set clusterCIDR to the range of all pods, unless the CNI gives them addresses \
                 from pools of its own that clusterCIDR holds"
            }
        }
    }
}

fn is_localhost_alone(setting: &NodePortAddresses, addresses: &[Addresses]) -> bool {
    !setting.primary
        && setting.cidrs.iter().all(|cidr| cidr.addr().is_loopback())
        && addresses.iter().any(|family| !family.localhost.is_empty())
}

/// A family that the Node lacks, or that the setting keeps to loopback, is closed on purpose.
fn is_dead(setting: &NodePortAddresses, addresses: &Addresses) -> bool {
    let mut cidrs = of_family(&setting.cidrs, addresses.family);
    let is_wanted = setting.primary || cidrs.any(|cidr| !cidr.addr().is_loopback());
    is_wanted && addresses.node_ip.is_some() && addresses.node_ports.is_empty()
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoNodePortAddress { setting, family } => {
                let family = match family {
                    Some(Family::Ip) => "IPv4 ",
                    Some(Family::Ip6) => "IPv6 ",
                    None => "",
                };
                write!(
                    f,
                    "nodePortAddresses [{setting}] matches no {family}address of this node, \
                     so no {family}NodePort answers"
                )
            }
            Self::PodCidrOutside(cidr) => write!(
                f,
                "clusterCIDR does not hold the Node's pod CIDR {cidr}, \
                 so pods in that range count as outside clients"
            ),
        }
    }
}
