//! Histories that were chosen, for what failover must do and must leave alone.

use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Concat, Element, Operation};

use super::cluster::{address, cluster_ip, service_name};
use super::machine::CommitFault;
use super::world::World;
use crate::failover::Reply;
use crate::problems::ProblemKind;
use crate::routing::Location::{Elsewhere, Here};
use crate::routing::{Failover, Frontend, Location, State};
use crate::table::sets::{Lane, SetId};
use crate::table::{Scope, Unit};

const SECOND: Duration = Duration::from_secs(1);
const ALL: [u8; 4] = [1, 2, 3, 4];

/// One Service with the endpoints 1 and 2 on this node, and 3 and 4 on another.
fn world(failover: Failover) -> World {
    let mut world = World::new(1, &[Family::Ip]);
    set_failover(&mut world, failover);
    set_states(&mut world, [State::Ready; 4]);
    world.recover();
    world
}

fn set_failover(world: &mut World, failover: Failover) {
    let mut service = world.cluster.plain_service(0);
    service.failover = failover;
    world.cluster.services.put(service_name(0), service);
}

fn set_states(world: &mut World, states: [State; 4]) {
    let places: [Location; 4] = [Here, Here, Elsewhere, Elsewhere];
    let endpoints = Vec::from_iter((0..4).map(|n| (ALL[n], states[n], places[n])));
    world.cluster.put_slice(0, Family::Ip, 0, &endpoints);
}

fn frontend(protocol: Protocol) -> Frontend {
    let port = if protocol == Protocol::Udp { 53 } else { 80 };
    let ip = cluster_ip(Family::Ip, 0);
    Frontend { ip, protocol, port }
}

fn endpoint(host: u8) -> IpAddr {
    address(Family::Ip, 1, host)
}

fn client() -> IpAddr {
    address(Family::Ip, 50, 1)
}

fn send(world: &mut World, protocol: Protocol) {
    for _ in 0..40 {
        world.machine.connect(client(), frontend(protocol), true);
    }
}

fn pool(world: &World, protocol: Protocol) -> Vec<u8> {
    let slots = world.machine.slots(frontend(protocol), Lane::Main);
    let is_drawn = |host: &u8| slots.iter().any(|target| target.ip == endpoint(*host));
    ALL.into_iter().filter(is_drawn).collect()
}

fn has_open_connection(world: &World, host: u8) -> bool {
    let mut flows = world.machine.flows.iter();
    flows.any(|flow| flow.replied && flow.reply_source.ip() == endpoint(host))
}

#[test]
fn a_dead_endpoint_leaves_within_a_second_and_is_back_within_four() {
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        for reply in [Reply::Refused, Reply::Unreachable, Reply::Silent] {
            let mut world = world(Failover::Enabled);
            for host in [1, 3] {
                world.machine.network.kill(endpoint(host), reply);
            }
            send(&mut world, protocol);
            world.run_for(SECOND);
            assert_eq!(pool(&world, protocol), [2, 4], "{protocol} {reply:?}");
            world.run_for(60 * SECOND);
            assert_eq!(pool(&world, protocol), [2, 4], "{protocol} {reply:?}");

            world.machine.network.revive_all(world.machine.now);
            world.run_for(4 * SECOND);
            assert_eq!(pool(&world, protocol), ALL, "{protocol} {reply:?}");
        }
    }
}

#[test]
fn a_policy_that_drops_a_client_and_the_probes_suspends_nothing() {
    for unprobed in [&[][..], &[3, 4], &ALL] {
        let mut world = world(Failover::Enabled);
        let network = &mut world.machine.network;
        network.shut_out.insert(client());
        network
            .unprobed
            .extend(unprobed.iter().copied().map(endpoint));
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            send(&mut world, protocol);
            world.run_for(2 * SECOND);
            assert_eq!(pool(&world, protocol), ALL, "{protocol} {unprobed:?}");
        }
        assert!(world.writer().engine.state().failover.probes > 4);
    }
}

#[test]
fn overload_suspends_half_of_a_pool_at_most() {
    for (is_overload, left) in [(true, 2), (false, 1)] {
        let mut world = world(Failover::Enabled);
        for ip in [1, 2, 3].map(endpoint) {
            world.machine.network.kill(ip, Reply::Silent);
            if is_overload {
                world.machine.network.overloaded.insert(ip);
            }
        }
        send(&mut world, Protocol::Tcp);
        world.run_for(2 * SECOND);
        assert_eq!(pool(&world, Protocol::Tcp).len(), left);
    }
}

