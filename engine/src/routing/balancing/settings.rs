//! What a Service asks of balancing.

use std::time::Duration;

use crate::routing::Policy;

/// That of an endpoint whose slice names none.
pub const DEFAULT_WEIGHT: u16 = 100;

/// The numbers of buckets that a Service can choose. The first is the default.
pub const BUCKETS: [u32; 3] = [1024, 4096, 16_384];

/// What is hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hash {
    /// The client's address.
    Client,
    /// Its address and port.
    Flow,
}

impl Hash {
    pub const ALL: [Self; 2] = [Self::Client, Self::Flow];

    /// As the annotation and the table spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "hash-client",
            Self::Flow => "hash-flow",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Balance {
    /// `None` draws at random.
    pub hash: Option<Hash>,
    /// One of [`BUCKETS`].
    pub buckets: u32,
    /// Zero is none.
    pub slow_start: Duration,
}

impl Default for Balance {
    fn default() -> Self {
        Self {
            hash: None,
            buckets: BUCKETS[0],
            slow_start: Duration::ZERO,
        }
    }
}

impl Balance {
    /// Zero without hashing.
    pub fn buckets_of(self, pool: Policy) -> u32 {
        self.hash.map_or(0, |_| self.buckets.min(pool.capacity()))
    }
}
