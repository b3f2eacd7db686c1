//! One agent: the engine's parts, wired as the real agent wires them, but taking turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;

use super::cluster::{Cluster, NODE_IP};
use super::machine::Machine;
use super::model::{self, Member, Objects};
use crate::failover::{Probe, Reply, Suspension};
use crate::flows::{Cleaner, Verdict};
use crate::journal::Entry;
use crate::pins::Sweeper;
use crate::problems::Board;
use crate::routing::fixtures::{self, name};
use crate::routing::{
    self, Change, DetectLocal, Frontend, Node, ObjectName, Service, Slice, Update,
};
use crate::sync::{
    Applied, Audit, CheckUpdate, Engine, Event, Extent, FailoverOrder, Output, Settings,
};
use crate::watch::fake::Client;

pub const SYNC_PERIOD: Duration = Duration::from_secs(30);

/// From a probe to the suspension that rests on it.
const LONGEST_VERDICT: Duration = Duration::from_secs(2);

/// The members that an event adds to a pool, with `true`, and those that it removes.
type Moves = BTreeSet<(Member, bool)>;

/// What an engine must hear before it syncs, besides the Services and the slices.
pub fn host_updates() -> [Update; 4] {
    let node = Node {
        ips: vec![NODE_IP],
        ..Node::default()
    };
    [
        Update::Node(Change::Put(name("node"), node)),
        Update::Addresses(vec![NODE_IP]),
        Update::ServiceCidrs(Change::Replace(Vec::new())),
        Update::ApiServer(Vec::new()),
    ]
}

pub struct Agent {
    pub engine: Engine,
    pub board: Arc<Board>,
    pub has_lock: bool,
    /// The objects as this agent has been told them.
    pub heard: Objects,
    /// What its health check ports say.
    pub checks: BTreeMap<(ObjectName, Family), usize>,
    /// What the model expects in the journal, by the version of each slice's event.
    pub unjournalled: VecDeque<(String, Moves)>,
    pub full_syncs: usize,
    pub has_applied: bool,
    /// The entries of the journal that say that a change was not applied.
    pub entries_set_aside: usize,
    /// Those that last.
    pub suspensions: Vec<Suspension>,
    is_journal_unknown: bool,
    probes: Vec<(Instant, Probe, Reply)>,
    events: Vec<Event>,
    services: Client<Service>,
    slices: Client<Slice>,
    audit: Option<(Instant, Audit)>,
    sweeper: Sweeper,
    cleaner: Cleaner,
}

impl Agent {
    pub fn new(families: Vec<Family>, machine: &mut Machine) -> Self {
        let settings = Settings {
            node_name: "node".to_owned(),
            sync_period: SYNC_PERIOD,
            routing: routing::Settings {
                families,
                detect_local: DetectLocal::ClusterCidr(Vec::new()),
                ..fixtures::settings()
            },
        };
        let board = Arc::<Board>::default();
        Self {
            engine: Engine::new(settings, board.clone(), false, machine.now),
            has_lock: false,
            heard: Objects::default(),
            checks: BTreeMap::new(),
            unjournalled: VecDeque::new(),
            full_syncs: 0,
            has_applied: false,
            entries_set_aside: 0,
            suspensions: Vec::new(),
            is_journal_unknown: false,
            probes: Vec::new(),
            events: host_updates()
                .map(|update| Event::Update(update, None))
                .into(),
            services: Client::new(machine.rng.u64(..), machine.now),
            slices: Client::new(machine.rng.u64(..), machine.now),
            audit: None,
            sweeper: Sweeper::new(&board),
            cleaner: Cleaner::new(&board, machine.now),
            board,
        }
    }

    pub fn take_lock(&mut self) {
        self.has_lock = true;
        self.events.insert(0, Event::Locked);
    }

    pub fn deadline(&self, now: Instant) -> Instant {
        let all = [
            (!self.events.is_empty()).then_some(now),
            self.engine.deadline(),
            self.audit.as_ref().map(|(due, _)| *due),
            self.probes.iter().map(|&(due, ..)| due).min(),
            self.sweeper.due(now),
            self.cleaner.due(now),
        ];
        let watches = self.services.deadline().min(self.slices.deadline());
        all.into_iter().flatten().fold(watches, Instant::min)
    }

    /// Gives each part one turn. Returns whether the kernel has acknowledged anything.
    pub fn step(&mut self, cluster: &Cluster, machine: &mut Machine) -> bool {
        machine.caller_has_lock = self.has_lock;
        self.engine.set_step(machine.step.unwrap_or(usize::MAX));
        if self.has_lock {
            self.events
                .extend(machine.alarms.drain(..).map(Event::Alarm));
            let notices = machine.network.notices.drain(..);
            self.events.extend(notices.map(Event::Notice));
        }
        for (_, probe, reply) in self.probes.extract_if(.., |(due, ..)| *due <= machine.now) {
            self.events.push(Event::Probed(probe, reply));
        }
        self.watch(cluster, machine.now);
        // The model cannot say which of two events a later step belongs to.
        if machine.step.is_some() {
            self.is_journal_unknown = true;
            self.unjournalled.clear();
        }
        let is_due = |due: Option<Instant>, now| due.is_some_and(|due| due <= now);
        let mut has_applied = false;
        if !self.events.is_empty() || is_due(self.engine.deadline(), machine.now) {
            has_applied = self.turn(machine);
        }
        if let Some((_, audit)) = self.audit.take_if(|(due, _)| *due <= machine.now) {
            self.events.push(Event::Audited(audit.run(machine)));
        }
        if is_due(self.cleaner.due(machine.now), machine.now) {
            let routing = self.engine.routing();
            let mut ask = |frontend, target| Verdict::of(routing, frontend, target);
            self.cleaner.pass(machine, &mut ask);
            for flow in machine.deleted_flows.drain(..) {
                let destination = self.heard.frontends().remove(&Frontend::of(&flow));
                let target = flow.reply_source.into();
                let is_healthy = destination.is_some_and(|it| it.serving.contains(&target));
                // The kernel may not have got the endpoint back yet.
                let is_healthy = is_healthy && !routing.is_behind(None);
                assert!(!is_healthy, "a healthy flow was deleted: {flow:?}");
            }
            self.events
                .push(Event::FlowsLeft(self.cleaner.failed().clone()));
        }
        if is_due(self.sweeper.due(machine.now), machine.now) {
            let progress = self.sweeper.step(machine);
            self.events.extend(progress.swept.map(Event::Swept));
            self.events
                .push(Event::PinsLeft(self.sweeper.failed().clone()));
        }
        has_applied
    }

