//! From whatever the kernel holds to what it should hold: both start and repair.
//!
//! A table that is right gets no write. One that is not keeps serving while it
//! is mended: new sets are filled, then the rules switch, then the old goes.

use sluice_proto::nftables::{Chain, Concat, Element, Operation, Set};

use super::diff::{Diff, Edit, Scope, Unit};
use super::sets::SetId;
use super::{Found, MEMBERS, Pool, Table, affinity, lease, record_cluster_ip, rules};

impl Table {
    /// Hands out the units that turn `found` into this table.
    ///
    /// What is left over is deleted in a later batch: a packet can miss both a base
    /// chain and its replacement in one.
    pub fn resync(&self, mut found: Found, to: &mut impl FnMut(Unit)) -> Leftovers {
        let family = self.family();
        let mut chains = rules::chains(&self.shape);
        let unit = |scope, operations| Unit::new(family, scope, operations);
        let mut first = Vec::new();
        if self.clashes_with(&found, &chains) {
            first.push(Operation::DeleteTable);
            found = Found::absent(family);
        }
        if !found.exists {
            first.push(Operation::AddTable);
        }
        let had_lease = found.sets.contains_key(&SetId::Lease.set().name);
        first.extend(found.claim_sets(fixed_sets()));
        if !found.exists {
            // The kernel checks every element of a map for each rule that starts to use it, which
            // takes seconds at 250,000. No packet gets to these chains before the base chains come.
            let inner = chains.extract_if(.., |chain| chain.base.is_none());
            first.extend(found.claim_chains(inner.collect()));
        }
        unit(Scope::Table, first).map(&mut *to);

        self.resync_equal_bytes(&mut found, to);
        self.resync_ports(&mut found, to);
        self.resync_cluster_ips(&mut found, to);
        for scope in found.elements.keys().cloned().collect::<Vec<_>>() {
            let mut diff = Diff::default();
            found.claim_elements(scope, &mut diff);
            diff.write(family, to);
        }
        // The rules that need a lease must find one, or another proxy's leftovers would get a turn.
        if !had_lease {
            to(lease::renewal(family));
        }
        unit(Scope::Table, found.claim_chains(chains)).map(&mut *to);
        Leftovers(found)
    }

    fn resync_ports(&self, found: &mut Found, to: &mut impl FnMut(Unit)) {
        for (id, port) in &self.ports {
            let mut diff = Diff::default();
            let mut refills = Vec::new();
            for (pool, timeout) in port.pools(id) {
                let chains = pool.chains(timeout);
                let exists = chains.iter().all(|it| found.chains.contains_key(&it.name));
                let mut operations = found.claim_sets(pool.pins().into_iter());
                operations.extend(found.claim_chains(chains.into()));
                for element in found.members.remove(&pool.id()).unwrap_or_default() {
                    diff.member_element(Edit::Delete, &pool, element);
                }
                let unit = Unit::new(id.family, Scope::Pool(pool), operations);
                // Until its members are there, a pool's new rules would delete each pin that is used.
                match exists {
                    true => refills.extend(unit),
                    false => unit.into_iter().for_each(&mut *to),
                }
            }
            for frontend in port.frontends() {
                found.claim_elements(Scope::Frontend(frontend), &mut diff);
            }
            port.elements(id, Edit::Add, &mut diff);
            diff.write(id.family, to);
            refills.into_iter().for_each(&mut *to);
        }
    }

    fn resync_equal_bytes(&self, found: &mut Found, to: &mut impl FnMut(Unit)) {
        let mut diff = Diff::default();
        found.claim_elements(Scope::Table, &mut diff);
        record_equal_bytes(&mut diff);
        diff.write(self.family(), to);
    }

    fn resync_cluster_ips(&self, found: &mut Found, to: &mut impl FnMut(Unit)) {
        for &ip in self.cluster_ips.keys() {
            let mut diff = Diff::default();
            found.claim_elements(Scope::ClusterIp(ip), &mut diff);
            record_cluster_ip(ip, Edit::Add, &mut diff);
            diff.write(self.family(), to);
        }
    }

