use std::cell::RefCell;
use std::time::Instant;

use fastrand::Rng;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Counter, Element, Name, Operation, Value};

use super::key::Key;
use super::{Ask, Traffic};
use crate::kernel::fake::Tables;
use crate::kernel::{CommitError, Kernel, ReadError};
use crate::routing::fixtures::{
    frontend, ip, name, put_service, put_slice, routing, service, slice,
};
use crate::routing::{Change, Routing, Target, Update};
use crate::table::sets::{Refusal, SetId};
use crate::table::{Found, Scope, Unit};

impl Ask for RefCell<Routing> {
    fn ask<T>(&self, question: impl FnOnce(&Routing) -> T) -> T {
        question(&self.borrow())
    }
}

/// Only the counting sets. With `faults`, its dumps skip and repeat elements, and its calls fail.
struct Counters {
    tables: Tables,
    faults: Option<Rng>,
}

impl Counters {
    fn new() -> Self {
        let mut counters = Self {
            tables: Tables::default(),
            faults: None,
        };
        counters.write(Operation::AddTable);
        for set in SetId::counters() {
            counters.write(Operation::AddSet(set.set()));
        }
        counters
    }

    fn write(&mut self, operation: Operation) {
        let unit = Unit::new(Family::Ip, Scope::Table, [operation]);
        self.tables.commit(unit.as_slice()).unwrap();
    }

    fn count(&mut self, key: Key, more: u64) {
        let set = key.place().1.set();
        let old = self.tables.element(Family::Ip, &set.name, &key.element());
        let old = old.and_then(Element::counter).map(|it| it.packets);
        if old.is_some() {
            self.write(Operation::DeleteElements(set.clone(), vec![key.element()]));
        }
        let counter = Value::Counter(Counter {
            packets: old.unwrap_or(0) + more,
            expires_in_millis: 0,
        });
        let element = Element::mapping(key.element().key, counter);
        self.write(Operation::AddElements(set, vec![element]));
    }

    fn len(&self) -> usize {
        let len = |set: SetId| self.tables.elements(Family::Ip, &set.set().name).count();
        SetId::counters().map(len).sum()
    }

    fn fails(&mut self) -> bool {
        self.faults.as_mut().is_some_and(|rng| rng.u8(..20) == 0)
    }
}

impl Kernel for Counters {
    fn commit(&mut self, units: &[Unit]) -> Result<usize, CommitError> {
        if self.fails() {
            return Err(CommitError::Unconfirmed);
        }
        self.tables.commit(units).map(|()| units.len())
    }

    fn elements(
        &mut self,
        family: Family,
        set: &Name,
        each: &mut dyn FnMut(Vec<Element>),
    ) -> Result<(), ReadError> {
        for element in self.tables.elements(family, set) {
            let times = self.faults.as_mut().map_or(1, |rng| rng.usize(..3));
            each(vec![element.clone(); times]);
        }
        if self.fails() {
            Err("broken off".into())
        } else {
            Ok(())
        }
    }

    fn element(
        &mut self,
        family: Family,
        set: &Name,
        key: &Element,
    ) -> Result<Option<Element>, ReadError> {
        Ok(self.tables.element(family, set, key).cloned())
    }

    fn now(&self) -> Instant {
        unreachable!()
    }

    fn rehearse(&mut self, _: Family, _: Vec<Operation>) -> Result<(), CommitError> {
        unreachable!()
    }

    fn generation(&mut self) -> Result<u32, ReadError> {
        unreachable!()
    }

    fn table(&mut self, _: Family) -> Result<Found, ReadError> {
        unreachable!()
    }

    fn listen(&mut self, _: bool) -> Result<(), ReadError> {
        unreachable!()
    }
}

struct Scene {
    routing: RefCell<Routing>,
    kernel: Counters,
    traffic: Traffic,
}

impl Scene {
    fn new() -> Self {
        let scene = Self {
            routing: routing().into(),
            kernel: Counters::new(),
            traffic: Traffic::new(vec![Family::Ip], Instant::now()),
        };
        scene.apply(put_service("web", service("10.96.0.1")));
        scene.list("1, 2");
        scene
    }

    fn apply(&self, update: Update) {
        self.routing.borrow_mut().apply(update);
    }

    fn list(&self, endpoints: &str) {
        self.apply(put_slice("web", slice("web", endpoints)));
    }

    fn end_period(&mut self) -> Result<(), ReadError> {
        self.traffic.refresh(&mut self.kernel, &self.routing)?;
        self.traffic.begin_period(Instant::now());
        self.traffic.forget(&self.routing);
        self.traffic.tidy(&mut self.kernel, &self.routing)
    }

