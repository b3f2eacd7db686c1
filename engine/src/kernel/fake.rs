//! A model of nf_tables in memory. A test in the agent holds it against the real kernel.
//!
//! It knows objects and the references between them. It does not check the types of
//! keys or what a rule does, and no element expires.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustix::io::Errno;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Base, Concat, Element, ListedChain, ListedSet, Name, Operation};
use sluice_proto::nftables::{Mapping, Reference, Rule, Selector, Set, Storage, Value, Verdict};

use super::{CommitError, Rejection};
use crate::table::{Found, Unit};

/// Sluice's table in both families. A clone shares all that neither side changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tables {
    generation: u32,
    tables: [Option<Table>; Family::ALL.len()],
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Table {
    chains: Objects<StoredChain>,
    sets: Objects<StoredSet>,
}

type Objects<T> = Arc<BTreeMap<Name, Arc<T>>>;

#[derive(Clone, Debug, PartialEq)]
struct StoredChain {
    base: Option<Base>,
    rules: Vec<Rule>,
    /// What its rules name.
    references: Vec<Reference>,
}

#[derive(Clone, Debug, PartialEq)]
struct StoredSet {
    set: Set,
    elements: BTreeMap<Concat, Element>,
}

/// Whether an operation gave the kernel anything to commit.
type Outcome = Result<bool, Errno>;

impl Tables {
    /// One batch, all or nothing. Like the kernel, it goes on after a failure to find the others.
    pub fn commit(&mut self, units: &[Unit]) -> Result<(), CommitError> {
        let mut next = self.clone();
        let mut rejections = Vec::new();
        let mut changed = false;
        for unit in units {
            for operation in &unit.operations {
                match next.apply(unit.family, operation) {
                    Ok(change) => changed |= change,
                    Err(errno) => rejections.push(Rejection::new(unit, operation, errno)),
                }
            }
        }
        if !rejections.is_empty() {
            return Err(CommitError::Rejected(rejections));
        }
        if changed {
            next.generation += 1;
            *self = next;
        }
        Ok(())
    }

    /// The number of batches that had something to commit.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn found(&self, family: Family) -> Found {
        let Some(table) = self.table(family) else {
            return Found::absent(family);
        };
        let mut chains = Vec::new();
        let mut rules = Vec::new();
        for (name, chain) in table.chains.iter() {
            chains.push(ListedChain::new(name.clone(), chain.base));
            rules.extend(chain.rules.iter().map(|rule| (name.clone(), rule.clone())));
        }
        let sets = table.sets.values().map(|set| set.listed(family)).collect();
        let mut found = Found::new(family, false, chains, rules, sets);
        for set in found.sets_to_read() {
            let elements: Vec<_> = self.elements(family, &set).cloned().collect();
            if !elements.is_empty() {
                found.add_elements(&set, elements);
            }
        }
        found
    }

    /// Empty if there is no such set.
    pub fn elements<'a>(
        &'a self,
        family: Family,
        set: &Name,
    ) -> impl Iterator<Item = &'a Element> + use<'a> {
        let set = self.set(family, set).into_iter();
        set.flat_map(|set| set.elements.values())
    }

    /// The element with this one's key, or the interval that holds that key.
    pub fn element(&self, family: Family, set: &Name, key: &Element) -> Option<&Element> {
        self.set(family, set)?.lookup(family, &key.key)
    }

    pub fn sets(&self, family: Family) -> impl Iterator<Item = &Set> {
        let table = self.table(family).into_iter();
        table.flat_map(|table| table.sets.values().map(|stored| &stored.set))
    }

    pub fn chains(&self, family: Family) -> impl Iterator<Item = &Name> {
        let table = self.table(family).into_iter();
        table.flat_map(|table| table.chains.keys())
    }

    fn table(&self, family: Family) -> Option<&Table> {
        self.tables[family as usize].as_ref()
    }

    fn set(&self, family: Family, name: &Name) -> Option<&StoredSet> {
        self.table(family)?.sets.get(name).map(Arc::as_ref)
    }

    fn apply(&mut self, family: Family, operation: &Operation) -> Outcome {
        let slot = &mut self.tables[family as usize];
        let table = slot.as_mut().ok_or(Errno::NOENT);
        match operation {
            Operation::AddTable if table.is_ok() => Ok(false),
            Operation::AddTable => {
                *slot = Some(Table::default());
                Ok(true)
            }
            Operation::DeleteTable => slot.take().map(|_| true).ok_or(Errno::NOENT),
            Operation::AddChain(name, base) => table?.add_chain(name, *base),
            Operation::FlushChain(name) => table?.flush_chain(name),
            Operation::DeleteChain(name) => table?.delete_chain(name),
            Operation::AddRule(chain, rule) => table?.add_rule(chain, rule),
            Operation::AddSet(set) => table?.add_set(family, set),
            Operation::FlushSet(name) => table?.flush_set(name),
            Operation::DeleteSet(name) => table?.delete_set(name),
            // No message is sent for these.
            Operation::AddElements(_, list) | Operation::DeleteElements(_, list)
                if list.is_empty() =>
            {
                Ok(false)
            }
            Operation::AddElements(set, list) => table?.add_elements(family, &set.name, list),
            Operation::DeleteElements(set, list) => table?.delete_elements(family, &set.name, list),
        }
    }
}

