//! Chains.

use super::{Name, Rule};

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: Name,
    pub base: Option<Base>,
    pub rules: Vec<Rule>,
}

/// Where a base chain is attached. It has the type `nat` and the policy `accept`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Hook {
    Prerouting = 0,
    Input = 1,
    Output = 3,
    Postrouting = 4,
}
