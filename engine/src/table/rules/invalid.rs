//! Keeps a segment that conntrack finds invalid from ending its connection.
//!
//! The kernel does not translate such a segment, as when it is out of the window. So it comes to
//! a host that knows no such connection, whose reset fits the sender's socket exactly.

use std::time::Duration;

use sluice_proto::netlink::Protocol;
use sluice_proto::nftables::Chain;
use sluice_proto::nftables::Selector::{Daddr, Dport, Saddr, Sport};
use sluice_proto::nftables::Statement::{self, In};
use sluice_proto::packet::{ACK, RST};

use super::{DROP, Rules, flags, regular};
use crate::table::sets::{FRONTEND, SetId};

/// Longer than a round trip to any client.
const ROUND_TRIP: Duration = Duration::from_secs(3);

impl Rules<'_> {
    pub(super) fn invalid(&self) -> Chain {
        let tcp = Statement::Protocol(Protocol::Tcp);
        let frontends = SetId::Frontends.set();
        let strays = SetId::Strays.set();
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
        )
    }
}
