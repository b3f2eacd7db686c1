//! Follows the Node and the node's addresses.

use std::collections::HashSet;

use itertools::Itertools;
use sluice_proto::netlink::Family;

use super::claims::Claimant;
use super::ports::Seen;
use super::{Change, Frontend, Node, Routing};

impl Routing {
    pub(super) fn set_node(&mut self, change: Change<Node>) {
        let node = match change {
            Change::Put(_, node) => Some(node),
            Change::Remove(_) => None,
            Change::Replace(mut nodes) => match nodes.pop() {
                Some((_, None)) => return,
                listed => listed.and_then(|(_, node)| node),
            },
        };
        self.listed_node.clone_from(&node);
        let Some(mut node) = node else {
            self.node.leaving = true;
            return;
        };
        // A Node that registers anew gets these later, from other controllers.
        if node.ips.is_empty() {
            node.ips.clone_from(&self.node.ips);
        }
        if node.pod_cidrs.is_empty() {
            node.pod_cidrs.clone_from(&self.node.pod_cidrs);
        }
        if node.zone != self.node.zone {
            for (name, slice) in &self.slices {
                let seen = Seen {
                    slice: Some(slice.clone()),
                    zone: self.node.zone.clone(),
                };
                self.ports.replace_slice(name, seen, Some(slice));
            }
        }
        self.node = node;
        self.follow_host();
    }

    pub(super) fn inherit_node_ips(&mut self, frontends: &[Frontend]) {
        let ports = self.services.values().flat_map(|service| &service.ports);
        let node_ports: HashSet<_> = ports
            .filter_map(|port| Some((port.name.protocol, port.node_port?)))
            .collect();
        let is_node_port = |frontend: &&Frontend| {
            node_ports.contains(&(frontend.protocol, frontend.port))
                && self.interfaces.contains(&frontend.ip)
                && self.claims.winner(**frontend).is_none()
        };
        for family in Family::ALL {
            let served = frontends
                .iter()
                .filter(|frontend| frontend.family() == family);
            let mut ips = served.filter(is_node_port).map(|frontend| frontend.ip);
            // Of several addresses, there is no telling which is the primary one.
            self.node.ips.extend(ips.all_equal_value().ok());
        }
        self.follow_host();
    }

    /// Derives the shapes and addresses again, and moves the frontends that depend on them.
    pub(super) fn follow_host(&mut self) {
        let cidrs = self.service_cidrs.values().flat_map(|object| &object.cidrs);
        let cidrs: Vec<_> = cidrs.copied().collect();
        let (settings, node) = (&self.settings, &self.node);
        let families = || settings.families.iter().copied();
        self.shapes = families()
            .map(|f| settings.shape(f, node, &cidrs))
            .collect();

        let addresses = families().map(|f| settings.addresses(f, node, &self.interfaces, &cidrs));
        let old = std::mem::replace(&mut self.addresses, addresses.collect());
        if old == self.addresses {
            return;
        }
        let pairs = || old.iter().zip(&self.addresses);
        let gone = Vec::from_iter(pairs().map(|(old, new)| old.differing_from(new)));
        let come = Vec::from_iter(pairs().map(|(old, new)| new.differing_from(old)));
        for (name, service) in &self.services {
            let before = Claimant::all(name, service, &gone);
            for (before, now) in before.zip(Claimant::all(name, service, &come)) {
                if now.depends_on_host() {
                    self.ports.reroute(self.claims.restake(&before, &now));
                }
            }
        }
    }
}
