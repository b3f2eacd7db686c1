//! Large work is done in steps, and in proportion to what changes.

use std::net::IpAddr;
use std::sync::Arc;

use fastrand::Rng;
use itertools::Itertools;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Element, Operation};

use super::agent::{SYNC_PERIOD, host_updates};
use super::machine::Machine;
use crate::event::{Origin, Stamp};
use crate::routing::fixtures::*;
use crate::routing::{
    self, Change, DetectLocal, NodePortAddresses, Service, ServicePort, Slice, Update,
};
use crate::sync::{Applied, CheckUpdate, Engine, Event, Output, Settings};
use crate::table::sets::{Lane, SetId, frontend_key, slot_element};

const PORTS: u16 = 100;
const ENDPOINTS: u16 = 100;

/// A step, one port by which it overshoots, and a small change.
const MOST_WRITTEN: u64 = 700;

/// An engine without watches, so that a test says what each turn takes.
struct Bench {
    engine: Engine,
    machine: Machine,
    applied: Vec<Applied>,
}

impl Bench {
    /// It has the Service `small`, with one endpoint.
    fn new(updates: impl IntoIterator<Item = Update>) -> Self {
        let mut machine = Machine::new(Rng::with_seed(1));
        machine.caller_has_lock = true;
        let settings = Settings {
            node_name: "node".to_owned(),
            sync_period: SYNC_PERIOD,
            routing: routing::Settings {
                families: vec![Family::Ip],
                detect_local: DetectLocal::ClusterCidr(Vec::new()),
                node_port_addresses: NodePortAddresses::default(),
                ..settings()
            },
        };
        let first = [
            Update::Services(Change::Replace(Vec::new())),
            Update::Slices(Change::Replace(Vec::new())),
            put_service("small", service("10.96.0.1")),
            put_slice("small", slice("small", "1")),
        ];
        let mut bench = Self {
            engine: Engine::new(settings, Arc::default(), false, machine.now),
            machine,
            applied: Vec::new(),
        };
        let events = host_updates().into_iter().chain(first).chain(updates);
        let events = events.map(|update| Event::Update(update, None));
        bench.turn([Event::Locked].into_iter().chain(events).collect());
        assert!(bench.engine.is_applied(None));
        bench.applied.clear();
        bench
    }

    /// Returns how many elements it wrote.
    fn turn(&mut self, mut events: Vec<Event>) -> u64 {
        events.extend(self.machine.alarms.drain(..).map(Event::Alarm));
        let before = self.engine.state().counts.elements_written;
        let mut collect = |output| {
            if let Output::Applied(applied) = output {
                self.applied.push(applied);
            }
        };
        let machine = &mut self.machine;
        self.engine.turn(events, machine, &mut collect).unwrap();
        self.engine.state().counts.elements_written - before
    }

    /// Changes `small` in every turn until all is applied. Returns the other elements written.
    fn finish_beside_changes(&mut self, mut events: Vec<Event>) -> u64 {
        let mut total = 0;
        for host in 2..1000_u16 {
            let small = put_slice("small", slice("small", &host.to_string()));
            events.push(Event::Update(small, None));
            let written = self.turn(std::mem::take(&mut events));
            assert!(written <= MOST_WRITTEN, "{written} elements in one turn");
            total += written - 2;

            let slots = self.machine.slots(frontend("10.96.0.1", 80), Lane::Main);
            let [high, low] = host.to_be_bytes();
            assert_eq!(slots[0].ip, IpAddr::from([10, 1, high, low]));
            if self.engine.is_applied(None) {
                return total;
            }
            assert!(self.engine.deadline().unwrap() <= self.machine.now);
        }
        panic!("the work never ends");
    }

    fn slots_of_wide(&self) -> usize {
        let slots = |port| self.machine.slots(frontend("10.96.0.2", port), Lane::Main);
        (1..=PORTS).map(|port| slots(port).len()).sum()
    }
}

fn wide_service() -> Update {
    let port = |port: u16| ServicePort {
        name: port_name(Protocol::Tcp, &port.to_string()),
        port,
        node_port: None,
    };
    let service = Service {
        ports: (1..=PORTS).map(port).collect(),
        ..service("10.96.0.2")
    };
    put_service("wide", service)
}

fn wide_slice(ports: u16, endpoints: u16) -> Update {
    let port = |port: u16| (port_name(Protocol::Tcp, &port.to_string()), port);
    let slice = Slice {
        ports: (1..=ports).map(port).sorted().collect(),
        ..slice("wide", &(1..=endpoints).join(", "))
    };
    put_slice("wide", slice)
}

fn event(update: Update) -> Event {
    Event::Update(update, None)
}

#[test]
fn a_wide_service_comes_and_goes_between_the_changes_of_another() {
    let all = usize::from(PORTS * ENDPOINTS);
    let slice = || wide_slice(PORTS, ENDPOINTS);
    for [first, second] in [[wide_service(), slice()], [slice(), wide_service()]] {
        let mut bench = Bench::new([first]);
        bench.finish_beside_changes(vec![event(second)]);
        assert_eq!(bench.slots_of_wide(), all);
        let deletion = Update::Services(Change::Remove(name("wide")));
        bench.finish_beside_changes(vec![event(deletion)]);
        assert_eq!(bench.slots_of_wide(), 0);
    }
}

