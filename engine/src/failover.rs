//! Finds endpoints that have died before the API knows.
//!
//! The rules log a client's failure as a [`Notice`]. That makes its endpoint a suspect, which the
//! node probes, along with other endpoints as controls. `verdict` says what follows. A retry
//! saves one connection and moves no other. A suspension takes the endpoint out of this node's pools.

mod answers;
mod controls;
mod notice;
mod ports;
mod probes;
mod retries;
mod suspect;
mod suspensions;
mod verdict;
mod withdrawals;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use sluice_proto::admin::Evidence;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Element;
use sluice_proto::packet::Kind;

pub use notice::Notice;
use ports::Ports;
use probes::Probes;
pub use probes::{Probe, Reply};
use retries::Retries;
pub use retries::Retry;
use suspect::Suspect;
pub use suspensions::Suspension;
use suspensions::Suspensions;
use verdict::Verdict;
use withdrawals::Withdrawals;

use crate::flows::Suspects;
use crate::kernel::Kernel;
use crate::routing::{Failover, ObjectName, PortChange, PortId, Routing, Target};

/// Notices of further endpoints are dropped. Their clients will fail again, and be heard then.
const MOST_SUSPECTS: usize = 128;

/// The least time between two looks at the ports and suspensions that are due.
const SCAN: Duration = Duration::from_millis(100);

/// What the loop must do.
#[derive(Debug, Default)]
pub struct Decisions {
    /// Those that begin or end, in order.
    pub suspensions: Vec<Suspension>,
    pub probes: Vec<Probe>,
    /// They must follow the commit of the suspensions, or a client could draw the same endpoint.
    pub retries: Vec<Retry>,
    /// Connections whose next reset is to pass after all, by their keys in `retried`.
    pub refusals: Vec<(Family, Element)>,
    pub dead: Suspects,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub enabled: ModeCounts,
    /// What would have been done.
    pub observe: ModeCounts,
    pub probes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModeCounts {
    pub retries: u64,
    pub refused: u64,
    pub unreachable: u64,
    pub silent: u64,
    /// At present.
    pub suspended: i64,
}

#[derive(Default)]
pub struct Tracker {
    ports: Ports,
    probes: Probes,
    /// By the protocol of the probe too: a UDP endpoint can be under both kinds of suspicion.
    suspects: BTreeMap<(PortId, Target, Protocol), Suspect>,
    suspensions: Suspensions,
    withdrawals: Withdrawals,
    retries: Retries,
    /// When there was news, or a suspect's wait ends.
    due: Option<Instant>,
    next_scan: Option<Instant>,
}

impl Tracker {
    /// Follows the cluster. It costs nothing for a port without failover.
    pub fn note(&mut self, changes: &[PortChange], routing: &Routing, now: Instant) {
        for change in changes {
            let [before, mode] = change.failover();
            if [before, mode] == [Failover::Disabled; 2] {
                continue;
            }
            self.wake(now);
            if before != mode {
                self.suspects.retain(|(port, ..), _| *port != change.port);
            }
            self.suspensions.note(change, now);
            if mode == Failover::Enabled {
                self.withdrawals.note(change, routing, now);
            }
            if self.ports.note(change, routing, now) {
                self.scan_soon(now);
            }
        }
    }

    pub fn hear(&mut self, notice: Notice, routing: &Routing, now: Instant) {
        // Several Services may have the endpoint. The connection belongs to only one.
        let mut ports = self.ports.of_notice(&notice, routing).into_iter();
        if let Some(port) = ports.next() {
            self.suspect(port, notice, true, routing, now);
        }
        for port in ports {
            self.suspect(port, notice, false, routing, now);
        }
    }

