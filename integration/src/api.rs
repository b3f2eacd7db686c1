//! The client of the API server, and the objects that tests write with it.

mod client;
mod resource;
mod service;
mod slice;

pub use client::Api;
pub use resource::{NAMESPACE, Resource};
pub use service::{Served, Service};
pub use slice::{Endpoint, Slice};
