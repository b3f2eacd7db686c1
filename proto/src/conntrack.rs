//! Connection tracking: dumping flows and deleting them.

use std::net::{IpAddr, SocketAddr};

use netlink_bindings::conntrack::{ConntrackAttrs, IterableTupleAttrs, PushConntrackAttrs};
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{finalize_nested_header, push_nested_header};

use self::status::SEEN_REPLY;
use crate::netlink::{ACK, DUMP, Data, Error, Family, Protocol, Request, nested};

/// `NFNL_SUBSYS_CTNETLINK`, and `enum cntl_msg_types` within it.
const NEW: u16 = 1 << 8;
const GET: u16 = NEW + 1;
const DELETE: u16 = NEW + 2;

/// `NFNLGRP_CONNTRACK_NEW`: the group that hears of each entry as it is made.
pub const NEW_FLOWS: u32 = 1;

/// `CTA_TUPLE_ORIG`.
const TUPLE_ORIG: u16 = 1;

/// `enum ip_conntrack_status`.
pub mod status {
    pub const SEEN_REPLY: u32 = 1 << 1;
    /// For TCP, the handshake is complete.
    pub const ASSURED: u32 = 1 << 2;
    /// The entry is in the table, so this is not the flow's first packet.
    pub const CONFIRMED: u32 = 1 << 3;
    pub const DNAT: u32 = 1 << 5;
    /// The entry has been deleted.
    pub const DYING: u32 = 1 << 9;
}

/// Narrows a dump inside the kernel. An older kernel may send more than was asked for.
///
/// There is no filter by address: some kernels invert it for IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub family: Family,
    pub protocol: Protocol,
    /// The original destination port.
    pub port: Option<u16>,
    pub unreplied_only: bool,
}

impl Filter {
    pub fn request(self) -> Request {
        const BY_PROTOCOL: u32 = 1 << 3;
        const BY_DESTINATION_PORT: u32 = 1 << 5;
        let mut attributes = Vec::new();
        let tuple = PushConntrackAttrs::new(&mut attributes).nested_tuple_orig();
        let mut proto = tuple
            .nested_tuple_proto()
            .push_proto_num(self.protocol as u8);
        let mut by = BY_PROTOCOL;
        if let Some(port) = self.port {
            proto = proto.push_proto_dst_port(port);
            by |= BY_DESTINATION_PORT;
        }
        let mut request = proto.end_nested().end_nested();
        if self.unreplied_only {
            request = request.push_status(0).push_status_mask(SEEN_REPLY);
        }
        request
            .nested_filter()
            .push_orig_flags(by)
            .push_reply_flags(0);
        Request::new(GET, DUMP, self.family, attributes)
    }
}

/// Asks for the entry that has these addresses in either direction. It fails with `ENOENT` if none has.
pub fn get(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Request {
    let mut attributes = Vec::new();
    let tuple = PushConntrackAttrs::new(&mut attributes).nested_tuple_orig();
    let ips = match source.ip() {
        IpAddr::V4(ip) => tuple.nested_tuple_ip().push_ip_v4_src(ip),
        IpAddr::V6(ip) => tuple.nested_tuple_ip().push_ip_v6_src(ip),
    };
    let ips = match destination.ip() {
        IpAddr::V4(ip) => ips.push_ip_v4_dst(ip),
        IpAddr::V6(ip) => ips.push_ip_v6_dst(ip),
    };
    ips.end_nested()
        .nested_tuple_proto()
        .push_proto_num(protocol as u8)
        .push_proto_src_port(source.port())
        .push_proto_dst_port(destination.port());
    Request::new(GET, ACK, Family::of(source.ip()), attributes)
}

/// A conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow<'a> {
    pub protocol: Protocol,
    pub source: SocketAddr,
    /// Where the client sent its packets.
    pub destination: SocketAddr,
    /// Where they go after translation.
    pub reply_source: SocketAddr,
    /// The client, as the endpoint sees it.
    pub reply_destination: SocketAddr,
    pub replied: bool,
    pub state: State,
    pub identity: Identity<'a>,
}

/// How far a TCP connection has come in ending. A flow of another protocol is always open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Open,
    /// The client has closed its end, and the endpoint has not.
    ClosedByClient,
    /// The endpoint has closed its end.
    Closing,
    Closed,
}

