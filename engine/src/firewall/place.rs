//! Where the jump to Sluice's chain belongs: ahead of the firewall's defaults, and behind all else.
//!
//! kube-proxy puts its jump first, and leaves it to NetworkPolicy agents to get ahead again.
//! Here any rule that might be one of theirs keeps its say.

use std::ops::RangeInclusive;

use sluice_proto::iptables::{Rule, Table, Target};

use super::walk::{self, Packet, Verdict};

/// How many of the base chain's other rules may come before the jump.
///
/// It is a range, so that a program which keeps a harmless rule last starts no fight.
pub fn allowed(table: &Table, rules: &[&Rule], packets: &[Packet]) -> RangeInclusive<usize> {
    let drops_the_rest = |rule: &&Rule| {
        let mut verdicts = packets.iter().map(|p| walk::verdict(table, rule, p));
        verdicts.any(|verdict| verdict == Some(Verdict::Drop))
    };
    let is_the_firewalls = |rule: &Rule| {
        let closes = |packet| walk::closes_an_interface(rule, packet);
        is_ufws(rule) || packets.iter().any(closes)
    };
    let may_be_a_policy = |rule: &&Rule| {
        let is_harmless = matches!(rule.target, Target::Accept | Target::Continue);
        !is_harmless && !is_the_firewalls(rule)
    };
    let end = rules.iter().position(drops_the_rest).unwrap_or(rules.len());
    let last_policy = rules[..end].iter().rposition(may_be_a_policy);
    let earliest = last_policy.map_or(0, |index| index + 1);
    let latest = (earliest..end).find(|&index| is_the_firewalls(rules[index]));
    earliest..=latest.unwrap_or(end)
}

/// Behind these, a packet that Sluice accepts would already be logged as blocked.
fn is_ufws(rule: &Rule) -> bool {
    let Target::Jump(chain) = &rule.target else {
        return false;
    };
    let name = chain.as_bytes();
    name.starts_with(b"ufw-") || name.starts_with(b"ufw6-")
}
