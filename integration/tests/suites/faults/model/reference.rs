//! What a node's tables should hold, worked out in the plainest way and from scratch each time.
//!
//! It follows Kubernetes' rules and the table's documented layout, and uses none of the agent's code.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use sluice_integration::{Family, Host, Ips, plan};

use crate::faults::listing::Listing;

pub const PROTOCOLS: [&str; 3] = ["tcp", "udp", "sctp"];

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub services: BTreeMap<String, Service>,
    pub slices: BTreeMap<String, Slice>,
}

/// Has one port number in each of [`PROTOCOLS`].
#[derive(Clone, Debug)]
pub struct Service {
    pub cluster_ips: Ips,
    pub port: u16,
    pub internal_local: bool,
    pub affinity_seconds: Option<u32>,
    pub exposure: Option<Exposure>,
    /// The annotation's value.
    pub failover: &'static str,
}

#[derive(Clone, Debug)]
pub struct Exposure {
    pub node_port: u16,
    pub external_ips: Ips,
    pub balancer_ips: Ips,
    pub local: bool,
    /// The one client that may use the load balancer.
    pub only_from: Option<Ips>,
}

#[derive(Clone, Debug)]
pub struct Slice {
    pub service: String,
    pub port: u16,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub ips: Ips,
    pub node: String,
    pub state: State,
}

/// Of an endpoint that is listed twice, the earlier state counts: ready, then not terminating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Ready,
    Unready,
    Draining,
}

/// Endpoints, as `nft` writes them.
type Pool = BTreeSet<String>;

struct Table<'a> {
    family: Family,
    node: &'a Host,
    listing: &'a mut Listing,
}

impl Cluster {
    /// `fixed` has the chains and sets that no Service changes.
    ///
    /// Of the objects of affinity, only the names are given, and the timeout of their pins.
    pub fn tables(&self, node: &Host, fixed: &Listing) -> Listing {
        let mut listing = Listing {
            elements: BTreeMap::new(),
            definitions: fixed.definitions.clone(),
        };
        for family in Family::BOTH {
            let mut table = Table {
                family,
                node,
                listing: &mut listing,
            };
            for byte in 0..=u8::MAX {
                table.add("equal-bytes", format!("{byte:#x} . {byte:#x}"));
            }
            if family == Family::V4 {
                let api_server = plan::SERVICES.nth(1).v4;
                table.add("cluster-ips", api_server.to_string());
                table.add("frontends", format!("{api_server} . tcp . 443"));
            }
            for (name, service) in &self.services {
                let slices = self.slices.values().filter(|slice| slice.service == *name);
                table.add_service(name, service, &Vec::from_iter(slices));
            }
        }
        listing
    }
}

/// Cuts the objects of affinity in a real listing down to what [`Cluster::tables`] gives.
pub fn outline(mut listing: Listing) -> Listing {
    for (name, lines) in &mut listing.definitions {
        if name.contains('/') {
            let text = lines.concat();
            let timeouts = text
                .split(" timeout ")
                .skip(1)
                .filter_map(|rest| rest.split(' ').next());
            let timeouts: BTreeSet<_> = timeouts.map(str::to_owned).collect();
            *lines = Vec::from_iter(timeouts);
        }
    }
    listing
}

impl Table<'_> {
    fn add(&mut self, set: &str, element: String) {
        let set = format!("{} {set}", self.family.nft());
        self.listing
            .elements
            .entry(set)
            .or_default()
            .insert(element);
    }

    /// The ready endpoints, or else the draining ones.
    fn pool(&self, slices: &[&Slice], only_local: bool) -> Pool {
        let mut states = BTreeMap::new();
        for slice in slices {
            for endpoint in &slice.endpoints {
                if !only_local || endpoint.node == self.node.name {
                    let key = format!("{} . {}", endpoint.ips.get(self.family), slice.port);
                    let state = states.entry(key).or_insert(endpoint.state);
                    *state = endpoint.state.min(*state);
                }
            }
        }
        let any_ready = states.values().any(|&state| state == State::Ready);
        let wanted = if any_ready {
            State::Ready
        } else {
            State::Draining
        };
        states.retain(|_, state| *state == wanted);
        states.into_keys().collect()
    }

    fn add_service(&mut self, name: &str, service: &Service, slices: &[&Slice]) {
        let (family, cluster_ip) = (self.family, service.cluster_ips.get(self.family));
        self.add("cluster-ips", cluster_ip.to_string());
        for protocol in PROTOCOLS {
            let frontend = |ip: IpAddr, port| format!("{ip} . {protocol} . {port}");
            // A frontend, the prefix of its lane, and whether it draws from local endpoints alone.
            let mut draws = vec![(
                frontend(cluster_ip, service.port),
                "",
                service.internal_local,
            )];
            if let Some(exposure) = &service.exposure {
                let balancer = exposure.balancer_ips.get(family);
                for external in [
                    frontend(self.node.ips.get(family), exposure.node_port),
                    frontend(exposure.external_ips.get(family), service.port),
                    frontend(balancer, service.port),
                ] {
                    self.add("external", external.clone());
                    if exposure.local {
                        self.add("local-only", external.clone());
                        draws.push((external.clone(), "local-", true));
                    }
                    draws.push((external, "", false));
                }
                if let Some(client) = exposure.only_from {
                    self.add("guarded", frontend(balancer, service.port));
                    let allowed = format!("{balancer} . {} . {}", service.port, client.get(family));
                    self.add(&format!("allowed-{protocol}"), allowed);
                }
            }
            for (frontend, lane, only_local) in draws {
                let pool = self.pool(slices, only_local);
                self.add("frontends", frontend.clone());
                if protocol != "sctp" && service.failover != "disabled" {
                    self.add("watched", frontend.clone());
                }
                if protocol != "sctp" && service.failover == "enabled" {
                    self.add("failover", frontend.clone());
                }
                for endpoint in &pool {
                    self.add(&format!("{lane}slots"), format!("{frontend} : {endpoint}"));
                }
                if !pool.is_empty() {
                    let class = pool.len().next_power_of_two();
                    self.add(&format!("{lane}upto-{class}"), frontend.clone());
                } else if !self.pool(slices, false).is_empty() {
                    self.add("elsewhere", frontend.clone());
                }
                if let Some(seconds) = service.affinity_seconds {
                    let prefix = if only_local { "local-" } else { "" };
                    let object =
                        |stem: &str| format!("{prefix}{stem}/default/{name}/{protocol}/{protocol}");
                    for stem in ["pinned", "pinning"] {
                        self.add(
                            &format!("{lane}{stem}"),
                            format!("{frontend} : jump {}", object(stem)),
                        );
                    }
                    self.add_affinity(&object, pool, seconds);
                }
            }
        }
    }

    fn add_affinity(&mut self, object: &dyn Fn(&str) -> String, pool: Pool, seconds: u32) {
        assert!(seconds < 60, "nft would write minutes");
        let mut objects = vec![
            ("map", "pins", vec![]),
            ("chain", "pinned", vec![]),
            ("chain", "pinning", vec![format!("{seconds}s")]),
        ];
        if self.family == Family::V6 {
            objects.push(("map", "pin-ports", vec![]));
        }
        for (kind, stem, lines) in objects {
            let name = format!("{} {kind} {}", self.family.nft(), object(stem));
            self.listing.definitions.insert(name, lines);
        }
        for endpoint in pool {
            self.add(&object("members"), endpoint);
        }
    }
}
