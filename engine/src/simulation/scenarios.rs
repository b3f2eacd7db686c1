//! Histories that were chosen, for what must be quick or cheap as well as right.

use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Operation;

use super::agent::SYNC_PERIOD;
use super::cluster::{address, cluster_ip, service_name};
use super::machine::CommitFault;
use super::world::World;
use crate::problems::ProblemKind;
use crate::routing::fixtures::name;
use crate::routing::{Change, Frontend, Location, Service, State, Target, Update};
use crate::sync::Event;
use crate::table::MEMBERS;
use crate::table::sets::{Lane, SetId};
use crate::watch::fake::Fault;

const MOMENT: Duration = Duration::from_millis(10);
const HOUR: Duration = Duration::from_secs(3600);

/// Two Services, each with the endpoint 1, and an agent that is in step.
fn world(change: impl Fn(u8, &mut Service)) -> World {
    let mut world = World::new(1, &[Family::Ip]);
    for index in 0..2 {
        let mut service = world.cluster.plain_service(index);
        change(index, &mut service);
        world.cluster.services.put(service_name(index), service);
        set_endpoints(&mut world, index, 1..2);
    }
    world.recover();
    world
}

fn set_endpoints(world: &mut World, index: u8, hosts: std::ops::Range<u8>) {
    let endpoints = Vec::from_iter(hosts.map(|host| (host, State::Ready, Location::Here)));
    world.cluster.put_slice(index, Family::Ip, 0, &endpoints);
}

fn dns(index: u8) -> Frontend {
    Frontend {
        ip: cluster_ip(Family::Ip, index),
        protocol: Protocol::Udp,
        port: 53,
    }
}

fn target(index: u8, host: u8) -> Target {
    let ip = address(Family::Ip, 1 + index, host);
    Target { ip, port: 5353 }
}

fn is_live(world: &World) -> bool {
    let state = world.writer().engine.state();
    state.is_live(world.machine.now, SYNC_PERIOD)
}

fn flush_slots_unheard(world: &mut World) {
    world.machine.faults.overrun = true;
    let flush = Operation::FlushSet(SetId::Slots(Lane::Main).set().name);
    world.machine.tamper(Family::Ip, flush);
    world.machine.end_overrun();
}

#[test]
fn damage_behind_an_overrun_is_mended_although_the_audit_fails() {
    let mut world = world(|_, _| {});
    flush_slots_unheard(&mut world);
    world.machine.faults.reads = vec![true];
    world.run_for(Duration::from_secs(4));
    assert_eq!(world.machine.slots(dns(0), Lane::Main), [target(0, 1)]);
    world.recover();
}

#[test]
fn an_agent_that_cannot_look_behind_an_overrun_turns_unhealthy() {
    let mut world = world(|_, _| {});
    flush_slots_unheard(&mut world);
    world.machine.faults.reads = vec![true; 1000];
    world.run_for(2 * SYNC_PERIOD + Duration::from_secs(4));
    assert!(!is_live(&world));
    world.recover();
}

#[test]
fn a_health_port_counts_only_the_endpoints_that_the_kernel_has() {
    let mut world = world(|_, _| {});
    let says = |world: &World| world.writer().checks[&(service_name(0), Family::Ip)];
    let poison = (address(Family::Ip, 200, 0), Errno::INVAL);
    world.machine.faults.poisoned.push(poison);
    let mut service = world.cluster.plain_service(0);
    world.cluster.make_local_load_balancer(&mut service, 0, 0);
    world.cluster.services.put(service_name(0), service);
    world.run_for(MOMENT);
    assert_eq!(says(&world), 0);
    world.recover();
    assert_eq!(says(&world), 1);

    // Old routing that still works keeps its traffic.
    world.machine.faults.poisoned.push(poison);
    set_endpoints(&mut world, 0, 1..4);
    world.run_for(MOMENT);
    assert_eq!(says(&world), 1);
    world.recover();
    assert_eq!(says(&world), 3);
}

