//! Random changes, traffic and faults.

use std::ops::Range;
use std::panic::catch_unwind;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rustix::io::Errno;
use sluice_proto::netlink::Family;

use super::cluster::{SERVICES, address, cluster_ip};
use super::machine::CommitFault;
use super::world::World;
use crate::failover::Reply;

const HISTORIES: u64 = 2000;
const ACTIONS: usize = 30;

/// `SLUICE_SIMULATION_SEEDS=FIRST..END` chooses other histories. One alone is printed as it goes.
fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("SLUICE_SIMULATION_SEEDS") else {
        return 0..HISTORIES;
    };
    let (first, end) = range.split_once("..").expect("a range of seeds");
    first.parse().expect("a seed")..end.parse().expect("a seed")
}

#[test]
fn every_history_ends_as_the_model_says() {
    let threads = thread::available_parallelism().unwrap().get();
    assert!(!seeds().is_empty());
    thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                for seed in seeds().skip(thread).step_by(threads) {
                    let outcome = catch_unwind(|| history(seed));
                    let again = format!("SLUICE_SIMULATION_SEEDS={seed}..{}", seed + 1);
                    assert!(outcome.is_ok(), "seed {seed} fails; repeat it with {again}");
                }
            });
        }
    });
}

/// Each history has only some kinds of fault: one kind's repair would hide another's bug.
fn history(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let families = match rng.u8(..8) {
        0 => &Family::ALL[..],
        _ => &[Family::Ip],
    };
    let mut world = World::new(rng.u64(..), families);
    if seeds() == (seed..seed + 1) {
        world.machine.traced = Some(world.machine.now);
    }
    if rng.u8(..4) == 0 {
        world.machine.units_per_batch = rng.usize(3..20);
    }
    if rng.u8(..3) == 0 {
        world.machine.step = Some(rng.usize(1..10));
    }
    world.cluster.uses_failover = rng.u8(..3) == 0;
    world.cluster.uses_balancing = rng.u8(..8) == 0;
    for _ in 0..5 {
        world.cluster.change_service(&mut rng);
        world.cluster.change_slice(&mut rng);
    }
    let mut faults: Vec<_> = FAULTS.into_iter().filter(|_| rng.u8(..3) == 0).collect();
    if world.cluster.uses_failover {
        faults.extend([kill_endpoints as fn(&mut World, &mut Rng); 2]);
    }
    for _ in 0..ACTIONS {
        match rng.u8(..10) {
            0..2 => world.cluster.change_service(&mut rng),
            2..6 => world.cluster.change_slice(&mut rng),
            6 => send_traffic(&mut world),
            _ => rng
                .choice(&faults)
                .into_iter()
                .for_each(|fault| fault(&mut world, &mut rng)),
        }
        match rng.u8(..10) {
            // The next action shares a turn with this one, or meets its unfinished work.
            0..2 => {}
            2..5 => world.step(),
            5..9 => world.run_for(Duration::from_millis(rng.u64(..2000))),
            _ => world.run_for(Duration::from_secs(rng.u64(..40))),
        }
    }
    world.recover();
}

fn send_traffic(world: &mut World) {
    for frontend in world.writer().heard.frontends().into_keys() {
        world.machine.connect_at_random(frontend);
    }
}

const FAULTS: [fn(&mut World, &mut Rng); 9] = [
    fail_commits,
    fail_reads,
    poison,
    tamper,
    tamper_unheard,
    restart,
    |world, rng| world.machine.faults.conntrack = rng.u32(1..4),
    |world, rng| world.cluster.inject(rng, world.machine.now),
    |world, _| {
        if world.agents.len() == 1 {
            world.start_agent();
        }
    },
];

/// The API hears nothing of it. Those that died before may come back.
fn kill_endpoints(world: &mut World, rng: &mut Rng) {
    let network = &mut world.machine.network;
    if rng.bool() {
        network.revive_all(world.machine.now);
    }
    let family = *rng.choice(&world.cluster.families).unwrap();
    for _ in 0..rng.u8(..12) {
        let ip = address(family, 1 + rng.u8(..SERVICES), rng.u8(..6));
        let replies = [Reply::Refused, Reply::Unreachable, Reply::Silent];
        network.kill(ip, rng.choice(replies).unwrap());
    }
    network.shut_out = [address(family, 50, rng.u8(..8))].into();
    for _ in 0..3 {
        send_traffic(world);
    }
}

fn fail_commits(world: &mut World, rng: &mut Rng) {
    let faults = [
        None,
        Some(CommitFault::Reject(Errno::NOMEM)),
        Some(CommitFault::Reject(Errno::PERM)),
        Some(CommitFault::LoseReply),
        Some(CommitFault::LoseBatch),
    ];
    for _ in 0..rng.u8(1..4) {
        world.machine.faults.commits.extend(rng.choice(faults));
    }
}

fn fail_reads(world: &mut World, rng: &mut Rng) {
    world.machine.faults.reads = (0..rng.u8(1..5)).map(|_| rng.bool()).collect();
}

fn poison(world: &mut World, rng: &mut Rng) {
    let family = *rng.choice(&world.cluster.families).unwrap();
    let errno = rng
        .choice([Errno::INVAL, Errno::MSGSIZE, Errno::NOENT])
        .unwrap();
    let poisoned = &mut world.machine.faults.poisoned;
    match rng.u8(..6) {
        0 => poisoned.clear(),
        2 => world.machine.faults.pools = rng.bool(),
        1 => poisoned.push((address(family, 200, rng.u8(..2)), errno)),
        _ => poisoned.push((cluster_ip(family, rng.u8(..SERVICES)), errno)),
    }
}

fn tamper(world: &mut World, rng: &mut Rng) {
    let family = *rng.choice(&world.cluster.families).unwrap();
    world.machine.tamper_at_random(family);
    if rng.u8(..3) == 0 {
        world.machine.faults.commits.push(Some(CommitFault::Tamper));
    }
}

fn tamper_unheard(world: &mut World, rng: &mut Rng) {
    world.machine.faults.overrun = true;
    tamper(world, rng);
    if rng.bool() {
        world.machine.end_overrun();
    }
}

fn restart(world: &mut World, rng: &mut Rng) {
    if rng.bool() {
        world.kill_writer();
    }
}
