//! Other programs' filter rules, in the terms of iptables.
//!
//! iptables has two back ends. Rules are read from either, and written to `nf_tables` alone.
//! Only the matches that Sluice has a use for are decoded.

mod edit;
mod expressions;
mod extensions;
pub mod legacy;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

pub use edit::{Accepted, Edit};
use ipnet::IpNet;

use crate::nftables::Name;

/// The table in which iptables accepts and drops.
pub const FILTER: Name = Name::fixed("filter");
pub const FORWARD: Name = Name::fixed("FORWARD");
pub const INPUT: Name = Name::fixed("INPUT");

/// The bits of `--ctstate`.
pub mod state {
    pub const ESTABLISHED: u16 = 1 << 1;
    pub const RELATED: u16 = 1 << 2;
    pub const NEW: u16 = 1 << 3;
    pub const DNAT: u16 = 1 << 7;
}

/// One family's chains, by name. A table that does not exist has none.
pub type Table = BTreeMap<Name, Chain>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// It is a base chain with the policy `DROP`.
    pub drops: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// Zero in the legacy back end.
    pub handle: u64,
    /// Comments and counters are left out.
    pub matches: Vec<Match>,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Match {
    Protocol(u8),
    Source(IpNet),
    Destination(IpNet),
    DestinationPorts(Vec<RangeInclusive<u16>>),
    /// `-i`, with a name or the start of one.
    InputInterface(Vec<u8>),
    /// `! -i`, with any name.
    OtherInputInterface,
    Mark {
        value: u32,
        mask: u32,
    },
    /// Any of these [`state`]s.
    State(u16),
    /// None of these.
    OtherState(u16),
    /// TCP's `--syn`.
    Syn,
    /// Any other kind, or negation.
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Accept,
    /// `DROP` or `REJECT`.
    Drop,
    Return,
    Jump(Name),
    Goto(Name),
    /// A program decides.
    Queue,
    /// None, or one that gives no verdict, such as `LOG`.
    Continue,
}

pub const TCP: u8 = crate::netlink::Protocol::Tcp as u8;
pub const UDP: u8 = crate::netlink::Protocol::Udp as u8;
