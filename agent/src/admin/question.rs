//! The loop's part in an answer. It takes snapshots, and copies no endpoint.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_engine::routing::{ObjectName, Routing, Snapshot, Target};
use tokio::sync::oneshot;

/// The loop stops one past it, and the answer is refused.
pub const MOST_PORTS: usize = 10_000;

/// Something that only the owner of the routing state can answer.
#[derive(Debug)]
pub enum Question {
    Service(ObjectName, oneshot::Sender<Reply<Snapshot>>),
    Endpoint(IpAddr, oneshot::Sender<Reply<(Snapshot, Target)>>),
}

#[derive(Debug)]
pub struct Reply<T> {
    pub applied: bool,
    pub ports: Vec<T>,
    /// What it cost the loop.
    pub took: Duration,
}

impl Question {
    /// `is_applied` says whether the kernel has caught up with one Service, or with all.
    pub fn answer(self, routing: &Routing, is_applied: impl Fn(Option<&ObjectName>) -> bool) {
        match self {
            Self::Service(name, asker) => {
                let routes = routing.routes_of(&name);
                let ports = routes.filter_map(|(id, _)| routing.snapshot(&id));
                reply(asker, is_applied(Some(&name)), ports);
            }
            Self::Endpoint(ip, asker) => {
                let listings = routing.listings_of(ip);
                let ports =
                    listings.filter_map(|(id, _, target)| Some((routing.snapshot(id)?, target)));
                reply(asker, is_applied(None), ports);
            }
        }
    }
}

fn reply<T>(asker: oneshot::Sender<Reply<T>>, applied: bool, ports: impl Iterator<Item = T>) {
    let began = Instant::now();
    let ports = ports.take(MOST_PORTS + 1).collect();
    // An asker that has gone needs no answer.
    let _ = asker.send(Reply {
        applied,
        ports,
        took: began.elapsed(),
    });
}
