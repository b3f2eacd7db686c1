//! The slots of a pool that is weighted or hashed. An endpoint has as many as its share calls for.

use super::buckets;
use super::slots::keep_places;
use crate::routing::{Draw, Hash, PoolShares, Target};

#[derive(Clone, Debug)]
pub struct Uneven {
    pub slots: Vec<Target>,
    pub hash: Option<Hash>,
}

impl Uneven {
    /// `None` for an even draw. A bucket's place is given, and a weighted slot stays where it is.
    pub fn new(shares: &PoolShares, present: impl Iterator<Item = (u32, Target)>) -> Option<Self> {
        let (slots, hash) = match shares.draw {
            Draw::Even => return None,
            Draw::Hashed(hash, _) => (buckets::fill(shares), Some(hash)),
            Draw::Weighted(_) => {
                let targets = shares.members.iter().map(|member| member.target);
                let wanted = targets.zip(shares.counts()).collect();
                (keep_places(wanted, present), None)
            }
        };
        Some(Self { slots, hash })
    }
}