#[test]
fn a_port_that_cannot_be_added_does_not_fail_the_health_port() {
    let mut world = world(|_, _| {});
    let mut service = world.cluster.plain_service(0);
    world.cluster.make_local_load_balancer(&mut service, 0, 0);
    let mut before = service.clone();
    before.ports.truncate(1);
    world.cluster.services.put(service_name(0), before);
    world.recover();
    world
        .machine
        .faults
        .poisoned
        .push((dns(0).ip, Errno::INVAL));
    world.cluster.services.put(service_name(0), service);
    world.run_for(MOMENT);
    assert_eq!(world.writer().entries_set_aside, 1);
    assert_eq!(world.writer().checks[&(service_name(0), Family::Ip)], 1);
}

#[test]
fn a_service_that_is_set_aside_is_tried_again_alone() {
    // The second error first calls for reading the table back.
    for errno in [Errno::INVAL, Errno::NOENT] {
        let mut world = world(|_, _| {});
        world.machine.faults.poisoned.push((dns(0).ip, errno));
        set_endpoints(&mut world, 0, 2..3);
        world.run_for(MOMENT);
        assert_eq!(world.writer().board.count(ProblemKind::SetAside), 1);

        let errors = |world: &World| world.writer().engine.state().counts.commit_errors;
        let errors_before = errors(&world);
        let full_syncs = world.writer().full_syncs;
        world.run_for(20 * SYNC_PERIOD + Duration::from_secs(5));
        assert_eq!(errors(&world) - errors_before, 20);
        assert_eq!(world.writer().engine.state().counts.audits, 2);
        assert!(is_live(&world));
        world.recover();
        assert_eq!(world.writer().full_syncs, full_syncs);
    }
}

#[test]
fn a_sweep_spares_the_pins_of_the_endpoints_that_stay() {
    let mut world = world(|_, service| service.affinity = Some(HOUR));
    set_endpoints(&mut world, 0, 1..3);
    world.run_for(MOMENT);
    let pool = world.machine.pool_of(dns(0)).unwrap();
    for host in 1..3 {
        let client = address(Family::Ip, 50, host);
        world.machine.add_pins(&pool, &[client], target(0, host));
    }
    set_endpoints(&mut world, 0, 2..3);
    world.recover();
    assert_eq!(world.machine.pinned_targets(dns(0)), [target(0, 2)].into());
}

#[test]
fn a_standby_whose_rehearsal_keeps_failing_turns_unhealthy() {
    let mut world = world(|_, _| {});
    world.start_agent();
    world.machine.faults.commits = vec![Some(CommitFault::Reject(Errno::OPNOTSUPP)); 100];
    let is_well = |world: &World| {
        let state = world.agents[1].engine.state();
        [state.ready, state.is_live(world.machine.now, SYNC_PERIOD)]
    };
    world.run_for(2 * SYNC_PERIOD + MOMENT);
    assert_eq!(is_well(&world), [false; 2]);
    world.recover();
    assert_eq!(is_well(&world), [true; 2]);
}

#[test]
fn what_is_held_for_a_service_does_not_grow_with_its_changes() {
    let mut world = world(|_, _| {});
    world
        .machine
        .faults
        .poisoned
        .push((dns(0).ip, Errno::INVAL));
    for host in 2..100 {
        set_endpoints(&mut world, 0, host..host + 1);
        world.run_for(MOMENT);
    }
    let written = |world: &World| world.writer().engine.state().counts.elements_written;
    let before = written(&world);
    world.recover();
    // One slot of each port is replaced.
    assert_eq!(written(&world) - before, 4);
}

#[test]
fn a_standby_does_not_grow_with_the_frontends_that_come_and_go() {
    let mut world = world(|_, _| {});
    world.start_agent();
    world.run_for(MOMENT);
    let template = world.cluster.plain_service(9);
    let World {
        agents, machine, ..
    } = &mut world;
    let mut come_and_go = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            let service = Service {
                cluster_ips: vec![IpAddr::V4((0x0b00_0000 + number).into())],
                ..template.clone()
            };
            let name = name(&format!("passing-{number}"));
            let changes = [Change::Put(name.clone(), service), Change::Remove(name)];
            let events = changes.map(|change| Event::Update(Update::Services(change), None));
            agents[1].engine.turn(events, machine, &mut drop).unwrap();
        }
    };
    come_and_go(0..100);
    let kept = allocation_counter::measure(|| come_and_go(100..48_100)).bytes_current;
    assert!(kept < 16 << 10, "it grew by {kept} bytes");
}

