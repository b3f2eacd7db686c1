//! The admin API: read-only JSON about what this node routes, and why.

mod flows;
mod journal;
mod query;
mod server;
mod view;

pub use journal::{Draft, Journal, Origin};
pub use server::Admin;
pub use view::Question;
