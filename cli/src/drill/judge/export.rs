//! From the working model to the stored format.

use super::requests::Request;
use super::timeline::Timeline;
use crate::clock::Window;
use crate::drill::receipt::format as stored;
use crate::history::{Exit, Life, Listing, Move};

pub fn operation(Request { operation, pod, .. }: &Request) -> stored::Operation {
    stored::Operation {
        id: operation.id,
        traffic: operation.traffic,
        opened: operation.connection.opened,
        started: operation.started,
        ended: operation.ended,
        outcome: operation.outcome,
        status: operation.status,
        pod: pod.clone(),
    }
}

pub fn pod(timeline: &Timeline, life: &Life) -> stored::Pod {
    let exit = |exit: &Exit| stored::Exit {
        container: exit.status.container.clone(),
        code: exit.status.code,
        at: window(exit.at),
        forced: timeline.is_forced(life, exit),
    };
    stored::Pod {
        name: life.id.name.clone(),
        uid: life.id.uid.clone(),
        node: life.id.node.clone(),
        addresses: life.id.addresses.clone(),
        role: timeline.role(life),
        addressed: life.addressed,
        ready: life.ready,
        deleted: life.deleted,
        listings: life.listings.iter().map(listing).collect(),
        routing: life.moves.iter().map(routing).collect(),
        signal: timeline.signal(life).map(window),
        exits: life.exits.iter().map(exit).collect(),
        gone: life.gone,
    }
}

fn listing(listing: &Listing) -> stored::Listing {
    stored::Listing {
        at: listing.at,
        conditions: listing.conditions.map(|conditions| stored::Conditions {
            ready: conditions.ready,
            serving: conditions.serving,
            terminating: conditions.terminating,
        }),
    }
}

fn routing(one: &Move) -> stored::Routing {
    stored::Routing {
        node: one.node.clone(),
        at: window(one.at),
        pool: one.pool,
        routed: one.entered,
        reason: one.reason,
    }
}

fn window(Window { earliest, latest }: Window) -> stored::Window {
    stored::Window { earliest, latest }
}
