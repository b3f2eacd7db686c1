//! The cluster, the node and its agents together, and what must hold of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use itertools::Itertools;
use sluice_proto::netlink::{Family, Protocol};

use super::agent::{Agent, SYNC_PERIOD};
use super::cluster::{Cluster, NODE_IP};
use super::machine::{Faults, Machine};
use super::model::Destination;
use crate::problems::ProblemKind;
use crate::routing::{Frontend, Hash, Target};
use crate::table::Table;
use crate::table::sets::{Lane, SetId};

/// From the kernel's last fault to a node that is right: a retry and a little more, and far
/// less than the time between audits.
const RECOVERY: Duration = Duration::from_secs(60);

/// Only the periodic comparison finds a restore that no broken watch gives away.
const API_RECOVERY: Duration = Duration::from_secs(17 * 60);

const MOST_STEPS: usize = 10_000;

pub struct World {
    pub cluster: Cluster,
    pub machine: Machine,
    /// The first has the lock, and a second stands by.
    pub agents: Vec<Agent>,
    steps: usize,
}

type Check = Result<(), String>;

fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(complaint()) }
}

/// Slots are in proportion to the weights. Buckets are as nearly so as their number allows.
fn check_shares(slots: &[Target], destination: &Destination, is_hashed: bool) -> Check {
    let counts = slots.iter().counts();
    let weight = |target: &Target| usize::from(destination.weights[target].max(1));
    let sum: usize = counts.keys().map(|target| weight(target)).sum();
    let leeway = if is_hashed { sum } else { 0 };
    let is_fair = |(target, count): (&&Target, &usize)| {
        (count * sum).abs_diff(weight(target) * slots.len()) <= leeway
    };
    let has_its_size = match is_hashed {
        true => slots.len() == 1024,
        false => !counts.values().all_equal() || counts.len() == slots.len(),
    };
    ensure(has_its_size && counts.iter().all(is_fair), || {
        format!("{counts:?} for {:?}", destination.weights)
    })
}

impl World {
    pub fn new(seed: u64, families: &[Family]) -> Self {
        let mut world = Self {
            cluster: Cluster::new(families.to_vec()),
            machine: Machine::new(Rng::with_seed(seed)),
            agents: Vec::new(),
            steps: 0,
        };
        world.start_agent();
        world
    }

    pub fn writer(&self) -> &Agent {
        &self.agents[0]
    }

    pub fn start_agent(&mut self) {
        let mut agent = Agent::new(self.cluster.families.clone(), &mut self.machine);
        if self.agents.is_empty() {
            agent.take_lock();
        }
        self.agents.push(agent);
    }

    /// A standby takes over, or else a new agent starts.
    pub fn kill_writer(&mut self) {
        self.machine.trace(format_args!("the writer is killed"));
        self.agents.remove(0);
        self.machine.has_listened = false;
        self.machine.listening = false;
        self.machine.alarms.clear();
        match self.agents.first_mut() {
            Some(standby) => standby.take_lock(),
            None => self.start_agent(),
        }
    }

