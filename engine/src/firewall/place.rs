//! Where the jump to Sluice's chain belongs: ahead of the firewall's defaults, and behind all else.
//!
//! kube-proxy puts its jump first, and leaves it to NetworkPolicy agents to get ahead again.
//! Here any rule that might be one of theirs keeps its say.

use std::ops::RangeInclusive;

use sluice_proto::iptables::{Rule, Table, Target};

use super::walk::{self, Packet, Verdict};

pub struct Place {
    /// How many of the base chain's other rules may come before the jump.
    ///
    /// It is a range, so that a program which keeps a harmless rule last starts no fight.
    pub allowed: RangeInclusive<usize>,
    /// A rule that may be a policy lies behind one that closes an interface, so the jump does too.
    pub is_too_late: bool,
}

pub fn find(table: &Table, rules: &[&Rule], packets: &[Packet]) -> Place {
    let drops_the_rest = |rule: &&Rule| {
        let mut verdicts = packets.iter().map(|p| walk::verdict(table, rule, p));
        verdicts.any(|verdict| verdict == Some(Verdict::Drop))
    };
    let closes = |rule: &&Rule| {
        let mut packets = packets.iter();
        packets.any(|packet| walk::closes_an_interface(table, rule, packet))
    };
    // Behind ufw's chains, a packet that Sluice accepts would already be logged as blocked.
    let is_the_firewalls = |index: usize| walk::is_ufws(rules[index]) || closes(&rules[index]);

    let end = rules.iter().position(drops_the_rest).unwrap_or(rules.len());
    let closed = rules[..end].iter().position(closes).unwrap_or(end);
    let may_be_a_policy = |&index: &usize| {
        let rule = rules[index];
        // A chain that drops nothing yet keeps its say too, unless that costs traffic.
        let has_a_say = match index < closed {
            true => !matches!(rule.target, Target::Accept | Target::Continue),
            false => packets.iter().any(|p| walk::may_drop(table, rule, p)),
        };
        has_a_say && !is_the_firewalls(index)
    };
    let earliest = (0..end).rfind(may_be_a_policy).map_or(0, |index| index + 1);
    let latest = (earliest..end).find(|&index| is_the_firewalls(index));
    Place {
        allowed: earliest..=latest.unwrap_or(end),
        is_too_late: closed < earliest,
    }
}
