//! Firewalls that would drop Service traffic, and that Sluice does not or cannot open.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use itertools::Itertools;
use sluice_engine::firewall::{Obstacle, Opening, closes_port};
use sluice_engine::routing::{DetectLocal, Mode, Routing};
use sluice_proto::iptables::{FILTER, FORWARD, INPUT, Table};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Hook, ListedChain, Name};

use super::Finding;
use crate::config::Config;
use crate::kernel::iptables::{Tables, legacy_table};
use crate::kernel::{self, Error, Socket};

/// The API server's default range.
pub const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

/// For `--check`. Without `routing`, no health check port is known.
pub fn check(config: &Config, routing: Option<&Routing>) -> Result<Vec<Finding>, Error> {
    let mut socket = Socket::open()?;
    let mut findings = Vec::new();
    for family in kernel::families() {
        let snapshots = routing.into_iter().flat_map(Routing::snapshots);
        let of_family = snapshots.filter(|snapshot| snapshot.port.family == family);
        let ports = of_family
            .filter_map(|it| it.route.health_check_port)
            .collect();
        let found = Firewalls::read(&mut socket, config, family)?;
        findings.extend(found.obstacles(&ports));
        findings.extend(found.before_the_start(&mut socket, &ports));
    }
    // Both families find the same in a table of the family `inet`.
    Ok(findings
        .into_iter()
        .unique_by(ToString::to_string)
        .collect())
}

/// One family's firewalls.
pub struct Firewalls<'a> {
    config: &'a Config,
    family: Family,
    /// The table `filter` in each back end of iptables.
    pub filter: Table,
    pub legacy: Table,
    /// Only root may list the legacy tables.
    legacy_is_hidden: bool,
    others: Vec<Other>,
}

/// A base chain of another table, whose policy drops forwarded packets.
struct Other {
    /// With its family.
    table_name: String,
    base: Name,
    table: Table,
}