    pub fn step(&mut self) {
        self.steps += 1;
        assert!(self.steps < MOST_STEPS, "an agent is in a busy loop");
        if !self.writer().has_applied {
            // Nothing can tell a new agent of a frontend that has left the table.
            let mut flows = std::mem::take(&mut self.machine.flows);
            flows.retain(|flow| self.machine.has(SetId::Frontends, Frontend::of(flow)));
            self.machine.flows = flows;
        }
        let mut has_applied = false;
        for agent in &mut self.agents {
            has_applied |= agent.step(&self.cluster, &mut self.machine);
        }
        // What another program has done, the agent cannot know at once.
        let is_waiting = self.writer().engine.state().waiting_since.is_some();
        if has_applied && !is_waiting && !self.machine.is_tampered {
            self.check_claims().unwrap();
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.machine.now + time;
        loop {
            self.step();
            let now = self.machine.now;
            if now >= end {
                return;
            }
            let deadlines = self.agents.iter().map(|agent| agent.deadline(now));
            self.machine.now = deadlines.fold(end, Ord::min).max(now);
        }
    }

    /// Ends the kernel's faults, and requires that every wait ends, and ends well.
    pub fn recover(&mut self) {
        self.machine.end_overrun();
        self.machine.faults = Faults::default();
        self.machine.network.revive_all(self.machine.now);
        if self.writer().full_syncs > 0 {
            self.require_within(RECOVERY, Self::check_node);
        }
        if self.check_watches().is_err() || self.writer().full_syncs == 0 {
            self.require_within(API_RECOVERY, Self::check_watches);
            self.require_within(API_RECOVERY, |world| {
                ensure(world.writer().full_syncs > 0, || "no first sync".to_owned())
            });
            self.require_within(RECOVERY, Self::check_node);
        }
    }

    pub fn require_within(&mut self, time: Duration, check: impl Fn(&Self) -> Check) {
        const LOOKS: u32 = 12;
        for _ in 0..LOOKS {
            self.run_for(time / LOOKS);
            if check(self).is_ok() {
                return;
            }
        }
        if let Err(complaint) = check(self) {
            panic!("after {time:?}: {complaint}");
        }
    }

    fn check_watches(&self) -> Check {
        let heard = &self.writer().heard;
        let is_current = heard.services == *self.cluster.services.objects()
            && heard.slices == *self.cluster.slices.objects();
        ensure(is_current, || "the watches are behind".to_owned())
    }

    /// What the agent says of the kernel is true, even while faults go on.
    fn check_claims(&self) -> Check {
        let agent = self.writer();
        // For each health port and each way in, the local endpoints of all ports.
        let mut ways = BTreeMap::<_, BTreeSet<_>>::new();
        for (frontend, destination) in agent.heard.frontends() {
            if agent.engine.is_applied(Some(&destination.service)) {
                self.check_frontend(frontend, &destination, false)?;
            }
            if destination.lanes[1].is_some() {
                let check = (destination.service, frontend.family());
                let way = ways.entry((check, frontend.ip == NODE_IP)).or_default();
                if self.machine.has(SetId::Frontends, frontend) {
                    way.extend(self.machine.local_ips(frontend));
                }
            }
        }
        for ((check, _), reached) in ways {
            let mut claimed = agent.checks[&check];
            if !agent.heard.suspended.is_empty() {
                // The ports' pools can differ then, and a way may lack one of the ports.
                claimed = claimed.min(1);
            }
            ensure(claimed <= reached.len(), || {
                format!("{check:?} claims {claimed} endpoints, and the kernel has {reached:?}")
            })?;
        }
        Ok(())
    }

    pub fn check_node(&self) -> Check {
        self.check_reports()?;
        let frontends = self.writer().heard.frontends();
        for (&frontend, destination) in &frontends {
            self.check_frontend(frontend, destination, true)?;
            let pinned = self.machine.pinned_targets(frontend);
            let (_, pool) = destination.lanes[0].as_ref().unwrap();
            ensure(pinned.is_subset(pool), || {
                format!("stale pins at {frontend}")
            })?;
        }
        for flow in &self.machine.flows {
            let may_stay = match frontends.get(&Frontend::of(flow)) {
                _ if flow.replied && flow.protocol != Protocol::Udp => true,
                Some(destination) => destination.serving.contains(&flow.reply_source.into()),
                None => false,
            };
            ensure(may_stay, || format!("a stale flow: {flow:?}"))?;
        }
        let name = SetId::Frontends.set().name;
        let listed = Family::ALL.map(|family| self.machine.tables.elements(family, &name).count());
        let listed: usize = listed.iter().sum();
        ensure(listed == frontends.len(), || format!("{listed} frontends"))?;
        self.check_rest_of_table()
    }

    fn check_reports(&self) -> Check {
        let agent = self.writer();
        let now = self.machine.now;
        let state = agent.engine.state();
        let is_healthy = state.ready && state.serving && state.is_live(now, SYNC_PERIOD);
        ensure(is_healthy && state.waiting_since.is_none(), || {
            format!("{state:?}")
        })?;
        ensure(agent.engine.is_applied(None), || "not applied".to_owned())?;
        let problems = [ProblemKind::Kernel, ProblemKind::SetAside].map(|it| agent.board.count(it));
        ensure(problems == [0, 0], || format!("{:?}", agent.board.list()))?;
        ensure(agent.checks == agent.heard.health_checks(), || {
            format!("the health ports say {:?}", agent.checks)
        })?;
        ensure(agent.suspensions.is_empty(), || {
            format!("{:?} has not ended", agent.suspensions)
        })?;
        ensure(agent.unjournalled.is_empty(), || {
            format!("the journal lacks {:?}", agent.unjournalled)
        })?;
        let renewed = self.machine.renewed;
        let is_leased = renewed.is_some_and(|at| now - at <= Duration::from_secs(11));
        ensure(is_leased, || "the lease is not renewed".to_owned())
    }

    fn check_frontend(
        &self,
        frontend: Frontend,
        destination: &Destination,
        is_settled: bool,
    ) -> Check {
        let machine = &self.machine;
        ensure(machine.has(SetId::Frontends, frontend), || {
            format!("no {frontend}")
        })?;
        for (lane, expected) in Lane::ALL.into_iter().zip(&destination.lanes) {
            let expected = expected.iter().flat_map(|(_, pool)| pool.iter().copied());
            let expected = BTreeSet::from_iter(expected);
            let slots = machine.slots(frontend, lane);
            let found = BTreeSet::from_iter(slots.iter().copied());
            ensure(found == expected, || {
                format!("{frontend} has {found:?} in {lane:?}, and not {expected:?}")
            })?;
            let can_hash = self.writer().engine.routing().shapes()[0].hashing;
            // Until a rehearsal has passed, the buckets may be there or not.
            if destination.balance.hash.is_some() && !can_hash && !is_settled {
                continue;
            }
            let hash = destination.balance.hash.filter(|_| expected.len() > 1);
            for kind in Hash::ALL {
                let is_listed = machine.has(SetId::Hashed(lane, kind), frontend);
                ensure(is_listed == (hash == Some(kind)), || {
                    format!("{frontend} is wrong in {} of {lane:?}", kind.name())
                })?;
            }
            if is_settled || destination.balance.slow_start.is_zero() {
                check_shares(&slots, destination, hash.is_some())
                    .map_err(|complaint| format!("{frontend} in {lane:?}: {complaint}"))?;
            }
            let class = u32::try_from(slots.len().next_power_of_two()).unwrap();
            let is_drawn = slots.is_empty() || machine.has(SetId::Upto(lane, class), frontend);
            ensure(is_drawn, || format!("{frontend} is not in its class"))?;
        }
        Ok(())
    }

    /// The model knows no rules. They, and all else, must be what a fresh start would leave.
    fn check_rest_of_table(&self) -> Check {
        let routing = self.writer().engine.routing();
        for shape in routing.shapes() {
            let found = self.machine.tables.found(shape.family);
            let table = Table::adopt(shape.clone(), routing.everything(), &found);
            let mut units = Vec::new();
            let leftovers = table.resync(found, &mut |unit| units.push(unit));
            units.extend(leftovers.delete(false));
            ensure(units.is_empty(), || {
                format!("a fresh start would {}", units[0])
            })?;
        }
        Ok(())
    }
}
