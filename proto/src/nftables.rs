//! nf_tables: its objects, the batches that change them, and the dumps that list them.
//!
//! The encoding is the one that `nft` itself would choose, so that `nft` can
//! list a table written through this module, and load the listing again.

mod batch;
mod chain;
mod dump;
mod element;
mod rule;
mod set;
mod statement;
mod verdict;

use std::borrow::Cow;
use std::fmt;

pub use batch::{Batch, Mark, Operation};
pub use chain::{Base, Chain, ChainType, Hook};
pub use dump::{Change, ListedChain, ListedSet, Notification, Query, Reply};
pub use element::{Concat, Counter, Element, Fields, Value};
pub use rule::{Reference, Rule};
pub use set::{Mapping, Selector, Set, Storage};
pub use statement::{Interface, Statement};
pub use verdict::Verdict;

/// `NFNL_SUBSYS_NFTABLES`.
const SUBSYSTEM: u16 = 10;

/// The multicast group on which the kernel announces every commit.
pub const NOTIFICATIONS: u32 = 7;

/// `enum nf_tables_msg_types`, within the subsystem.
pub(crate) mod kind {
    const fn of(number: u16) -> u16 {
        super::SUBSYSTEM << 8 | number
    }

    pub const NEW_TABLE: u16 = of(0);
    pub const GET_TABLE: u16 = of(1);
    pub const DEL_TABLE: u16 = of(2);
    pub const NEW_CHAIN: u16 = of(3);
    pub const GET_CHAIN: u16 = of(4);
    pub const DEL_CHAIN: u16 = of(5);
    pub const NEW_RULE: u16 = of(6);
    pub const GET_RULE: u16 = of(7);
    pub const DEL_RULE: u16 = of(8);
    pub const NEW_SET: u16 = of(9);
    pub const GET_SET: u16 = of(10);
    pub const DEL_SET: u16 = of(11);
    pub const NEW_ELEMENTS: u16 = of(12);
    pub const GET_ELEMENTS: u16 = of(13);
    pub const DEL_ELEMENTS: u16 = of(14);
    pub const NEW_GENERATION: u16 = of(15);
    pub const GET_GENERATION: u16 = of(16);
}

/// The name of a table, chain or set. Other programs' names need not be UTF-8.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Cow<'static, [u8]>);

impl Name {
    pub const fn fixed(name: &'static str) -> Self {
        Self(Cow::Borrowed(name.as_bytes()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<String> for Name {
    fn from(name: String) -> Self {
        Self(Cow::Owned(name.into_bytes()))
    }
}

impl From<&std::ffi::CStr> for Name {
    fn from(name: &std::ffi::CStr) -> Self {
        Self(Cow::Owned(name.to_bytes().to_vec()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}
