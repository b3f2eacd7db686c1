//! Finds the news for the relay behind NodePorts on localhost.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use super::output::RelayUpdate;
use crate::routing::{PortChange, PortId, Relay, Routing};

#[derive(Debug, Default)]
pub struct Relays {
    /// Every port with a NodePort on localhost, and what was last said of it.
    published: HashMap<PortId, Option<Relay>>,
    dirty: HashSet<PortId>,
    node_ips: Vec<IpAddr>,
}

impl Relays {
    pub fn note(&mut self, changes: &[PortChange]) {
        for change in changes {
            let mut routes = change.route.iter().chain(&change.previous);
            if routes.any(|route| !route.localhost.is_empty()) {
                self.dirty.insert(change.port.clone());
            }
        }
    }

    /// What has changed since the last call. Most changes of endpoints are no news.
    pub fn updates(&mut self, routing: &Routing) -> Vec<RelayUpdate> {
        if self.node_ips != routing.node_ips() {
            self.node_ips = routing.node_ips().to_vec();
            self.dirty.extend(self.published.keys().cloned());
        }
        let mut updates = Vec::new();
        for port in std::mem::take(&mut self.dirty) {
            let relay = routing.relay(&port);
            let before = self.published.remove(&port).flatten();
            if routing.is_on_localhost(&port) {
                self.published.insert(port.clone(), relay.clone());
            }
            if relay != before {
                updates.push(RelayUpdate { port, relay });
            }
        }
        updates
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::routing::fixtures::{Dice, ip, settings};
    use crate::routing::{NodePortAddresses, Settings, Update};

    #[test]
    fn the_updates_of_any_history_add_up_to_the_routing() {
        let mut relayed = 0;
        for seed in 0..100 {
            let mut routing = Routing::new(Settings {
                node_port_addresses: NodePortAddresses {
                    primary: true,
                    cidrs: NodePortAddresses::LOCALHOST.into(),
                },
                ..settings()
            });
            let mut dice = Dice(Rng::with_seed(seed));
            let mut relays = Relays::default();
            let mut told = HashMap::new();
            for _ in 0..100 {
                let mut update = dice.update();
                if let Update::Addresses(interfaces) = &mut update {
                    interfaces.push(ip("127.0.0.1"));
                }
                relays.note(&routing.apply(update));
                for RelayUpdate { port, relay } in relays.updates(&routing) {
                    let before = match relay.clone() {
                        Some(relay) => told.insert(port, relay),
                        None => told.remove(&port),
                    };
                    assert_ne!(before, relay, "seed {seed}");
                }
                let ports = routing.snapshots().map(|snapshot| snapshot.port);
                let wanted = ports.filter_map(|port| Some((port.clone(), routing.relay(&port)?)));
                assert_eq!(told, wanted.collect(), "seed {seed}");
                relayed += told.len();
            }
        }
        assert!(relayed > 100, "{relayed}");
    }
}
