//! The node's kernel: the model of nf_tables, with a clock, flows, and faults on request.

use std::collections::BTreeSet;
use std::fmt::Arguments;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use fastrand::Rng;
use itertools::Itertools;
use rustix::io::Errno;
use sluice_proto::conntrack::{Filter, Flow, Identity, State};
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Concat, Element, Name, Operation, Value, Verdict};

use super::cluster::address;
use super::network::Network;
use crate::kernel::fake::Tables;
use crate::kernel::{Alarm, Cleared, CommitError, Conntrack, Kernel, ReadError, Rejection};
use crate::routing::{Frontend, Target};
use crate::table::sets::{Lane, SetId, frontend_key, read_frontend, read_target, target_key};
use crate::table::{Damage, Found, MEMBERS, PoolId, Scope, Unit};

#[derive(Clone, Copy, Debug)]
pub enum CommitFault {
    Reject(Errno),
    LoseReply,
    LoseBatch,
    /// Another program commits right after it.
    Tamper,
}

#[derive(Debug, Default)]
pub struct Faults {
    /// For the next commits, from the last.
    pub commits: Vec<Option<CommitFault>>,
    /// Whether each of the next reads fails, from the last.
    pub reads: Vec<bool>,
    /// Elements of frontends at these addresses cannot be added.
    pub poisoned: Vec<(IpAddr, Errno)>,
    /// No pool can be made, as if the kernel lacked an expression.
    pub pools: bool,
    /// No rule can hash.
    pub hashing: bool,
    pub conntrack: u32,
    /// The listener's socket is full, and takes no notification.
    pub overrun: bool,
}

pub struct Machine {
    pub now: Instant,
    pub rng: Rng,
    pub tables: Tables,
    pub flows: Vec<Flow<'static>>,
    pub deleted_flows: Vec<Flow<'static>>,
    pub network: Network,
    pub faults: Faults,
    pub units_per_batch: usize,
    /// The size of an agent's steps. With `None`, it does all work in one.
    pub step: Option<usize>,
    /// How often a whole table was read.
    pub readings: usize,
    pub caller_has_lock: bool,
    pub has_listened: bool,
    pub listening: bool,
    pub alarms: Vec<Alarm>,
    /// Since the last repair that could know of it.
    pub is_tampered: bool,
    pub renewed: Option<Instant>,
    /// Since when all that happens is printed.
    pub traced: Option<Instant>,
}

impl Machine {
    pub fn new(rng: Rng) -> Self {
        Self {
            now: Instant::now(),
            rng,
            tables: Tables::default(),
            flows: Vec::new(),
            deleted_flows: Vec::new(),
            network: Network::default(),
            faults: Faults::default(),
            units_per_batch: usize::MAX,
            step: None,
            readings: 0,
            caller_has_lock: false,
            has_listened: false,
            listening: false,
            alarms: Vec::new(),
            is_tampered: false,
            renewed: None,
            traced: None,
        }
    }

    pub fn trace(&self, what: Arguments<'_>) {
        if let Some(start) = self.traced {
            println!("{:.4?}: {what}", self.now - start);
        }
    }

    pub fn end_overrun(&mut self) {
        if std::mem::take(&mut self.faults.overrun) && self.listening {
            self.alarms.push(Alarm::Overrun);
        }
    }

    /// Commits as another program.
    pub fn tamper(&mut self, family: Family, operation: Operation) {
        self.trace(format_args!(
            "another program: {}",
            operation.display(family)
        ));
        let damage = self.damage(family, &operation);
        let unit = Unit::new(family, Scope::Table, [operation]);
        let before = self.tables.generation();
        if self.tables.commit(unit.as_slice()).is_ok() && self.tables.generation() != before {
            self.is_tampered = true;
            if self.listening && !self.faults.overrun {
                self.alarms.push(Alarm::Tampered("nft".to_owned(), damage));
            }
        }
    }

    /// What the notifications will tell. A flush announces each element.
    fn damage(&self, family: Family, operation: &Operation) -> Damage {
        let (set, elements) = match operation {
            Operation::AddElements(set, list) | Operation::DeleteElements(set, list) => {
                (&set.name, list.clone())
            }
            Operation::FlushSet(set) => (set, self.tables.elements(family, set).cloned().collect()),
            _ => return Damage::unknown(),
        };
        let mut damage = Damage::default();
        for element in elements {
            damage.note(family, set, element);
        }
        damage
    }

