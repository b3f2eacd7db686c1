//! The admin API: read-only JSON about what this node routes, and why.
//!
//! The thread `admin` serves the connections, and `answers` builds whatever can be large.
//! The loop only hands over snapshots, and the thread that answers probes has no part in it.

mod access;
mod answers;
mod body;
mod flows;
mod query;
mod reader;
mod server;
mod summary;
mod table;
mod text;
mod traffic;
mod unsent;
mod view;

pub use server::{Sources, start};