#[test]
fn an_event_is_reported_once_and_after_its_last_step() {
    let mut bench = Bench::new([wide_service()]);
    let origin = Origin {
        kind: "EndpointSlice",
        name: name("wide"),
        version: "7".to_owned(),
        deleted: false,
    };
    let stamp = Stamp {
        received: bench.machine.now,
        decoded: bench.machine.now,
        trigger: None,
    };
    let slice = wide_slice(PORTS, ENDPOINTS);
    bench.turn(vec![Event::Update(slice, Some((origin, stamp)))]);
    let all = usize::from(PORTS * ENDPOINTS);
    while bench.slots_of_wide() < all {
        assert!(!bench.engine.is_applied(Some(&name("wide"))));
        assert!(bench.engine.is_applied(Some(&name("small"))));
        assert_eq!(bench.engine.unapplied(), Some([name("wide")].into()));
        for applied in bench.applied.drain(..) {
            assert!(applied.samples.is_empty() && applied.journal.newest.is_empty());
        }
        assert!(bench.turn(Vec::new()) > 0);
    }
    let last = bench.applied.pop().unwrap();
    assert_eq!(last.samples.len(), 1);
    let entry = last.journal.newest.iter().exactly_one().unwrap();
    assert_eq!(entry.origin.as_ref().unwrap().version, "7");
    assert_eq!(entry.moves.len() + entry.omitted_moves, all);
}

#[test]
fn a_slice_without_a_service_takes_memory_in_proportion_to_its_size() {
    let mut bench = Bench::new([]);
    let memory = allocation_counter::measure(|| {
        bench.turn(vec![event(wide_slice(1000, 1000))]);
    });
    assert!(memory.bytes_max < 256 << 10, "{memory:?}");
}

#[test]
fn a_new_address_touches_only_its_own_frontends() {
    const NODE_PORTS: u16 = 200;
    let addresses = |count| (1..=count).map(|n| IpAddr::from([192, 168, 0, n]));
    let mut updates = vec![Update::Addresses(addresses(20).collect())];
    for number in 0..NODE_PORTS {
        let named = format!("s{number}");
        let mut service = service(&format!("10.96.1.{number}"));
        service.ports[0].node_port = Some(30_000 + number);
        updates.push(put_service(&named, service));
        updates.push(put_slice(&named, slice(&named, "1, 2")));
    }
    let mut bench = Bench::new(updates);
    let more = Update::Addresses(addresses(21).collect());
    let written = bench.finish_beside_changes(vec![event(more)]);
    // Each has two slots, and is in `frontends`, `external` and `upto-2`.
    assert_eq!(written, 5 * u64::from(NODE_PORTS));

    // The health check ports follow only when every NodePort is there.
    let moves_ports = |applied: &Applied| {
        let mut checks = applied.checks.iter();
        checks.any(|update| matches!(update, CheckUpdate::Addresses(_)))
    };
    let first = bench.applied.iter().position(moves_ports);
    assert_eq!(first, Some(bench.applied.len() - 1));
}

#[test]
fn a_frontend_that_changes_hands_does_so_in_one_step() {
    let mut bench = Bench::new([wide_service(), wide_slice(PORTS, ENDPOINTS)]);
    let deletion = Update::Services(Change::Remove(name("wide")));
    bench.turn(vec![event(deletion)]);
    let disputed = frontend("10.96.0.2", 80);
    assert_eq!(bench.machine.slots(disputed, Lane::Main).len(), 100);
    let heir = [
        put_slice("heir", slice("heir", "200")),
        put_service("heir", service("10.96.0.2")),
    ];
    bench.turn(heir.map(event).into());
    assert_eq!(bench.machine.slots(disputed, Lane::Main).len(), 1);
    bench.finish_beside_changes(Vec::new());
    assert_eq!(bench.slots_of_wide(), 1);
    assert_eq!(bench.engine.state().counts.commit_errors, 0);
}

#[test]
fn a_flushed_set_is_filled_between_changes_and_the_table_is_not_read() {
    let mut bench = Bench::new([wide_service(), wide_slice(PORTS, ENDPOINTS)]);
    let flush = Operation::FlushSet(SetId::Upto(Lane::Main, 128).set().name);
    bench.machine.tamper(Family::Ip, flush);
    let readings = bench.machine.readings;
    assert_eq!(bench.finish_beside_changes(Vec::new()), u64::from(PORTS));
    assert!(bench.applied.len() > 4, "it took no steps");
    assert_eq!(bench.machine.readings, readings);
    assert_eq!(bench.engine.state().counts.repairs_after_tampering, 1);
}

#[test]
fn elements_that_are_wrong_or_foreign_are_put_right_by_their_keys() {
    let mut bench = Bench::new([wide_service(), wide_slice(PORTS, ENDPOINTS)]);
    let (own, foreign) = (frontend("10.96.0.2", 1), frontend("10.96.9.9", 1));
    let right = bench.machine.slots(own, Lane::Main);
    let slots = SetId::Slots(Lane::Main).set();
    let wrong = slot_element(own, 0, right[1]);
    let stray = Element::new(frontend_key(foreign));
    let readings = bench.machine.readings;
    for operation in [
        Operation::DeleteElements(slots.clone(), vec![slot_element(own, 0, right[0])]),
        Operation::AddElements(slots, vec![wrong]),
        Operation::AddElements(SetId::Frontends.set(), vec![stray]),
    ] {
        bench.machine.tamper(Family::Ip, operation);
    }
    assert_eq!(bench.finish_beside_changes(Vec::new()), 3);
    assert_eq!(bench.machine.slots(own, Lane::Main), right);
    assert!(!bench.machine.has(SetId::Frontends, foreign));
    assert_eq!(bench.machine.readings, readings);
}