impl State {
    /// Takes the attributes of an entry.
    fn read(entry: &[u8]) -> Self {
        const TCP_STATE: &[u16] = &[4, 1, 1];
        const TCP_FLAGS_ORIGINAL: &[u16] = &[4, 1, 4];
        const CLOSE_INIT: u8 = 4;
        // `enum tcp_conntrack`
        const FIN_WAIT: u8 = 4;
        const CLOSE_WAIT: u8 = 5;
        const LAST_ACK: u8 = 6;
        const TIME_WAIT: u8 = 7;
        const CLOSE: u8 = 8;
        let byte = |path| nested(entry, path)?.first().copied();
        let is_by_client = || byte(TCP_FLAGS_ORIGINAL).is_some_and(|it| it & CLOSE_INIT != 0);
        match byte(TCP_STATE) {
            Some(FIN_WAIT | CLOSE_WAIT) if is_by_client() => Self::ClosedByClient,
            Some(FIN_WAIT | CLOSE_WAIT | LAST_ACK) => Self::Closing,
            Some(TIME_WAIT | CLOSE) => Self::Closed,
            _ => Self::Open,
        }
    }
}

/// What names one entry, and no later entry with the same addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity<'a> {
    tuple: &'a [u8],
    zone: Option<u16>,
    id: u32,
}

impl<'a> Flow<'a> {
    /// `None` for a protocol that Services do not use.
    pub fn read(data: Data<'a>) -> Result<Option<Self>, Error> {
        if data.kind != NEW {
            return Ok(None);
        }
        let entry = ConntrackAttrs::new(data.attributes);
        let original = entry.get_tuple_orig()?;
        let number = original.get_tuple_proto()?.get_proto_num()?;
        let Some(protocol) = Protocol::from_number(number) else {
            return Ok(None);
        };
        let (source, destination) = addresses(&original)?;
        let (reply_source, reply_destination) = addresses(&entry.get_tuple_reply()?)?;
        Ok(Some(Self {
            protocol,
            source,
            destination,
            reply_source,
            reply_destination,
            replied: entry.get_status()? & SEEN_REPLY != 0,
            state: State::read(data.attributes),
            identity: Identity {
                tuple: original.get_buf(),
                zone: entry.get_zone().ok(),
                id: entry.get_id()?,
            },
        }))
    }

    /// The request fails with `ENOENT` if the entry has gone meanwhile.
    pub fn delete(&self) -> Request {
        let Identity { tuple, zone, id } = self.identity;
        let mut request = PushConntrackAttrs::new(Vec::new()).push_id(id);
        if let Some(zone) = zone {
            request = request.push_zone(zone);
        }
        // The tuple is always there: a request without one would flush the table.
        let buffer = request.as_vec_mut();
        let start = push_nested_header(buffer, TUPLE_ORIG);
        buffer.extend(tuple);
        finalize_nested_header(buffer, start);
        let family = Family::of(self.destination.ip());
        Request::new(DELETE, ACK, family, request.end_nested())
    }
}

/// The nested attributes that lead to a source address of this family, from the outside in.
pub fn source_attribute(source: IpAddr) -> [u16; 3] {
    const TUPLE_IP: u16 = 1;
    const V4_SRC: u16 = 1;
    const V6_SRC: u16 = 3;
    let address = if source.is_ipv4() { V4_SRC } else { V6_SRC };
    [TUPLE_ORIG, TUPLE_IP, address]
}

fn addresses(tuple: &IterableTupleAttrs<'_>) -> Result<(SocketAddr, SocketAddr), Error> {
    let (ips, ports) = (tuple.get_tuple_ip()?, tuple.get_tuple_proto()?);
    let (source, destination): (IpAddr, IpAddr) = match ips.get_ip_v4_src() {
        Ok(source) => (source.into(), ips.get_ip_v4_dst()?.into()),
        Err(_) => (ips.get_ip_v6_src()?.into(), ips.get_ip_v6_dst()?.into()),
    };
    Ok((
        SocketAddr::new(source, ports.get_proto_src_port()?),
        SocketAddr::new(destination, ports.get_proto_dst_port()?),
    ))
}
