//! What both twins have in common besides a cluster: the mode, and other programs' rules.

use std::fmt;
use std::net::SocketAddr;

use clap::ValueEnum;
use serde_json::{Value, json};
use sluice_integration::{Family, Node, plan};

use crate::model::{Backend, HOST_PORT, TARGET_PORTS};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Setup {
    /// nftables mode
    Nftables,
    /// iptables mode
    Iptables,
    /// iptables mode, where INPUT and FORWARD have the policy DROP
    Firewall,
    /// The same, but all that comes from the pod CIDR is accepted
    PodFirewall,
}

impl Setup {
    pub fn is_iptables(self) -> bool {
        self != Self::Nftables
    }

    /// The seeds of a short run. Those of iptables mode cover four pod detectors between them.
    pub fn short_run(self) -> (u64, u64) {
        match self {
            Self::Nftables => (0, 5),
            Self::Iptables => (1, 2),
            Self::Firewall => (3, 1),
            Self::PodFirewall => (5, 1),
        }
    }

    /// The part of a `KubeProxyConfiguration` that depends on the mode.
    pub fn config(self, masquerade_all: bool) -> Value {
        let mode = if self.is_iptables() {
            "iptables"
        } else {
            "nftables"
        };
        json!({"mode": mode, mode: {"masqueradeAll": masquerade_all, "minSyncPeriod": "1ms"}})
    }

    /// Gives the node the rules that it has before a proxy starts, and no others.
    pub fn prepare(self, node: &Node) {
        node.netns.nft("flush ruleset");
        // kube-proxy's iptables mode leaves it on.
        node.netns.set_sysctl("ipv4/conf/all/route_localnet", "0");
        for (family, restore) in [
            (Family::V4, "iptables-restore"),
            (Family::V6, "ip6tables-restore"),
        ] {
            node.netns.nft(&host_port(node, family));
            if matches!(self, Self::Firewall | Self::PodFirewall) {
                node.netns.run(restore, &[], &self.firewall(family));
            }
        }
    }

    /// Opens only what the node needs to reach itself, its neighbours and the API server.
    fn firewall(self, family: Family) -> String {
        let mut rules = vec![
            "*filter".to_owned(),
            ":INPUT DROP".to_owned(),
            ":FORWARD DROP".to_owned(),
            "-A INPUT -i lo -j ACCEPT".to_owned(),
            "-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".to_owned(),
        ];
        // What passes a bridge counts as forwarded.
        for chain in ["INPUT", "FORWARD"] {
            if family == Family::V6 {
                for kind in ["neighbour-solicitation", "neighbour-advertisement"] {
                    rules.push(format!(
                        "-A {chain} -p icmpv6 --icmpv6-type {kind} -j ACCEPT"
                    ));
                }
            }
            if self == Self::PodFirewall {
                let pods = plan::PODS.cidr(family);
                rules.push(format!("-A {chain} -s {pods} -j ACCEPT"));
            }
        }
        rules.push("COMMIT\n".to_owned());
        rules.join("\n")
    }
}

/// A CNI's `hostPort`. It is translated like a Service's traffic, and is none.
fn host_port(node: &Node, family: Family) -> String {
    let (ip, pod) = (node.ips.get(family), Backend::Routed.ips().get(family));
    let pod = SocketAddr::new(pod, TARGET_PORTS[0]);
    let family = family.nft();
    format!(
        "table {family} host-ports {{
            chain prerouting {{
                type nat hook prerouting priority -100
                {family} daddr {ip} tcp dport {HOST_PORT} dnat to {pod}
                {family} daddr {ip} udp dport {HOST_PORT} dnat to {pod}
            }}
        }}"
    )
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("a name").get_name())
    }
}