    pub fn tamper_at_random(&mut self, family: Family) {
        // Without the lease, and without pins, which are the packets' business.
        let is_planned = |name: &Name| name.as_bytes() != b"lease" && !is_pins(name);
        let sets = self.tables.sets(family).filter(|set| is_planned(&set.name));
        let filled = sets.filter(|set| self.tables.elements(family, &set.name).next().is_some());
        let set = self.rng.choice(Vec::from_iter(filled.cloned()));
        let chain = self
            .rng
            .choice(Vec::from_iter(self.tables.chains(family).cloned()));
        let (Some(set), Some(chain)) = (set, chain) else {
            return;
        };
        let operation = match self.rng.u8(..8) {
            0 => Operation::DeleteTable,
            1 => Operation::FlushChain(chain),
            2 => Operation::AddChain(Name::fixed("foreign"), None),
            3..5 => Operation::FlushSet(set.name),
            _ => {
                let elements = Vec::from_iter(self.tables.elements(family, &set.name).cloned());
                Operation::DeleteElements(set, Vec::from_iter(self.rng.choice(elements)))
            }
        };
        self.tamper(family, operation);
    }

    pub fn has(&self, set: SetId, frontend: Frontend) -> bool {
        self.lookup(frontend.family(), &set.set().name, frontend_key(frontend))
            .is_some()
    }

    pub fn slots(&self, frontend: Frontend, lane: Lane) -> Vec<Target> {
        let family = frontend.family();
        let map = SetId::Slots(lane).set().name;
        let slot = |index| self.lookup(family, &map, frontend_key(frontend).index(index));
        let slots = (0..).map_while(slot);
        slots
            .filter_map(|slot| read_target(family, slot.data()?))
            .collect()
    }

    /// Also those behind an empty slot, which a draw can still hit.
    pub fn local_ips(&self, frontend: Frontend) -> impl Iterator<Item = IpAddr> {
        let family = frontend.family();
        let slots = self
            .tables
            .elements(family, &SetId::Slots(Lane::Local).set().name);
        let own = slots.filter(move |slot| read_frontend(family, &slot.key) == Some(frontend));
        own.filter_map(move |slot| slot.data()?.fields(family).ip())
    }

    /// Sends a client's first packet through the table: by its pin, or else by a draw.
    pub fn connect(&mut self, client: IpAddr, frontend: Frontend, replied: bool) {
        let pool = self.pool_of(frontend);
        let family = frontend.family();
        let pinned = pool
            .as_ref()
            .and_then(|pool| self.pin(family, pool, client));
        let slots = self.slots(frontend, Lane::Main);
        let Some(target) = pinned.or(self.rng.choice(slots)) else {
            return;
        };
        if let Some(pool) = pool {
            self.add_pins(&pool, &[client], target);
        }
        self.trace(format_args!("{client} to {frontend} reaches {}", target.ip));
        let mut flow = Flow {
            protocol: frontend.protocol,
            source: SocketAddr::new(client, 999),
            destination: frontend.into(),
            reply_source: target.into(),
            replied,
            reply_destination: SocketAddr::new(client, 999),
            state: State::Open,
            identity: Identity::default(),
        };
        if let Some(notice) = self.network.failure(&flow, self.rng.u32(..)) {
            flow.replied = false;
            if self.has(SetId::Watched, frontend) {
                self.network.notices.push(notice);
            }
        }
        self.flows.push(flow);
    }

    pub fn connect_at_random(&mut self, frontend: Frontend) {
        let client = address(frontend.family(), 50, self.rng.u8(..4));
        let replied = self.rng.bool();
        self.connect(client, frontend, replied);
    }

    /// The name of a frontend's pool, with `*` in place of the kind of object.
    pub fn pool_of(&self, frontend: Frontend) -> Option<String> {
        let map = SetId::Pinned(Lane::Main).set().name;
        let jump = self.lookup(frontend.family(), &map, frontend_key(frontend))?;
        match jump.value.as_ref()? {
            Value::Verdict(verdict) if let Verdict::Jump(chain) = &**verdict => {
                Some(chain.to_string().replace("pinned/", "*/"))
            }
            _ => None,
        }
    }

