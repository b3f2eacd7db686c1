//! Holds the engine's fake against the real kernel. The fake answers as a recent one does.

use std::collections::BTreeSet;

use expect_test::expect;
use fastrand::Rng;
use itertools::Itertools;
use nix::sched::{CloneFlags, unshare};
use sluice_engine::kernel::fake::Tables;
use sluice_engine::kernel::{CommitError, Rejection};
use sluice_engine::routing::Routing;
use sluice_engine::routing::fixtures::{Dice, ip, settings};
use sluice_engine::table::sets::{Lane, SetId};
use sluice_engine::table::{Diff, Found, Scope, Table, Unit};
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Base, ChainType, Concat, Element, Hook, Name, Operation, Rule, Set};
use sluice_proto::nftables::{Statement, Value, Verdict};

use super::Socket;

const MISSING: Name = Name::fixed("missing");

#[test]
#[ignore = "needs a network namespace; `cargo xtask test` runs it"]
fn the_fake_answers_batches_as_the_kernel_does() {
    unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace for this thread");
    let mut kernels = Kernels {
        real: Socket::open().unwrap(),
        fake: Tables::default(),
        met: BTreeSet::new(),
    };
    for (seed, family) in (0..).zip(Family::ALL) {
        run_history(&mut kernels, family, &mut Dice(Rng::with_seed(seed)));
    }
    expect![[r#"
        add chain: Operation not supported (os error 95)
        add element: File exists (os error 17)
        add element: No such file or directory (os error 2)
        add element: Operation not supported (os error 95)
        add rule: No such file or directory (os error 2)
        add set: File exists (os error 17)
        delete chain: Device or resource busy (os error 16)
        delete chain: No such file or directory (os error 2)
        delete element: No such file or directory (os error 2)
        delete set: Device or resource busy (os error 16)
        delete set: No such file or directory (os error 2)
        delete table: No such file or directory (os error 2)
        flush chain: No such file or directory (os error 2)
        flush set: No such file or directory (os error 2)"#]]
    .assert_eq(&kernels.met.iter().join("\n"));
}

fn run_history(kernels: &mut Kernels, family: Family, dice: &mut Dice) {
    let mut routing = Routing::new(settings());
    let mut table = kernels.resync(&routing, family);
    let mut earlier = Vec::new();
    for number in 0..MISTAKES {
        let planned = plan(&mut routing, &mut table, dice);
        let mut spoiled = planned.clone();
        spoil(&mut spoiled, &earlier, &mut dice.0);
        // The plan itself follows unless the kernel has taken the wrong one.
        if !kernels.commit(&table, &spoiled) {
            kernels.commit(&table, &planned);
        }
        earlier.extend(planned);

        let mistake = mistake(number, &kernels.fake, family, &mut dice.0);
        kernels.commit(&table, Unit::new(family, Scope::Table, mistake).as_slice());
        table = kernels.resync(&routing, family);
    }
}

struct Kernels {
    real: Socket,
    fake: Tables,
    /// The kinds of rejection so far.
    met: BTreeSet<String>,
}

impl Kernels {
    /// Gives both the batch, compares them, and returns whether they took it.
    fn commit(&mut self, table: &Table, units: &[Unit]) -> bool {
        if units.is_empty() {
            return true;
        }
        let batch = units.iter().join("");
        let real_before = self.real.generation().unwrap();
        let fake_before = self.fake.generation();
        let real = self.real.commit(units);
        let real = rejections(real.map(|taken| assert_eq!(taken, units.len())));
        let fake = rejections(self.fake.commit(units));
        assert_eq!(fake, real, "{batch}");

        let real_moved = self.real.generation().unwrap() != real_before;
        assert_eq!(self.fake.generation() != fake_before, real_moved, "{batch}");

        let family = table.family();
        let real_contents = difference(table, self.real.table(family).unwrap());
        let fake_contents = difference(table, self.fake.found(family));
        assert_eq!(fake_contents, real_contents, "{batch}");

        if let Some(first) = real.first() {
            let verb = first.operation.split(' ').take(2).join(" ");
            self.met.insert(format!("{verb}: {}", first.errno));
        }
        real.is_empty()
    }

    fn resync(&mut self, routing: &Routing, family: Family) -> Table {
        let found = self.fake.found(family);
        let shape = routing.shapes()[family as usize].clone();
        let table = Table::adopt(shape, routing.everything(), &found);
        let mut units = Vec::new();
        let leftovers = table.resync(found, &mut |unit| units.push(unit));
        assert!(self.commit(&table, &units));
        assert!(self.commit(&table, leftovers.delete(false).as_slice()));
        table
    }
}

fn rejections(outcome: Result<(), CommitError>) -> Vec<Rejection> {
    match outcome {
        Ok(()) => Vec::new(),
        Err(CommitError::Rejected(rejections)) => rejections,
        Err(error) => panic!("{error}"),
    }
}

/// Contents, as their difference from a plan: the kernel lists rules in other bytes than it got.
fn difference(table: &Table, found: Found) -> Vec<String> {
    let mut units = Vec::new();
    let leftovers = table.resync(found, &mut |unit| units.push(unit));
    units.extend(leftovers.delete(false));
    let operations = units.iter().flat_map(|it| &it.operations);
    operations.map(|it| format!("{it:?}")).sorted().collect()
}

fn plan(routing: &mut Routing, table: &mut Table, dice: &mut Dice) -> Vec<Unit> {
    let family = table.family();
    let mut diff = Diff::default();
    for _ in 0..6 {
        for change in routing.apply(dice.update()) {
            if change.port.family == family {
                table.apply(&change, &mut diff);
            }
        }
    }
    let mut units = Vec::new();
    diff.write(family, &mut |unit| units.push(unit));
    units.extend(table.reshape(&routing.shapes()[family as usize]));
    units
}

/// Repeats, drops or reorders units, adds a stale one, or leaves them alone.
fn spoil(units: &mut Vec<Unit>, earlier: &[Unit], rng: &mut Rng) {
    match rng.u8(..5) {
        0 => units.extend(rng.choice(units.clone())),
        1 => units.retain(|_| rng.bool()),
        2 => rng.shuffle(units),
        3 => units.extend(rng.choice(earlier).cloned()),
        _ => {}
    }
}

const MISTAKES: u8 = 22;

/// What no plan has. The kernel takes some of it.
fn mistake(number: u8, tables: &Tables, family: Family, rng: &mut Rng) -> Vec<Operation> {
    use Operation::*;
    let set = rng.choice(tables.sets(family).collect_vec()).unwrap();
    let chain = rng.choice(tables.chains(family).collect_vec()).unwrap();
    let address = |host: u8| match family {
        Family::Ip => ip(&format!("192.0.2.{host}")),
        Family::Ip6 => ip(&format!("2001:db8::{host}")),
    };
    let host = || Concat::default().ip(address(1));
    let frontend = || host().protocol(Protocol::Tcp).port(80);
    let slot = |port| {
        let slot = Element::mapping(frontend().index(0), Value::Data(host().port(port)));
        AddElements(SetId::Slots(Lane::Main).set(), vec![slot])
    };
    let range = |port, first, last| {
        let end = |source| host().port(port).ip(address(source));
        let range = Element::interval(end(first), end(last));
        AddElements(SetId::Allowed(Protocol::Tcp).set(), vec![range])
    };
    let jump = |chain| {
        let jump = Value::Verdict(Box::new(Verdict::Jump(chain)));
        let jump = Element::mapping(frontend(), jump);
        AddElements(SetId::Pinned(Lane::Main).set(), vec![jump])
    };
    let rule = |statement| AddRule(chain.clone(), Rule::new(family, &[statement]));
    let missing = Set {
        name: MISSING,
        ..SetId::ClusterIps.set()
    };
    let base = Base {
        r#type: ChainType::Nat,
        hook: Hook::Input,
        priority: 7,
    };
    match number {
        0 => vec![DeleteSet(set.name.clone())],
        1 => vec![DeleteChain(chain.clone())],
        2 => vec![DeleteSet(MISSING)],
        3 => vec![DeleteChain(MISSING)],
        4 => vec![FlushSet(MISSING)],
        5 => vec![FlushChain(MISSING)],
        6 => vec![rule(Statement::In(missing.key, &missing))],
        7 => vec![rule(Statement::Verdict(Verdict::Goto(MISSING)))],
        8 => vec![jump(MISSING)],
        9 => vec![jump(Name::fixed("prerouting"))],
        10 => vec![AddChain(MISSING, None), jump(MISSING), DeleteChain(MISSING)],
        11 => vec![slot(80), slot(80), slot(81)],
        12 => vec![range(80, 2, 5), range(80, 2, 5), range(80, 4, 7)],
        13 => vec![range(80, 2, 5), range(80, 1, 3)],
        14 => vec![range(80, 2, 5), range(81, 2, 5), range(80, 1, 7)],
        15 => vec![AddSet(Set {
            name: SetId::Frontends.set().name,
            ..missing
        })],
        16 => vec![FlushSet(set.name.clone()), FlushChain(chain.clone())],
        17 => vec![AddTable, FlushSet(SetId::Offered.set().name)],
        18 => vec![DeleteTable, DeleteTable],
        19 => vec![AddChain(MISSING, None), AddChain(MISSING, Some(base))],
        20 => vec![AddChain(Name::fixed("prerouting"), Some(base))],
        _ => vec![DeleteTable],
    }
}
