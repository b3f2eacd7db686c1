//! A fake API server, and a client that drives the real [`Watcher`](super::Watcher) against it.

mod client;
mod server;

pub use client::Client;
pub use server::{Fault, Server, Streaming};