    pub fn take_reply(&mut self, probe: Probe, reply: Reply, routing: &Routing, now: Instant) {
        self.probes.take_reply(probe, reply, now);
        if reply == Reply::Answered && !self.suspensions.is_empty() {
            self.scan_soon(now);
        }
        if reply == Reply::Answered && probe.protocol == Protocol::Tcp {
            self.ports.note_reached(probe.target, routing, now);
        }
        self.wake(now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.due, self.next_scan, self.withdrawals.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn counts(&self) -> Counts {
        let mut counts = self.suspensions.counts();
        counts.enabled.retries = self.retries.made;
        counts.observe.retries = self.retries.observed;
        counts.probes = self.probes.count();
        counts
    }

    /// Those of one Service, or of all. The newest come first.
    pub fn suspensions(&self, service: Option<&ObjectName>) -> Vec<Suspension> {
        self.suspensions.newest(service)
    }

    /// It reads the kernel's sets, and writes nothing.
    pub fn decide(&mut self, routing: &Routing, kernel: &mut dyn Kernel) -> Decisions {
        let now = kernel.now();
        if self.deadline().is_none_or(|due| due > now) {
            return Decisions::default();
        }
        self.due = None;
        for (key, mut suspect) in std::mem::take(&mut self.suspects) {
            if let Some(verdict) = suspect.verdict(&mut self.probes, &self.ports, routing, kernel) {
                self.conclude(suspect, verdict, routing, now);
                continue;
            }
            if suspect.is_verdict_late(&self.probes, routing, kernel) {
                let add_early =
                    |notice: &mut _| self.retries.add_early(&suspect.port, *notice, routing);
                suspect
                    .retried_early
                    .extend(suspect.waiting.extract_if(.., add_early));
            }
            if let Some(deadline) = suspect.deadline(now) {
                self.wake(deadline);
            }
            self.suspects.insert(key, suspect);
        }
        let dead = self
            .withdrawals
            .find_dead(&mut self.probes, &self.ports, routing, now);
        if self.next_scan.is_some_and(|due| due <= now) {
            self.scan(routing, now);
        }
        Decisions {
            suspensions: self.suspensions.take_news(),
            probes: self.probes.take_started(),
            retries: self.retries.take(),
            refusals: self.retries.take_refusals(),
            dead,
        }
    }

    fn scan_soon(&mut self, now: Instant) {
        self.next_scan = self.next_scan.into_iter().chain([now + SCAN]).min();
    }

    fn wake(&mut self, at: Instant) {
        self.due = self.due.into_iter().chain([at]).min();
    }

    fn suspect(
        &mut self,
        port: PortId,
        notice: Notice,
        is_own: bool,
        routing: &Routing,
        now: Instant,
    ) {
        self.wake(now);
        let target = notice.endpoint;
        let is_suspended = |other| self.suspensions.has(&port, other);
        let controls = controls::choose(&port, target, notice.client.port(), is_suspended, routing);
        let was_suspended = is_suspended(target);
        // The client has been told already, and its next datagram may come at once.
        let is_over = notice.protocol == Protocol::Udp && notice.is_refusal();
        let is_retried = is_own && (was_suspended || is_over);
        if is_retried && controls::can_replace(&controls, &port, target, routing) {
            self.retries.add(&port, notice, false, routing);
        }
        if was_suspended || controls.is_empty() {
            return;
        }
        let Some(probe) = Probe::for_notice(&notice, &port, target, routing) else {
            return;
        };
        let has_room = self.suspects.len() < MOST_SUSPECTS;
        let suspect = match self.suspects.entry((port.clone(), target, probe.protocol)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if has_room => {
                new.insert(Suspect::new(port, notice, probe, controls, routing, now))
            }
            Entry::Vacant(_) => return,
        };
        suspect.add(notice, is_own && !is_retried);
    }

    fn conclude(&mut self, suspect: Suspect, verdict: Verdict, routing: &Routing, now: Instant) {
        let Suspect { port, target, .. } = &suspect;
        if verdict == Verdict::Spared {
            self.retries.take_back(&suspect.retried_early);
        }
        if verdict == Verdict::Spared || !self.ports.lists(port, *target) {
            return;
        }
        if let Verdict::Dead {
            evidence,
            is_probed_fairly,
        } = verdict
        {
            let is_overloaded = evidence == Evidence::Silent && suspect.is_host_alive(&self.probes);
            if !is_overloaded || self.can_spare_one_more(port, routing) {
                self.suspend(&suspect, evidence, is_probed_fairly, routing, now);
            }
        }
        let answered = suspect.answered_controls(&self.probes);
        let has_answer = controls::can_replace(&answered, port, *target, routing);
        let has_other = controls::can_replace(&suspect.controls, port, *target, routing);
        let unpin = verdict == Verdict::Doubtful && has_answer;
        for &notice in &suspect.waiting {
            // A refusal is put off only for an endpoint that is known to answer.
            if has_answer || has_other && notice.kind != Kind::Reset {
                self.retries.add(port, notice, unpin, routing);
            }
        }
    }

    /// Under overload at least half of the endpoints stay, or the rest would be overloaded too.
    fn can_spare_one_more(&self, port: &PortId, routing: &Routing) -> bool {
        let usable = routing
            .endpoints(port)
            .into_iter()
            .flat_map(|all| all.usable());
        let left = usable.filter(|&(target, _)| !self.suspensions.has(port, target));
        self.suspensions.count(port) + 1 < left.count()
    }

    fn suspend(
        &mut self,
        suspect: &Suspect,
        evidence: Evidence,
        is_probed_fairly: bool,
        routing: &Routing,
        now: Instant,
    ) {
        let mode = routing.route(&suspect.port).map(|route| route.failover);
        let suspension = Suspension {
            port: suspect.port.clone(),
            target: suspect.target,
            evidence,
            since: now,
            until: None,
            observed: mode == Some(Failover::Observe),
        };
        self.suspensions
            .begin(suspension, suspect.probe, is_probed_fairly);
        self.scan_soon(now);
    }

    fn scan(&mut self, routing: &Routing, now: Instant) {
        self.probes.forget_old(now);
        let suspensions = self.suspensions.look_for_recoveries(&mut self.probes, now);
        let ports = self.ports.test_reach(&mut self.probes, routing, now);
        let next = suspensions.into_iter().chain(ports).min();
        self.next_scan = next.map(|next| next.max(now + SCAN));
    }
}
