//! Keeps a segment that conntrack finds invalid from ending its connection.
//!
//! The kernel does not translate such a segment, as when it is out of the window. So it comes to
//! a host that knows no such connection, whose reset fits the sender's socket exactly.
//!
//! A valid packet meets one test of its state in each of these chains.

use std::time::Duration;

use sluice_proto::netlink::Protocol;
use sluice_proto::nftables::Selector::{Daddr, Dport, Saddr, Sport};
use sluice_proto::nftables::Statement::{self, In, TcpFlags};
use sluice_proto::nftables::{Chain, Hook};

use super::{DROP, Rules, filter, goto, regular};
use crate::table::sets::{FRONTEND, SetId};

/// Just behind conntrack.
const TRACKED: i32 = -199;

/// Longer than a round trip to any client.
const ROUND_TRIP: Duration = Duration::from_secs(3);

const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

impl Rules<'_> {
    pub(super) fn invalid(&self) -> [Chain; 3] {
        let tcp = Statement::Protocol(Protocol::Tcp);
        let frontends = SetId::Frontends.set();
        let strays = SetId::Strays.set();
        let entrance = |name, hook| {
            let rules = self.rule(&[Statement::Invalid, goto("invalid")]);
            filter(name, hook, TRACKED, rules)
        };
        let flags = |set| TcpFlags {
            mask: SYN | RST | ACK,
            set,
        };
        [
            entrance("prerouting-invalid", Hook::Prerouting),
            entrance("output-invalid", Hook::Output),
            regular(
                "invalid",
                [
                    self.rule(&[tcp.clone(), In(FRONTEND, &frontends), DROP]),
                    // An endpoint's segment looks like any on an asymmetric route, and must pass.
                    self.rule(&[
                        tcp.clone(),
                        flags(ACK),
                        Statement::Update(&strays, ROUND_TRIP),
                    ]),
                    // On an asymmetric route, the answer does not come this way.
                    self.rule(&[
                        tcp,
                        flags(RST),
                        In(&[Daddr, Dport, Saddr, Sport], &strays),
                        DROP,
                    ]),
                ],
            ),
        ]
    }
}
