//! `migrate`: moves nodes from kube-proxy's DaemonSet to Sluice's, or back.
//!
//! [`plan`] decides from one [`survey`] of the cluster, and [`run`] carries the plan out. All state
//! is in labels and annotations, so that each run can go on where another ended.

mod node;
mod options;
mod placement;
mod plan;
mod report;
mod run;
mod survey;

pub use self::options::Options;
pub use self::run::run;
