//! Machines made of network namespaces, and the links between them.

mod address;
mod commits;
mod host;
mod lan;
mod netns;
pub mod plan;
pub mod ruleset;

pub use address::{Family, Ips, Subnet};
pub use commits::{Commits, is_change};
pub use host::{Host, Response};
pub use lan::Lan;
pub use netns::Netns;
