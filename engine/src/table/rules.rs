//! The chains that every table has. They depend on the node's shape, never on a Service.
//!
//! Most are nat chains, which only a connection's first packet passes. Those of [`invalid`],
//! [`failover`] and [`marking`] are behind filter chains.
//!
//! Few paths lead to a verdict map. For any new rule, the kernel walks the map once for each.

mod counting;
mod failover;
mod hashing;
mod invalid;
mod marking;
mod unserved;

use std::net::Ipv4Addr;
use std::time::Duration;

use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Selector::{Daddr, Dport, L4proto, Random, Saddr};
use sluice_proto::nftables::Statement::{self, In, Vmap};
use sluice_proto::nftables::{Base, Chain, ChainType, Hook, Interface, Name, Operation, Rule};
use sluice_proto::nftables::{Selector, Set, Verdict};
use sluice_proto::packet::{ACK, RST, SYN};

use self::counting::turn_away;
pub use self::failover::{LOG_GROUP, note_as_retried};
use super::sets::{FRONTEND, Lane, Refusal, SetId};
use crate::routing::{Detector, Shape};

const PREROUTING: Name = Name::fixed("prerouting");
const OUTPUT: Name = Name::fixed("output");
const PREROUTING_BEHIND: Name = Name::fixed("prerouting-behind");
const OUTPUT_BEHIND: Name = Name::fixed("output-behind");
const PREROUTING_LATE: Name = Name::fixed("prerouting-late");
const OUTPUT_LATE: Name = Name::fixed("output-late");

/// The chains that decide where a connection goes.
pub const ENTRANCES: [Name; 6] = [
    PREROUTING,
    OUTPUT,
    PREROUTING_BEHIND,
    OUTPUT_BEHIND,
    PREROUTING_LATE,
    OUTPUT_LATE,
];

/// Just behind conntrack.
const TRACKED: i32 = -199;
/// Just ahead of a kube-proxy that is still installed.
const EARLY: i32 = -101;
/// Just behind it.
const BEHIND: i32 = -99;
/// After any other proxy has had its turn.
const LATE: i32 = 100;

/// More than half of a class is filled, so ten misses in a row skew the choice by under 0.1 %.
const DRAWS: usize = 10;

/// Far longer than a packet takes from the first chain to the last.
const OFFER: Duration = Duration::from_secs(1);

/// How long another proxy counts as present after it has translated a connection.
const PRESENCE: Duration = Duration::from_secs(3600);

/// The frontend of a connection whose destination has been translated.
const ORIGINAL: &[Selector] = &[Selector::OriginalDaddr, L4proto, Selector::OriginalDport];

pub fn chains(shape: &Shape) -> Vec<Chain> {
    let rules = Rules(shape);
    let mut chains = Vec::from(rules.entering());
    chains.extend(rules.arriving());
    for lane in Lane::ALL {
        chains.push(rules.pick(lane));
        chains.extend(lane.classes().map(|class| rules.draw(lane, class)));
        let retried = lane.classes().filter(|&class| class > 1);
        chains.extend(retried.map(|class| rules.attempt(lane, class)));
    }
    chains.extend(rules.unclaimed());
    chains.push(rules.refuse());
    chains.extend(rules.remembering());
    chains.extend(rules.counting());
    chains.extend(rules.leaving());
    chains.extend(rules.tracked());
    chains.push(rules.invalid());
    chains.extend(rules.failover());
    if let Some(marking) = shape.marking {
        chains.extend(rules.marking(marking));
    }
    chains
}

pub fn chain(name: Name, rules: Vec<Rule>) -> Chain {
    Chain {
        name,
        base: None,
        rules,
    }
}

/// Replaces a chain's rules.
pub fn refill(Chain { name, rules, .. }: Chain) -> impl Iterator<Item = Operation> {
    let flush = Operation::FlushChain(name.clone());
    let add = move |rule| Operation::AddRule(name.clone(), rule);
    [flush].into_iter().chain(rules.into_iter().map(add))
}

fn regular<const N: usize>(name: &'static str, rules: [Vec<Rule>; N]) -> Chain {
    chain(Name::fixed(name), rules.concat())
}

fn base(name: Name, hook: Hook, priority: i32, rules: Vec<Rule>) -> Chain {
    attached(name, ChainType::Nat, hook, priority, rules)
}

fn filter(name: &'static str, hook: Hook, priority: i32, rules: Vec<Rule>) -> Chain {
    attached(Name::fixed(name), ChainType::Filter, hook, priority, rules)
}

fn attached(name: Name, r#type: ChainType, hook: Hook, priority: i32, rules: Vec<Rule>) -> Chain {
    let base = Some(Base {
        r#type,
        hook,
        priority,
    });
    Chain { name, base, rules }
}

