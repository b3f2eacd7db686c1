//! Notices dead endpoints from the packets of their clients, and gives a client a second try.
//!
//! The chains are always there, so that switching failover on only refills them. They are
//! empty until then: a kernel may lack their expressions.

use std::time::Duration;

use sluice_proto::conntrack::status::{ASSURED, CONFIRMED, DYING, SEEN_REPLY};
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Statement::{self, In, NotIn, Reply, Status, Update};
use sluice_proto::nftables::{Chain, Interface, Rule, Selector, Set};
use sluice_proto::nftables::{Element, Operation, Storage};
use sluice_proto::packet::{self, ACK, RST, SYN, Unreachable};

use super::{DROP, ORIGINAL, RETURN, Rules, flags, goto, jump, regular};
use crate::routing::Resets;
use crate::table::sets::{FRONTEND, SetId};
use crate::table::{Scope, Unit};

/// The nflog group on which the agent hears of packets.
pub const LOG_GROUP: u16 = 0x51d0;

/// For each rule that logs. It bounds what a flood can cost the agent.
const LOGS_PER_SECOND: u32 = 200;

/// A client whose SYNs come further apart has each of its resets kept from it.
const RETRIED: Duration = Duration::from_secs(10);

/// As long as a client waits before it repeats its SYN, so that by then a dead endpoint's
/// last answer is forgotten.
const ANSWERED: Duration = Duration::from_secs(1);

/// Long enough for a client that connects seldom, and short for one that a new policy shuts out.
const SERVED: Duration = Duration::from_secs(10);

const BETWEEN_SAMPLES: Duration = Duration::from_millis(500);

/// The frontend of the flow that an ICMP error is about.
const QUOTED: &[Selector] = &[
    Selector::OriginalDaddr,
    Selector::CtProtocol,
    Selector::OriginalDport,
];

const TCP: Statement<'_> = Statement::Protocol(Protocol::Tcp);
const UDP: Statement<'_> = Statement::Protocol(Protocol::Udp);
const LIMIT: Statement<'_> = Statement::Limit(LOGS_PER_SECOND);
const LOG: Statement<'_> = Statement::Log(LOG_GROUP);
const UNANSWERED: Statement<'_> = Status {
    mask: SEEN_REPLY,
    set: 0,
};
const DELETED: Statement<'_> = Status {
    mask: DYING,
    set: DYING,
};

