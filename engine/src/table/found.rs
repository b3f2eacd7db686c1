//! A table as it was read back from the kernel. Anyone may have written it.

use std::collections::HashMap;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, ListedChain, ListedSet, Name, Operation, Rule};

use super::diff::{Scope, Unit};
use super::sets::{Lane, SetId, read_target, slot_element};
use super::{MEMBERS, PoolId, rules};
use crate::routing::{Frontend, Target};

#[derive(Clone, Debug)]
pub struct Found {
    family: Family,
    pub(super) exists: bool,
    dormant: bool,
    /// Slots were looked up by key, and the kernel may have others.
    pub is_partial: bool,
    pub(super) chains: HashMap<Name, (ListedChain, Vec<Rule>)>,
    pub(super) sets: HashMap<Name, ListedSet>,
    pub(super) members: HashMap<PoolId, Vec<Element>>,
    pub(super) elements: HashMap<Scope, Listed>,
}

/// The elements of one scope.
#[derive(Clone, Debug, Default)]
pub(super) struct Listed {
    /// By lane. Nearly all elements are slots, which take a third of the memory in this form.
    slots: [Vec<(u32, Target)>; Lane::ALL.len()],
    others: Vec<(SetId, Element)>,
}

impl Listed {
    fn add(&mut self, scope: &Scope, set: SetId, element: Element) {
        if let (Scope::Frontend(frontend), SetId::Slots(lane)) = (scope, set)
            && let Some(slot) = read_slot(*frontend, &element)
        {
            return push(&mut self.slots[lane as usize], slot);
        }
        push(&mut self.others, (set, element));
    }

    fn dedup(&mut self) -> bool {
        let [main, local] = &mut self.slots;
        dedup(main) | dedup(local) | dedup(&mut self.others)
    }

    pub fn into_elements(self, scope: &Scope) -> impl Iterator<Item = (SetId, Element)> {
        let mut elements = self.others;
        if let Scope::Frontend(frontend) = *scope {
            for (lane, slots) in Lane::ALL.into_iter().zip(self.slots) {
                let element = |(index, target)| slot_element(frontend, index, target);
                let slots = slots.into_iter().map(element);
                elements.extend(slots.map(|element| (SetId::Slots(lane), element)));
            }
        }
        elements.into_iter()
    }
}

impl Found {
    /// No table at all.
    pub fn absent(family: Family) -> Self {
        Self {
            family,
            exists: false,
            dormant: false,
            is_partial: false,
            chains: HashMap::new(),
            sets: HashMap::new(),
            members: HashMap::new(),
            elements: HashMap::new(),
        }
    }

    /// A table whose elements are yet to be added.
    pub fn new(
        family: Family,
        dormant: bool,
        chains: Vec<ListedChain>,
        rules: Vec<(Name, Rule)>,
        sets: Vec<ListedSet>,
    ) -> Self {
        let mut found = Self::absent(family);
        (found.exists, found.dormant) = (true, dormant);
        // What is written inside a rule goes with that rule.
        for chain in chains.into_iter().filter(|chain| !chain.bound) {
            found.chains.insert(chain.name.clone(), (chain, Vec::new()));
        }
        for set in sets.into_iter().filter(|set| !set.is_anonymous()) {
            found.sets.insert(set.name.clone(), set);
        }
        for (chain, rule) in rules {
            if let Some((_, rules)) = found.chains.get_mut(&chain) {
                rules.push(rule);
            }
        }
        found
    }

    /// The sets whose elements matter. Pins are the packets' business, and the sweeper's.
    pub fn sets_to_read(&self) -> Vec<Name> {
        let fixed = SetId::all().filter(|id| id.is_planned());
        let names = fixed.map(|id| id.set().name).chain([MEMBERS.name]);
        names.filter(|name| self.sets.contains_key(name)).collect()
    }

    /// Takes in some of the contents of one of [`Self::sets_to_read`].
    pub fn add_elements(&mut self, set: &Name, elements: Vec<Element>) {
        if *set == MEMBERS.name {
            for element in elements {
                let pool = PoolId::read(self.family, &element).unwrap_or_default();
                push(self.members.entry(pool).or_default(), element);
            }
        } else if let Some(id) = SetId::all().find(|id| id.set().name == *set) {
            for element in elements {
                let scope = scope(self.family, id, &element).unwrap_or(Scope::Table);
                let listed = self.elements.entry(scope.clone()).or_default();
                listed.add(&scope, id, element);
            }
        }
    }

