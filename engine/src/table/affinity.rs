//! The objects of `ClientIP` affinity: pins and two chains for each pool, and one set of members.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::Selector::{Constant, Daddr, Dport, Saddr};
use sluice_proto::nftables::{Chain, Mapping, Name, Operation, Rule, Selector, Set, Statement};
use sluice_proto::nftables::{Concat, Element, Storage, Verdict};

use super::rules;
use super::sets::TARGET;
use crate::routing::{ObjectName, Policy, PortId};

/// The endpoints of every pool, each behind its pool's [`PoolId`].
///
/// The kernel finds a set by walking all of them. So with one for each pool, every change
/// of endpoints would cost as much as there are pools.
pub const MEMBERS: Set = Set {
    name: Name::fixed("members"),
    key: &[Constant(0), Constant(0), Daddr, Dport],
    mapping: None,
    storage: Storage::Plain,
};

/// A hash of a pool's name. It is no stored format: a repair rewrites the members and the rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PoolId(pub(super) [u32; 2]);

impl PoolId {
    /// Takes the name of the chain that follows the pool's pins.
    pub fn of(pinned: &Name) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(pinned.as_bytes());
        // In JSON, `nft` gives a larger offset a minus sign.
        Self([hash >> 32, hash].map(|word| (word & 0x7fff_ffff) as u32))
    }

    /// `None` for a catch-all.
    pub(super) fn read(family: Family, member: &Element) -> Option<Self> {
        let mut key = member.key.fields(family);
        Some(Self([key.index()?, key.index()?]))
    }

    /// The element of [`MEMBERS`] for an endpoint's address and port.
    pub fn member(self, endpoint: &Concat) -> Element {
        let Self([first, second]) = self;
        Element::new(Concat::default().index(first).index(second).then(endpoint))
    }
}

/// The endpoints that one traffic policy selects for one port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pool(Arc<(PortId, Policy)>);

impl Pool {
    pub fn new(port: &PortId, policy: Policy) -> Self {
        Self(Arc::new((port.clone(), policy)))
    }

    pub fn family(&self) -> Family {
        self.0.0.family
    }

    pub fn service(&self) -> &ObjectName {
        &self.0.0.service
    }

    /// The maps from client to endpoint. Their values, joined, are its address and port.
    ///
    /// IPv6 needs one for the address and one for the port: `nft` 1.0.6 aborts
    /// on a rule that writes more than 16 bytes into a map.
    pub fn pins(&self) -> Vec<Set> {
        let map = |stem, data: &'static [Selector]| Set {
            name: self.name(stem),
            key: &[Saddr],
            mapping: Some(Mapping::Data(data)),
            storage: Storage::Dynamic,
        };
        match self.family() {
            Family::Ip => vec![map("pins", TARGET)],
            Family::Ip6 => vec![map("pins", &[Daddr]), map("pin-ports", &[Dport])],
        }
    }

    pub fn id(&self) -> PoolId {
        PoolId::of(&self.pinned())
    }

    /// The chain that sends a client to the endpoint that it is pinned to.
    pub(super) fn pinned(&self) -> Name {
        self.name("pinned")
    }

    /// The chain that pins a client to the endpoint that it was sent to.
    pub(super) fn pinning(&self) -> Name {
        self.name("pinning")
    }

    pub(super) fn chains(&self, timeout: Duration) -> [Chain; 2] {
        let pins = self.pins();
        let rule = |statements: &[Statement<'_>]| Rule::new(self.family(), statements);
        let protocol = Statement::Protocol(self.0.0.name.protocol);
        let follow = rule(&[protocol, Statement::Dnat(&[Saddr], &pins)]);

        // A pin that a sweep has missed deletes itself on its next use.
        let PoolId([first, second]) = self.id();
        let member = [Constant(first), Constant(second), Daddr, Dport];
        let members = MEMBERS;
        let mut forget = vec![Statement::NotIn(&member, &members)];
        forget.extend(pins.iter().map(Statement::Delete));
        forget.push(Statement::Verdict(Verdict::Return));
        // The port is written first, so that it never outlives its address.
        let remember = pins.iter().rev().map(|map| Statement::Update(map, timeout));
        let remember: Vec<_> = remember.collect();
        [
            rules::chain(self.pinned(), vec![follow]),
            rules::chain(self.pinning(), vec![rule(&forget), rule(&remember)]),
        ]
    }

    /// Also changes the timeout of a pool that exists, and keeps its pins.
    pub(super) fn create(&self, timeout: Duration) -> Vec<Operation> {
        let mut operations: Vec<_> = self.pins().into_iter().map(Operation::AddSet).collect();
        for chain in self.chains(timeout) {
            operations.push(Operation::AddChain(chain.name.clone(), None));
            operations.extend(rules::refill(chain));
        }
        operations
    }

    /// Deleting a chain deletes its rules, which frees the sets.
    pub(super) fn delete(&self) -> Vec<Operation> {
        let chains = [self.pinned(), self.pinning()].map(Operation::DeleteChain);
        let maps = self.pins().into_iter();
        let maps = maps.map(|map| Operation::DeleteSet(map.name));
        chains.into_iter().chain(maps).collect()
    }

    /// Three DNS labels and a few words: always within the kernel's 255 bytes.
    fn name(&self, stem: &str) -> Name {
        let (PortId { service, name, .. }, policy) = &*self.0;
        let prefix = match policy {
            Policy::Cluster => "",
            Policy::Local => "local-",
        };
        let slash = if name.name.is_empty() { "" } else { "/" };
        let (protocol, port) = (name.protocol, &name.name);
        format!("{prefix}{stem}/{service}/{protocol}{slash}{port}").into()
    }
}

/// Whether a set or a chain of this name belongs to some pool, in this layout or an earlier one.
pub fn is_of_pool(name: &Name) -> bool {
    matches!(
        stem(name),
        Some(b"pins" | b"pin-ports" | b"members" | b"pinned" | b"pinning")
    )
}

fn stem(name: &Name) -> Option<&[u8]> {
    let name = name.as_bytes();
    let first = &name[..name.iter().position(|&byte| byte == b'/')?];
    Some(first.strip_prefix(b"local-").unwrap_or(first))
}