    /// As the rules do: only members are pinned.
    pub fn add_pins(&mut self, pool: &str, clients: &[IpAddr], target: Target) {
        let family = Family::of(target.ip);
        let member = PoolId::of(&object(pool, "pinned")).member(&target_key(target));
        if self.lookup(family, &MEMBERS.name, member.key).is_none() {
            return;
        }
        let values = match family {
            Family::Ip => vec![("pins", target_key(target))],
            Family::Ip6 => vec![
                ("pins", Concat::default().ip(target.ip)),
                ("pin-ports", Concat::default().port(target.port)),
            ],
        };
        let mut operations = Vec::new();
        for (kind, value) in values {
            let name = object(pool, kind);
            let map = self.tables.sets(family).find(|set| set.name == name);
            let pin = |&ip| Element::mapping(Concat::default().ip(ip), Value::Data(value.clone()));
            let pins = clients.iter().map(pin).collect();
            operations.push(Operation::AddElements(map.unwrap().clone(), pins));
        }
        let unit = Unit::new(family, Scope::Table, operations);
        self.tables.commit(unit.as_slice()).unwrap();
    }

    /// The endpoints to which a frontend's clients are pinned.
    pub fn pinned_targets(&self, frontend: Frontend) -> BTreeSet<Target> {
        let Some(pool) = self.pool_of(frontend) else {
            return BTreeSet::new();
        };
        let family = frontend.family();
        let pins = self.tables.elements(family, &object(&pool, "pins"));
        let clients = pins.filter_map(|pin| pin.key.fields(family).ip());
        clients
            .filter_map(|client| self.pin(family, &pool, client))
            .collect()
    }

    fn pin(&self, family: Family, pool: &str, client: IpAddr) -> Option<Target> {
        let part = |kind| self.lookup(family, &object(pool, kind), Concat::default().ip(client));
        let parts = ["pins", "pin-ports"]
            .into_iter()
            .filter_map(|kind| part(kind)?.data());
        read_target(family, &parts.fold(Concat::default(), Concat::then))
    }

    fn lookup(&self, family: Family, set: &Name, key: Concat) -> Option<&Element> {
        self.tables.element(family, set, &Element::new(key))
    }

    fn read(&mut self) -> Result<(), ReadError> {
        self.now += Duration::from_micros(10);
        match self.faults.reads.pop() {
            Some(true) => Err("the read failed".into()),
            _ => Ok(()),
        }
    }

    fn poisoned(&self, unit: &Unit) -> Option<Rejection> {
        if let Scope::Pool(_) = unit.scope {
            let is_rule = |operation: &&Operation| matches!(operation, Operation::AddRule(..));
            let rule = unit.operations.iter().find(is_rule)?;
            return self
                .faults
                .pools
                .then(|| Rejection::new(unit, rule, Errno::NOENT));
        }
        let Scope::Frontend(frontend) = unit.scope else {
            return None;
        };
        let &(_, errno) = self
            .faults
            .poisoned
            .iter()
            .find(|(ip, _)| *ip == frontend.ip)?;
        let adds = |operation: &&Operation| matches!(operation, Operation::AddElements(..));
        Some(Rejection::new(
            unit,
            unit.operations.iter().find(adds)?,
            errno,
        ))
    }
}

fn object(pool: &str, kind: &str) -> Name {
    pool.replace('*', kind).into()
}

fn hashes(operation: &Operation) -> bool {
    matches!(operation, Operation::AddRule(_, rule) if rule.to_string().contains("[hash]"))
}

fn is_pins(set: &Name) -> bool {
    let name = set.to_string();
    name.contains("pins/") || name.contains("pin-ports/")
}

impl Kernel for Machine {
    fn now(&self) -> Instant {
        self.now
    }

