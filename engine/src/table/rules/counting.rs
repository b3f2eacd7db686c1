//! Counts new connections and refusals. A count that fails changes no verdict.

use sluice_proto::nftables::Selector::{Daddr, Dport, L4proto, OriginalDaddr, OriginalDport};
use sluice_proto::nftables::Statement::{self, Count};
use sluice_proto::nftables::{Chain, Name, Rule, Selector, Verdict};

use super::{DROP, RETURN, Rules, chain, goto, regular};
use crate::table::sets::{RECENT, Refusal, SetId};

/// The endpoint and the frontend of a connection that has been translated. In the other order,
/// `nft` could not load its own listing.
const CONNECTION: &[Selector] = &[Daddr, Dport, OriginalDaddr, L4proto, OriginalDport];

/// Counts the packet, and then refuses or drops it.
pub(super) fn turn_away(why: Refusal) -> Statement<'static> {
    Statement::Verdict(Verdict::Goto(Name::fixed(why.name())))
}

impl Rules<'_> {
    pub(super) fn counting(&self) -> impl Iterator<Item = Chain> {
        let connections = SetId::Connections.set();
        let count = self.for_original(&[Count(CONNECTION, &connections, None), RETURN]);
        let refusing = Refusal::ALL.map(|why| self.turning_away(why));
        // The reset with which the table refuses a client passes the nat chains too.
        let reset = self.rule(&[Statement::Reply, RETURN]);
        let connecting = regular("count", [reset, count, self.uncounted()]);
        refusing.into_iter().chain([connecting])
    }

    fn turning_away(&self, why: Refusal) -> Chain {
        let clients = SetId::Clients(why).set();
        let refused = SetId::Refused(why).set();
        let verdict = match why {
            Refusal::NoEndpoint | Refusal::UndefinedPort => goto("refuse"),
            Refusal::LocalPolicy | Refusal::SourceRange => DROP,
        };
        let rules = [
            // A rule for each protocol leaves out ICMP, which has no port.
            self.for_original(&[Count(clients.key, &clients, Some(RECENT))]),
            self.rule(&[Count(refused.key, &refused, None), verdict.clone()]),
            self.uncounted(),
            self.rule(&[verdict]),
        ];
        chain(Name::fixed(why.name()), rules.concat())
    }

    fn uncounted(&self) -> Vec<Rule> {
        let uncounted = SetId::Uncounted.set();
        self.rule(&[Count(uncounted.key, &uncounted, None)])
    }
}