#[test]
fn a_refused_connection_does_not_wait_for_a_slow_probe() {
    let mut world = world(Failover::Enabled);
    world.machine.network.kill(endpoint(1), Reply::Refused);
    world.machine.network.delay = Duration::from_millis(5);
    let answer = Concat::default()
        .ip(endpoint(4))
        .protocol(Protocol::Tcp)
        .port(8080);
    let note = Operation::AddElements(SetId::Answering.set(), vec![Element::new(answer)]);
    let unit = Unit::new(Family::Ip, Scope::Table, [note]);
    world.machine.tables.commit(unit.as_slice()).unwrap();
    send(&mut world, Protocol::Tcp);
    let refused = world.machine.network.notices.len() as u64;
    world.run_for(Duration::from_micros(1500));
    let counts = world.writer().engine.state().failover.enabled;
    assert_eq!((counts.retries, counts.suspended), (refused, 0));

    // The endpoint that had just answered has died too.
    for host in ALL {
        world.machine.network.kill(endpoint(host), Reply::Refused);
    }
    world.run_for(SECOND);
    send(&mut world, Protocol::Tcp);
    world.run_for(SECOND);
    let retried = SetId::Retried.set().name;
    assert_ne!(
        world.machine.tables.elements(Family::Ip, &retried).count(),
        0
    );
}

#[test]
fn behind_a_policy_open_connections_end_only_after_a_second_look() {
    for recovers in [true, false] {
        let mut world = world(Failover::Enabled);
        send(&mut world, Protocol::Tcp);
        world.machine.network.guards_other_ports = true;
        world.machine.network.kill(endpoint(3), Reply::Silent);
        set_states(
            &mut world,
            [State::Ready, State::Ready, State::Unready, State::Ready],
        );
        world.run_for(15 * SECOND);
        assert!(has_open_connection(&world, 3));
        if recovers {
            world.machine.network.revive_all(world.machine.now);
        }
        world.run_for(15 * SECOND);
        assert_eq!(has_open_connection(&world, 3), recovers);
    }
}

#[test]
fn observing_counts_and_changes_nothing() {
    let mut world = world(Failover::Observe);
    world.machine.network.kill(endpoint(3), Reply::Silent);
    send(&mut world, Protocol::Tcp);
    let generation = world.machine.tables.generation();
    let failures = world.machine.network.notices.len();
    world.run_for(SECOND);
    let counts = world.writer().engine.state().failover;
    assert_eq!(
        [counts.observe.silent, counts.observe.retries],
        [1, failures as u64]
    );
    assert_eq!(world.machine.tables.generation(), generation);
    assert_eq!(world.machine.flows.len(), 40);
}

#[test]
fn a_suspension_ends_with_its_agent_or_its_annotation() {
    let ends: [fn(&mut World); 2] = [World::kill_writer, |world| {
        set_failover(world, Failover::Disabled)
    }];
    for end in ends {
        let mut world = world(Failover::Enabled);
        world.machine.network.kill(endpoint(1), Reply::Refused);
        send(&mut world, Protocol::Tcp);
        world.run_for(SECOND);
        assert_eq!(pool(&world, Protocol::Tcp), [2, 3, 4]);
        end(&mut world);
        world.run_for(SECOND);
        assert_eq!(pool(&world, Protocol::Tcp), ALL);
    }
}

#[test]
fn open_connections_end_only_if_the_api_and_a_probe_agree() {
    for (reply, state, are_ended) in [
        (Reply::Silent, State::Unready, true),
        (Reply::Unreachable, State::Stopped, true),
        (Reply::Silent, State::Ready, false),
        (Reply::Silent, State::Draining, false),
        (Reply::Refused, State::Stopped, false),
    ] {
        let mut world = world(Failover::Enabled);
        send(&mut world, Protocol::Tcp);
        world.machine.network.kill(endpoint(3), reply);
        set_states(
            &mut world,
            [State::Ready, State::Ready, state, State::Ready],
        );
        world.run_for(10 * SECOND);
        assert_eq!(
            !has_open_connection(&world, 3),
            are_ended,
            "{reply:?} {state:?}"
        );
    }
}

#[test]
fn a_flood_of_notices_is_no_flood_of_probes() {
    let mut world = world(Failover::Enabled);
    world.machine.network.shut_out.insert(client());
    let probes = |world: &World| world.writer().engine.state().failover.probes;
    let before = probes(&world);
    for _ in 0..100 {
        send(&mut world, Protocol::Tcp);
        world.machine.flows.clear();
        world.run_for(SECOND / 100);
    }
    let sent = probes(&world) - before;
    assert!((4..=500).contains(&sent), "{sent} probes for 4000 notices");
}

#[test]
fn a_kernel_that_lacks_an_expression_serves_without_failover_until_it_has_it() {
    let mut world = world(Failover::Disabled);
    world.machine.faults.commits = vec![Some(CommitFault::Reject(Errno::NOENT))];
    set_failover(&mut world, Failover::Enabled);
    world.run_for(SECOND);
    let problems = |world: &World| world.writer().board.count(ProblemKind::Preflight);
    assert_eq!(problems(&world), 1);
    world.check_node().unwrap();
    world.run_for(60 * SECOND);
    assert_eq!(problems(&world), 0);
    assert!(
        world.writer().engine.routing().shapes()[0]
            .failover
            .is_some()
    );
}
