//! The statements that rules are written in.

use std::net::IpAddr;
use std::time::Duration;

use super::{Selector, Set, Verdict};
use crate::netlink::Protocol;
use crate::packet::Unreachable;

/// A match or an action. A match that fails ends its rule.
#[derive(Clone, Debug)]
pub enum Statement<'a> {
    /// `meta l4proto PROTOCOL`
    Protocol(Protocol),
    /// `ip saddr NETWORK/LENGTH`, or the same of another address.
    Prefix(Selector, IpAddr, u8),
    /// `fib saddr type local`
    FromLocal,
    /// `fib saddr type != local`
    NotFromLocal,
    /// `fib daddr type local`
    ToLocal,
    /// `fib daddr type != local`
    NotToLocal,
    /// `ct state invalid`
    Invalid,
    /// `ct status & MASK == SET`, with the bits of [`crate::conntrack::status`].
    Status {
        mask: u32,
        set: u32,
    },
    /// `ct direction reply`
    Reply,
    /// `ct protocol PROTOCOL`
    CtProtocol(Protocol),
    /// `icmp type destination-unreachable`, or the same of ICMPv6.
    DestinationUnreachable,
    /// `icmp code CODE`, for a packet that is known to be of that type.
    Code(Unreachable),
    /// `tcp flags & MASK == SET`, after a match of the protocol.
    TcpFlags {
        mask: u8,
        set: u8,
    },
    /// `iif 0`
    NoInputInterface,
    Iifname(Interface<'a>),
    NotIifname(Interface<'a>),
    Oifname(Interface<'a>),
    /// `KEY @SET`
    In(&'a [Selector], &'a Set),
    /// `KEY != @SET`
    NotIn(&'a [Selector], &'a Set),
    /// `KEY vmap @MAP`
    Vmap(&'a [Selector], &'a Set),
    /// `dnat to KEY map @MAP`. The values of the maps, in order, are an address and a port.
    Dnat(&'a [Selector], &'a [Set]),
    /// `update @MAP { KEY timeout TIMEOUT : DATA }`, with the map's own selectors.
    /// A set has no data.
    Update(&'a Set, Duration),
    /// `update @SET { KEY timeout TIMEOUT counter }`. It fails if a new element does not fit.
    Count(&'a [Selector], &'a Set, Option<Duration>),
    /// `delete @MAP { KEY : DATA }`, with the map's own selectors.
    Delete(&'a Set),
    /// `ct state & new == 0`
    NotNew,
    /// `meta mark set meta mark | BITS`
    SetMark(u32),
    /// `meta mark set meta mark & ~BITS`
    ClearMark(u32),
    /// `limit rate N/second burst N packets`
    Limit(u32),
    /// `log group GROUP`
    Log(u16),
    /// `tcp ackseq set 0`, after a match of the protocol.
    ClearAckseq,
    /// `masquerade fully-random`
    Masquerade,
    /// `reject`, with "port unreachable".
    Reject,
    /// `reject with tcp reset`
    Reset,
    Verdict(Verdict),
}

#[derive(Clone, Copy, Debug)]
pub enum Interface<'a> {
    Named(&'a str),
    Prefixed(&'a str),
}