fn goto(chain: &'static str) -> Statement<'static> {
    Statement::Verdict(Verdict::Goto(Name::fixed(chain)))
}

fn jump(chain: &'static str) -> Statement<'static> {
    Statement::Verdict(Verdict::Jump(Name::fixed(chain)))
}

/// Matches a segment that has just these of the flags SYN, RST and ACK.
fn flags(set: u8) -> Statement<'static> {
    let mask = SYN | RST | ACK;
    Statement::TcpFlags { mask, set }
}

const ACCEPT: Statement<'_> = Statement::Verdict(Verdict::Accept);
const RETURN: Statement<'_> = Statement::Verdict(Verdict::Return);
const DROP: Statement<'_> = Statement::Verdict(Verdict::Drop);

struct Rules<'a>(&'a Shape);

impl Rules<'_> {
    /// With the lease, the table goes before other proxies. Without, it serves what they leave.
    fn entering(&self) -> [Chain; 6] {
        let lease = SetId::Lease.set();
        let offered = SetId::Offered.set();
        let cluster_ips = SetId::ClusterIps.set();
        let external = SetId::External.set();
        let other_proxy = SetId::OtherProxy.set();
        let ahead = self.listed(SetId::Frontends, goto("ahead"));
        let behind = self.listed(SetId::Frontends, goto("behind"));
        let from_network = [self.guard_loopback(), ahead.clone()].concat();
        [
            base(PREROUTING, Hook::Prerouting, EARLY, from_network),
            base(OUTPUT, Hook::Output, EARLY, ahead),
            base(PREROUTING_BEHIND, Hook::Prerouting, BEHIND, behind.clone()),
            base(OUTPUT_BEHIND, Hook::Output, BEHIND, behind),
            regular(
                "ahead",
                [
                    self.rule(&[In(lease.key, &lease), goto("frontend")]),
                    self.rule(&[Statement::Update(&offered, OFFER)]),
                ],
            ),
            regular(
                "behind",
                [
                    // IPVS has its turn after every nat chain, and makes cluster IPs local for it.
                    self.rule(&[In(&[Daddr], &cluster_ips), Statement::ToLocal, RETURN]),
                    // kube-proxy's iptables mode leaves a client that it refuses untranslated, and
                    // drops it later. Cluster IPs stay served, in case that proxy has gone too.
                    self.rule(&[
                        In(other_proxy.key, &other_proxy),
                        In(FRONTEND, &external),
                        RETURN,
                    ]),
                    self.rule(&[goto("frontend")]),
                ],
            ),
        ]
    }

    /// Every packet passes these. Without failover, a valid one meets one test of its state.
    fn tracked(&self) -> [Chain; 2] {
        let mut rules = self.rule(&[Statement::Invalid, goto("invalid")]);
        rules.extend(self.entering_failover());
        [
            filter(
                "prerouting-tracked",
                Hook::Prerouting,
                TRACKED,
                rules.clone(),
            ),
            filter("output-tracked", Hook::Output, TRACKED, rules),
        ]
    }

    /// Under `route_localnet`, the kernel takes loopback addresses from any neighbour.
    ///
    /// This sees a destination before any translation, so a rule that leads to loopback on
    /// purpose still works, as that for kind's DNS does.
    fn guard_loopback(&self) -> Vec<Rule> {
        if self.0.family == Family::Ip6 {
            return Vec::new();
        }
        let network = Ipv4Addr::new(127, 0, 0, 0).into();
        let rule = |address| {
            self.rule(&[
                Statement::Prefix(address, network, 8),
                Statement::NotIifname(Interface::Named("lo")),
                DROP,
            ])
        };
        [rule(Daddr), rule(Saddr)].concat()
    }

    /// From a frontend to the choice of a lane.
    fn arriving(&self) -> [Chain; 3] {
        let offered = SetId::Offered.set();
        let allowed = Protocol::ALL.into_iter().flat_map(|protocol| {
            let set = SetId::Allowed(protocol).set();
            self.rule(&[Statement::Protocol(protocol), In(set.key, &set), RETURN])
        });
        [
            regular(
                "frontend",
                [
                    self.rule(&[Statement::Delete(&offered)]),
                    // A cluster IP has neither a guard nor a second lane.
                    self.listed(SetId::External, jump("external-frontend")),
                    self.rule(&[goto("pick")]),
                ],
            ),
            regular(
                "guard",
                [
                    allowed.collect(),
                    self.rule(&[turn_away(Refusal::SourceRange)]),
                ],
            ),
            regular(
                "external-frontend",
                [
                    self.listed(SetId::Guarded, jump("guard")),
                    self.rule(&[Statement::NotIn(FRONTEND, &SetId::LocalOnly.set()), RETURN]),
                    self.arriving_from_pod(RETURN),
                    self.rule(&[Statement::FromLocal, RETURN]),
                    self.rule(&[goto("local-pick")]),
                ],
            ),
        ]
    }

    fn pick(&self, lane: Lane) -> Chain {
        let draw = |class| Statement::Verdict(Verdict::Goto(lane.class_name("draw", class)));
        let mut rules = self.rule(&[Vmap(FRONTEND, &SetId::Pinned(lane).set())]);
        for class in lane.classes() {
            rules.extend(self.listed(SetId::Upto(lane, class), draw(class)));
        }
        // Also catches a packet that looked at the classes while its frontend moved.
        rules.extend(self.rule(&[draw(1)]));
        chain(lane.name("pick"), rules)
    }

    /// A draw that finds an empty slot goes on to the next rule.
    ///
    /// The classes do not cascade: the kernel allows 16 levels of chains.
    fn draw(&self, lane: Lane, class: u32) -> Chain {
        let attempt = |class| {
            let jump = Verdict::Jump(lane.class_name("try", class));
            self.rule(&[Statement::Verdict(jump)])
        };
        let first_slot = Statement::Verdict(Verdict::Goto(lane.class_name("draw", 1)));
        let rules = match class {
            // Twice: before Linux 6.17, a lookup that races a commit can miss.
            1 => vec![
                self.translate(lane, 1),
                self.translate(lane, 1),
                self.without_endpoints(),
            ],
            // Both slots are filled.
            2 => vec![attempt(2), self.rule(&[first_slot])],
            _ => {
                let mut rules = vec![self.hashing(lane, class)];
                rules.extend(vec![attempt(class); DRAWS]);
                rules.extend([attempt(class / 2), self.rule(&[first_slot])]);
                rules
            }
        };
        chain(lane.class_name("draw", class), rules.concat())
    }

    /// One draw, in a chain of its own so that few rules name the slots: the kernel checks
    /// each element that is added against every rule that uses its map.
    fn attempt(&self, lane: Lane, class: u32) -> Chain {
        chain(lane.class_name("try", class), self.translate(lane, class))
    }

    /// Sends the connection to a random one of the first slots, unless that is empty.
    fn translate(&self, lane: Lane, slots: u32) -> Vec<Rule> {
        let key = [Daddr, L4proto, Dport, Random(slots)];
        self.rule(&[Statement::Dnat(&key, &[SetId::Slots(lane).set()])])
    }

    /// Pins are written early, because the first chain that masquerades ends its hook.
    fn remembering(&self) -> Vec<Chain> {
        let frontends = SetId::Frontends.set();
        let mut enter = Vec::new();
        let mut chains = Vec::new();
        for protocol in Protocol::ALL {
            let [remember, local] = self.remember(protocol);
            enter.extend(self.rule(&[
                Statement::Protocol(protocol),
                In(ORIGINAL, &frontends),
                Statement::Verdict(Verdict::Goto(remember.name.clone())),
            ]));
            chains.extend([remember, local]);
        }
        for (name, hook) in [
            ("input-early", Hook::Input),
            ("postrouting-early", Hook::Postrouting),
        ] {
            chains.push(base(Name::fixed(name), hook, EARLY, enter.clone()));
        }
        chains
    }

    /// Rules that read the original port are tripled, and in shared chains so would the paths be.
    fn remember(&self, protocol: Protocol) -> [Chain; 2] {
        let name = |lane: Lane| Name::from(format!("{}-{protocol}", lane.name("remember")));
        let only = Statement::Protocol(protocol);
        let pin = |lane| self.rule(&[only.clone(), Vmap(ORIGINAL, &SetId::Pinning(lane).set())]);
        let main = [
            self.rule(&[jump("count")]),
            self.sampling(protocol),
            self.rule(&[
                only.clone(),
                In(ORIGINAL, &SetId::LocalOnly.set()),
                Statement::Verdict(Verdict::Jump(name(Lane::Local))),
            ]),
            pin(Lane::Main),
        ];
        let local = [
            self.leaving_from_pod(RETURN),
            self.rule(&[Statement::FromLocal, RETURN]),
            pin(Lane::Local),
            self.rule(&[ACCEPT]),
        ];
        [
            chain(name(Lane::Main), main.concat()),
            chain(name(Lane::Local), local.concat()),
        ]
    }

    /// Masquerading is decided from the original destination, and not from a packet mark.
    fn leaving(&self) -> [Chain; 5] {
        let Shape {
            masquerade_priority: priority,
            ..
        } = *self.0;
        // A chain cannot change its priority. With a new name it overlaps its predecessor.
        let name = format!("postrouting-at-{priority}").into();
        let enter = self.was_listed(SetId::Frontends, goto("leaving"));
        let offered = SetId::Offered.set();
        let cluster_ips = SetId::ClusterIps.set();
        let other_proxy = SetId::OtherProxy.set();
        [
            base(name, Hook::Postrouting, priority, enter),
            regular(
                "leaving",
                [
                    self.rule(&[In(offered.key, &offered), goto("offered-leaving")]),
                    self.leaving_unserved(),
                    self.masquerading(Statement::Masquerade, goto("external-leaving")),
                ],
            ),
            regular(
                "external-leaving",
                [
                    self.was_listed(SetId::LocalOnly, goto("local-leaving")),
                    self.rule(&[Statement::Masquerade]),
                ],
            ),
            // The proxy that translated it also decides whether to masquerade it.
            regular(
                "offered-leaving",
                [self.rule(&[
                    // Two datagrams from one socket can race, and make one look offered.
                    Statement::Protocol(Protocol::Tcp),
                    In(&[Selector::OriginalDaddr], &cluster_ips),
                    Statement::NotIn(&[Daddr], &cluster_ips),
                    Statement::Update(&other_proxy, PRESENCE),
                ])],
            ),
            regular(
                "local-leaving",
                [
                    self.leaving_from_pod(RETURN),
                    self.rule(&[Statement::FromLocal, Statement::Masquerade]),
                ],
            ),
        ]
    }

    /// Acts on the connections that are masqueraded. `external` takes those to external frontends.
    fn masquerading(&self, action: Statement<'_>, external: Statement<'_>) -> Vec<Rule> {
        let always = self.rule(std::slice::from_ref(&action));
        let to_cluster_ip = match (self.0.masquerade_all, &self.0.detector) {
            (true, _) => always,
            (false, Some(_)) => [self.leaving_from_pod(RETURN), always].concat(),
            (false, None) => Vec::new(),
        };
        [
            self.hairpin(action),
            self.was_listed(SetId::External, external),
            to_cluster_ip,
        ]
        .concat()
    }

    /// Acts on an endpoint's connection to itself, on whichever node it is translated.
    fn hairpin(&self, action: Statement<'_>) -> Vec<Rule> {
        let equal = SetId::EqualBytes.set();
        // The last bytes differ most often, and the first lookup that fails ends the rule.
        let pairs: Vec<_> = Selector::address_bytes(self.0.family).rev().collect();
        let mut statements: Vec<_> = pairs.iter().map(|pair| In(pair, &equal)).collect();
        statements.push(action);
        self.rule(&statements)
    }

    fn rule(&self, statements: &[Statement<'_>]) -> Vec<Rule> {
        vec![Rule::new(self.0.family, statements)]
    }

    /// Acts if the packet's destination is a frontend in the set.
    fn listed(&self, set: SetId, action: Statement<'_>) -> Vec<Rule> {
        self.rule(&[In(FRONTEND, &set.set()), action])
    }

    /// Acts if the connection's original destination is a frontend in the set.
    fn was_listed(&self, set: SetId, action: Statement<'_>) -> Vec<Rule> {
        let set: Set = set.set();
        self.for_original(&[In(ORIGINAL, &set), action])
    }

    /// `nft` can only load `ct original proto-dst` in a rule that names one protocol.
    fn for_original(&self, statements: &[Statement<'_>]) -> Vec<Rule> {
        let rule = |protocol| self.rule(&[&[Statement::Protocol(protocol)], statements].concat());
        Protocol::ALL.into_iter().flat_map(rule).collect()
    }

    fn arriving_from_pod(&self, action: Statement<'_>) -> Vec<Rule> {
        match (&self.0.detector, self.pod_interface()) {
            (_, Some(interface)) => self.rule(&[Statement::Iifname(interface), action]),
            (Some(Detector::Cidr(cidr)), _) => {
                let inside = Statement::Prefix(Saddr, cidr.network(), cidr.prefix_len());
                self.rule(&[inside, action])
            }
            _ => Vec::new(),
        }
    }

    /// A packet that `br_netfilter` keeps on its bridge has no input interface any more.
    fn leaving_from_pod(&self, action: Statement<'_>) -> Vec<Rule> {
        let mut rules = self.arriving_from_pod(action.clone());
        if let Some(interface) = self.pod_interface() {
            rules.extend(self.rule(&[
                Statement::NoInputInterface,
                Statement::Oifname(interface),
                Statement::NotFromLocal,
                action,
            ]));
        }
        rules
    }

    fn pod_interface(&self) -> Option<Interface<'_>> {
        match self.0.detector.as_ref()? {
            Detector::Cidr(_) => None,
            Detector::Bridge(name) => Some(Interface::Named(name)),
            Detector::InterfacePrefix(prefix) => Some(Interface::Prefixed(prefix)),
        }
    }
}
