//! kube-proxy's flags and configuration file, turned into checked settings.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

/// The settings in force. Every value has been checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
    pub master: Option<String>,
    /// Replaces the Node's IP of its family. `None` stands for the wildcard.
    pub bind_address: Option<IpAddr>,
    pub bind_address_hard_fail: bool,
    /// `None` switches the server off.
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub detect_local: DetectLocal,
    pub node_port_addresses: NodePortAddresses,
    pub masquerade_all: bool,
    /// Priority of the postrouting chain that masquerades.
    pub masquerade_priority: i32,
    /// A change that has waited twice this long makes the agent unhealthy.
    pub sync_period: Duration,
    /// The feature gate `PreferSameTrafficDistribution`.
    pub node_hints: bool,
    /// The feature gate `AllowServiceExternalIPs`.
    pub external_ips: bool,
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
