//! Holds back what reports an event as applied, until the last of its steps is in the kernel.

use std::collections::HashMap;
use std::time::Instant;

use super::desired::Effect;
use crate::event::{Origin, Sample};
use crate::journal::{Entries, Entry};
use crate::routing::{ObjectName, Routing};

const MOST_SAMPLES: usize = 256;

#[derive(Debug, Default)]
pub struct Unfinished(HashMap<ObjectName, Held>);

#[derive(Debug)]
struct Held {
    /// The last event that left work. Later steps count as its own.
    origin: Option<Origin>,
    received: Instant,
    about_host: bool,
    entries: Entries,
    samples: Vec<Sample>,
}

impl Unfinished {
    pub fn note(&mut self, effect: &Effect, origin: Option<&Origin>, received: Instant) {
        for service in &effect.deferred {
            let held = self.0.entry(service.clone()).or_insert_with(|| Held {
                origin: None,
                received,
                about_host: false,
                entries: Entries::default(),
                samples: Vec::new(),
            });
            held.origin = origin.cloned();
            held.received = received;
            held.about_host |= effect.about_host;
        }
    }

    /// The event that a Service's next step belongs to, and when it was received.
    pub fn event(&self, service: &ObjectName) -> Option<(Option<Origin>, Instant)> {
        let held = self.0.get(service)?;
        Some((held.origin.clone(), held.received))
    }

    /// Whether a change of the node's addresses may have steps left.
    pub fn is_about_host(&self) -> bool {
        self.0.values().any(|held| held.about_host)
    }

    /// After a commit, takes out what must wait, and puts in what need wait no longer.
    /// Returns the Services that have had their last step.
    pub fn exchange(
        &mut self,
        journal: &mut Entries,
        samples: &mut Vec<(Sample, Option<ObjectName>)>,
        routing: &Routing,
    ) -> Vec<ObjectName> {
        let mut finished = Vec::new();
        if self.0.is_empty() {
            return finished;
        }
        for entry in std::mem::take(&mut journal.newest) {
            match self.0.get_mut(&entry.service) {
                Some(held) => held.add(entry),
                None => journal.push(entry),
            }
        }
        for (sample, service) in std::mem::take(samples) {
            match service.as_ref().and_then(|name| self.0.get_mut(name)) {
                Some(held) if held.samples.len() < MOST_SAMPLES => held.samples.push(sample),
                Some(_) => {}
                None => samples.push((sample, service)),
            }
        }
        for (service, held) in self.0.extract_if(|name, _| !routing.is_behind(Some(name))) {
            let wrote = held.entries.newest.iter().any(|entry| entry.wrote);
            for mut sample in held.samples {
                sample.effective |= wrote;
                samples.push((sample, Some(service.clone())));
            }
            journal.dropped += held.entries.dropped;
            for entry in held.entries.newest {
                journal.push(entry);
            }
            finished.push(service);
        }
        self.0.shrink_to(2 * self.0.len());
        finished
    }
}

impl Held {
    fn add(&mut self, entry: Entry) {
        let mut earlier = self.entries.newest.iter_mut().rev();
        match earlier.find(|other| other.is_of_same_event(&entry)) {
            Some(first) => first.absorb(entry),
            None => self.entries.push(entry),
        }
    }
}
