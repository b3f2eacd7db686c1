//! Clears the conntrack entries that a change has made stale.
//!
//! A nat chain sees only a flow's first packet. So a UDP flow keeps going to a
//! dead endpoint, and an unanswered flow of any protocol escapes later rules
//! and keeps its endpoint, until its entry is deleted.
//!
//! A pass walks the machine's whole conntrack table, and some kernels take no packets
//! on that CPU meanwhile. So only passes for UDP, and thus for DNS, never wait.

mod stale;
mod suspects;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_proto::conntrack::{self, Filter, Flow};
use sluice_proto::netlink::{Family, Protocol};
use tracing::debug;

pub use stale::Verdict;
pub use suspects::Suspects;

use crate::kernel::{Cleared, Conntrack};
use crate::pace::long_pause;
use crate::problems::{Board, ProblemKind, Problems, describe};
use crate::routing::{Frontend, Target};

/// The pause after a pass, as a multiple of its time.
const PAUSE: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

/// One dump of a pass.
#[derive(Clone, Copy, Debug)]
pub struct Dump {
    pub family: Family,
    pub deleted: u64,
    /// The established connections among those.
    pub established: u64,
    pub took: Duration,
}

pub struct Cleaner {
    suspects: Suspects,
    /// They are tried again with the deferred suspects.
    failed: HashSet<Frontend>,
    paused_until: Instant,
    deferred_until: Instant,
    problems: Problems<()>,
}

impl Cleaner {
    pub fn new(board: &Arc<Board>, now: Instant) -> Self {
        Self {
            suspects: Suspects::default(),
            failed: HashSet::new(),
            paused_until: now,
            deferred_until: now,
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    pub fn add(&mut self, suspects: Suspects) {
        self.suspects.merge(suspects);
    }

    /// The frontends that may have stale flows which could not be deleted.
    pub fn failed(&self) -> &HashSet<Frontend> {
        &self.failed
    }

    /// When the next pass may begin, if there is work for one.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let urgent = &self.suspects.urgent;
        if urgent
            .iter()
            .any(|frontend| frontend.protocol == Protocol::Udp)
        {
            Some(now)
        } else if !urgent.is_empty() {
            Some(self.paused_until)
        } else if self.has_deferred() {
            Some(self.deferred_until.max(self.paused_until))
        } else {
            None
        }
    }

    /// Does all that can be done. `ask` gives the loop's [`Verdict::of`].
    pub fn pass(
        &mut self,
        conntrack: &mut dyn Conntrack,
        ask: &mut dyn FnMut(Frontend, Target) -> Verdict,
    ) -> Vec<Dump> {
        let began = conntrack.now();
        let with_deferred = self.has_deferred() && self.deferred_until <= began;
        let mut frontends = std::mem::take(&mut self.suspects.urgent);
        let mut dead = HashSet::new();
        if with_deferred {
            dead = std::mem::take(&mut self.suspects.dead);
            frontends.extend(std::mem::take(&mut self.suspects.deferred));
            frontends.extend(std::mem::take(&mut self.failed));
        }
        let had_failed = !self.failed.is_empty();

        let mut dumps = Vec::new();
        for filter in suspects::filters(&frontends, &dead) {
            let dumped = conntrack.now();
            let (cleared, established) = clear(conntrack, filter, &frontends, &dead, ask);
            dumps.push(Dump {
                family: filter.family,
                deleted: cleared.deleted,
                established,
                took: conntrack.now() - dumped,
            });
            self.note_failures(cleared, filter, &frontends);
        }
        dead.retain(|(frontend, _)| self.failed.contains(frontend));
        self.suspects.dead.extend(dead);
        if self.failed.is_empty() {
            self.problems.set(&(), []);
        }

        let now = conntrack.now();
        let took = now - began;
        self.paused_until = now + (took * PAUSE).min(LONGEST_PAUSE);
        let begins_to_fail = !had_failed && !self.failed.is_empty();
        if with_deferred || begins_to_fail {
            self.deferred_until = now + long_pause(took);
        }
        dumps
    }

    fn has_deferred(&self) -> bool {
        !self.failed.is_empty() || !self.suspects.deferred.is_empty()
    }

    fn note_failures(&mut self, cleared: Cleared, filter: Filter, frontends: &HashSet<Frontend>) {
        self.failed.extend(cleared.undeleted);
        if cleared.dump_error.is_some() {
            let is_covered = |frontend: &&Frontend| {
                frontend.family() == filter.family && frontend.protocol == filter.protocol
            };
            self.failed.extend(frontends.iter().filter(is_covered));
        }
        if let Some(error) = cleared.dump_error.or(cleared.delete_error) {
            let problem = format!("cannot clear stale flows: {}", describe(&*error));
            self.problems.set(&(), [problem]);
        }
    }
}

/// Also returns how many established connections were stale.
fn clear(
    conntrack: &mut dyn Conntrack,
    filter: Filter,
    frontends: &HashSet<Frontend>,
    dead: &HashSet<(Frontend, Target)>,
    ask: &mut dyn FnMut(Frontend, Target) -> Verdict,
) -> (Cleared, u64) {
    let mut established = 0;
    let mut verdicts = HashMap::new();
    let mut is_stale = |flow: &Flow<'_>| {
        let frontend = Frontend::of(flow);
        let target = flow.reply_source.into();
        let is_established = stale::is_established(flow);
        let is_closed = flow.state == conntrack::State::Closed;
        let is_spared = is_established && (is_closed || !dead.contains(&(frontend, target)));
        if is_spared || !frontends.contains(&frontend) {
            return false;
        }
        let known = verdicts.entry((frontend, target));
        let is_stale = known
            .or_insert_with(|| ask(frontend, target))
            .is_stale(flow);
        established += u64::from(is_stale && is_established);
        is_stale
    };
    let cleared = conntrack.delete(filter, &mut is_stale);
    debug!(
        "cleared {} stale {} flows of {}",
        cleared.deleted, filter.protocol, filter.family
    );
    (cleared, established)
}
