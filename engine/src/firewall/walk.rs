//! What a table does to a packet of which little is known.
//!
//! A rule that selects some clients, pods or interfaces is taken not to apply. So this finds
//! what a firewall does by default, and not what a NetworkPolicy does to one connection.

use std::collections::HashSet;

use ipnet::IpNet;
use sluice_proto::iptables::{Match, Rule, TCP, Table, Target, UDP, state};
use sluice_proto::nftables::Name;

use super::{OUR_FORWARD, OUR_INPUT};

pub const KUBE_NODEPORTS: Name = Name::fixed("KUBE-NODEPORTS");

/// Their accepts do not count: Sluice's are in question, and kube-proxy's do not outlast a reboot.
const PROXIES: [Name; 4] = [
    OUR_FORWARD,
    OUR_INPUT,
    Name::fixed("KUBE-FORWARD"),
    KUBE_NODEPORTS,
];

/// How CNIs name the node's end of a pod's link. A rule about one is a policy for that pod.
const POD_INTERFACES: [&str; 6] = ["azv", "cali", "eni", "gke", "lxc", "veth"];

/// The kernel allows no deeper nesting under `nf_tables`.
const MOST_JUMPS: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Packet {
    states: u16,
    mark: u32,
    source: Option<IpNet>,
    destination: Option<IpNet>,
    /// `None` for any protocol and port.
    tcp_port: Option<u16>,
}

impl Packet {
    /// The first packet of a translated connection, its reply, and the next. The endpoint lies
    /// in `endpoints`, if that is given.
    pub fn forwarded(mark: u32, endpoints: Option<IpNet>) -> [Self; 3] {
        let first = Self {
            states: state::NEW | state::DNAT,
            mark,
            destination: endpoints,
            ..Self::default()
        };
        let reply = Self {
            states: state::ESTABLISHED | state::DNAT,
            source: endpoints,
            ..Self::default()
        };
        let next = Self {
            states: state::ESTABLISHED | state::DNAT,
            destination: endpoints,
            ..Self::default()
        };
        [first, reply, next]
    }

    pub fn health_check(port: u16) -> Self {
        Self {
            states: state::NEW,
            tcp_port: Some(port),
            ..Self::default()
        }
    }

    fn matches(&self, rule: &Rule) -> Applies {
        let each = rule.matches.iter().map(|condition| self.meets(condition));
        each.min().unwrap_or(Applies::Always)
    }

    fn meets(&self, condition: &Match) -> Applies {
        let within = |ours: Option<IpNet>, theirs: &IpNet| match ours {
            Some(ours) if theirs.contains(&ours) => Applies::Always,
            _ => Applies::Sometimes,
        };
        match (condition, self.tcp_port) {
            (Match::State(states), _) => Applies::when(states & self.states != 0),
            (Match::OtherState(states), _) => Applies::when(states & self.states == 0),
            (Match::Syn, _) => Applies::when(self.states & state::NEW != 0),
            (Match::Mark { value, mask }, _) if self.mark & mask == *value => Applies::Always,
            (Match::Source(network), _) => within(self.source, network),
            (Match::Destination(network), _) => within(self.destination, network),
            (Match::Protocol(protocol), Some(_)) => Applies::when(*protocol == TCP),
            (Match::DestinationPorts(ranges), Some(port)) => {
                Applies::when(ranges.iter().any(|range| range.contains(&port)))
            }
            _ => Applies::Sometimes,
        }
    }
}

/// Whether a match holds for the packets that one [`Packet`] stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Applies {
    Never,
    Sometimes,
    Always,
}

