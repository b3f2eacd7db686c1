//! Which conntrack entries a change has made stale.
//!
//! A nat chain sees only a flow's first packet. So a UDP flow keeps going to a
//! dead endpoint, and an unanswered flow of any protocol escapes later rules,
//! until its entry is deleted.

use std::collections::{BTreeMap, HashMap, HashSet};

use ipnet::IpNet;
use sluice_proto::conntrack::{Filter, Flow};
use sluice_proto::netlink::Protocol;

use super::{Frontend, PortChange, PortId, Target};

/// The serving endpoints of each UDP port.
#[derive(Debug, Default)]
pub struct Serving(HashMap<PortId, HashSet<Target>>);

impl Serving {
    pub fn is_concerned(change: &PortChange) -> bool {
        change.port.name.protocol == Protocol::Udp
    }

    pub fn learn(&mut self, change: PortChange) {
        if change.route.is_none() {
            self.0.remove(&change.port);
            return;
        }
        let serving = self.0.entry(change.port).or_default();
        for (target, standing) in change.endpoints {
            match standing.serving {
                true => serving.insert(target),
                false => serving.remove(&target),
            };
        }
    }

    fn has(&self, port: &PortId, target: Target) -> bool {
        self.0.get(port).is_some_and(|all| all.contains(&target))
    }
}

#[derive(Debug)]
struct Owner {
    port: PortId,
    /// Empty admits all.
    sources: Vec<IpNet>,
}

/// The frontends whose flows need a look, and their owners. One without an owner is gone.
#[derive(Debug, Default)]
pub struct Suspects(HashMap<Frontend, Option<Owner>>);

impl Suspects {
    pub fn note(&mut self, change: &PortChange) {
        let stopped = || {
            change
                .endpoints
                .iter()
                .any(|(_, standing)| !standing.serving)
        };
        let suspect = change.is_rerouted() || (Serving::is_concerned(change) && stopped());
        if !suspect {
            return;
        }
        for &(frontend, _) in change.previous.iter().flat_map(|route| &route.frontends) {
            // The frontend's heir may have been noted already.
            let noted = self.0.get(&frontend).and_then(Option::as_ref);
            if noted.is_none_or(|owner| owner.port == change.port) {
                self.note_gone(frontend);
            }
        }
        let Some(route) = &change.route else { return };
        for &(frontend, exposure) in &route.frontends {
            let owner = Owner {
                port: change.port.clone(),
                sources: route.guard(exposure).unwrap_or_default().to_vec(),
            };
            self.0.insert(frontend, Some(owner));
        }
    }

    /// Established TCP and SCTP connections outlive their frontend.
    pub fn note_gone(&mut self, frontend: Frontend) {
        match frontend.protocol {
            Protocol::Udp => self.0.insert(frontend, None),
            Protocol::Tcp | Protocol::Sctp => self.0.remove(&frontend),
        };
    }

    pub fn merge(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_udp(&self) -> bool {
        self.0
            .keys()
            .any(|frontend| frontend.protocol == Protocol::Udp)
    }

    /// The dumps that cover every suspect: one for each family and protocol.
    pub fn filters(&self) -> impl Iterator<Item = Filter> + use<> {
        let mut ports = BTreeMap::new();
        for frontend in self.0.keys() {
            let (kind, port) = ((frontend.family(), frontend.protocol), Some(frontend.port));
            let shared = ports.entry(kind).or_insert(port);
            *shared = shared.filter(|_| *shared == port);
        }
        ports.into_iter().map(|((family, protocol), port)| Filter {
            family,
            protocol,
            port,
            unreplied_only: protocol != Protocol::Udp,
        })
    }

    pub fn is_stale(&self, flow: &Flow<'_>, serving: &Serving) -> bool {
        let frontend = Frontend {
            ip: flow.destination.ip(),
            protocol: flow.protocol,
            port: flow.destination.port(),
        };
        let translated = flow.reply_source != flow.destination;
        let Owner { port, sources } = match self.0.get(&frontend) {
            None => return false,
            Some(None) => return translated,
            Some(Some(owner)) => owner,
        };
        let admitted = sources.is_empty() || sources.iter().any(|s| s.contains(&flow.source.ip()));
        let misdirected = match flow.protocol {
            Protocol::Udp => !serving.has(port, flow.reply_source.into()),
            Protocol::Tcp | Protocol::Sctp => !flow.replied && !translated,
        };
        misdirected || (!flow.replied && !admitted)
    }
}

#[cfg(test)]
mod tests {
    use sluice_proto::conntrack::Identity;