impl Table {
    fn add_chain(&mut self, name: &Name, base: Option<Base>) -> Outcome {
        let Some(existing) = self.chains.get(name) else {
            let chain = StoredChain {
                base,
                rules: Vec::new(),
                references: Vec::new(),
            };
            Arc::make_mut(&mut self.chains).insert(name.clone(), Arc::new(chain));
            return Ok(true);
        };
        if base.is_some() && base != existing.base {
            return Err(Errno::OPNOTSUPP);
        }
        // The kernel commits an update, although it changes nothing.
        Ok(true)
    }

    fn flush_chain(&mut self, name: &Name) -> Outcome {
        let chain = edit(&mut self.chains, name)?;
        let had_rules = !chain.rules.is_empty();
        chain.rules.clear();
        chain.references.clear();
        Ok(had_rules)
    }

    fn delete_chain(&mut self, name: &Name) -> Outcome {
        self.flush_chain(name)?;
        let sets = self.sets.values();
        let maps = sets.filter(|stored| stored.set.mapping == Some(Mapping::Verdict));
        let mut elements = maps.flat_map(|map| map.elements.values());
        if self.has_rule_with(&Reference::Chain(name.clone()))
            || elements.any(|element| target(element) == Some(name))
        {
            return Err(Errno::BUSY);
        }
        Arc::make_mut(&mut self.chains).remove(name);
        Ok(true)
    }

    fn add_rule(&mut self, chain: &Name, rule: &Rule) -> Outcome {
        self.chains.get(chain).ok_or(Errno::NOENT)?;
        let references: Vec<_> = rule.references().collect();
        for reference in &references {
            match reference {
                Reference::Set(set) if !self.sets.contains_key(set) => return Err(Errno::NOENT),
                Reference::Set(_) => {}
                Reference::Chain(target) => check_target(&self.chains, target)?,
            }
        }
        let chain = edit(&mut self.chains, chain)?;
        chain.rules.push(rule.clone());
        chain.references.extend(references);
        Ok(true)
    }

    fn add_set(&mut self, family: Family, set: &Set) -> Outcome {
        match self.sets.get(&set.name) {
            Some(existing) if !existing.listed(family).is(family, set) => return Err(Errno::EXIST),
            // The kernel commits an update, although it changes nothing.
            Some(_) => {}
            None => {
                let stored = StoredSet {
                    set: set.clone(),
                    elements: BTreeMap::new(),
                };
                Arc::make_mut(&mut self.sets).insert(set.name.clone(), Arc::new(stored));
            }
        }
        Ok(true)
    }

