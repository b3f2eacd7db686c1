//! Lets through an iptables firewall what kube-proxy's iptables and IPVS modes let through.
//!
//! An accept in Sluice's table cannot override a drop in another. So the table `filter` gets a
//! chain of Sluice's behind `FORWARD`, and one behind `INPUT`, if they would drop that traffic.

mod keeper;
mod obstacle;
mod place;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::BTreeSet;

pub use keeper::Keeper;
pub use obstacle::{Obstacle, closes_port, opened_by_kube_proxy};
use sluice_proto::iptables::{Accepted, Edit, FORWARD, INPUT, Rule, Table, Target};
use sluice_proto::nftables::Name;
use walk::Packet;

const OUR_FORWARD: Name = Name::fixed("SLUICE-FORWARD");
const OUR_INPUT: Name = Name::fixed("SLUICE-INPUT");

/// What must pass one base chain.
#[derive(Clone, Debug)]
pub struct Opening {
    base: Name,
    chain: Name,
    accepted: Vec<Accepted>,
    /// Stand for all that `accepted` covers.
    packets: Vec<Packet>,
}

impl Opening {
    /// For the connections that Sluice's table marks, and for the rest of their packets.
    pub fn forward(mark: u32) -> Self {
        Self {
            base: FORWARD,
            chain: OUR_FORWARD,
            accepted: vec![Accepted::Marked(mark), Accepted::Established],
            packets: Packet::forwarded(mark, None).into(),
        }
    }

    /// For the probes of load balancers.
    pub fn health_checks(ports: &BTreeSet<u16>) -> Self {
        Self {
            base: INPUT,
            chain: OUR_INPUT,
            accepted: ports.iter().copied().map(Accepted::TcpPort).collect(),
            packets: ports.iter().copied().map(Packet::health_check).collect(),
        }
    }

    /// Whether other programs' rules would drop any of it.
    pub fn is_needed(&self, table: &Table) -> bool {
        let mut packets = self.packets.iter();
        packets.any(|packet| walk::drops(table, &self.base, packet))
    }

    /// The base chain, if some of it would be dropped before the jump, which no policy may follow.
    pub fn hindered_in(&self, table: &Table) -> Option<&Name> {
        let rules = table.get(&self.base)?.rules.iter();
        let others: Vec<_> = rules.filter(|rule| !self.is_jump(rule)).collect();
        let is_too_late = || place::find(table, &others, &self.packets).is_too_late;
        (self.is_needed(table) && is_too_late()).then_some(&self.base)
    }

    /// The edits that put the chain and its jump right. A table that is right gets none.
    pub fn add_to(&self, table: &Table) -> Vec<Edit> {
        let Some(base) = table.get(&self.base).filter(|_| !self.accepted.is_empty()) else {
            return self.remove_from(table);
        };
        let mut edits = Vec::new();
        if !self.has_its_rules(table) {
            edits.push(Edit::AddChain(self.chain.clone()));
            edits.push(Edit::FlushChain(self.chain.clone()));
            let accept = |&accepted| Edit::Accept(self.chain.clone(), accepted);
            edits.extend(self.accepted.iter().map(accept));
        }

        let (jumps, others): (Vec<&Rule>, Vec<&Rule>) =
            base.rules.iter().partition(|rule| self.is_jump(rule));
        let allowed = place::find(table, &others, &self.packets).allowed;
        let position = base.rules.iter().position(|rule| self.is_jump(rule));
        let is_plain = matches!(jumps[..], [jump] if jump.matches.is_empty());
        if !(is_plain && position.is_some_and(|position| allowed.contains(&position))) {
            let delete = |jump: &&Rule| Edit::DeleteRule(self.base.clone(), jump.handle);
            edits.extend(jumps.iter().map(delete));
            edits.push(Edit::Jump {
                from: self.base.clone(),
                before: others.get(*allowed.end()).map(|rule| rule.handle),
                to: self.chain.clone(),
            });
        }
        edits
    }

    fn is_jump(&self, rule: &Rule) -> bool {
        matches!(&rule.target, Target::Jump(to) if *to == self.chain)
    }

    fn remove_from(&self, table: &Table) -> Vec<Edit> {
        remove(table, &self.chain)
    }

    fn has_its_rules(&self, table: &Table) -> bool {
        let Some(chain) = table.get(&self.chain) else {
            return false;
        };
        let wanted = self.accepted.iter().map(|accepted| accepted.matches());
        let found = chain.rules.iter().map(|rule| rule.matches.clone());
        found.eq(wanted) && chain.rules.iter().all(|rule| rule.target == Target::Accept)
    }
}

/// The edits that leave nothing of Sluice's in the table.
pub fn removal(table: &Table) -> Vec<Edit> {
    [remove(table, &OUR_FORWARD), remove(table, &OUR_INPUT)].concat()
}

fn remove(table: &Table, ours: &Name) -> Vec<Edit> {
    let mut edits = Vec::new();
    for (name, chain) in table {
        for rule in &chain.rules {
            if matches!(&rule.target, Target::Jump(to) | Target::Goto(to) if to == ours) {
                edits.push(Edit::DeleteRule(name.clone(), rule.handle));
            }
        }
    }
    if table.contains_key(ours) {
        edits.push(Edit::DeleteChain(ours.clone()));
    }
    edits
}
