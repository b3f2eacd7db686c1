//! What a firewall that Sluice does not write to would drop.

use std::collections::BTreeSet;

use ipnet::IpNet;
use sluice_proto::iptables::{INPUT, Match, Table};
use sluice_proto::nftables::Name;

use super::walk::{KUBE_NODEPORTS, Packet, drops};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// Forwarded connections to any endpoint.
    Forwarding,
    /// Only those to endpoints that are no pods, such as the API server.
    ForwardingToHosts,
}

impl Obstacle {
    /// In a base chain of the forward hook. `pods` is their range, if it is known.
    pub fn to_forwarding(
        table: &Table,
        base: &Name,
        mark: u32,
        pods: Option<IpNet>,
    ) -> Option<Self> {
        let is_dropped = |endpoints| {
            let packets = Packet::forwarded(mark, endpoints);
            packets.iter().any(|packet| drops(table, base, packet))
        };
        match (is_dropped(None), is_dropped(pods)) {
            (false, _) => None,
            (true, false) => Some(Self::ForwardingToHosts),
            (true, true) => Some(Self::Forwarding),
        }
    }
}

/// Whether `INPUT` drops new TCP connections to a port.
pub fn closes_port(table: &Table, port: u16) -> bool {
    drops(table, &INPUT, &Packet::health_check(port))
}

/// The health check ports that kube-proxy's iptables mode has a rule for.
pub fn opened_by_kube_proxy(table: &Table) -> BTreeSet<u16> {
    let rules = table.get(&KUBE_NODEPORTS).map_or(&[][..], |it| &it.rules);
    let mut ports = BTreeSet::new();
    for condition in rules.iter().flat_map(|rule| &rule.matches) {
        if let Match::DestinationPorts(ranges) = condition {
            ports.extend(ranges.iter().map(|range| *range.start()));
        }
    }
    ports
}