    fn flush_set(&mut self, name: &Name) -> Outcome {
        let flushed = std::mem::take(&mut edit(&mut self.sets, name)?.elements);
        Ok(!flushed.is_empty())
    }

    fn delete_set(&mut self, name: &Name) -> Outcome {
        if self.has_rule_with(&Reference::Set(name.clone())) {
            return Err(Errno::BUSY);
        }
        let deleted = Arc::make_mut(&mut self.sets).remove(name);
        deleted.map(|_| true).ok_or(Errno::NOENT)
    }

    fn add_elements(&mut self, family: Family, name: &Name, elements: &[Element]) -> Outcome {
        let set = edit(&mut self.sets, name)?;
        let mut changed = false;
        for element in elements {
            if let Some(chain) = target(element) {
                check_target(&self.chains, chain)?;
            }
            changed |= set.add(family, element)?;
        }
        Ok(changed)
    }

    fn delete_elements(&mut self, family: Family, name: &Name, elements: &[Element]) -> Outcome {
        let set = edit(&mut self.sets, name)?;
        for element in elements {
            let stored = set.lookup(family, &element.key).ok_or(Errno::NOENT)?;
            let key = stored.key.clone();
            set.elements.remove(&key);
        }
        Ok(true)
    }

    fn has_rule_with(&self, reference: &Reference) -> bool {
        let mut chains = self.chains.values();
        chains.any(|chain| chain.references.contains(reference))
    }
}

impl StoredSet {
    fn listed(&self, family: Family) -> ListedSet {
        let mut listed = ListedSet::new(family, &self.set);
        let count = u32::try_from(self.elements.len()).ok();
        listed.count = count.filter(|count| *count > 0);
        listed
    }

    /// The kernel looks up only the ends of a new interval, so it may enclose an older one.
    fn add(&mut self, family: Family, element: &Element) -> Outcome {
        let mut ends = std::iter::once(&element.key).chain(element.key_end.as_deref());
        match ends.find_map(|end| self.lookup(family, end)) {
            Some(existing) if existing == element => Ok(false),
            Some(_) => Err(Errno::EXIST),
            None => {
                self.elements.insert(element.key.clone(), element.clone());
                Ok(true)
            }
        }
    }

    fn lookup(&self, family: Family, key: &Concat) -> Option<&Element> {
        if self.set.storage != Storage::Interval {
            return self.elements.get(key);
        }
        let mut candidates = self.elements.range(..=key).rev().map(|(_, it)| it);
        candidates.find(|interval| holds(family, self.set.key, interval, key))
    }
}

/// An interval bounds each field by itself. Sluice's have only addresses and ports.
fn holds(family: Family, types: &[Selector], interval: &Element, key: &Concat) -> bool {
    let last = interval.key_end.as_deref().unwrap_or(&interval.key);
    let mut keys = [&interval.key, key, last].map(|key| key.fields(family));
    types.iter().all(|selector| match selector {
        Selector::Saddr | Selector::Daddr => keys.each_mut().map(|key| key.ip()).is_sorted(),
        _ => keys.each_mut().map(|key| key.port()).is_sorted(),
    })
}

/// Copies the object first if a clone shares it.
fn edit<'a, T: Clone>(objects: &'a mut Objects<T>, name: &Name) -> Result<&'a mut T, Errno> {
    let object = Arc::make_mut(objects).get_mut(name);
    object.map(Arc::make_mut).ok_or(Errno::NOENT)
}

fn check_target(chains: &Objects<StoredChain>, name: &Name) -> Result<(), Errno> {
    match chains.get(name) {
        None => Err(Errno::NOENT),
        Some(chain) if chain.base.is_some() => Err(Errno::OPNOTSUPP),
        Some(_) => Ok(()),
    }
}

fn target(element: &Element) -> Option<&Name> {
    match &element.value {
        Some(Value::Verdict(verdict)) => match &**verdict {
            Verdict::Jump(chain) | Verdict::Goto(chain) => Some(chain),
            _ => None,
        },
        _ => None,
    }
}
