//! What is known of a watch event, apart from its object.

use std::time::{Instant, SystemTime};

use sluice_proto::netlink::Family;

use crate::routing::ObjectName;

/// The object of a watch event.
#[derive(Clone, Debug)]
pub struct Origin {
    pub kind: &'static str,
    pub name: ObjectName,
    pub version: String,
    pub deleted: bool,
}

/// The times of one watch event, up to the queue.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    /// When its first byte arrived.
    pub received: Instant,
    pub decoded: Instant,
    /// The slice's trigger-time annotation.
    pub trigger: Option<SystemTime>,
}

/// One event on its way to the kernel. Each is a sample, even when several share a batch.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub stamp: Stamp,
    /// When the loop took it from the queue.
    pub taken: Instant,
    /// Events that change no element are counted apart, so that they cannot flatter the figure.
    pub effective: bool,
    /// The family of the slice, if the event changed one.
    pub slice: Option<Family>,
}
