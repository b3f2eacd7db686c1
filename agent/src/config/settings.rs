//! The settings, once they have been checked.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use sluice_engine::routing::{DetectLocal, Failover, Hash, Mode, NodePortAddresses, Settings};
use sluice_proto::netlink::Family;

use super::document::Conntrack;
use super::scheduler::hash_of;
use crate::observe::logging::Logging;

/// The settings in force. Every value has been checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub node_name: String,
    pub mode: Mode,
    pub kubeconfig: Option<PathBuf>,
    /// A URL with a scheme and a host, and without a password.
    pub master: Option<Uri>,
    /// How often a small cluster's objects are compared with a list.
    pub config_sync_period: Duration,
    /// Replaces the Node's IP of its family. `None` stands for the wildcard.
    pub bind_address: Option<IpAddr>,
    pub bind_address_hard_fail: bool,
    /// `None` switches the server off.
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub detect_local: DetectLocal,
    pub node_port_addresses: NodePortAddresses,
    pub localhost_node_ports: bool,
    pub masquerade_all: bool,
    /// Priority of the postrouting chain that masquerades.
    pub masquerade_priority: i32,
    /// The bit that `masqueradeBit` selects.
    pub masquerade_mark: u32,
    /// A change that has waited twice this long makes the agent unhealthy.
    pub sync_period: Duration,
    /// The feature gate `PreferSameTrafficDistribution`.
    pub node_hints: bool,
    /// The feature gate `AllowServiceExternalIPs`.
    pub external_ips: bool,
    /// For Services without the annotation.
    pub failover: Failover,
    /// `ipvs.scheduler`, if it is set and the mode reads it.
    pub scheduler: Option<String>,
    pub conntrack: Conntrack,
    pub oom_score_adj: i32,
    pub logging: Logging,
    /// `None` switches the admin API off.
    pub admin_address: Option<SocketAddr>,
    /// How many Services may have series of their own.
    pub service_metrics: u16,
    pub probe_socket: Option<PathBuf>,
    /// How long to wait for another proxy after SIGTERM. Zero is not at all.
    pub hand_over: Duration,
}

impl Config {
    /// For Services that do not say how to balance.
    pub fn hash(&self) -> Option<Hash> {
        hash_of(self.scheduler.as_ref()?)
    }

    /// `families` are those that the kernel has.
    pub fn routing(&self, families: Vec<Family>) -> Settings {
        let listeners = [
            self.healthz_address,
            self.metrics_address,
            self.admin_address,
        ];
        Settings {
            families,
            mode: self.mode,
            bind_address: self.bind_address,
            detect_local: self.detect_local.clone(),
            node_port_addresses: self.node_port_addresses.clone(),
            localhost_node_ports: self.localhost_node_ports,
            masquerade_all: self.masquerade_all,
            masquerade_priority: self.masquerade_priority,
            masquerade_mark: self.masquerade_mark,
            listeners: listeners.into_iter().flatten().collect(),
        }
    }
}
