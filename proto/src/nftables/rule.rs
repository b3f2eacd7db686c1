//! Rules, compiled from statements to the kernel's expressions.

mod compile;

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use netlink_bindings::nftables::{PushDataAttrs, VerdictCode};
use netlink_bindings::traits::Pusher;

use super::{Name, Selector, Set};
use crate::netlink::{Family, Protocol, attributes};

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
    /// `delete @MAP { KEY : DATA }`, with the map's own selectors.
    Delete(&'a Set),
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

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(Name),
    Goto(Name),
}

impl Verdict {
    pub(super) fn write<P: Pusher>(&self, to: PushDataAttrs<P>) -> PushDataAttrs<P> {
        let (code, chain) = match self {
            Self::Accept => (VerdictCode::Accept, None),
            Self::Drop => (VerdictCode::Drop, None),
            Self::Continue => (VerdictCode::Continue, None),
            Self::Return => (VerdictCode::Return, None),
            Self::Jump(chain) => (VerdictCode::Jump, Some(chain)),
            Self::Goto(chain) => (VerdictCode::Goto, Some(chain)),
        };
        let verdict = to.nested_verdict().push_code(code as u32);
        match chain {
            Some(chain) => verdict.push_chain_bytes(chain.as_bytes()).end_nested(),
            None => verdict.end_nested(),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accept => f.write_str("accept"),
            Self::Drop => f.write_str("drop"),
            Self::Continue => f.write_str("continue"),
            Self::Return => f.write_str("return"),
            Self::Jump(chain) => write!(f, "jump {chain}"),
            Self::Goto(chain) => write!(f, "goto {chain}"),
        }
    }
}

/// An encoded list of expressions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(pub(super) Vec<u8>);

impl Rule {
    pub fn new(family: Family, statements: &[Statement<'_>]) -> Self {
        Self(compile::expressions(family, statements))
    }

    /// Whether `listed` is this rule, as the kernel lists it.
    ///
    /// The bytes differ: the kernel reorders attributes and adds its defaults.
    /// So the expressions must pair up, and each must have every attribute sent.
    pub fn is(&self, listed: &Self) -> bool {
        let mut theirs = attributes(&listed.0);
        attributes(&self.0).all(|ours| theirs.next().is_some_and(|t| covers(t.value, ours.value)))
            && theirs.next().is_none()
    }
}

fn covers(listed: &[u8], sent: &[u8]) -> bool {
    attributes(sent).all(|ours| {
        let theirs = attributes(listed).find(|theirs| theirs.kind == ours.kind);
        theirs.is_some_and(|theirs| match ours.nested {
            true => covers(theirs.value, ours.value),
            false => theirs.value == ours.value,
        })
    })
}