    fn end_periods(&mut self, count: usize) {
        (0..count).for_each(|_| self.end_period().unwrap());
    }

    fn total(&self, service: &str) -> u64 {
        self.traffic.services[&name(service)].new.total
    }
}

fn to(endpoint: u8) -> Key {
    let target = Target {
        ip: [10, 1, 0, endpoint].into(),
        port: 8080,
    };
    Key::Connection(frontend("10.96.0.1", 80), target)
}

#[test]
fn totals_are_exact_whatever_endpoints_and_dumps_do() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut scene = Scene::new();
        scene.kernel.faults = Some(rng.fork());
        let mut sent = 0;
        let mut listed = 1;
        for _ in 0..100 {
            match rng.u8(..4) {
                0 => {
                    listed = rng.u8(1..5);
                    scene.list(&listed.to_string());
                }
                1 => {
                    let more = rng.u64(1..4);
                    scene.kernel.count(to(listed), more);
                    sent += more;
                }
                _ => drop(scene.end_period()),
            }
        }
        scene.kernel.faults = None;
        scene.end_periods(2);
        assert_eq!(
            [scene.total("web"), scene.traffic.node.new.total],
            [sent; 2],
            "{seed}"
        );
        assert!(scene.kernel.len() <= 1, "{seed}");
    }
}

#[test]
fn an_unready_endpoint_keeps_its_counter_and_a_deleted_service_leaves_nothing() {
    let mut scene = Scene::new();
    scene.kernel.count(to(1), 3);
    scene.kernel.count(Key::UndefinedPort(ip("10.96.0.1")), 2);
    let refused = Key::Refused(Refusal::NoEndpoint, frontend("10.96.0.1", 80));
    scene.kernel.count(refused, 1);
    scene.list("1 unready");
    scene.end_periods(3);
    assert_eq!(scene.kernel.len(), 3);
    let refusals = scene.traffic.services[&name("web")].refused();
    assert!(refusals.map(|(_, count)| count.total).eq([1, 2, 0, 0]));

    scene.kernel.count(to(1), 1);
    scene.apply(Update::Services(Change::Remove(name("web"))));
    scene.end_periods(2);
    let traffic = &scene.traffic;
    let left = [
        traffic.counters.len(),
        traffic.frontends.len(),
        traffic.services.len(),
    ];
    assert_eq!((scene.kernel.len(), left), (0, [0; 3]));
    assert_eq!(traffic.node.new.total, 4);
}

#[test]
fn counts_begin_with_the_agent_and_outlast_the_table() {
    let mut scene = Scene::new();
    scene.kernel.count(to(1), 100);
    scene.traffic.skip(&mut scene.kernel).unwrap();
    scene.kernel.count(to(1), 5);
    scene.end_periods(1);
    assert_eq!(scene.total("web"), 5);

    scene.kernel = Counters::new();
    scene.kernel.count(to(1), 2);
    scene.end_periods(1);
    assert_eq!(scene.total("web"), 7);
}

#[test]
fn an_address_that_passes_to_another_service_takes_no_counts_with_it() {
    let mut scene = Scene::new();
    scene.kernel.count(to(1), 5);
    scene.end_periods(1);
    scene.apply(put_service("web", service("10.96.0.2")));
    scene.apply(put_service("heir", service("10.96.0.1")));
    scene.kernel.count(to(1), 2);
    scene.end_periods(1);
    assert_eq!([scene.total("web"), scene.total("heir")], [5, 2]);
}

#[test]
fn a_count_is_recent_for_its_own_period_and_the_next() {
    let mut scene = Scene::new();
    scene.kernel.count(to(1), 5);
    for expected in [5, 0] {
        scene.end_periods(1);
        assert_eq!(scene.traffic.node.new.recent(), expected);
    }
}

#[test]
fn a_packet_that_is_not_translated_counts_only_if_its_frontend_is_an_endpoint() {
    let mut scene = Scene::new();
    let mut external = service("10.96.0.1");
    external.external_ips = vec![ip("10.1.0.9")];
    external.ports[0].port = 8080;
    scene.apply(put_service("web", external));
    let at = frontend("10.1.0.9", 8080);
    let key = Key::Connection(
        at,
        Target {
            ip: at.ip,
            port: at.port,
        },
    );
    for (listed, expected) in [("", 0), ("9", 1)] {
        scene.list(listed);
        scene.kernel.count(key, 1);
        scene.end_periods(1);
        assert_eq!(scene.traffic.node.new.total, expected);
    }
}
