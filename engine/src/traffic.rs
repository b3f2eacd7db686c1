//! Adds up the kernel's counters, so that totals outlast their elements.
//!
//! A dump can skip an element, and the table can be made anew. So the last reading of each counter
//! is kept, and only its growth is added. The elements of what has gone are deleted here.

mod clients;
mod counts;
mod flows;
mod key;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use itertools::Itertools;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::Operation;

pub use self::clients::{Client, Clients};
pub use self::counts::{Count, Counts};
pub use self::flows::{Flows, Open};
use self::key::Key;
use crate::kernel::{Kernel, ReadError};
use crate::routing::{Frontend, ObjectName, Routing, Target};
use crate::table::sets::SetId;
use crate::table::{Scope, Unit};

/// The loop answers about this many things at a time, and no change waits longer than that takes.
const PER_QUESTION: usize = 256;

/// Reads the routing, which belongs to the loop.
pub trait Ask {
    fn ask<T: Send + 'static>(&self, question: impl FnOnce(&Routing) -> T + Send + 'static) -> T;

    /// Pairs each item with its answer.
    fn ask_about<I: Send + 'static, T: Send + 'static>(
        &self,
        items: impl Iterator<Item = I>,
        answer: fn(&Routing, &[I]) -> Vec<T>,
    ) -> Vec<(I, T)> {
        let mut pairs = Vec::new();
        for chunk in &items.chunks(PER_QUESTION) {
            let chunk = chunk.collect_vec();
            let (answers, chunk) = self.ask(move |routing| (answer(routing, &chunk), chunk));
            pairs.extend(chunk.into_iter().zip(answers));
        }
        pairs
    }

    /// The Service that has each of the frontends.
    fn owners(&self, frontends: impl Iterator<Item = Frontend>) -> HashMap<Frontend, ObjectName> {
        let owners = self.ask_about(frontends, |routing, all| {
            let owner = |&frontend| Some(routing.owner(frontend)?.service.clone());
            all.iter().map(owner).collect()
        });
        let owners = owners.into_iter();
        owners
            .filter_map(|(frontend, owner)| Some((frontend, owner?)))
            .collect()
    }
}

/// What is known of one element.
#[derive(Default)]
struct Counter {
    /// At the last reading.
    packets: u64,
    count: Count,
    /// Its frontend or endpoint had gone at the last tidying, and it has not grown since.
    is_unused: bool,
}

pub struct Traffic {
    families: Vec<Family>,
    counters: HashMap<Key, Counter>,
    frontends: HashMap<Frontend, (ObjectName, Counts)>,
    pub services: HashMap<ObjectName, Counts>,
    pub node: Counts,
    pub uncounted: u64,
    /// When the last two periods began.
    periods: [Instant; 2],
}

impl Traffic {
    pub fn new(families: Vec<Family>, now: Instant) -> Self {
        Self {
            families,
            counters: HashMap::new(),
            frontends: HashMap::new(),
            services: HashMap::new(),
            node: Counts::default(),
            uncounted: 0,
            periods: [now; 2],
        }
    }

    /// Leaves out what the kernel has counted so far, for which an earlier agent has answered.
    pub fn skip(&mut self, kernel: &mut dyn Kernel) -> Result<(), ReadError> {
        for (key, packets) in self.read(kernel)? {
            self.counters.entry(key).or_default().packets = packets;
        }
        Ok(())
    }

    /// Adds what the kernel has counted since the last time.
    pub fn refresh(
        &mut self,
        kernel: &mut dyn Kernel,
        routing: &impl Ask,
    ) -> Result<(), ReadError> {
        let readings = self.read(kernel)?;
        let untranslated = readings.keys().copied().filter(|key| key.is_untranslated());
        let has_endpoint =
            HashMap::<_, _>::from_iter(routing.ask_about(untranslated, Key::are_in_use));
        for (key, owner) in routing.ask_about(readings.keys().copied(), Key::owners) {
            let packets = readings[&key];
            let counter = self.counters.entry(key).or_default();
            // A counter that has gone back has begun again.
            let growth = packets.checked_sub(counter.packets).unwrap_or(packets);
            counter.packets = packets;
            counter.is_unused = false;
            if has_endpoint.get(&key) != Some(&false) {
                counter.count.add(growth);
                self.add(key, growth, owner);
            }
        }
        Ok(())
    }

    /// The counters that differ from their last reading.
    fn read(&self, kernel: &mut dyn Kernel) -> Result<HashMap<Key, u64>, ReadError> {
        let mut readings = HashMap::new();
        for (&family, set) in self
            .families
            .iter()
            .cartesian_product(SetId::counters().collect_vec())
        {
            kernel.elements(family, &set.set().name, &mut |elements| {
                for element in elements {
                    let key = Key::read(family, set, &element.key);
                    readings.extend(key.zip(element.counter().map(|it| it.packets)));
                }
            })?;
        }
        for (key, counter) in &self.counters {
            if counter.packets > 0 && !readings.contains_key(key) {
                readings.insert(*key, key.look_up(kernel)?.unwrap_or(0));
            }
        }
        let last = |key: &Key| self.counters.get(key).map(|counter| counter.packets);
        readings.retain(|key, packets| last(key) != Some(*packets));
        Ok(readings)
    }

