//! Seeded random histories.

use std::collections::BTreeSet;

use fastrand::Rng;
use itertools::Itertools;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element, Name, Operation, Reference, Rule, Selector, Set};

use super::{Bench, text};
use crate::kernel::fake::Tables;
use crate::routing::fixtures::{Dice, ip, settings};
use crate::routing::{Exposure, Policy, Routing};
use crate::table::sets::{Lane, SetId, frontend_key, read_target};
use crate::table::{Scope, Unit};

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
fn assert_routes(bench: &Bench, context: &str) {
    let family = bench.table.family();
    let lookup = |set: SetId, key| {
        bench
            .kernel
            .element(family, &set.set().name, &Element::new(key))
    };
    for port in bench
        .routing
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
                let slots =
                    (0..).map_while(|index| lookup(SetId::Slots(lane), key.clone().index(index)));
                let mut slots: Vec<_> = slots
                    .map(|s| read_target(family, s.data().unwrap()))
                    .collect();
                let class = (!slots.is_empty()).then(|| slots.len().next_power_of_two());
                slots.sort();
                let members = port
                    .endpoints
                    .iter()
                    .filter(|(_, s)| pool.is_some_and(|p| s.is_in(p)));
                let mut members: Vec<_> = members.map(|(target, _)| Some(*target)).collect();
                if let Some((shares, pool)) = port.shares.as_ref().zip(pool) {
                    let counts = members.into_iter().zip_eq(shares.of(pool).counts());
                    members = counts.flat_map(|(it, n)| vec![it; n as usize]).collect();
                }
                assert_eq!(slots, members, "{frontend} in {lane:?}, {context}");

                let has = |class: &u32| lookup(SetId::Upto(lane, *class), key.clone()).is_some();
                let classes: Vec<_> = lane.classes().filter(has).map(|c| c as usize).collect();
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
        let family = bench.table.family();
        let (_, difference) = super::resync(&bench.routing, family, &mut bench.kernel.clone());
        assert_eq!(text(&difference), "", "{context}");
    });
}

#[test]
fn a_restart_mends_any_damage_and_a_second_one_writes_nothing() {
    histories(|bench, rng, context| {
        let family = bench.table.family();
        let names = |kernel: &Tables| -> BTreeSet<Name> {
            let sets = kernel.sets(family).map(|set| &set.name);
            sets.chain(kernel.chains(family)).cloned().collect()
        };
        let before = names(&bench.kernel);
        for _ in 0..rng.u8(..4) {
            let unit = Unit::new(family, Scope::Table, damage(&bench.kernel, family, rng));
            bench.kernel.commit(unit.as_slice()).unwrap();
        }
        bench.restart();
        assert_routes(bench, context);
        assert_eq!(names(&bench.kernel), before, "{context}");
        assert_eq!(text(&bench.restart()), "", "{context}");
    });
}

fn damage(kernel: &Tables, family: Family, rng: &mut Rng) -> Vec<Operation> {
    let sets: Vec<_> = kernel.sets(family).collect();
    let chains: Vec<_> = kernel.chains(family).collect();
    let (Some(set), Some(chain)) = (rng.choice(sets), rng.choice(chains)) else {
        return Vec::new();
    };
    let found = kernel.found(family);
    let (_, rules) = &found.chains[chain];
    let foreign = Name::fixed("foreign");
    match rng.u8(..20) {
        0 => vec![Operation::DeleteTable],
        1 => {
            let mut operations = delete_set(kernel, family, set);
            operations.push(Operation::AddSet(Set {
                key: &[Selector::Sport],
                ..set.clone()
            }));
            operations
        }
        2..5 => delete_set(kernel, family, set),
        5..7 => refill(chain, &rules[..rules.len().saturating_sub(1)]),
        7 => vec![Operation::AddSet(Set {
            name: foreign,
            ..SetId::ClusterIps.set()
        })],
        8 => [
            vec![Operation::AddChain(foreign.clone(), None)],
            refill(&foreign, rules),
        ]
        .concat(),
        9..12 => {
            let stray = Element::new(Concat::default().ip(ip("203.0.113.7")));
            vec![Operation::AddElements(set.clone(), vec![stray])]
        }
        _ => {
            let thin = |set: &Set| {
                let lost = kernel
                    .elements(family, &set.name)
                    .filter(|_| rng.u8(..8) == 0);
                Operation::DeleteElements(set.clone(), lost.cloned().collect())
            };
            kernel.sets(family).map(thin).collect()
        }
    }
}

/// The rules that use the set have to go first.
fn delete_set(kernel: &Tables, family: Family, set: &Set) -> Vec<Operation> {
    let reference = Reference::Set(set.name.clone());
    let mut operations = Vec::new();
    for (chain, (_, mut rules)) in kernel.found(family).chains {
        rules.retain(|rule| !rule.references().contains(&reference));
        operations.extend(refill(&chain, &rules));
    }
    operations.push(Operation::DeleteSet(set.name.clone()));
    operations
}

fn refill(chain: &Name, rules: &[Rule]) -> Vec<Operation> {
    let add = |rule: &Rule| Operation::AddRule(chain.clone(), rule.clone());
    let flush = Operation::FlushChain(chain.clone());
    std::iter::once(flush)
        .chain(rules.iter().map(add))
        .collect()
}
