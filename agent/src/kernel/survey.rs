//! Reads a large table back in linear time.
//!
//! Each step of a dump walks the set again from its start, so 250,000 slots take seconds.
//! Their keys follow from the classes, though, and can be looked up. If that finds as many
//! as the kernel counts, there are no others.

use sluice_engine::routing::Frontend;
use sluice_engine::table::sets::{Lane, SetId, frontend_key};
use sluice_engine::table::{Found, NAME};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element, Name, Query, Reply};

use super::{Error, Socket};

/// Fewer slots are dumped sooner than they are looked up.
const MANY: u32 = 20_000;

/// Each key is answered in a datagram of its own, and all must fit into a buffer of the default size.
const RUN: u32 = 32;

impl Socket {
    /// Gives what [`Self::table`] gives. It is faster only while nobody writes to the table.
    pub fn survey(&mut self, family: Family) -> Result<Found, Error> {
        match self.look_up(family)? {
            Some(found) => Ok(found),
            None => self.table(family),
        }
    }

    /// `None` if lookups do not pay, or do not account for every slot.
    fn look_up(&mut self, family: Family) -> Result<Option<Found>, Error> {
        let mut found = self.outline(family)?;
        let large = Lane::ALL.into_iter().filter_map(|lane| {
            let count = found.slot_count(lane).filter(|&count| count >= MANY)?;
            Some((lane, SetId::Slots(lane).set().name, count as usize))
        });
        let large: Vec<_> = large.collect();
        if large.is_empty() {
            return Ok(None);
        }
        for set in found.sets_to_read() {
            if large.iter().all(|(_, slots, _)| *slots != set) {
                self.elements(family, &set, |elements| found.add_elements(&set, elements))?;
            }
        }
        for (lane, set, count) in large {
            let mut seen = 0;
            for (frontend, class) in Vec::from_iter(found.classes(lane)) {
                let slots = self.leading_slots(&set, frontend, class)?;
                seen += slots.len();
                found.add_elements(&set, slots);
            }
            let catch_all = Element::new(Concat::default());
            if seen != count || self.element(family, &set, &catch_all)?.is_some() {
                return Ok(None);
            }
        }
        Ok((!found.dedup()).then_some(found))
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