#[test]
fn no_flow_waits_for_the_pins_of_another_service() {
    for affinity in [None, Some(HOUR)] {
        let mut world = world(|index, service| {
            service.affinity = if index == 0 { Some(HOUR) } else { affinity };
        });
        let crowd = Vec::from_iter((0..5000).map(|n| IpAddr::V4((0x0c00_0000 + n).into())));
        let pool = world.machine.pool_of(dns(0)).unwrap();
        world.machine.add_pins(&pool, &crowd, target(0, 1));
        world.machine.connect(crowd[0], dns(1), true);

        set_endpoints(&mut world, 0, 2..3);
        world.step();
        set_endpoints(&mut world, 1, 2..3);
        while world.machine.flows[0].reply_source != target(1, 2).into() {
            world.step();
        }
        assert_eq!(world.machine.pinned_targets(dns(0)), [target(0, 1)].into());
        world.recover();
    }
}

#[test]
fn a_service_is_not_applied_while_its_pins_or_flows_cannot_be_deleted() {
    let faults: [fn(&mut World); 2] = [
        |world| world.machine.faults.reads = vec![true; 1000],
        |world| world.machine.faults.conntrack = 1000,
    ];
    for fault in faults {
        let mut world = world(|_, service| service.affinity = Some(HOUR));
        world.machine.connect_at_random(dns(0));
        fault(&mut world);
        set_endpoints(&mut world, 0, 2..3);
        world.run_for(Duration::from_secs(5));
        let agent = world.writer();
        assert!(!agent.engine.is_applied(Some(&service_name(0))));
        assert!(agent.engine.is_applied(Some(&service_name(1))));
        assert_eq!(agent.board.count(ProblemKind::Kernel), 1);
        world.recover();
    }
}

#[test]
fn a_lost_reply_is_made_good_whether_or_not_the_batch_arrived() {
    for (fault, repairs) in [(CommitFault::LoseReply, 0), (CommitFault::LoseBatch, 1)] {
        let mut world = world(|_, _| {});
        world.machine.faults.commits.push(Some(fault));
        set_endpoints(&mut world, 0, 2..3);
        world.run_for(MOMENT);
        assert_eq!(world.machine.slots(dns(0), Lane::Main), [target(0, 2)]);
        let counts = world.writer().engine.state().counts;
        assert_eq!(counts.repairs_after_rejection, repairs);
        world.recover();
    }
}

#[test]
fn an_agent_without_lists_keeps_a_lease_and_takes_none() {
    for is_held in [true, false] {
        let mut world = world(|_, _| {});
        world
            .cluster
            .slices
            .inject(Fault::Outage, world.machine.now);
        world.kill_writer();
        if !is_held {
            let expire = Operation::FlushSet(SetId::Lease.set().name);
            world.machine.tamper(Family::Ip, expire);
        }
        world.run_for(Duration::from_secs(30));
        world.machine.renewed = None;
        world.run_for(Duration::from_secs(25));
        assert_eq!(world.writer().full_syncs, 0);
        assert_eq!(world.machine.renewed.is_some(), is_held);
        world.recover();
    }
}

#[test]
fn pins_outlast_a_start_that_cannot_write_their_members() {
    let mut world = world(|_, service| service.affinity = Some(HOUR));
    let pool = world.machine.pool_of(dns(0)).unwrap();
    let client = address(Family::Ip, 50, 1);
    world.machine.add_pins(&pool, &[client], target(0, 1));
    world.kill_writer();
    // As after an upgrade from the release, whose members are in other sets.
    world
        .machine
        .tamper(Family::Ip, Operation::FlushSet(MEMBERS.name));
    world
        .machine
        .tamper(Family::Ip, Operation::FlushSet(SetId::Frontends.set().name));
    world
        .machine
        .faults
        .poisoned
        .push((dns(0).ip, Errno::INVAL));
    world.run_for(Duration::from_secs(5));
    assert_eq!(world.writer().board.count(ProblemKind::SetAside), 1);
    assert_eq!(world.machine.pinned_targets(dns(0)), [target(0, 1)].into());
    world.recover();
    assert_eq!(world.machine.pinned_targets(dns(0)), [target(0, 1)].into());
}