/// The output hook has seen such a packet already.
const LOOPED_BACK: &[Statement<'_>] = &[Statement::Iifname(Interface::Named("lo")), RETURN];

/// Adds a key to `retried`, as the rules do.
pub fn note_as_retried(family: Family, key: Element) -> Unit {
    let set = Set {
        storage: Storage::Timeout(RETRIED),
        ..SetId::Retried.set()
    };
    Unit {
        family,
        scope: Scope::Table,
        operations: vec![Operation::AddElements(set, vec![key])],
    }
}

impl Rules<'_> {
    /// An established connection's packets fail the first test of each rule.
    pub(super) fn entering_failover(&self) -> Vec<Rule> {
        if self.0.failover.is_none() {
            return Vec::new();
        }
        let watched = SetId::Watched.set();
        let unreachable = Statement::DestinationUnreachable;
        let opening = Status {
            mask: CONFIRMED | ASSURED,
            set: CONFIRMED,
        };
        [
            self.rule(&[
                unreachable,
                Reply,
                In(QUOTED, &watched),
                goto("unreachable"),
            ]),
            self.rule(&[opening, goto("opening")]),
        ]
        .concat()
    }

    /// Logs a new UDP flow whose endpoint has answered nobody of late.
    pub(super) fn sampling(&self, protocol: Protocol) -> Vec<Rule> {
        if self.0.failover.is_none() || protocol != Protocol::Udp {
            return Vec::new();
        }
        self.rule(&[UDP, In(ORIGINAL, &SetId::Watched.set()), jump("sample")])
    }

    pub(super) fn failover(&self) -> [Chain; 6] {
        let mut chains = [
            self.opening(),
            self.answered(),
            self.refused(),
            self.unreachable(),
            self.retry_unreachable(),
            self.sample(),
        ];
        if self.0.failover.is_none() {
            chains.iter_mut().for_each(|chain| chain.rules.clear());
        }
        chains
    }

    /// For a flow that is past its first packet, and not established.
    fn opening(&self) -> Chain {
        let watched = SetId::Watched.set();
        let was_watched = || In(ORIGINAL, &watched);
        regular(
            "opening",
            [
                self.rule(&[TCP, flags(SYN | ACK), was_watched(), goto("answered")]),
                self.rule(&[UDP, Reply, was_watched(), goto("answered")]),
                // Conntrack deletes an entry whose SYN is answered by a reset.
                self.rule(&[
                    TCP,
                    flags(RST | ACK),
                    Reply,
                    DELETED,
                    was_watched(),
                    goto("refused"),
                ]),
                self.rule(&[
                    TCP,
                    flags(SYN),
                    UNANSWERED,
                    In(FRONTEND, &watched),
                    LIMIT,
                    LOG,
                ]),
            ],
        )
    }

    /// A rule for each set, since one that is full ends its rule.
    fn answered(&self) -> Chain {
        let note = |id: SetId, lasts| self.rule(&[Update(&id.set(), lasts)]);
        regular(
            "answered",
            [
                note(SetId::Answering, ANSWERED),
                note(SetId::Served, SERVED),
            ],
        )
    }

    /// A second reset passes, so that a Service without a live endpoint still refuses at once.
    fn refused(&self) -> Chain {
        let retried = SetId::Retried.set();
        let withhold = match self.0.failover {
            Some(Resets::Rewritten) => Statement::ClearAckseq,
            Some(Resets::Dropped) | None => DROP,
        };
        regular(
            "refused",
            [
                self.rule(LOOPED_BACK),
                self.rule(&[LIMIT, LOG]),
                self.rule(&[TCP, NotIn(ORIGINAL, &SetId::Failover.set()), RETURN]),
                self.rule(&[
                    TCP,
                    NotIn(retried.key, &retried),
                    Update(&retried, RETRIED),
                    withhold,
                ]),
            ],
        )
    }

    /// "Port unreachable" always passes: a firewall refuses in that way, and a client that is
    /// kept from it would wait a second.
    fn unreachable(&self) -> Chain {
        let failover = SetId::Failover.set();
        let log = |code| self.rule(&[Statement::Code(code), LIMIT, LOG]);
        let retry = |code| {
            self.rule(&[
                Statement::Code(code),
                Statement::CtProtocol(Protocol::Tcp),
                UNANSWERED,
                In(QUOTED, &failover),
                goto("retry-unreachable"),
            ])
        };
        regular(
            "unreachable",
            [
                self.rule(LOOPED_BACK),
                Unreachable::ALL.map(log).concat(),
                retry(Unreachable::Network),
                retry(Unreachable::Host),
            ],
        )
    }

    fn retry_unreachable(&self) -> Chain {
        const IP: &[Selector] = &[Selector::TransportWord(packet::quoted_sequence(Family::Ip))];
        const IP6: &[Selector] = &[Selector::TransportWord(packet::quoted_sequence(
            Family::Ip6,
        ))];
        let retried = Set {
            key: match self.0.family {
                Family::Ip => IP,
                Family::Ip6 => IP6,
            },
            ..SetId::Retried.set()
        };
        regular(
            "retry-unreachable",
            [
                // It is about a SYN that waited for a neighbour, and the client has been drawn anew.
                self.rule(&[DELETED, DROP]),
                self.rule(&[
                    NotIn(retried.key, &retried),
                    Update(&retried, RETRIED),
                    DROP,
                ]),
            ],
        )
    }

    /// The packet's destination is the endpoint by now.
    fn sample(&self) -> Chain {
        let sampled = SetId::Sampled.set();
        let rule = self.rule(&[
            NotIn(FRONTEND, &SetId::Answering.set()),
            NotIn(sampled.key, &sampled),
            Update(&sampled, BETWEEN_SAMPLES),
            LIMIT,
            LOG,
        ]);
        regular("sample", [rule])
    }
}
