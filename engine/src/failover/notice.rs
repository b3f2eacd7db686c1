//! What a logged packet says about a client and its endpoint.

use std::net::SocketAddr;

use sluice_proto::conntrack::Flow;
use sluice_proto::netlink::Protocol;
use sluice_proto::packet::{Kind, Packet, Unreachable};

use crate::routing::{Frontend, Target};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Notice {
    /// A SYN is one that has been repeated. A datagram is a sample of those that may be unanswered.
    pub kind: Kind,
    pub protocol: Protocol,
    /// Without a conntrack entry, a masqueraded client has the node's address.
    pub client: SocketAddr,
    pub endpoint: Target,
    /// Known only from a conntrack entry, and a refused connection has none.
    pub frontend: Option<Frontend>,
    /// That of the client's SYN. It names a connection across its attempts.
    pub sequence: u32,
}

impl Notice {
    /// The source and destination by which to ask conntrack about a packet.
    pub fn tuple(packet: &Packet) -> Option<(SocketAddr, SocketAddr)> {
        match packet.kind {
            Kind::Syn => Some((packet.source, packet.destination)),
            // The quoted packet has been translated, so its reverse is the entry's reply.
            Kind::Error(_) => Some((packet.destination, packet.source)),
            Kind::Reset | Kind::Datagram => None,
        }
    }

    /// `None` for a SYN that has been answered meanwhile, or whose entry has gone.
    pub fn new(packet: &Packet, flow: Option<&Flow<'_>>) -> Option<Self> {
        let (client, endpoint) = match (packet.kind, flow) {
            (Kind::Syn, None | Some(Flow { replied: true, .. })) => return None,
            (_, Some(flow)) => (flow.source, flow.reply_source),
            (Kind::Reset, None) => (packet.destination, packet.source),
            (Kind::Datagram | Kind::Error(_), None) => (packet.source, packet.destination),
        };
        Some(Self {
            kind: packet.kind,
            protocol: packet.protocol,
            client,
            endpoint: endpoint.into(),
            frontend: flow.map(Frontend::of),
            sequence: packet.sequence,
        })
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self.kind, Kind::Reset | Kind::Error(Unreachable::Port))
    }

    /// Whether the flow still leads to this endpoint, and has not become a connection.
    pub fn is_stuck(&self, flow: &Flow<'_>) -> bool {
        let is_established = flow.replied && flow.protocol == Protocol::Tcp;
        Target::from(flow.reply_source) == self.endpoint && !is_established
    }
}