impl<'a> Firewalls<'a> {
    pub fn read(socket: &mut Socket, config: &'a Config, family: Family) -> Result<Self, Error> {
        let own = socket.chains(family)?;
        let inet = socket.chains_of(family, Tables::Inet)?;
        let drops = |chain: &ListedChain| chain.is_on(Hook::Forward) && chain.drops();
        let mut others = Vec::new();
        for (tables, kind, chains) in [
            (Tables::OfFamily, family.to_string(), &own),
            (Tables::Inet, "inet".to_owned(), &inet),
        ] {
            for (name, base) in chains.iter().filter(|(_, chain)| drops(chain)) {
                if (tables, name, &base.name) != (Tables::OfFamily, &FILTER, &FORWARD) {
                    others.push(Other {
                        table_name: format!("{kind} {name}"),
                        base: base.name.clone(),
                        table: socket.firewall(family, tables, name, chains)?,
                    });
                }
            }
        }
        let legacy = match legacy_table(family, &FILTER) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
            table => Some(table?),
        };
        Ok(Self {
            config,
            family,
            filter: socket.firewall(family, Tables::OfFamily, &FILTER, &own)?,
            legacy_is_hidden: legacy.is_none(),
            legacy: legacy.unwrap_or_default(),
            others,
        })
    }

    /// What Sluice does not open. It is an error where kube-proxy did. `ports` are the health
    /// check ports.
    pub fn obstacles(&self, ports: &BTreeSet<u16>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for Other {
            table_name,
            base,
            table,
        } in &self.others
        {
            if self.to_forwarding(table, base) == Some(Obstacle::Forwarding) {
                findings.push(Finding::warning(
                    format!(
                        "the chain {base} of the table {table_name} drops forwarded packets by \
                         default, and neither Sluice nor kube-proxy adds a rule there"
                    ),
                    "unless its rules let Service traffic pass, add `ct status dnat accept`",
                ));
            }
        }
        if self.config.mode == Mode::Nftables {
            findings.extend(self.unopened(&self.filter, ""));
            findings.extend(self.unopened(&self.legacy, "-legacy"));
        } else {
            findings.extend(self.openings(ports).filter_map(|it| self.hindrance(&it)));
            findings.extend(self.legacy_forwarding());
            findings.extend(self.legacy_health_checks(ports));
        }
        findings
    }

    /// What only matters before Sluice has the node.
    pub fn before_the_start(&self, socket: &mut Socket, ports: &BTreeSet<u16>) -> Vec<Finding> {
        let mut edits = Vec::new();
        for opening in self.openings(ports) {
            if opening.is_needed(&self.filter) {
                edits.extend(opening.add_to(&self.filter));
            }
        }
        let mut findings = Vec::new();
        if let Err(error) = socket.rehearse_edits(self.family, &edits) {
            findings.push(Finding::error(
                format!(
                    "{} drops Service traffic, and the kernel refuses the rules that would accept \
                     it: {error}",
                    self.program("")
                ),
                "load the modules nft_compat, nft_counter, xt_conntrack, xt_mark and xt_tcpudp",
            ));
        }
        if self.legacy_is_hidden {
            findings.push(Finding::warning(
                format!(
                    "only root can see whether {} drops Service traffic",
                    self.program("-legacy")
                ),
                "run `sluice --check` once as root",
            ));
        }
        findings.extend(self.bypassed_input());
        findings
    }

    /// None in nftables mode.
    fn openings(&self, ports: &BTreeSet<u16>) -> impl Iterator<Item = Opening> {
        let both = |mark| [Opening::forward(mark), Opening::health_checks(ports)];
        self.mark().into_iter().flat_map(both)
    }

    fn hindrance(&self, opening: &Opening) -> Option<Finding> {
        let base = opening.hindered_in(&self.filter)?;
        Some(Finding::error(
            format!(
                "{} drops Service traffic in {base} ahead of a rule that may be a NetworkPolicy's, \
                 which Sluice does not bypass",
                self.program("")
            ),
            format!("move the rules that close a whole interface or protocol to the end of {base}"),
        ))
    }

    /// kube-proxy's nftables mode leaves iptables alone, and so does Sluice in that mode.
    fn unopened(&self, table: &Table, back_end: &str) -> Option<Finding> {
        if self.to_forwarding(table, &FORWARD) != Some(Obstacle::Forwarding) {
            return None;
        }
        let program = self.program(back_end);
        Some(Finding::warning(
            format!(
                "{program} drops packets in FORWARD by default, and in nftables mode Sluice adds \
                 no rule that accepts Service traffic"
            ),
            format!(
                "unless the CNI accepts it, run `{program} -I FORWARD -m conntrack --ctstate DNAT \
                 -j ACCEPT`"
            ),
        ))
    }

    fn legacy_forwarding(&self) -> Option<Finding> {
        let obstacle = self.to_forwarding(&self.legacy, &FORWARD)?;
        let mark = self.mark()?;
        let program = self.program("-legacy");
        let problem = |what| {
            format!(
                "without kube-proxy's rules, {program} drops {what} in FORWARD, and Sluice cannot \
                 write to the legacy back end"
            )
        };
        let fix = format!(
            "add these to the firewall's own rules, after any NetworkPolicy's and before its last \
             DROP or REJECT: `{program} -A FORWARD -m mark --mark {mark:#x}/{mark:#x} -j ACCEPT` and \
             `{program} -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT`"
        );
        Some(match obstacle {
            Obstacle::ForwardingToHosts => Finding::warning(
                problem("Service traffic to endpoints that are no pods"),
                fix,
            ),
            Obstacle::Forwarding => Finding::error(problem("Service traffic"), fix),
        })
    }

    fn legacy_health_checks(&self, ports: &BTreeSet<u16>) -> Option<Finding> {
        let is_closed = |port: &&u16| closes_port(&self.legacy, **port);
        let closed: Vec<_> = ports.iter().filter(is_closed).collect();
        let first = closed.first()?;
        let program = self.program("-legacy");
        Some(Finding::error(
            format!(
                "without kube-proxy's rules, {program} drops load balancers' probes in {INPUT} \
                 (healthCheckNodePort {}), and Sluice cannot write to the legacy back end",
                closed.iter().join(", ")
            ),
            format!(
                "add a rule for each port, or for their range, to the firewall's own: \
                 `{program} -I {INPUT} -p tcp --dport {first} -j ACCEPT`"
            ),
        ))
    }

    /// IPVS takes its connections from `INPUT`, so a firewall there could close a NodePort.
    fn bypassed_input(&self) -> Option<Finding> {
        let closes = |table| closes_port(table, *NODE_PORTS.start());
        let is_closed = closes(&self.filter) || closes(&self.legacy);
        (self.config.mode == Mode::Ipvs && is_closed).then(|| {
            Finding::warning(
                format!(
                    "{} drops packets in {INPUT} by default, which NodePorts pass under IPVS and \
                     not under Sluice",
                    self.program("")
                ),
                "if that keeps a NodePort private, set nodePortAddresses, or drop it in the table raw",
            )
        })
    }

    fn to_forwarding(&self, table: &Table, base: &Name) -> Option<Obstacle> {
        Obstacle::to_forwarding(table, base, self.mark().unwrap_or(0), self.pods())
    }

    pub fn mark(&self) -> Option<u32> {
        let marking = self.config.routing(Vec::new()).marking();
        marking.map(|marking| marking.mark)
    }

    fn pods(&self) -> Option<IpNet> {
        let DetectLocal::ClusterCidr(cidrs) = &self.config.detect_local else {
            return None;
        };
        let mut cidrs = cidrs.iter().copied();
        cidrs.find(|cidr| Family::of(cidr.addr()) == self.family)
    }

    fn program(&self, back_end: &str) -> String {
        format!("{}tables{back_end}", self.family)
    }
}
