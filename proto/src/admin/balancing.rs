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
    #[serde(other)]
    Unknown,
}

/// It follows the name of a Service.
impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoRoomForBuckets => {
                "draws at random, because its buckets do not fit under the node's cap: \
                 set sluice/balance to random on Services that need no hashing"
            }
            Self::TooFewBuckets => {
                "draws at random, because it has more endpoints than buckets: raise sluice/buckets"
            }
            Self::KernelLacksHash => {
                "draws at random, because the kernel lacks the module nft_hash"
            }
            Self::NoRoomForWeights => {
                "draws evenly, because the slots for its weights do not fit under the node's cap: \
                 use weights with a smaller ratio"
            }
            Self::Unknown => "is not balanced as it asks, and the agent's log says why",
        })
    }
}
