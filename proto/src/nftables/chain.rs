//! Chains.

use std::ffi::CStr;

use super::{Name, Rule};

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: Name,
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

/// Where a base chain is attached. It has the policy `accept`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Base {
    pub r#type: ChainType,
    pub hook: Hook,
    pub priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainType {
    /// Sees every packet.
    Filter,
    /// Sees the first packet of each connection.
    Nat,
}

impl ChainType {
    pub(super) fn name(self) -> &'static CStr {
        match self {
            Self::Filter => c"filter",
            Self::Nat => c"nat",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Forward = 2,
    Output = 3,
    Postrouting = 4,
}