    fn watch(&mut self, cluster: &Cluster, now: Instant) {
        for (change, source) in self.services.step(&cluster.services, now) {
            model::apply(&mut self.heard.services, &change);
            self.events
                .push(Event::Update(Update::Services(change), source));
        }
        for (change, source) in self.slices.step(&cluster.slices, now) {
            let before = self.heard.members();
            model::apply(&mut self.heard.slices, &change);
            let after = self.heard.members();
            let changed = before.symmetric_difference(&after);
            let moves: Moves = changed.map(|it| (*it, after.contains(it))).collect();
            if let Some((origin, _)) = &source
                && self.full_syncs > 0
                && !self.is_journal_unknown
                && !moves.is_empty()
            {
                self.unjournalled.push_back((origin.version.clone(), moves));
            }
            self.events
                .push(Event::Update(Update::Slices(change), source));
        }
    }

    fn turn(&mut self, machine: &mut Machine) -> bool {
        let mut outputs = Vec::new();
        let events = std::mem::take(&mut self.events);
        let mut is_unmended = std::mem::take(&mut machine.is_tampered);
        let mut collect = |output| outputs.push(output);
        self.engine.turn(events, machine, &mut collect).unwrap();
        let mut has_applied = false;
        for output in outputs {
            match output {
                Output::Applied(applied) => {
                    has_applied = true;
                    self.follow_up(applied, machine.now);
                }
                Output::Suspects(suspects) => self.cleaner.add(suspects),
                Output::Failover(order) => self.obey(order, machine),
                Output::Suspensions(lasting) => self.note_suspensions(lasting, machine),
                Output::Audit(audit) => {
                    // The table changes meanwhile.
                    let due = machine.now + Duration::from_millis(machine.rng.u64(..3000));
                    assert!(self.audit.replace((due, audit)).is_none(), "two audits");
                }
                Output::Synced(synced) if synced.extent == Extent::Full => {
                    self.full_syncs += 1;
                    // More damage may have come between the steps of this repair.
                    let is_overtaken = machine.step.is_some() && !self.engine.is_applied(None);
                    is_unmended &= synced.failed || machine.faults.overrun || is_overtaken;
                }
                Output::Synced(_) | Output::State(_) | Output::Relays(_) | Output::Rehearsed(_) => {
                }
            }
        }
        machine.is_tampered |= is_unmended;
        self.has_applied |= has_applied;
        has_applied
    }

    fn obey(&mut self, order: FailoverOrder, machine: &mut Machine) {
        machine.trace(format_args!("{order:?}"));
        match order {
            FailoverOrder::Listen => {}
            FailoverOrder::Probe(probe) => {
                let (reply, takes) = machine.network.probe(probe);
                self.probes.push((machine.now + takes, probe, reply));
            }
            FailoverOrder::Forget(notice) => machine
                .flows
                .retain(|flow| flow.source != notice.client || !notice.is_stuck(flow)),
        }
    }

    fn note_suspensions(&mut self, lasting: Vec<Suspension>, machine: &Machine) {
        machine.trace(format_args!("{lasting:?}"));
        for suspension in &lasting {
            let probed = suspension.since - LONGEST_VERDICT;
            let was_dead = machine.network.was_dead_after(suspension.target.ip, probed);
            assert!(was_dead, "a healthy endpoint is suspended: {suspension:?}");
        }
        let enforced = lasting.iter().filter(|it| !it.observed);
        self.heard.suspended = enforced.map(|it| it.target).collect();
        self.suspensions = lasting;
        // The model cannot say in which turn a slice's change overtakes a suspension.
        self.is_journal_unknown = true;
        self.unjournalled.clear();
    }

    fn follow_up(&mut self, applied: Applied, now: Instant) {
        for entry in &applied.journal.newest {
            self.check_entry(entry);
            self.entries_set_aside += usize::from(entry.set_aside);
        }
        for update in applied.checks {
            if let CheckUpdate::Service(name, family, check) = update {
                match check {
                    Some(check) => self.checks.insert((name, family), check.local_endpoints),
                    None => self.checks.remove(&(name, family)),
                };
            }
        }
        self.cleaner.add(applied.suspects);
        for sweep in applied.sweeps {
            self.sweeper.add(sweep, now);
        }
    }

    fn check_entry(&mut self, entry: &Entry) {
        let origin = entry.origin.as_ref();
        let Some(origin) = origin.filter(|origin| origin.kind == "EndpointSlice") else {
            return;
        };
        let mut moves = Moves::new();
        for step in &entry.moves {
            let member = (step.port.name.protocol, step.pool, step.target);
            moves.insert((member, step.reason.gets_traffic()));
        }
        if !moves.is_empty() && !self.is_journal_unknown {
            let expected = self.unjournalled.pop_front();
            assert_eq!(
                Some((origin.version.clone(), moves)),
                expected,
                "the journal"
            );
        }
    }
}
