//! Slow start through time and restarts, and hashing on a kernel that cannot.

use std::time::Duration;

use itertools::Itertools;
use rustix::io::Errno;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Operation;

use super::cluster::{address, cluster_ip, service_name};
use super::world::World;
use crate::problems::ProblemKind;
use crate::routing::{Balance, Frontend, Hash, Location, State};
use crate::table::sets::{Lane, SetId};

const MOMENT: Duration = Duration::from_millis(10);
const STEP: Duration = Duration::from_secs(10);

const SLOW_START: Balance = Balance {
    hash: None,
    buckets: 1024,
    slow_start: Duration::from_secs(90),
};

/// One Service with the endpoints 1 and 2, and an agent that is in step.
fn world(balance: Balance) -> World {
    let mut world = World::new(1, &[Family::Ip]);
    set_service(&mut world, balance);
    set_endpoints(&mut world, 2);
    world.recover();
    world
}

fn set_service(world: &mut World, balance: Balance) {
    let mut service = world.cluster.plain_service(0);
    service.ports.truncate(1);
    service.balance = balance;
    world.cluster.services.put(service_name(0), service);
}

fn set_endpoints(world: &mut World, last: u8) {
    let endpoints = Vec::from_iter((1..=last).map(|host| (host, State::Ready, Location::Here)));
    world.cluster.put_slice(0, Family::Ip, 0, &endpoints);
}

fn web() -> Frontend {
    Frontend {
        ip: cluster_ip(Family::Ip, 0),
        protocol: Protocol::Tcp,
        port: 80,
    }
}

/// The slots of each endpoint, after some time.
fn slots_after(world: &mut World, time: Duration) -> Vec<usize> {
    world.run_for(time);
    let slots = world.machine.slots(web(), Lane::Main);
    let counts = slots.iter().counts_by(|target| target.ip);
    let count = |host| counts.get(&address(Family::Ip, 1, host)).copied();
    (1..).map_while(count).collect()
}

fn written(world: &World) -> u64 {
    world.writer().engine.state().counts.elements_written
}

#[test]
fn each_ramp_takes_its_whole_time_whoever_joins() {
    let mut world = world(SLOW_START);
    assert_eq!(slots_after(&mut world, MOMENT), [1, 1]);
    set_endpoints(&mut world, 3);
    assert_eq!(slots_after(&mut world, MOMENT), [10, 10, 1]);
    let before = written(&world);
    assert_eq!(slots_after(&mut world, 4 * STEP), [10, 10, 5]);
    assert_eq!(written(&world) - before, 4);

    set_endpoints(&mut world, 4);
    assert_eq!(slots_after(&mut world, MOMENT), [10, 10, 5, 1]);
    assert_eq!(slots_after(&mut world, 4 * STEP), [10, 10, 9, 5]);
    assert_eq!(slots_after(&mut world, STEP), [10, 10, 10, 6]);
    assert_eq!(slots_after(&mut world, 4 * STEP), [1, 1, 1, 1]);
    assert_eq!(world.writer().engine.routing().next_step(), None);
    world.recover();
}

#[test]
fn a_ramp_outlasts_a_repair_and_no_restart_begins_one() {
    let mut world = world(SLOW_START);
    set_endpoints(&mut world, 3);
    world.run_for(MOMENT);
    let deletion = Operation::DeleteTable;
    world.machine.tamper(Family::Ip, deletion);
    assert_eq!(slots_after(&mut world, STEP), [10, 10, 2]);

    world.kill_writer();
    assert_eq!(slots_after(&mut world, STEP), [1, 1, 1]);
    // Beside endpoints that were all ramping, a newcomer would get far more than this.
    set_endpoints(&mut world, 4);
    assert_eq!(slots_after(&mut world, MOMENT), [10, 10, 10, 1]);
}

#[test]
fn the_annotation_ramps_nobody_when_it_comes_and_ends_every_ramp_when_it_goes() {
    let mut world = world(Balance::default());
    set_service(&mut world, SLOW_START);
    world.run_for(MOMENT);
    set_endpoints(&mut world, 3);
    assert_eq!(slots_after(&mut world, MOMENT), [10, 10, 1]);
    set_service(&mut world, Balance::default());
    assert_eq!(slots_after(&mut world, MOMENT), [1, 1, 1]);
}

#[test]
fn a_kernel_that_cannot_hash_serves_at_random_until_it_can() {
    let mut world = world(Balance::default());
    world.machine.faults.hashing = true;
    let hashing = Balance {
        hash: Some(Hash::Client),
        ..Balance::default()
    };
    set_service(&mut world, hashing);
    set_endpoints(&mut world, 4);
    assert_eq!(slots_after(&mut world, MOMENT), [1; 4]);
    assert_eq!(world.writer().board.count(ProblemKind::Preflight), 1);

    world.machine.faults.hashing = false;
    assert_eq!(slots_after(&mut world, 7 * STEP), [256; 4]);
    let set = SetId::Hashed(Lane::Main, Hash::Client);
    assert!(world.machine.has(set, web()));
    assert_eq!(world.writer().board.list(), []);

    world.kill_writer();
    world.recover();
    assert_eq!(written(&world), 0);
}

#[test]
fn a_ramp_that_cannot_be_written_leaves_the_health_port_its_endpoints() {
    let mut world = world(SLOW_START);
    let mut service = world.cluster.plain_service(0);
    service.balance = SLOW_START;
    world.cluster.make_local_load_balancer(&mut service, 0, 0);
    world.cluster.services.put(service_name(0), service);
    world.recover();
    let poison = (address(Family::Ip, 200, 0), Errno::INVAL);
    world.machine.faults.poisoned.push(poison);
    set_endpoints(&mut world, 3);
    world.run_for(MOMENT);
    assert_eq!(world.writer().checks[&(service_name(0), Family::Ip)], 2);
}
