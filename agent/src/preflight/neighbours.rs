//! Other programs' rules and settings that matter to Sluice. They are reported, never changed.

use std::fs;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{ListedChain, Name};

use super::Finding;
use crate::kernel::addresses::{IPVS_INTERFACE, interface_index};
use crate::kernel::{self, Socket};

/// kube-proxy's table in the one mode, and its main chain in the others.
const NFTABLES_MODE: Name = Name::fixed("kube-proxy");
const IPTABLES_MODE: Name = Name::fixed("KUBE-SERVICES");

const REMOVE_KUBE_PROXY: &str =
    "once Sluice serves, stop kube-proxy and run `kube-proxy --cleanup` on this node";

pub fn check() -> Vec<Finding> {
    let mut findings = Vec::new();
    for family in kernel::families() {
        findings.extend(rules(family, &Chains::read(family)));
    }
    if read("/proc/sys/net/ipv4/conf/all/route_localnet").trim() == "1" {
        findings.push(Finding::warning(
            "route_localnet is set, as kube-proxy's iptables mode does for NodePorts on \
             127.0.0.1, which Sluice does not serve",
            "point such clients at the node's IP; then, if nothing else needs it, run \
             `sysctl net.ipv4.conf.all.route_localnet=0` before removing kube-proxy's rules",
        ));
    }
    if interface_index(IPVS_INTERFACE).is_some() {
        findings.push(Finding::warning(
            format!(
                "the interface {IPVS_INTERFACE} is left from kube-proxy's IPVS mode, and makes \
                 Service IPs look like the node's own"
            ),
            REMOVE_KUBE_PROXY,
        ));
    }
    if has_legacy_iptables() {
        findings.push(Finding::warning(
            "legacy iptables is in use, whose rules Sluice cannot read",
            "look at `iptables-legacy-save` for a FORWARD policy of DROP, and for KUBE-SERVICES",
        ));
    }
    findings
}

/// Whether kube-proxy has written rules here, in any mode, as far as can be seen.
pub fn has_kube_proxy_rules() -> bool {
    let mut all = kernel::families().into_iter().map(Chains::read);
    all.any(|chains| chains.has_table(NFTABLES_MODE) || chains.has(IPTABLES_MODE))
        || has_legacy_iptables()
}

fn has_legacy_iptables() -> bool {
    let names = ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"];
    names.into_iter().any(|path| !read(path).is_empty())
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// Every program's chains, each with its table.
struct Chains(Vec<(Name, ListedChain)>);

impl Chains {
    /// Whether nftables can be read at all is another check's business.
    fn read(family: Family) -> Self {
        let chains = Socket::open().and_then(|mut socket| socket.chains(family));
        Self(chains.unwrap_or_default())
    }

    fn has_table(&self, name: Name) -> bool {
        self.0.iter().any(|(table, _)| *table == name)
    }

    fn has(&self, name: Name) -> bool {
        self.0.iter().any(|(_, chain)| chain.name == name)
    }
}

fn rules(family: Family, chains: &Chains) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (table, chain) in chains.0.iter().filter(|(_, chain)| chain.drops_forwarded()) {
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
    if chains.has_table(NFTABLES_MODE) {
        let problem = format!(
            "kube-proxy's table {family} kube-proxy is present, slows every commit, and answers \
             for Services that have since been deleted"
        );
        findings.push(Finding::warning(problem, REMOVE_KUBE_PROXY));
    }
    if chains.has(IPTABLES_MODE) {
        let problem = format!(
            "kube-proxy's iptables rules (KUBE-SERVICES, {family}) are present, slow every commit, \
             and answer for Services that have since been deleted"
        );
        findings.push(Finding::warning(problem, REMOVE_KUBE_PROXY));
    }
    if chains.has_table(Name::fixed("calico")) {
        findings.push(Finding::warning(
            format!(
                "Calico's table {family} calico is present, and Calico may choose its nftables \
                 mode by looking for kube-proxy's table"
            ),
            "set nftablesMode to Enabled in Calico's FelixConfiguration before that table goes",
        ));
    }
    findings
}