    fn add(&mut self, key: Key, growth: u64, mut owner: Option<ObjectName>) {
        if let Key::Uncounted(_) = key {
            self.uncounted += growth;
            return;
        }
        let refusal = key.refusal();
        self.node.add(refusal, growth);
        if let Some(frontend) = key.frontend() {
            let known = self.frontends.remove(&frontend);
            // The last connections of a frontend that has gone still belong to its Service.
            let known = known.filter(|(last, _)| owner.as_ref().is_none_or(|now| now == last));
            let entry = known.or(owner.take().map(|owner| (owner, Counts::default())));
            if let Some((service, mut counts)) = entry {
                counts.add(refusal, growth);
                owner = Some(service.clone());
                self.frontends.insert(frontend, (service, counts));
            }
        }
        if let Some(owner) = owner {
            self.services.entry(owner).or_default().add(refusal, growth);
        }
    }

    /// The recent counts cover the period that ends now, and the one that begins.
    pub fn begin_period(&mut self, now: Instant) {
        self.periods = [self.periods[1], now];
        for counter in self.counters.values_mut() {
            counter.count.begin_period();
        }
        let of_frontends = self.frontends.values_mut().map(|(_, counts)| counts);
        for counts in of_frontends.chain(self.services.values_mut()) {
            counts.begin_period();
        }
        self.node.begin_period();
    }

    pub fn recent_time(&self, now: Instant) -> Duration {
        now - self.periods[0]
    }

    /// Forgets the Services and frontends that have gone. Call it after a refresh.
    pub fn forget(&mut self, routing: &impl Ask) {
        let owners = routing.owners(self.frontends.keys().copied());
        self.frontends
            .retain(|frontend, (owner, _)| owners.get(frontend) == Some(owner));
        let exist = |routing: &Routing, names: &[ObjectName]| {
            names.iter().map(|name| routing.has_service(name)).collect()
        };
        for (name, exists) in routing.ask_about(self.services.keys().cloned(), exist) {
            if !exists {
                self.services.remove(&name);
            }
        }
    }

    /// Deletes the elements that were unused at the last call too. Only the writer may.
    pub fn tidy(&mut self, kernel: &mut dyn Kernel, routing: &impl Ask) -> Result<(), ReadError> {
        let mut unused = Vec::new();
        for (key, is_in_use) in routing.ask_about(self.counters.keys().copied(), Key::are_in_use) {
            let counter = self.counters.entry(key).or_default();
            if counter.is_unused && !is_in_use {
                unused.push(key);
            }
            counter.is_unused = !is_in_use;
        }
        for keys in unused.chunks(PER_QUESTION) {
            self.delete(keys, kernel)?;
        }
        Ok(())
    }

    /// It looks again, since a dump may have skipped a counter's last growth.
    fn delete(&mut self, keys: &[Key], kernel: &mut dyn Kernel) -> Result<(), ReadError> {
        let mut settled = Vec::new();
        for key in keys {
            match key.look_up(kernel)? {
                None => drop(self.counters.remove(key)),
                Some(packets) if packets == self.counters[key].packets => settled.push(*key),
                Some(_) => {}
            }
        }
        for ((family, set), keys) in settled
            .into_iter()
            .sorted()
            .chunk_by(|key| key.place())
            .into_iter()
        {
            let keys = keys.collect_vec();
            let elements = keys.iter().map(|key| key.element()).collect();
            let deletion = Operation::DeleteElements(set.set(), elements);
            kernel.commit(Unit::new(family, Scope::Table, [deletion]).as_slice())?;
            for key in &keys {
                self.counters.remove(key);
            }
        }
        Ok(())
    }

    pub fn frontends(&self) -> impl Iterator<Item = (Frontend, &ObjectName, &Counts)> {
        let all = self.frontends.iter();
        all.map(|(&frontend, (owner, counts))| (frontend, owner, counts))
    }

    /// The new connections from each frontend to each endpoint, for as long as both exist.
    pub fn connections(&self) -> impl Iterator<Item = (Frontend, Target, Count)> {
        self.counters
            .iter()
            .filter_map(|(key, counter)| match *key {
                Key::Connection(frontend, target) => Some((frontend, target, counter.count)),
                _ => None,
            })
    }

    fn has_connected(&self, frontend: Frontend, target: Target) -> bool {
        let counter = self.counters.get(&Key::Connection(frontend, target));
        counter.is_some_and(|it| it.count.total > 0)
    }
}
