//! The frontends in the table `nat` of kube-proxy's iptables mode.

use std::net::IpAddr;

use sluice_engine::routing::Frontend;
use sluice_proto::iptables::{Match, Rule, Table, Target};
use sluice_proto::netlink::Protocol;
use sluice_proto::nftables::Name;

use super::node_ports;
use crate::kube_proxy::rules::{SERVICES, rank};

const NODE_PORTS: Name = Name::fixed("KUBE-NODEPORTS");

/// `own` are the node's addresses in the table's family.
pub fn frontends(nat: &Table, own: &[IpAddr]) -> Vec<Frontend> {
    let rules = |chain: &Name| nat.get(chain).map_or(&[][..], |chain| &chain.rules);
    let mut frontends = Vec::new();
    let mut addresses = Vec::new();
    for rule in rules(&SERVICES) {
        if rule.target == Target::Jump(NODE_PORTS) {
            addresses.extend(node_port_addresses(rule, own));
        } else if let Some((ip, (protocol, port))) = destination(rule).zip(service_port(rule)) {
            frontends.push(Frontend { ip, protocol, port });
        }
    }
    let ports = rules(&NODE_PORTS).iter().filter_map(service_port);
    frontends.extend(node_ports(&addresses, ports));
    frontends
}

/// The rule names one address, or takes all that are local. A second match then excludes loopback.
fn node_port_addresses(rule: &Rule, own: &[IpAddr]) -> Vec<IpAddr> {
    if let Some(ip) = destination(rule) {
        return vec![ip];
    }
    let has_loopback = rule.matches.len() == 1;
    let own = own.iter().copied();
    own.filter(|ip| has_loopback || !ip.is_loopback()).collect()
}

fn destination(rule: &Rule) -> Option<IpAddr> {
    rule.matches.iter().find_map(|condition| match condition {
        Match::Destination(network) => Some(network.addr()),
        _ => None,
    })
}

/// `None` unless the rule leads to the chain of a Service.
fn service_port(rule: &Rule) -> Option<(Protocol, u16)> {
    let Target::Jump(chain) = &rule.target else {
        return None;
    };
    rank(chain.as_bytes())?;
    let mut protocol = None;
    let mut port = None;
    for condition in &rule.matches {
        match condition {
            Match::Protocol(number) => protocol = Protocol::from_number(*number),
            Match::DestinationPorts(ranges) => port = ranges.first().map(|range| *range.start()),
            _ => {}
        }
    }
    protocol.zip(port)
}
