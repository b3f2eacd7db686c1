//! What another program has changed, and how to put back no more than that.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element, Name, Storage};

use super::diff::{Diff, Edit, Scope};
use super::sets::SetId;
use super::{Table, found, record_cluster_ip, resync};
use crate::routing::Routing;

/// Bounds the memory. After damage of this size, commits would soon be rejected anyway.
const MOST_ELEMENTS: usize = 16_384;

/// The sets whose elements can be compared one by one. A lookup in intervals finds others too.
static SETS: LazyLock<HashMap<Name, SetId>> = LazyLock::new(|| {
    let is_keyed = |id: &SetId| id.is_planned() && id.set().storage != Storage::Interval;
    let ids = SetId::all().filter(is_keyed);
    ids.map(|id| (id.set().name, id)).collect()
});

/// The keys of the elements that were added or deleted in one scope.
pub type Keys = BTreeSet<(SetId, Concat)>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Damage {
    scopes: BTreeMap<(Family, Scope), Keys>,
    elements: usize,
    is_unknown: bool,
}

impl Damage {
    /// Anything may have changed.
    pub fn unknown() -> Self {
        Self {
            is_unknown: true,
            ..Self::default()
        }
    }

    pub fn is_unknown(&self) -> bool {
        self.is_unknown
    }

    pub fn is_empty(&self) -> bool {
        self.scopes.is_empty() && !self.is_unknown
    }

    /// Notes an element that was added or deleted.
    pub fn note(&mut self, family: Family, set: &Name, element: Element) {
        // A catch-all may have sent the flows of any frontend astray.
        let is_catch_all = element.key == Concat::default();
        let Some(&set) = SETS.get(set).filter(|_| !is_catch_all) else {
            return *self = Self::unknown();
        };
        let scope = found::scope(family, set, &element).unwrap_or(Scope::Table);
        self.insert((family, scope), (set, element.key));
    }

    pub fn merge(&mut self, other: Self) {
        if other.is_unknown {
            return *self = other;
        }
        for (scope, keys) in other.scopes {
            for key in keys {
                self.insert(scope.clone(), key);
            }
        }
    }

    /// Takes out one scope.
    pub fn pop(&mut self) -> Option<(Family, Scope, Keys)> {
        let ((family, scope), keys) = self.scopes.pop_first()?;
        self.elements -= keys.len();
        Some((family, scope, keys))
    }

    fn insert(&mut self, scope: (Family, Scope), key: (SetId, Concat)) {
        if self.is_unknown || self.elements == MOST_ELEMENTS {
            return *self = Self::unknown();
        }
        let is_new = self.scopes.entry(scope).or_default().insert(key);
        self.elements += usize::from(is_new);
    }
}

impl Table {
    /// Records the addition of what is planned under these keys. Returns how many elements it met.
    pub fn plan_keys(
        &self,
        scope: &Scope,
        keys: &Keys,
        routing: &Routing,
        diff: &mut Diff,
    ) -> usize {
        let mut all = Diff::default();
        match *scope {
            Scope::Table => resync::record_equal_bytes(&mut all),
            Scope::ClusterIp(ip) if self.cluster_ips.contains_key(&ip) => {
                record_cluster_ip(ip, Edit::Add, &mut all);
            }
            Scope::Frontend(frontend)
                if let Some(id) = routing.owner(frontend)
                    && let Some(port) = self.ports.get(id) =>
            {
                port.only(frontend).elements(id, Edit::Add, &mut all);
            }
            Scope::ClusterIp(_) | Scope::Frontend(_) | Scope::Pool(_) => {}
        }
        let mut met = 0;
        for (its_scope, set, element) in all.into_elements() {
            met += 1;
            if its_scope == *scope && keys.contains(&(set, element.key.clone())) {
                diff.element(Edit::Add, its_scope, set, element);
            }
        }
        met
    }
}
