//! Other programs' rules and settings that matter to Sluice.

use sluice_proto::netlink::Family;

use super::Finding;
use crate::kernel::addresses::{IPVS_INTERFACE, interface_index};
use crate::kernel::iptables::has_legacy_table;
use crate::kernel::{self, Error, Socket};
use crate::kube_proxy::rules::{self, Mode};

pub fn check(socket: &mut Socket) -> Result<Vec<Finding>, Error> {
    let mut findings = calico(socket)?;
    for family in kernel::families() {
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
    let has_legacy_nat = |family| has_legacy_table(family, "nat").unwrap_or(false);
    if Family::ALL.into_iter().any(has_legacy_nat) {
        findings.push(Finding::warning(
            "legacy iptables is in use, whose rules Sluice cannot remove",
            "if `iptables-legacy-save` shows KUBE-SERVICES, stop kube-proxy once Sluice serves and \
             run `kube-proxy --cleanup` on this node",
        ));
    }
    Ok(findings)
}

fn kube_proxy(mode: Mode, family: Family) -> Finding {
    let problem = match mode {
        Mode::Nftables => {
            format!("kube-proxy's table {family} kube-proxy is present, and slows every commit")
        }
        Mode::Iptables => format!(
            "kube-proxy's iptables rules (KUBE-SERVICES, {family}) are present, and slow every \
             commit"
        ),
    };
    let fix = "once Sluice serves, stop kube-proxy: Sluice then removes its rules, without \
               `kube-proxy --cleanup`";
    Finding::warning(problem, fix)
}

pub fn calico(socket: &mut Socket) -> Result<Vec<Finding>, Error> {
    let mut findings = Vec::new();
    for family in kernel::families() {
        if rules::has_calico(socket, family)? {
            findings.push(Finding::warning(
                format!(
                    "Calico's table {family} calico is present, and Calico may choose its nftables \
                     mode by looking for kube-proxy's table"
                ),
                "set nftablesMode to Enabled in Calico's FelixConfiguration, since that table does \
                 not outlast a reboot",
            ));
        }
    }
    Ok(findings)
}
