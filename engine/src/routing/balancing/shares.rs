//! How many of a pool's slots each of its endpoints gets.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use itertools::Itertools;
use sluice_proto::admin::Shortfall;

use super::ramps::WARM;
use super::{Balance, Hash};
use crate::routing::{Policy, Target};

/// Weights are exact while they fit into this many slots for each endpoint, as any up to the
/// default do, or into [`LEAST_ROOM`]. Beyond that they are rounded.
const ROOM_FOR_EACH: u32 = 128;
const LEAST_ROOM: u32 = 1024;

/// By policy. A pool that no frontend uses has no members.
#[derive(Debug, Default, PartialEq)]
pub struct Shares([PoolShares; Policy::ALL.len()]);

#[derive(Debug, Default, PartialEq)]
pub struct PoolShares {
    /// Sorted by address.
    pub members: Vec<Member>,
    pub draw: Draw,
    /// Why the draw is not what the Service asks for.
    pub shortfall: Option<Shortfall>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub target: Target,
    pub weight: u16,
    /// The part of its weight that slow start allows so far, from 1 to [`WARM`].
    pub(super) warmth: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Draw {
    /// At random, with one slot for each endpoint.
    #[default]
    Even,
    /// At random, among this many slots.
    Weighted(u32),
    /// Among this many buckets.
    Hashed(Hash, u32),
}

impl Shares {
    pub fn of(&self, pool: Policy) -> &PoolShares {
        &self.0[pool as usize]
    }

    pub(super) fn of_mut(&mut self, pool: Policy) -> &mut PoolShares {
        &mut self.0[pool as usize]
    }

    /// For the pools that are not hashed.
    pub(super) fn fall_short(&mut self, shortfall: Shortfall) {
        for pool in &mut self.0 {
            match (pool.draw, shortfall) {
                (Draw::Hashed(..), _) => continue,
                (_, Shortfall::NoRoomForWeights) => pool.draw = Draw::Even,
                _ => {}
            }
            pool.shortfall = Some(shortfall);
        }
    }

    pub fn shortfalls(&self) -> impl Iterator<Item = Shortfall> {
        self.0.iter().filter_map(|pool| pool.shortfall).dedup()
    }
}

impl Member {
    /// `None` unless it is in its slow start.
    pub fn slow_start_percent(self) -> Option<u32> {
        (self.warmth < WARM).then(|| 100 * self.warmth / WARM)
    }

    /// An endpoint of weight 0 is in a pool only with its like.
    fn full_weight(self) -> u64 {
        self.weight.max(1).into()
    }

    /// Only its ratio to those of the others has a meaning.
    pub fn current_weight(self) -> u64 {
        self.full_weight() * u64::from(self.warmth)
    }
}

impl PoolShares {
    /// With a `shortfall`, it must not hash.
    pub(super) fn new(
        members: Vec<Member>,
        pool: Policy,
        balance: Balance,
        mut shortfall: Option<Shortfall>,
    ) -> Self {
        let buckets = balance.buckets_of(pool);
        if balance.hash.is_some() && members.len() > buckets as usize {
            shortfall.get_or_insert(Shortfall::TooFewBuckets);
        }
        let draw = match balance.hash {
            _ if members.len() < 2 => Draw::Even,
            Some(hash) if shortfall.is_none() => Draw::Hashed(hash, buckets),
            _ => slots_for_weights(&members, pool).map_or(Draw::Even, Draw::Weighted),
        };
        Self {
            members,
            draw,
            shortfall,
        }
    }

    /// Zero unless the draw is weighted.
    pub(super) fn weighted_slots(&self) -> u32 {
        match self.draw {
            Draw::Weighted(slots) => slots,
            Draw::Even | Draw::Hashed(..) => 0,
        }
    }

    pub fn slot_count(&self) -> usize {
        match self.draw {
            Draw::Even => self.members.len(),
            Draw::Weighted(slots) | Draw::Hashed(_, slots) => slots as usize,
        }
    }

    /// The number of slots of each of `members`.
    ///
    /// Everyone gets a first slot. The rest go by Sainte-Laguë's method, which is exact where that
    /// is possible, and under which a rising weight gives no other endpoint more.
    pub fn counts(&self) -> Vec<u32> {
        let weights = Vec::from_iter(self.members.iter().map(|it| it.current_weight()));
        let due = |index: usize, count: u32| {
            let quotient = ((2 * u64::from(count) + 1) << 40) / weights[index];
            Reverse((quotient, index))
        };
        let mut counts = vec![1; weights.len()];
        let mut queue = BinaryHeap::from_iter((0..weights.len()).map(|index| due(index, 1)));
        for _ in weights.len()..self.slot_count() {
            let Some(mut first) = queue.peek_mut() else {
                break;
            };
            let Reverse((_, index)) = *first;
            counts[index] += 1;
            *first = due(index, counts[index]);
        }
        counts
    }
}

/// `None` if one slot for each will do, or is all that there is room for.
fn slots_for_weights(members: &[Member], pool: Policy) -> Option<u32> {
    let weights = || members.iter().map(|member| member.current_weight());
    let count = u32::try_from(members.len()).ok()?;
    if weights().all_equal() || count >= pool.capacity() {
        return None;
    }
    let mut unit = members.iter().map(|it| it.full_weight()).fold(0, gcd);
    // The unit stays the same throughout a ramp, so that a step only adds slots.
    if members.iter().all(|member| member.warmth == WARM) {
        unit *= u64::from(WARM);
    }
    let exact = u32::try_from(weights().sum::<u64>() / unit).unwrap_or(u32::MAX);
    let room = (ROOM_FOR_EACH * count).clamp(LEAST_ROOM, pool.capacity());
    Some(exact.min(room))
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
