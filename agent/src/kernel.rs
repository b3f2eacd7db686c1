//! Talks to the kernel over netlink. Nothing here decides what to write.

pub mod addresses;
mod commit;
pub mod flows;
pub mod lock;
mod monitor;
mod netfilter;
pub mod new_flows;
pub mod peers;
mod read;
mod socket;
mod survey;
mod teardown;
#[cfg(test)]
mod tests;

use sluice_proto::netlink::Family;

pub use monitor::Monitor;
pub use netfilter::Netfilter;
pub use socket::{Error, Socket};

/// The families that this node can carry.
pub fn families() -> Vec<Family> {
    let disabled = std::fs::read_to_string("/proc/sys/net/ipv6/conf/all/disable_ipv6");
    match disabled.is_ok_and(|disabled| disabled.trim() == "0") {
        true => Family::ALL.into(),
        false => vec![Family::Ip],
    }
}
