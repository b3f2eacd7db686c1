//! Which conntrack entries no longer fit the routing.

use ipnet::IpNet;
use sluice_proto::conntrack::Flow;
use sluice_proto::netlink::Protocol;

use crate::routing::{Frontend, Routing, Target};

/// What routing says of the flows from one frontend to one target.
#[derive(Clone, Debug)]
pub enum Verdict {
    NoFrontend,
    NotServing,
    /// With the only sources that may begin such a flow, if not all may.
    Serving(Option<Vec<IpNet>>),
}

impl Verdict {
    pub fn of(routing: &Routing, frontend: Frontend, target: Target) -> Self {
        let Some((port, route, exposure)) = routing.route_of(frontend) else {
            return Self::NoFrontend;
        };
        if routing.membership(port, target).serving {
            Self::Serving(route.guard(exposure).map(<[_]>::to_vec))
        } else {
            Self::NotServing
        }
    }

    pub(super) fn is_stale(&self, flow: &Flow<'_>) -> bool {
        match self {
            Self::NoFrontend => flow.reply_source != flow.destination,
            Self::NotServing => true,
            Self::Serving(None) => false,
            Self::Serving(Some(sources)) => {
                let is_admitted = sources
                    .iter()
                    .any(|range| range.contains(&flow.source.ip()));
                !flow.replied && !is_admitted
            }
        }
    }
}

/// An established connection outlives its endpoint's removal, and its frontend.
pub(super) fn is_established(flow: &Flow<'_>) -> bool {
    flow.replied && flow.protocol != Protocol::Udp
}