    /// Removes elements that were listed twice, and returns whether there were any.
    pub fn dedup(&mut self) -> bool {
        let members = self.members.values_mut().map(dedup);
        let repeats = members.chain(self.elements.values_mut().map(Listed::dedup));
        repeats.filter(|repeated| *repeated).count() > 0
    }

    pub fn family(&self) -> Family {
        self.family
    }

    /// Whether packets are being translated, by an earlier run's table.
    pub fn is_serving(&self) -> bool {
        let mut chains = self.chains.values();
        !self.dormant && chains.any(|(chain, rules)| chain.is_base() && !rules.is_empty())
    }

    pub fn chains(&self) -> impl Iterator<Item = &(ListedChain, Vec<Rule>)> {
        self.chains.values()
    }

    pub fn set_names(&self) -> impl Iterator<Item = &Name> {
        self.sets.keys()
    }

    pub fn exists(&self) -> bool {
        self.exists
    }

    /// Wakes a dormant table. The kernel wants that in a batch without new base chains.
    pub fn wake(&self) -> Option<Unit> {
        let wake = self.dormant.then_some(Operation::AddTable);
        Unit::new(self.family, Scope::Table, wake)
    }

    /// Stops new connections from entering the table. Those inside are still seen out.
    pub fn close(&self) -> Option<Unit> {
        let entrances = rules::ENTRANCES
            .into_iter()
            .filter(|name| self.chains.contains_key(name));
        Unit::new(
            self.family,
            Scope::Table,
            entrances.map(Operation::FlushChain),
        )
    }

    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.elements.keys().filter_map(|scope| match scope {
            Scope::Frontend(frontend) => Some(*frontend),
            _ => None,
        })
    }

    /// How many slots the kernel says that a lane has.
    pub fn slot_count(&self, lane: Lane) -> Option<u32> {
        self.sets.get(&SetId::Slots(lane).set().name)?.count
    }

    /// Each frontend that is in one of a lane's classes, with that class.
    pub fn classes(&self, lane: Lane) -> impl Iterator<Item = (Frontend, u32)> {
        self.frontends().flat_map(move |frontend| {
            let listed = self.elements[&Scope::Frontend(frontend)].others.iter();
            listed.filter_map(move |(set, _)| match *set {
                SetId::Upto(its, class) if its == lane => Some((frontend, class)),
                _ => None,
            })
        })
    }

    pub(super) fn slots(&self, frontend: Frontend, lane: Lane) -> &[(u32, Target)] {
        let listed = self.elements.get(&Scope::Frontend(frontend));
        listed.map_or(&[], |listed| &listed.slots[lane as usize])
    }
}

/// `None` unless the element can be made again from the result, bit for bit.
fn read_slot(frontend: Frontend, element: &Element) -> Option<(u32, Target)> {
    let mut key = element.key.fields(frontend.family());
    let _frontend = (key.ip(), key.protocol(), key.port());
    let (index, data) = (key.index()?, element.data()?);
    let target = read_target(frontend.family(), data)?;
    (slot_element(frontend, index, target) == *element).then_some((index, target))
}

/// Most lists stay short, and `Vec` would begin with room for four.
fn push<T>(list: &mut Vec<T>, item: T) {
    if list.len() == list.capacity() {
        list.reserve_exact(1 + list.len() / 2);
    }
    list.push(item);
}

fn dedup<T: Ord>(list: &mut Vec<T>) -> bool {
    let listed = list.len();
    list.sort_unstable();
    list.dedup();
    list.len() < listed
}

/// The part of a Service that an element is about, if any.
pub(super) fn scope(family: Family, set: SetId, element: &Element) -> Option<Scope> {
    let mut key = element.key.fields(family);
    let ip = key.ip()?;
    let protocol = match set {
        SetId::EqualBytes => return None,
        SetId::ClusterIps => return Some(Scope::ClusterIp(ip)),
        SetId::Allowed(protocol) => protocol,
        _ => key.protocol()?,
    };
    let port = key.port()?;
    Some(Scope::Frontend(Frontend { ip, protocol, port }))
}
