//! Finds the endpoints whose open connections can only hang.
//!
//! That takes two witnesses: the API has withdrawn the endpoint, and its host is silent.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sluice_proto::admin::Reason;
use sluice_proto::netlink::Protocol;

use super::controls;
use super::ports::Ports;
use super::probes::{Probe, Probes, Reply};
use crate::flows::Suspects;
use crate::routing::{Failover, Policy, PortChange, PortId, Routing, Target};

const MOST_AT_ONCE: usize = 32;
const MOST_WAITING: usize = 4096;

/// By then the address may be another pod's.
const PATIENCE: Duration = Duration::from_secs(120);

/// For an accept queue to get room again.
const BETWEEN_LOOKS: Duration = Duration::from_secs(20);

struct Withdrawal {
    port: PortId,
    target: Target,
    /// Replies count from this time on.
    since: Instant,
    was_silent_before: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Finding {
    /// Or nothing can be told.
    Alive,
    /// But a policy drops the probes of hosts, so it may be only overloaded.
    Silent,
    Dead,
}

#[derive(Default)]
pub struct Withdrawals {
    queue: VecDeque<Withdrawal>,
    /// Those that wait for their second look, the earliest first.
    silent: VecDeque<Withdrawal>,
}

impl Withdrawals {
    /// An endpoint that was unready is probed again when it is removed.
    pub fn note(&mut self, change: &PortChange, routing: &Routing, now: Instant) {
        let port = &change.port;
        if port.name.protocol != Protocol::Tcp {
            return;
        }
        for (&(target, membership), before) in change.endpoints.iter().zip(&change.before) {
            let is_removed = || routing.reason(port, target, Policy::Cluster) == Reason::Removed;
            if membership.serves_by_api() || !before.serves_by_api() && !is_removed() {
                continue;
            }
            if self.queue.len() >= MOST_WAITING {
                self.queue.pop_front();
            }
            self.queue.push_back(Withdrawal {
                port: port.clone(),
                target,
                since: now,
                was_silent_before: false,
            });
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.silent.front().map(|withdrawal| withdrawal.since)
    }

    pub fn find_dead(
        &mut self,
        probes: &mut Probes,
        ports: &Ports,
        routing: &Routing,
        now: Instant,
    ) -> Suspects {
        while let Some(due) = self.silent.pop_front_if(|it| it.since <= now) {
            self.queue.push_back(due);
        }
        let mut dead = Suspects::default();
        let mut undecided = Vec::new();
        while undecided.len() < MOST_AT_ONCE
            && let Some(withdrawal) = self.queue.pop_front()
        {
            match withdrawal.look(probes, ports, routing, now) {
                None => undecided.push(withdrawal),
                Some(Finding::Alive) => {}
                Some(Finding::Silent) if !withdrawal.was_silent_before => {
                    self.silent.push_back(Withdrawal {
                        since: now + BETWEEN_LOOKS,
                        was_silent_before: true,
                        ..withdrawal
                    });
                }
                Some(Finding::Silent | Finding::Dead) => {
                    let route = routing.route(&withdrawal.port);
                    for &(frontend, _) in route.iter().flat_map(|route| &route.frontends) {
                        dead.note_dead(frontend, withdrawal.target);
                    }
                }
            }
        }
        for withdrawal in undecided.into_iter().rev() {
            self.queue.push_front(withdrawal);
        }
        dead
    }
}

impl Withdrawal {
    /// `None` while a probe must be awaited.
    fn look(
        &self,
        probes: &mut Probes,
        ports: &Ports,
        routing: &Routing,
        now: Instant,
    ) -> Option<Finding> {
        let Self {
            port,
            target,
            since,
            ..
        } = self;
        let is_enabled = routing
            .route(port)
            .is_some_and(|route| route.failover == Failover::Enabled);
        if !is_enabled || ports.lists(port, *target) || now > *since + PATIENCE {
            return Some(Finding::Alive);
        }
        let mut ask = |probe| probes.ask(probe, *since);
        let replies = [Probe::tcp(*target), Probe::of_host(*target)].map(&mut ask);
        for reply in replies {
            if !matches!(reply?, Reply::Silent | Reply::Unreachable) {
                return Some(Finding::Alive);
            }
        }
        let is_here = controls::is_here(port, *target, routing);
        let mut controls = controls::choose(port, *target, 0, |_| false, routing);
        controls.retain(|control| control.vouches_for(is_here));
        if controls.is_empty() {
            return match ports.was_reached(port, is_here, routing, now) {
                true => Some(Finding::Dead),
                false => Some(Finding::Alive),
            };
        }
        let answers = Vec::from_iter(controls.iter().map(|it| ask(Probe::tcp(it.target))));
        let Some(answered) = answers.iter().position(|&it| it == Some(Reply::Answered)) else {
            return (!answers.contains(&None)).then_some(Finding::Alive);
        };
        let has_no_route = replies[0] == Some(Reply::Unreachable);
        match has_no_route || ask(Probe::of_host(controls[answered].target))?.is_from_host() {
            true => Some(Finding::Dead),
            false => Some(Finding::Silent),
        }
    }
}