impl Applies {
    fn when(holds: bool) -> Self {
        if holds { Self::Always } else { Self::Never }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
}

/// Whether a base chain drops the packet by default, or on a whole interface.
pub fn drops(table: &Table, base: &Name, packet: &Packet) -> bool {
    let Some(chain) = table.get(base) else {
        return false;
    };
    for rule in &chain.rules {
        if closes_an_interface(table, rule, packet) {
            return true;
        }
        if verdict(table, rule, packet) == Some(Verdict::Accept) {
            return false;
        }
    }
    chain.drops
}

/// Whether a rule drops the packet if it comes in on some interface that is no pod's, or for all
/// of TCP or of UDP. So does one that always drops it.
pub fn closes_an_interface(table: &Table, rule: &Rule, packet: &Packet) -> bool {
    closes(table, rule, packet, MOST_JUMPS)
}

fn closes(table: &Table, rule: &Rule, packet: &Packet, jumps: usize) -> bool {
    let holds = |condition: &Match| match condition {
        Match::InputInterface(name) => {
            let is_a_pods = |start: &&str| name.starts_with(start.as_bytes());
            !POD_INTERFACES.iter().any(is_a_pods)
        }
        Match::OtherInputInterface => true,
        Match::Protocol(TCP | UDP) => packet.meets(condition) != Applies::Never,
        _ => packet.meets(condition) == Applies::Always,
    };
    if !rule.matches.iter().all(holds) {
        return false;
    }
    if obey(table, &rule.target, packet, jumps) == Some(Verdict::Drop) {
        return true;
    }
    // In any other program's chains, a rule about an interface may be a policy.
    let Some(jumps) = jumps.checked_sub(1).filter(|_| is_ufws(rule)) else {
        return false;
    };
    for rule in rules_behind(table, rule) {
        if closes(table, rule, packet, jumps) {
            return true;
        }
        if follow(table, rule, packet, jumps).is_some() {
            break;
        }
    }
    false
}

pub fn is_ufws(rule: &Rule) -> bool {
    let Target::Jump(chain) = &rule.target else {
        return false;
    };
    let name = chain.as_bytes();
    name.starts_with(b"ufw-") || name.starts_with(b"ufw6-")
}

/// Whether the rule, or one in a chain that it leads to, drops any of the packets.
pub fn may_drop(table: &Table, rule: &Rule, packet: &Packet) -> bool {
    let mut entered = HashSet::new();
    let mut pending = vec![rule];
    while let Some(rule) = pending.pop() {
        if packet.matches(rule) == Applies::Never {
            continue;
        }
        match &rule.target {
            Target::Drop | Target::Queue => return true,
            Target::Jump(name) | Target::Goto(name) if entered.insert(name) => {
                pending.extend(rules_behind(table, rule));
            }
            _ => {}
        }
    }
    false
}

fn rules_behind<'a>(table: &'a Table, rule: &Rule) -> &'a [Rule] {
    let (Target::Jump(name) | Target::Goto(name)) = &rule.target else {
        return &[];
    };
    table.get(name).map_or(&[], |chain| &chain.rules)
}

/// `None` if the packet goes on to the next rule.
pub fn verdict(table: &Table, rule: &Rule, packet: &Packet) -> Option<Verdict> {
    follow(table, rule, packet, MOST_JUMPS)
}

fn follow(table: &Table, rule: &Rule, packet: &Packet, jumps: usize) -> Option<Verdict> {
    match (packet.matches(rule), &rule.target) {
        (Applies::Always, target) => obey(table, target, packet, jumps),
        // What follows is for the packets that do not return, so it is no default.
        (Applies::Sometimes, Target::Return) => Some(Verdict::Return),
        _ => None,
    }
}

fn obey(table: &Table, target: &Target, packet: &Packet, jumps: usize) -> Option<Verdict> {
    let enter = |name: &Name| {
        let chain = table.get(name).filter(|_| !PROXIES.contains(name))?;
        let jumps = jumps.checked_sub(1)?;
        let mut rules = chain.rules.iter();
        rules.find_map(|rule| follow(table, rule, packet, jumps))
    };
    match target {
        Target::Continue | Target::Queue => None,
        Target::Return => Some(Verdict::Return),
        Target::Accept => Some(Verdict::Accept),
        Target::Drop => Some(Verdict::Drop),
        Target::Jump(name) => enter(name).filter(|verdict| *verdict != Verdict::Return),
        Target::Goto(name) => enter(name).or(Some(Verdict::Return)),
    }
}
