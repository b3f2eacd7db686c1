//! Keeps Sluice's chains in the table `filter`, and waits where a firewall is out of its reach.

mod keeper;
mod wait;

pub use keeper::Firewall;
pub use wait::wait_while_kube_proxy_is_needed;