    /// Whether something that rules may refer to has one of our names and another type.
    ///
    /// No layout reuses a name in that way, so this table is not Sluice's work,
    /// and starting afresh loses nothing.
    fn clashes_with(&self, found: &Found, chains: &[Chain]) -> bool {
        let pools: Vec<_> = self.pools().collect();
        let mut sets = fixed_sets().chain(pools.iter().flat_map(Pool::pins));
        let other_type = |set: Set| {
            let listed = found.sets.get(&set.name);
            listed.is_some_and(|listed| !listed.is(self.family(), &set))
        };
        let unhooked = |chain: &Chain| {
            let listed = found.chains.get(&chain.name);
            chain.base.is_some() && listed.is_some_and(|(listed, _)| !listed.is_base())
        };
        sets.any(other_type) || chains.iter().any(unhooked)
    }
}

fn fixed_sets() -> impl Iterator<Item = Set> {
    SetId::all().map(SetId::set).chain([MEMBERS])
}

pub(super) fn record_equal_bytes(diff: &mut Diff) {
    for byte in 0..=u8::MAX {
        let pair = Element::new(Concat::default().byte(byte).byte(byte));
        diff.element(Edit::Add, Scope::Table, SetId::EqualBytes, pair);
    }
}

/// Each claim takes objects out of the listing, so that only leftovers stay in it.
impl Found {
    fn claim_sets(&mut self, sets: impl Iterator<Item = Set>) -> Vec<Operation> {
        let missing = sets.filter(|set| self.sets.remove(&set.name).is_none());
        missing.map(Operation::AddSet).collect()
    }

    fn claim_chains(&mut self, chains: Vec<Chain>) -> Vec<Operation> {
        let (mut operations, mut refills) = (Vec::new(), Vec::new());
        for chain in chains {
            let add = Operation::AddChain(chain.name.clone(), chain.base);
            match self.chains.remove(&chain.name) {
                None => operations.push(add),
                // A base chain, to which nothing can refer.
                Some((listed, _)) if !listed.has_base(chain.base) => {
                    operations.extend([Operation::DeleteChain(listed.name), add]);
                }
                Some((_, listed)) => {
                    let mut pairs = chain.rules.iter().zip(&listed);
                    if listed.len() == chain.rules.len() && pairs.all(|(ours, it)| ours.is(it)) {
                        continue;
                    }
                }
            }
            refills.extend(rules::refill(chain));
        }
        // A rule can only jump to a chain that is already there.
        operations.extend(refills);
        operations
    }

    fn claim_elements(&mut self, scope: Scope, diff: &mut Diff) {
        let listed = self.elements.remove(&scope).unwrap_or_default();
        for (set, element) in listed.into_elements(&scope) {
            diff.element(Edit::Delete, scope.clone(), set, element);
        }
    }
}

/// The sets and chains of a table that its plan does not have.
pub struct Leftovers(Found);

impl Leftovers {
    pub fn has_pools(&self) -> bool {
        let mut names = self.0.chains.keys().chain(self.0.sets.keys());
        names.any(affinity::is_of_pool)
    }

    pub fn delete(self, spare_pools: bool) -> Option<Unit> {
        let Self(mut found) = self;
        let mut operations = Vec::new();
        if spare_pools {
            found.chains.retain(|name, _| !affinity::is_of_pool(name));
            found.sets.retain(|name, _| !affinity::is_of_pool(name));
        }
        // A pool that comes back into use must find no members.
        let members = Vec::from_iter(found.members.drain().flat_map(|(_, members)| members));
        if !members.is_empty() {
            operations.push(Operation::DeleteElements(MEMBERS, members));
        }
        // Rules refer to sets and chains, and maps to chains.
        operations.extend(found.chains.keys().cloned().map(Operation::FlushChain));
        operations.extend(found.sets.keys().cloned().map(Operation::DeleteSet));
        operations.extend(found.chains.keys().cloned().map(Operation::DeleteChain));
        Unit::new(found.family(), Scope::Table, operations)
    }
}