    fn commit(&mut self, units: &[Unit]) -> Result<usize, CommitError> {
        assert!(self.caller_has_lock, "an agent wrote without the lock");
        let units = &units[..units.len().min(self.units_per_batch)];
        let mut operations = units.iter().flat_map(|unit| &unit.operations);
        assert!(
            !(self.faults.hashing && operations.any(hashes)),
            "a rule was not rehearsed"
        );
        self.now += Duration::from_micros(100);
        let fault = self.faults.commits.pop().flatten();
        let mut rejections = Vec::from_iter(units.iter().filter_map(|unit| self.poisoned(unit)));
        match fault {
            Some(CommitFault::Reject(errno)) => rejections = vec![Rejection::of_batch(errno)],
            Some(CommitFault::LoseBatch) => return Err(CommitError::Unconfirmed),
            _ => {}
        }
        self.trace(format_args!(
            "{fault:?} {rejections:?}\n{}",
            units.iter().format("")
        ));
        if !rejections.is_empty() {
            return Err(CommitError::Rejected(rejections));
        }
        self.tables.commit(units)?;
        let renewal = Operation::FlushSet(SetId::Lease.set().name);
        if units.iter().any(|unit| unit.operations.contains(&renewal)) {
            self.renewed = Some(self.now);
        }
        match fault {
            Some(CommitFault::LoseReply) => return Err(CommitError::Unconfirmed),
            Some(CommitFault::Tamper) => self.tamper_at_random(units[0].family),
            _ => {}
        }
        Ok(units.len())
    }

    fn rehearse(&mut self, family: Family, operations: Vec<Operation>) -> Result<(), CommitError> {
        if let Some(Some(CommitFault::Reject(errno))) = self.faults.commits.pop() {
            return Err(CommitError::Rejected(vec![Rejection::of_batch(errno)]));
        }
        if self.faults.hashing && operations.iter().any(hashes) {
            return Err(CommitError::Rejected(vec![Rejection::of_batch(
                Errno::NOENT,
            )]));
        }
        Tables::default().commit(Unit::new(family, Scope::Table, operations).as_slice())
    }

    fn generation(&mut self) -> Result<u32, ReadError> {
        self.read()?;
        Ok(self.tables.generation())
    }

    fn table(&mut self, family: Family) -> Result<Found, ReadError> {
        self.read()?;
        self.readings += 1;
        Ok(self.tables.found(family))
    }

    fn elements(
        &mut self,
        family: Family,
        set: &Name,
        each: &mut dyn FnMut(Vec<Element>),
    ) -> Result<(), ReadError> {
        self.read()?;
        each(self.tables.elements(family, set).cloned().collect());
        Ok(())
    }

    fn element(
        &mut self,
        family: Family,
        set: &Name,
        key: &Element,
    ) -> Result<Option<Element>, ReadError> {
        self.read()?;
        Ok(self.tables.element(family, set, key).cloned())
    }

    fn listen(&mut self, on: bool) -> Result<(), ReadError> {
        // An agent that cannot listen at its start exits.
        if self.has_listened {
            self.read()?;
        }
        self.has_listened = true;
        self.listening = on;
        Ok(())
    }
}

impl Conntrack for Machine {
    fn now(&self) -> Instant {
        self.now
    }

    fn delete(&mut self, filter: Filter, is_stale: &mut dyn FnMut(&Flow<'_>) -> bool) -> Cleared {
        self.now += Duration::from_millis(1);
        let fails = self.faults.conntrack > 0;
        self.faults.conntrack -= u32::from(fails);
        self.trace(format_args!("{filter:?}, which fails: {fails}"));
        let mut cleared = Cleared::default();
        if fails && self.rng.bool() {
            cleared.dump_error = Some("the dump failed".into());
            return cleared;
        }
        let is_listed = |flow: &Flow<'_>| {
            Frontend::of(flow).family() == filter.family
                && flow.protocol == filter.protocol
                && filter
                    .port
                    .is_none_or(|port| port == flow.destination.port())
        };
        let stale = self
            .flows
            .extract_if(.., |flow| is_listed(flow) && is_stale(flow));
        for flow in Vec::from_iter(stale) {
            let is_established = flow.replied && flow.protocol != Protocol::Udp;
            assert!(
                !is_established || self.network.was_lost(flow.reply_source.ip()),
                "an established connection was cut: {flow:?}"
            );
            if fails {
                cleared.undeleted.insert(Frontend::of(&flow));
                cleared.delete_error = Some("the deletion failed".into());
                self.flows.push(flow);
            } else {
                cleared.deleted += 1;
                self.deleted_flows.push(flow);
                // Its client sends again at once.
                self.connect(flow.source.ip(), Frontend::of(&flow), false);
            }
        }
        cleared
    }
}
