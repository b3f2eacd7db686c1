//! Matches and targets of x_tables. Both back ends carry them as C structs, in host byte order.

use std::ffi::CStr;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Match, Target};

/// In `xt_conntrack_mtinfo3`, and in revision 2.
mod conntrack {
    pub const MATCH_FLAGS: usize = 146;
    pub const INVERT_FLAGS: usize = 148;
    pub const STATES: usize = 150;
    pub const SIZE: usize = 168;
    pub const BY_STATE: u16 = 1;
    /// The rule was written with `-m state`.
    pub const ALIAS: u16 = 1 << 13;
}

/// A match as the kernel takes it. `info` is padded to eight bytes.
pub(super) struct Extension {
    pub name: &'static CStr,
    pub revision: u32,
    pub info: Vec<u8>,
}

impl Extension {
    /// `-m mark --mark BITS/BITS`
    pub fn mark(bits: u32) -> Self {
        let mut info = [bits.to_ne_bytes(), bits.to_ne_bytes()].concat();
        info.resize(16, 0);
        Self {
            name: c"mark",
            revision: 1,
            info,
        }
    }

    /// `-m conntrack --ctstate STATES`
    pub fn state(states: u16) -> Self {
        let mut info = vec![0; conntrack::SIZE];
        info[conntrack::MATCH_FLAGS..][..2].copy_from_slice(&conntrack::BY_STATE.to_ne_bytes());
        info[conntrack::STATES..][..2].copy_from_slice(&states.to_ne_bytes());
        Self {
            name: c"conntrack",
            revision: 3,
            info,
        }
    }

    /// `-m tcp --dport PORT`
    pub fn tcp_port(port: u16) -> Self {
        let mut info = [0, u16::MAX, port, port].map(u16::to_ne_bytes).concat();
        info.resize(16, 0);
        Self {
            name: c"tcp",
            revision: 0,
            info,
        }
    }
}

pub(super) fn read_match(name: &[u8], revision: u32, info: &[u8]) -> Vec<Match> {
    let known = match (name, revision) {
        (b"comment", _) => return Vec::new(),
        (b"tcp", 0) => return tcp(info).unwrap_or_else(|| vec![Match::Other]),
        (b"udp", 0) => udp(info),
        (b"sctp", 0) => sctp(info),
        (b"mark", 1) => mark(info),
        (b"conntrack", 2 | 3) => conntrack_state(info),
        (b"state", 0) => state(info),
        (b"multiport", 1) => multiport(info),
        _ => None,
    };
    vec![known.unwrap_or(Match::Other)]
}

pub(super) fn read_target(name: &[u8]) -> Target {
    match name {
        b"REJECT" => Target::Drop,
        b"NFQUEUE" => Target::Queue,
        _ => Target::Continue,
    }
}

fn mark(info: &[u8]) -> Option<Match> {
    let is_negated = *info.get(8)? != 0;
    (!is_negated).then_some(Match::Mark {
        value: u32_at(info, 0)?,
        mask: u32_at(info, 4)?,
    })
}

fn conntrack_state(info: &[u8]) -> Option<Match> {
    let by = u16_at(info, conntrack::MATCH_FLAGS)? & !conntrack::ALIAS;
    let states = u16_at(info, conntrack::STATES)?;
    match (by, u16_at(info, conntrack::INVERT_FLAGS)?) {
        (conntrack::BY_STATE, 0) => Some(Match::State(states)),
        (conntrack::BY_STATE, conntrack::BY_STATE) => Some(Match::OtherState(states)),
        _ => None,
    }
}

fn state(info: &[u8]) -> Option<Match> {
    Some(Match::State(u32_at(info, 0)?.try_into().ok()?))
}

fn tcp(info: &[u8]) -> Option<Vec<Match>> {
    let is_from_any_port = (u16_at(info, 0)?, u16_at(info, 2)?) == (0, u16::MAX);
    let &[option, mask, flags, negations] = info.get(8..)?.first_chunk()?;
    let ports = u16_at(info, 4)?..=u16_at(info, 6)?;
    let mut matches = Vec::new();
    if ports != (0..=u16::MAX) {
        matches.push(Match::DestinationPorts(vec![ports]));
    }
    if mask != 0 {
        matches.push(syn(mask, flags)?);
    }
    (is_from_any_port && option == 0 && negations == 0).then_some(matches)
}

fn udp(info: &[u8]) -> Option<Match> {
    let is_from_any_port = (u16_at(info, 0)?, u16_at(info, 2)?) == (0, u16::MAX);
    let is_negated = *info.get(8)? != 0;
    let ports = u16_at(info, 4)?..=u16_at(info, 6)?;
    (is_from_any_port && !is_negated).then(|| Match::DestinationPorts(vec![ports]))
}

fn sctp(info: &[u8]) -> Option<Match> {
    const FLAGS: usize = 284;
    const BY_DESTINATION_PORT: u32 = 2;
    let is_plain = (u32_at(info, FLAGS)?, u32_at(info, FLAGS + 4)?) == (BY_DESTINATION_PORT, 0);
    let ports = u16_at(info, 0)?..=u16_at(info, 2)?;
    is_plain.then(|| Match::DestinationPorts(vec![ports]))
}

/// `None` unless it asks for SYN, and for no other flag to be set.
pub(super) fn syn(mask: u8, flags: u8) -> Option<Match> {
    const SYN: u8 = 2;
    (flags == SYN && mask & SYN != 0).then_some(Match::Syn)
}

pub(super) fn input_interface(padded: &[u8]) -> Match {
    let name = padded.iter().copied().take_while(|&byte| byte != 0);
    Match::InputInterface(name.collect())
}

fn multiport(info: &[u8]) -> Option<Match> {
    const DESTINATION: u8 = 1;
    const PORTS: usize = 2;
    const BEGINS_RANGE: usize = 32;
    const NEGATED: usize = 47;
    if *info.first()? != DESTINATION || *info.get(NEGATED)? != 0 {
        return None;
    }
    let mut ranges = Vec::new();
    let mut indexes = 0..usize::from(*info.get(1)?);
    while let Some(first) = indexes.next() {
        let last = match info.get(BEGINS_RANGE + first)? {
            0 => first,
            _ => indexes.next()?,
        };
        ranges.push(u16_at(info, PORTS + 2 * first)?..=u16_at(info, PORTS + 2 * last)?);
    }
    Some(Match::DestinationPorts(ranges))
}

/// `None` unless the mask is a prefix.
pub(super) fn network(address: &[u8], mask: &[u8]) -> Option<IpNet> {
    let ip = |bytes: &[u8]| match bytes.len() {
        4 => <[u8; 4]>::try_from(bytes).map(IpAddr::from).ok(),
        _ => <[u8; 16]>::try_from(bytes).map(IpAddr::from).ok(),
    };
    IpNet::with_netmask(ip(address)?, ip(mask)?).ok()
}

pub(super) fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(super) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
