//! The ports that a large update has left for later steps.

use std::collections::{BTreeSet, HashMap};

use super::{ObjectName, PortId};

/// A queue in which Services take turns, so that a large one holds up no other.
#[derive(Debug, Default)]
pub struct Deferred<T> {
    ports: HashMap<PortId, (Place, T)>,
    order: BTreeSet<(Place, PortId)>,
    /// How many ports each Service has here.
    services: HashMap<ObjectName, u64>,
}

/// The round in which a port's turn comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u64);

impl<T: Default> Deferred<T> {
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    pub fn has(&self, service: &ObjectName) -> bool {
        self.services.contains_key(service)
    }

    pub fn services(&self) -> impl Iterator<Item = &ObjectName> {
        self.services.keys()
    }

    /// A port that had a place keeps it, so that no stream of updates can starve it.
    pub fn push(&mut self, id: PortId, place: Option<Place>, work: T) {
        let round = self.order.first().map_or(0, |(Place(round), _)| *round);
        let count = self.services.entry(id.service.clone()).or_default();
        *count += 1;
        let place = place.unwrap_or(Place(round + *count));
        self.order.insert((place, id.clone()));
        self.ports.insert(id, (place, work));
    }

    pub fn pop(&mut self) -> Option<(PortId, T)> {
        let (_, id) = self.order.first()?.clone();
        let (_, work) = self.remove(&id)?;
        Some((id, work))
    }

    pub fn remove(&mut self, id: &PortId) -> Option<(Place, T)> {
        let (place, work) = self.ports.remove(id)?;
        self.order.remove(&(place, id.clone()));
        if let Some(count @ 2..) = self.services.remove(&id.service) {
            self.services.insert(id.service.clone(), count - 1);
        }
        if self.is_empty() {
            // Gives the memory back.
            *self = Self::default();
        }
        Some((place, work))
    }
}
