//! The endpoints of one pool, in the order of their slots.

use std::collections::HashMap;

use crate::routing::Target;

/// A pool up to this size is searched. An index would double its memory, and be no faster.
const SEARCHED: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct Slots {
    targets: Vec<Target>,
    #[expect(clippy::box_collection, reason = "most pools have none")]
    index: Option<Box<HashMap<Target, usize>>>,
}

impl Slots {
    /// Orders distinct targets so that as many as possible keep the slot that they were `found` in.
    pub fn arrange(mut targets: Vec<Target>, found: &[(u32, Target)]) -> Self {
        let count = targets.len();
        if !found.is_empty() {
            let once = targets.into_iter().map(|target| (target, 1));
            targets = keep_places(once.collect(), found.iter().copied());
        }
        let mut slots = Self::default();
        // A successor is appended before its predecessor goes.
        slots.targets.reserve_exact(count + count.div_ceil(16));
        targets.into_iter().for_each(|target| slots.push(target));
        slots
    }

    pub fn targets(&self) -> &[Target] {
        &self.targets
    }

    pub fn position(&self, target: Target) -> Option<usize> {
        match &self.index {
            None => self.targets.iter().position(|other| *other == target),
            Some(index) => index.get(&target).copied(),
        }
    }

    /// Appends a target that is not in the pool.
    pub fn push(&mut self, target: Target) {
        let slot = self.targets.len();
        if slot == self.targets.capacity() {
            self.targets.reserve_exact(2 + slot / 8);
        }
        self.targets.push(target);
        if let Some(index) = &mut self.index {
            index.insert(target, slot);
        } else if slot >= SEARCHED {
            self.index = Some(Box::new(self.targets.iter().copied().zip(0..).collect()));
        }
    }

    /// Empties a slot, and moves the last target into it.
    pub fn swap_remove(&mut self, slot: usize) {
        let gone = self.targets.swap_remove(slot);
        if self.targets.len() < SEARCHED / 2 {
            self.index = None;
        } else if let Some(index) = &mut self.index {
            index.remove(&gone);
            index.extend(self.targets.get(slot).map(|&moved| (moved, slot)));
        }
    }
}

/// Gives each target its number of slots, and of those as many as possible that it has at `present`.
pub fn keep_places(
    mut wanted: Vec<(Target, u32)>,
    present: impl Iterator<Item = (u32, Target)>,
) -> Vec<Target> {
    wanted.sort_unstable();
    let mut places = vec![None; wanted.iter().map(|&(_, count)| count as usize).sum()];
    for (slot, target) in present {
        if let Some(place @ None) = places.get_mut(slot as usize)
            && let Ok(index) = wanted.binary_search_by_key(&target, |&(target, _)| target)
            && let (_, unplaced @ 1..) = &mut wanted[index]
        {
            *place = Some(target);
            *unplaced -= 1;
        }
    }
    let repeat = |(target, count)| std::iter::repeat_n(target, count as usize);
    let mut rest = wanted.into_iter().flat_map(repeat);
    let fill = |place: Option<Target>| place.or_else(|| rest.next());
    places.into_iter().filter_map(fill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::fixtures::ip;

    fn target(port: u16) -> Target {
        let ip = ip("10.1.0.1");
        Target { ip, port }
    }

    #[test]
    fn targets_are_found_as_a_pool_grows_an_index_and_loses_it() {
        let (mut slots, mut rng) = (Slots::default(), fastrand::Rng::with_seed(1));
        let mut fresh = (0..).map(target);
        for size in [300, 100, 200, 0, 130] {
            while slots.targets().len() != size {
                if slots.targets().len() < size {
                    slots.push(fresh.next().unwrap());
                } else {
                    let slot = rng.usize(..slots.targets().len());
                    let gone = slots.targets()[slot];
                    slots.swap_remove(slot);
                    assert_eq!(slots.position(gone), None);
                }
                for (slot, &target) in slots.targets().iter().enumerate() {
                    assert_eq!(slots.position(target), Some(slot));
                }
            }
        }
    }

    #[test]
    fn a_slot_that_is_repeated_out_of_range_or_a_strangers_is_not_kept() {
        let found = [(0, 3), (1, 3), (2, 9), (3, 1), (7, 2)].map(|(n, port)| (n, target(port)));
        let slots = Slots::arrange([1, 2, 3, 4].map(target).into(), &found);
        assert_eq!(slots.targets(), [3, 2, 4, 1].map(target));
    }
}
