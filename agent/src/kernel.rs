//! Talks to the kernel over netlink. Nothing here decides what to write.

pub mod addresses;
mod commit;
pub mod flows;
pub mod iptables;
pub mod lock;
mod monitor;
mod netfilter;
pub mod new_flows;
pub mod packets;
pub mod peers;
mod read;
mod socket;
mod survey;
mod teardown;
#[cfg(test)]
mod tests;

use std::fs;
use std::sync::LazyLock;

use sluice_proto::netlink::Family;

pub use monitor::Monitor;
pub use netfilter::Netfilter;
pub use socket::{Error, Socket};

/// The families that this node can carry. All parts of the agent get the first answer.
pub fn families() -> Vec<Family> {
    static HAS_IPV6: LazyLock<bool> = LazyLock::new(has_ipv6);
    match *HAS_IPV6 {
        true => Family::ALL.into(),
        false => vec![Family::Ip],
    }
}

/// Writing to `all` changes every interface, but each can be enabled again afterwards.
fn has_ipv6() -> bool {
    let Ok(interfaces) = fs::read_dir("/proc/sys/net/ipv6/conf") else {
        return false;
    };
    interfaces.flatten().any(|interface| {
        let disabled = fs::read_to_string(interface.path().join("disable_ipv6"));
        disabled.is_ok_and(|disabled| disabled.trim() == "0")
    })
}
