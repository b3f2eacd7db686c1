//! Slow start: since when each new endpoint has been ready, and when its share next rises.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crate::routing::{PortChange, PortId, Target};

/// A ramp counts in tenths of the weight. It begins at one, and ends at this.
pub const WARM: u32 = 10;

#[derive(Debug, Default)]
pub struct Ramps {
    /// `None` until the first lists are whole: nobody can tell which of their endpoints are new.
    now: Option<Instant>,
    ports: HashMap<PortId, PortRamps>,
    /// The next step of each of `ports`.
    steps: BTreeSet<(Instant, PortId)>,
}

#[derive(Debug)]
struct PortRamps {
    duration: Duration,
    starts: BTreeMap<Target, Instant>,
    next_step: Instant,
}

impl Ramps {
    pub fn note(&mut self, change: &PortChange) {
        let mut starts = self.take(&change.port).map(|it| it.starts);
        let duration = change.route.as_ref().map(|route| route.balance.slow_start);
        let (Some(now), Some(duration)) = (self.now, duration.filter(|it| !it.is_zero())) else {
            return;
        };
        for (&(target, membership), before) in change.endpoints.iter().zip(&change.before) {
            let starts = starts.get_or_insert_default();
            match (before.wants_traffic, membership.wants_traffic) {
                (false, true) => drop(starts.insert(target, now)),
                (_, false) => drop(starts.remove(&target)),
                (true, true) => {}
            }
        }
        self.put(&change.port, duration, starts.unwrap_or_default(), now);
    }

    /// Returns the ports in which a share has risen.
    pub fn advance(&mut self, now: Instant) -> Vec<PortId> {
        self.now = Some(now);
        let due = self.steps.iter().take_while(|(step, _)| *step <= now);
        let due: Vec<_> = due.map(|(_, port)| port.clone()).collect();
        for port in &due {
            if let Some(ramps) = self.take(port) {
                self.put(port, ramps.duration, ramps.starts, now);
            }
        }
        due
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.steps.first().map(|&(step, _)| step)
    }

    pub fn has(&self, port: &PortId) -> bool {
        self.ports.contains_key(port)
    }

    pub fn warmth(&self, port: &PortId, target: Target) -> u32 {
        let ramping = || {
            let ramps = self.ports.get(port)?;
            let start = *ramps.starts.get(&target)?;
            let now = self.now?;
            let left = steps(start, ramps.duration).filter(|step| *step > now);
            Some(left.fold(WARM, |warmth, _| warmth - 1))
        };
        ramping().unwrap_or(WARM)
    }

    fn take(&mut self, port: &PortId) -> Option<PortRamps> {
        let ramps = self.ports.remove(port)?;
        self.steps.remove(&(ramps.next_step, port.clone()));
        Some(ramps)
    }

    /// Keeps the ramps that have not ended.
    fn put(
        &mut self,
        port: &PortId,
        duration: Duration,
        mut starts: BTreeMap<Target, Instant>,
        now: Instant,
    ) {
        let next_step = |start| steps(start, duration).find(|step| *step > now);
        starts.retain(|_, start| next_step(*start).is_some());
        let Some(next_step) = starts.values().copied().filter_map(next_step).min() else {
            return;
        };
        self.steps.insert((next_step, port.clone()));
        let ramps = PortRamps {
            duration,
            starts,
            next_step,
        };
        self.ports.insert(port.clone(), ramps);
    }
}

/// The times at which a share rises by a tenth. The last is the end of the ramp.
fn steps(start: Instant, duration: Duration) -> impl Iterator<Item = Instant> {
    (1..WARM).map(move |step| start + duration * step / (WARM - 1))
}
