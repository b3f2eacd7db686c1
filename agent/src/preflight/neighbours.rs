//! Other programs' rules and settings that matter to Sluice.

use std::fs;

use sluice_proto::netlink::Family;

use super::Finding;
use crate::kernel::addresses::{IPVS_INTERFACE, interface_index};
use crate::kernel::{self, Error, Socket};
use crate::kube_proxy::rules::{self, Mode};

pub fn check(socket: &mut Socket) -> Result<Vec<Finding>, Error> {
    let mut findings = Vec::new();
    for family in kernel::families() {
        findings.extend(firewalls(socket, family)?);
        for mode in rules::modes(socket, family)? {
            findings.push(kube_proxy(mode, family));
        }
    }
    if interface_index(IPVS_INTERFACE).is_some() {
        findings.push(Finding::warning(
            format!(
                "the interface {IPVS_INTERFACE} is left from kube-proxy's IPVS mode, whose virtual \
                 servers Sluice cannot remove, and which answer for deleted Services"
            ),
            "once Sluice serves, stop kube-proxy and run `kube-proxy --cleanup` on this node",
        ));
    }
    if has_legacy_iptables() {
        findings.push(Finding::warning(
            "legacy iptables is in use, whose rules Sluice can neither read nor remove",
            "if `iptables-legacy-save` shows KUBE-SERVICES, stop kube-proxy once Sluice serves and \
             run `kube-proxy --cleanup` on this node; look there for a FORWARD policy of DROP too",
        ));
    }
    Ok(findings)
}

/// In a table that kube-proxy or a firewall would use.
fn has_legacy_iptables() -> bool {
    let lists = ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"];
    lists.into_iter().any(|path| {
        let tables = fs::read_to_string(path).unwrap_or_default();
        tables
            .lines()
            .any(|table| matches!(table, "nat" | "filter"))
    })
}

fn kube_proxy(mode: Mode, family: Family) -> Finding {
    let problem = match mode {
        Mode::Nftables => {
            format!("kube-proxy's table {family} kube-proxy is present, and slows every commit")
        }
        Mode::Iptables => format!(
            "kube-proxy's iptables rules (KUBE-SERVICES, {family}) are present, and slow every \
             commit; NodePorts on localhost end with them"
        ),
    };
    let fix = "once Sluice serves, stop kube-proxy: Sluice then removes its rules, without \
               `kube-proxy --cleanup`";
    Finding::warning(problem, fix)
}

fn firewalls(socket: &mut Socket, family: Family) -> Result<Vec<Finding>, Error> {
    let chains = socket.chains(family)?;
    let mut findings = Vec::new();
    for (table, chain) in chains.iter().filter(|(_, chain)| chain.drops_forwarded()) {
        findings.push(Finding::warning(
            format!(
                "the chain {} of the table {family} {table} has the policy DROP for FORWARD, and \
                 Sluice adds no rule that accepts Service traffic",
                chain.name
            ),
            "make sure that the CNI or the firewall accepts forwarded traffic to and from pods, \
             for example with `-m conntrack --ctstate DNAT -j ACCEPT`",
        ));
    }
    if chains.iter().any(|(table, _)| *table == rules::CALICO) {
        findings.push(Finding::warning(
            format!(
                "Calico's table {family} calico is present, and Calico may choose its nftables \
                 mode by looking for kube-proxy's table"
            ),
            "set nftablesMode to Enabled in Calico's FelixConfiguration, since that table does \
             not outlast a reboot",
        ));
    }
    Ok(findings)
}
