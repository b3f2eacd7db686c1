//! The objects of `ClientIP` affinity: pins, members and two chains for each pool.

use std::sync::Arc;
use std::time::Duration;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::Selector::{Daddr, Dport, Saddr};
use sluice_proto::nftables::{Chain, Mapping, Name, Operation, Rule, Selector, Set, Statement};
use sluice_proto::nftables::{Storage, Verdict};

use super::rules;
use super::sets::TARGET;
use crate::routing::{ObjectName, Policy, PortId};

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

    /// The maps from client to endpoint. Their values, joined, are a key of `members`.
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

    pub fn members(&self) -> Set {
        Set {
            name: self.name("members"),
            key: TARGET,
            mapping: None,
            storage: Storage::Plain,
        }
    }

    pub(super) fn sets(&self) -> impl Iterator<Item = Set> {
        self.pins().into_iter().chain([self.members()])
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
        let (pins, members) = (self.pins(), self.members());
        let rule = |statements: &[Statement<'_>]| Rule::new(self.family(), statements);
        let protocol = Statement::Protocol(self.0.0.name.protocol);
        let follow = rule(&[protocol, Statement::Dnat(&[Saddr], &pins)]);

        // A pin that a sweep has missed deletes itself on its next use.
        let mut forget = vec![Statement::NotIn(TARGET, &members)];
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
        let mut operations: Vec<_> = self.sets().map(Operation::AddSet).collect();
        for chain in self.chains(timeout) {
            operations.push(Operation::AddChain(chain.name.clone(), None));
            operations.extend(rules::refill(chain));
        }
        operations
    }

    /// Deleting a chain deletes its rules, which frees the sets.
    pub(super) fn delete(&self) -> Vec<Operation> {
        let chains = [self.pinned(), self.pinning()].map(Operation::DeleteChain);
        let sets = self.sets().map(|set| Operation::DeleteSet(set.name));
        chains.into_iter().chain(sets).collect()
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

/// Whether a set of this name holds the members of some pool.
pub fn is_members(set: &Name) -> bool {
    stem(set) == Some(b"members")
}

/// Whether a set or a chain of this name belongs to some pool.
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
