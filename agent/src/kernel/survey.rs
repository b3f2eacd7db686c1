//! Reads a large table back in linear time.
//!
//! Each step of a dump walks the set again from its start, so 250,000 slots take seconds.
//! Their keys follow from the classes, though, and can be looked up. That cannot find a stranger's
//! slots. So the result is partial, unless the kernel counts a set's elements and has no more.

use sluice_engine::routing::Frontend;
use sluice_engine::table::sets::{Lane, SetId, frontend_key};
use sluice_engine::table::{Found, NAME};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element, Name, Query, Reply};

use super::{Error, Socket};

/// Classes with room for fewer slots are dumped sooner than they are looked up.
const MANY: usize = 30_000;

/// Each key is answered in a datagram of its own, and all must fit into a buffer of the default size.
const RUN: u32 = 32;

impl Socket {
    /// It is faster than [`Self::table`] only while nobody writes to the table.
    pub fn survey(&mut self, family: Family) -> Result<Found, Error> {
        let mut found = self.outline(family)?;
        let slots = Lane::ALL.map(|lane| SetId::Slots(lane).set().name);
        for set in found.sets_to_read() {
            if !slots.contains(&set) {
                self.elements(family, &set, |elements| found.add_elements(&set, elements))?;
            }
        }
        for (lane, set) in Lane::ALL.into_iter().zip(slots) {
            let room = found.classes(lane).map(|(_, class)| class as usize);
            if room.sum::<usize>() < MANY {
                self.elements(family, &set, |elements| found.add_elements(&set, elements))?;
            } else {
                self.look_up_slots(lane, &mut found)?;
            }
        }
        // A dump that repeats some elements has skipped others.
        match found.dedup() {
            true => self.table(family),
            false => Ok(found),
        }
    }

    fn look_up_slots(&mut self, lane: Lane, found: &mut Found) -> Result<(), Error> {
        let set = SetId::Slots(lane).set().name;
        let mut seen = 0;
        for (frontend, class) in Vec::from_iter(found.classes(lane)) {
            let slots = self.leading_slots(&set, frontend, class)?;
            seen += slots.len();
            found.add_elements(&set, slots);
        }
        found.is_partial |= found
            .slot_count(lane)
            .is_none_or(|all| all as usize != seen);
        // No count includes this one.
        let catch_all = self.element(found.family(), &set, &Element::new(Concat::default()))?;
        found.add_elements(&set, Vec::from_iter(catch_all));
        Ok(())
    }

    /// A frontend's slots, up to the first that is empty.
    fn leading_slots(
        &mut self,
        set: &Name,
        frontend: Frontend,
        class: u32,
    ) -> Result<Vec<Element>, Error> {
        let key = |index| Element::new(frontend_key(frontend).index(index));
        let mut slots = Vec::new();
        for first in (0..class).step_by(RUN as usize) {
            let end = class.min(first + RUN);
            let keys = Vec::from_iter((first..end).map(key));
            let request = Query::lookups(frontend.family(), &NAME, set, &keys);
            self.replies(&request, |reply| {
                if let Reply::Elements(elements) = reply {
                    slots.extend(elements);
                }
            })?;
            if slots.len() < end as usize {
                break;
            }
        }
        Ok(slots)
    }
}
