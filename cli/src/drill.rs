//! `drill`: roll a Deployment under traffic, and say what that dropped and why.
//!
//! [`run`] does all I/O with the cluster, [`judge`] decides, and [`receipt`] is what is stored and shown.

mod judge;
mod options;
mod receipt;
mod record;
mod run;
#[cfg(test)]
mod tests;
mod workload;

pub use self::options::Options;
pub use self::run::{TIMEOUT, run, show};
