//! The wire formats that Sluice speaks.
//!
//! This crate turns bytes into values and back. It opens no socket and knows no
//! policy, and no input makes it panic.

pub mod conntrack;
pub mod kubernetes;
pub mod netlink;
pub mod nftables;
