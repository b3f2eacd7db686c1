//! What can be known of a kube-proxy on this node, and what to do about its rules once it has gone.
//!
//! No one sign tells whether it runs. Its process is hidden from a pod, it loses its ports to an
//! agent that was there first, and while the cluster is quiet it commits nothing.

mod absence;
mod activity;
pub mod frontends;
mod leftovers;
pub mod presence;
pub mod rules;

pub use activity::Activity;
use activity::Record;
pub use leftovers::remove_leftovers;
