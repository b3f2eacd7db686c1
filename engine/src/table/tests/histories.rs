//! Seeded random histories.

use std::collections::BTreeSet;

use fastrand::Rng;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element, Name, Set};

use super::{Bench, text};
use crate::routing::fixtures::{Dice, ip, settings};
use crate::routing::{Exposure, Policy, Routing};
use crate::table::fake::Fake;
use crate::table::sets::{Lane, SetId, frontend_key, read_target};

fn histories(mut step: impl FnMut(&mut Bench, &mut Rng, &str)) {
    for (seed, family) in (0..40).zip(Family::ALL.into_iter().cycle()) {
        let mut dice = Dice(Rng::with_seed(seed));
        let mut bench = Bench::new(Routing::new(settings()), family);
        for batch in 0..30 {
            let updates: Vec<_> = (0..dice.0.u8(1..5)).map(|_| dice.update()).collect();
            bench.apply(updates);
            step(
                &mut bench,
                &mut dice.0,
                &format!("seed {seed}, batch {batch}"),
            );
        }
    }
}

/// Reads each frontend's slots as packets would, and compares them with its pool.
fn assert_routes(
    Bench {
        routing, kernel, ..
    }: &mut Bench,
    context: &str,
) {
    let family = kernel.family;
    for port in routing
        .everything()
        .filter(|change| change.port.family == family)
    {
        let route = port.route.unwrap();
        for &(frontend, exposure) in &route.frontends {
            let lanes = match (exposure, route.external_policy) {
                (Exposure::ClusterIp, _) => [Some(route.internal_policy), None],
                (_, Policy::Cluster) => [Some(Policy::Cluster), None],
                (_, Policy::Local) => [Some(Policy::Cluster), Some(Policy::Local)],
            };
            for (lane, pool) in Lane::ALL.into_iter().zip(lanes) {
                let key = frontend_key(frontend);
                let slots = kernel.elements(&SetId::Slots(lane).set());
                let slots = (0..).map_while(|index| slots.get(&key.clone().index(index)));
                let mut slots: Vec<_> = slots
                    .map(|s| read_target(family, s.data().unwrap()))
                    .collect();
                slots.sort();
                let members = port
                    .endpoints
                    .iter()
                    .filter(|(_, s)| pool.is_some_and(|p| s.is_in(p)));
                let members: Vec<_> = members.map(|(target, _)| Some(*target)).collect();
                assert_eq!(slots, members, "{frontend} in {lane:?}, {context}");

                let mut has = |c: &u32| {
                    kernel
                        .elements(&SetId::Upto(lane, *c).set())
                        .contains_key(&key)
                };
                let classes: Vec<_> = lane
                    .classes()
                    .filter(&mut has)
                    .map(|c| c as usize)
                    .collect();
                let class = (!members.is_empty()).then(|| members.len().next_power_of_two());
                assert_eq!(
                    classes,
                    Vec::from_iter(class),
                    "{frontend} in {lane:?}, {context}"
                );
            }
        }
    }
}

#[test]
fn incremental_writes_leave_what_a_build_from_scratch_would() {
    histories(|bench, _, context| {
        assert_routes(bench, context);
        let (_, difference) = super::resync(&bench.routing, &mut bench.kernel.clone());
        assert_eq!(text(&difference), "", "{context}");
    });
}

#[test]
fn a_restart_mends_any_damage_and_a_second_one_writes_nothing() {
    histories(|bench, rng, context| {
        let names = |kernel: &Fake| -> BTreeSet<Name> {
            kernel
                .sets
                .keys()
                .chain(kernel.chains.keys())
                .cloned()
                .collect()
        };
        let before = names(&bench.kernel);
        (0..rng.u8(..4)).for_each(|_| damage(&mut bench.kernel, rng));
        bench.restart();
        assert_routes(bench, context);
        assert_eq!(names(&bench.kernel), before, "{context}");
        assert_eq!(text(&bench.restart()), "", "{context}");
    });
}

fn damage(kernel: &mut Fake, rng: &mut Rng) {
    let (Some(set), Some(chain)) = (
        rng.choice(kernel.sets.keys()),
        rng.choice(kernel.chains.keys()),
    ) else {
        return;
    };
    let (set, chain) = (set.clone(), chain.clone());
    let foreign = Set {
        name: Name::fixed("foreign"),
        ..SetId::ClusterIps.set()
    };
    match rng.u8(..20) {
        0 => *kernel = Fake::new(kernel.family),
        1 => kernel.sets.get_mut(&set).unwrap().0.key = &[],
        2..5 => drop(kernel.sets.remove(&set)),
        5..7 => drop(kernel.chains.get_mut(&chain).unwrap().1.pop()),
        7 => drop(
            kernel
                .sets
                .insert(foreign.name.clone(), (foreign, Default::default())),
        ),
        8 => drop(
            kernel
                .chains
                .insert(foreign.name, kernel.chains[&chain].clone()),
        ),
        9..12 => {
            let key = Concat::default().ip(ip("203.0.113.7"));
            kernel
                .sets
                .get_mut(&set)
                .unwrap()
                .1
                .insert(key.clone(), Element::new(key));
        }
        _ => {
            for (_, elements) in kernel.sets.values_mut() {
                elements.retain(|_, _| rng.u8(..8) > 0);
            }
        }
    }
}
