//! The loop's part in an answer. It takes snapshots, and copies no endpoint.

use std::net::IpAddr;

use sluice_engine::routing::{ObjectName, Snapshot, Target};
use sluice_engine::sync::Engine;

/// The loop stops one past it, and the answer is refused.
pub const MOST_PORTS: usize = 10_000;

#[derive(Debug)]
pub struct Reply<T> {
    pub applied: bool,
    pub ports: Vec<T>,
}

pub fn service(engine: &Engine, name: &ObjectName) -> Reply<Snapshot> {
    let routing = engine.routing();
    let routes = routing.routes_of(name);
    let ports = routes.filter_map(|(id, _)| routing.snapshot(&id));
    Reply {
        applied: engine.is_applied(Some(name)),
        ports: ports.take(MOST_PORTS + 1).collect(),
    }
}

pub fn endpoint(engine: &Engine, ip: IpAddr) -> Reply<(Snapshot, Target)> {
    let routing = engine.routing();
    let listings = routing.listings_of(ip);
    let ports = listings.filter_map(|(id, _, target)| Some((routing.snapshot(id)?, target)));
    Reply {
        applied: engine.is_applied(None),
        ports: ports.take(MOST_PORTS + 1).collect(),
    }
}