    use super::*;
    use crate::routing::fixtures::*;
    use crate::routing::{Change, Service, Update};

    fn dns() -> Service {
        let mut dns = service("10.96.0.1");
        dns.ports[0].name.protocol = Protocol::Udp;
        dns
    }

    fn dns_slice(endpoints: &str) -> Update {
        let mut slice = slice("web", endpoints);
        slice.ports[0].0.protocol = Protocol::Udp;
        put_slice("s", slice)
    }

    /// Whether the last of the updates makes a flow stale: source, destination, reply source.
    fn is_stale(updates: &[Update], protocol: Protocol, flow: [&str; 3], replied: bool) -> bool {
        let (mut routing, mut serving) = (routing(), Serving::default());
        let mut suspects = Suspects::default();
        for update in updates {
            suspects = Suspects::default();
            for change in routing.apply(update.clone()) {
                suspects.note(&change);
                serving.learn(change);
            }
        }
        let [source, destination, reply_source] = flow.map(|address| address.parse().unwrap());
        let identity = Identity::default();
        let flow = Flow {
            protocol,
            source,
            destination,
            reply_source,
            replied,
            closed: false,
            identity,
        };
        suspects.is_stale(&flow, &serving)
    }

    #[test]
    fn a_udp_flow_lives_as_long_as_its_endpoint_serves() {
        let flow = ["10.9.0.1:999", "10.96.0.1:80", "10.1.0.1:8080"];
        for (last, stale) in [
            (dns_slice("1"), false),
            (dns_slice("1 draining, 3"), false),
            (dns_slice("1 serving, 2"), false),
            (dns_slice("1 unready, 2"), true),
            (dns_slice("2"), true),
            (dns_slice(""), true),
            (Update::Services(Change::Remove(name("web"))), true),
            (put_service("a-rival", dns()), true),
            (put_service("z-rival", dns()), false),
        ] {
            let updates = [put_service("web", dns()), dns_slice("1, 2"), last];
            assert_eq!(
                is_stale(&updates, Protocol::Udp, flow, true),
                stale,
                "{:?}",
                updates[2]
            );
        }
    }

    #[test]
    fn a_tcp_connection_goes_only_if_it_is_unanswered_and_escaped_the_rules() {
        let guarded = Service {
            load_balancer_ips: vec![ip("203.0.113.1")],
            source_ranges: vec!["10.9.0.0/16".parse().unwrap()],
            ..service("10.96.0.1")
        };
        let updates = [put_service("web", guarded)];
        for (flow, replied, stale) in [
            (
                ["10.9.0.1:999", "10.96.0.1:80", "10.96.0.1:80"],
                false,
                true,
            ),
            (
                ["10.9.0.1:999", "10.96.0.1:80", "10.96.0.1:80"],
                true,
                false,
            ),
            (
                ["10.9.0.1:999", "10.96.0.1:80", "10.1.0.1:8080"],
                false,
                false,
            ),
            (
                ["10.9.0.1:999", "10.96.0.1:81", "10.96.0.1:81"],
                false,
                false,
            ),
            (
                ["10.9.0.1:999", "203.0.113.1:80", "10.1.0.1:8080"],
                false,
                false,
            ),
            (
                ["10.8.0.1:999", "203.0.113.1:80", "10.1.0.1:8080"],
                false,
                true,
            ),
            (
                ["10.8.0.1:999", "203.0.113.1:80", "10.1.0.1:8080"],
                true,
                false,
            ),
        ] {
            assert_eq!(
                is_stale(&updates, Protocol::Tcp, flow, replied),
                stale,
                "{flow:?}"
            );
        }
    }
}
