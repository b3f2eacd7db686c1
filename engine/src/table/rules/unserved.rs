//! What becomes of a packet that no endpoint takes. kube-proxy's modes differ in this.

use sluice_proto::conntrack::status::DNAT;
use sluice_proto::netlink::Protocol;
use sluice_proto::nftables::Selector::Daddr;
use sluice_proto::nftables::Statement::{self, In};
use sluice_proto::nftables::{Chain, Hook, Rule};

use super::counting::turn_away;
use super::{ACCEPT, DROP, LATE, OUTPUT_LATE, PREROUTING_LATE, RETURN, Rules, base, goto, regular};
use crate::routing::Mode;
use crate::table::sets::{FRONTEND, Refusal, SetId};

impl Rules<'_> {
    pub(super) fn refuse(&self) -> Chain {
        regular(
            "refuse",
            [
                // ICMP errors are rate-limited, and a client that gets none hangs.
                self.rule(&[Statement::Protocol(Protocol::Tcp), Statement::Reset]),
                self.rule(&[Statement::Reject]),
            ],
        )
    }

    /// For a Service address that nothing has translated. A real host may have that address.
    pub(super) fn unclaimed(&self) -> Vec<Chain> {
        let dropped = match self.0.mode {
            Mode::Iptables => return Vec::new(),
            Mode::Ipvs => &[][..],
            Mode::Nftables => &self.0.service_cidrs,
        };
        let cluster_ips = SetId::ClusterIps.set();
        let in_use = In(&[Daddr], &cluster_ips);
        let mut late = self.rule(&[in_use.clone(), goto("unclaimed")]);
        for cidr in dropped {
            let inside = Statement::Prefix(Daddr, cidr.network(), cidr.prefix_len());
            late.extend(self.rule(&[inside, goto("unclaimed")]));
        }
        vec![
            base(PREROUTING_LATE, Hook::Prerouting, LATE, late.clone()),
            base(OUTPUT_LATE, Hook::Output, LATE, late),
            regular(
                "unclaimed",
                [
                    // A node-local DNS cache, for one, listens on a cluster IP.
                    self.rule(&[Statement::ToLocal, RETURN]),
                    self.rule(&[in_use, turn_away(Refusal::UndefinedPort)]),
                    self.rule(&[DROP]),
                ],
            ),
        ]
    }

    /// For a frontend whose pool is empty.
    pub(super) fn without_endpoints(&self) -> Vec<Rule> {
        let mut rules = Vec::new();
        if self.0.mode == Mode::Iptables {
            // That mode does not judge external frontends in OUTPUT, or cluster IPs in INPUT.
            let external = SetId::External.set();
            rules.extend(self.rule(&[
                Statement::NoInputInterface,
                In(FRONTEND, &external),
                Statement::NotToLocal,
                ACCEPT,
            ]));
            rules.extend(self.rule(&[
                Statement::NotIn(FRONTEND, &external),
                Statement::ToLocal,
                Statement::NotFromLocal,
                ACCEPT,
            ]));
        }
        rules.extend(self.listed(SetId::Elsewhere, turn_away(Refusal::LocalPolicy)));
        rules.extend(self.rule(&[turn_away(Refusal::NoEndpoint)]));
        rules
    }

    /// Keeps what [`Self::without_endpoints`] has let out from being masqueraded.
    pub(super) fn leaving_unserved(&self) -> Vec<Rule> {
        if self.0.mode != Mode::Iptables {
            return Vec::new();
        }
        self.rule(&[
            Statement::Status { mask: DNAT, set: 0 },
            Statement::FromLocal,
            Statement::NotToLocal,
            RETURN,
        ])
    }
}
