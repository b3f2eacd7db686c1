//! The wire formats that Sluice speaks.
//!
//! This crate turns bytes into values and back. It opens no socket and knows no
//! policy, and no input makes it panic.

pub mod admin;
#[cfg(target_os = "linux")]
pub mod annotation;
pub mod conntrack;
pub mod drill;
#[cfg(target_os = "linux")]
pub mod iptables;
pub mod kubernetes;
pub mod migrate;
#[cfg(target_os = "linux")]
pub mod netlink;
#[cfg(target_os = "linux")]
pub mod nflog;
#[cfg(target_os = "linux")]
pub mod nftables;
#[cfg(target_os = "linux")]
pub mod packet;
#[cfg(target_os = "linux")]
pub mod peers;
#[cfg(target_os = "linux")]
pub mod unix;
