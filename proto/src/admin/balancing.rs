//! How a pool is divided among its endpoints.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolBalance {
    /// What this node does, which a `shortfall` can make less than what the Service asks for.
    pub balance: Balance,
    pub shortfall: Option<Shortfall>,
    pub shares: Vec<Share>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    Random,
    HashClient,
    HashFlow,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    pub address: SocketAddr,
    /// Its share is this, over the sum of the pool's.
    pub slots: u32,
    pub weight: u16,
    /// The part of its weight that counts, while it is in its slow start.
    pub slow_start_percent: Option<u32>,
}

/// Why a pool is not divided as its Service asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Shortfall {
    NoRoomForBuckets,
    TooFewBuckets,
    KernelLacksHash,
    NoRoomForWeights,
    NoRoomForSlowStart,
    #[serde(other)]
    Unknown,
}

impl Shortfall {
    pub fn problem(self) -> &'static str {
        match self {
            Self::NoRoomForBuckets => {
                "draws at random, because its buckets do not fit under the node's cap"
            }
            Self::TooFewBuckets => "draws at random, because it has more endpoints than buckets",
            Self::KernelLacksHash => "draws at random, because the kernel cannot hash",
            Self::NoRoomForWeights => {
                "draws evenly, because the slots for its weights do not fit under the node's cap"
            }
            Self::NoRoomForSlowStart => {
                "skips slow start, because the slots for it do not fit under the node's cap"
            }
            Self::Unknown => "is not balanced as it asks",
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::NoRoomForBuckets => {
                "set sluice/balance to random on Services that need no hashing"
            }
            Self::TooFewBuckets => "raise sluice/buckets",
            Self::KernelLacksHash => "load the module nft_hash",
            Self::NoRoomForWeights => "use weights with a smaller ratio",
            Self::NoRoomForSlowStart => "roll fewer Services at a time",
            Self::Unknown => "see the agent's log",
        }
    }
}

/// It follows the name of a Service.
impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.problem(), self.fix())
    }
}
