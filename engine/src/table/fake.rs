//! A table in memory that is stricter than the kernel: it also refuses needless writes.

use std::collections::BTreeMap;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Base, Concat, Element, ListedChain, ListedSet, Name, Operation};
use sluice_proto::nftables::{Rule, Set, Value, Verdict};

use super::{Found, Unit};

#[derive(Clone, Debug, PartialEq)]
pub struct Fake {
    pub family: Family,
    pub exists: bool,
    pub chains: BTreeMap<Name, (Option<Base>, Vec<Rule>)>,
    pub sets: BTreeMap<Name, (Set, BTreeMap<Concat, Element>)>,
}

impl Fake {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            exists: false,
            chains: BTreeMap::new(),
            sets: BTreeMap::new(),
        }
    }

    pub fn commit(&mut self, unit: &Unit) {
        assert_eq!(unit.family, self.family);
        unit.operations
            .iter()
            .for_each(|operation| self.apply(operation.clone()));
    }

    fn apply(&mut self, operation: Operation) {
        assert!(self.exists || operation == Operation::AddTable);
        match operation {
            Operation::AddTable => self.exists = true,
            Operation::DeleteTable => *self = Self::new(self.family),
            Operation::AddChain(name, base) => {
                assert_eq!(
                    self.chains.entry(name).or_insert((base, Vec::new())).0,
                    base
                );
            }
            Operation::FlushChain(name) => self.rules(&name).clear(),
            Operation::DeleteChain(name) => {
                let mut elements = self
                    .sets
                    .values()
                    .flat_map(|(_, elements)| elements.values());
                assert!(
                    !elements.any(|e| jump(e) == Some(&name)),
                    "{name} is in use"
                );
                self.chains.remove(&name).expect("a chain to delete");
            }
            Operation::AddRule(name, rule) => self.rules(&name).push(rule),
            Operation::AddSet(set) => {
                let entry = self.sets.entry(set.name.clone());
                assert_eq!(entry.or_insert((set.clone(), BTreeMap::new())).0, set);
            }
            Operation::FlushSet(name) => self.sets.get_mut(&name).expect("a set").1.clear(),
            Operation::DeleteSet(name) => drop(self.sets.remove(&name).expect("a set to delete")),
            Operation::AddElements(set, elements) => {
                for element in elements {
                    assert!(jump(&element).is_none_or(|chain| self.chains.contains_key(chain)));
                    assert_eq!(
                        self.elements(&set).insert(element.key.clone(), element),
                        None
                    );
                }
            }
            Operation::DeleteElements(set, elements) => {
                for element in elements {
                    assert_eq!(self.elements(&set).remove(&element.key), Some(element));
                }
            }
        }
    }

    fn rules(&mut self, chain: &Name) -> &mut Vec<Rule> {
        &mut self.chains.get_mut(chain).expect("a chain").1
    }

    pub fn elements(&mut self, set: &Set) -> &mut BTreeMap<Concat, Element> {
        &mut self.sets.get_mut(&set.name).expect("a set").1
    }

    pub fn found(&self) -> Found {
        if !self.exists {
            return Found::absent(self.family);
        }
        let chains = self.chains.iter();
        let rules = chains
            .clone()
            .flat_map(|(name, (_, rules))| rules.iter().map(|rule| (name.clone(), rule.clone())));
        let chains = chains.map(|(name, (base, _))| ListedChain::new(name.clone(), *base));
        let sets = self
            .sets
            .values()
            .map(|(set, _)| ListedSet::new(self.family, set));
        let mut found = Found::new(
            self.family,
            false,
            chains.collect(),
            rules.collect(),
            sets.collect(),
        );
        for set in found.sets_to_read() {
            let elements = self.sets[&set].1.values().cloned().collect();
            found.add_elements(&set, elements);
        }
        found
    }
}

fn jump(element: &Element) -> Option<&Name> {
    match &element.value {
        Some(Value::Verdict(verdict)) => match &**verdict {
            Verdict::Jump(chain) => Some(chain),
            _ => None,
        },
        _ => None,
    }
}
