//! Random changes, each made to the API server and to the reference alike.

use fastrand::Rng;
use sluice_integration::api::Api;
use sluice_integration::{self as bed, Pod, Resource, plan};

use super::reference::{Cluster, Endpoint, Exposure, Service, Slice, State};

/// Few, so that changes meet: Services share endpoints, and slices overlap.
const SERVICES: u16 = 4;
const SLICES: u8 = 2;
const ADDRESSES: u32 = 12;

/// The Service that gets the traffic. It always has an endpoint that answers.
pub const ANCHOR: &str = "anchor";

/// The Service whose endpoints die and return, and stay ready in its slice.
pub const MORTAL: &str = "mortal";

pub struct Events<'a> {
    api: &'a Api,
    backends: &'a [(Pod, String)],
    pub cluster: Cluster,
}

impl<'a> Events<'a> {
    /// `backends` come with the names of their nodes.
    pub fn start(api: &'a Api, backends: &'a [(Pod, String)], rng: &mut Rng) -> Self {
        let mut events = Self {
            api,
            backends,
            cluster: Cluster::default(),
        };
        events.change_anchor(rng);
        let anchor = Service {
            cluster_ips: plan::SERVICES.nth(10),
            port: plan::SERVICE_PORT,
            internal_local: false,
            affinity_seconds: None,
            exposure: None,
            failover: "enabled",
        };
        events.put_service(ANCHOR, anchor);
        events
    }

    pub fn add_mortal(&mut self, pods: &[(Pod, String)]) {
        let service = Service {
            cluster_ips: plan::SERVICES.nth(11),
            ..self.cluster.services[ANCHOR].clone()
        };
        self.put_service(MORTAL, service);
        let endpoints = pods.iter().map(|(pod, node)| Endpoint {
            ips: pod.ips,
            node: node.clone(),
            state: State::Ready,
        });
        let slice = Slice {
            service: MORTAL.to_owned(),
            port: plan::TARGET_PORT,
            endpoints: endpoints.collect(),
        };
        self.put_slice(MORTAL, slice);
    }

    /// Makes one change, and says which.
    pub fn step(&mut self, rng: &mut Rng) -> String {
        let number = rng.u16(..SERVICES);
        let (service, slice) = (
            format!("s{number}"),
            format!("s{number}-{}", rng.u8(..SLICES)),
        );
        match rng.u8(..10) {
            0 if self.cluster.services.remove(&service).is_some() => {
                self.api.delete(&Resource::Services.named(&service));
                format!("delete the Service {service}")
            }
            1 if self.cluster.slices.remove(&slice).is_some() => {
                self.api.delete_slice(&bed::Slice::new(&slice, []));
                format!("delete the slice {slice}")
            }
            0..=3 => self.put_service(&service, random_service(number, rng)),
            4 => self.change_anchor(rng),
            // Now and then a slice changes hands.
            5 => self.put_slice(
                &slice,
                random_slice(format!("s{}", rng.u16(..SERVICES)), rng),
            ),
            _ => self.put_slice(&slice, random_slice(service, rng)),
        }
    }

    /// Its endpoints drain and never go, because that may rightly cut a UDP exchange short.
    fn change_anchor(&mut self, rng: &mut Rng) -> String {
        let endpoints = self.backends.iter().map(|(pod, node)| Endpoint {
            ips: pod.ips,
            node: node.clone(),
            state: if rng.bool() {
                State::Ready
            } else {
                State::Draining
            },
        });
        let slice = Slice {
            service: ANCHOR.to_owned(),
            port: plan::TARGET_PORT,
            endpoints: endpoints.collect(),
        };
        self.put_slice(ANCHOR, slice)
    }

    fn put_service(&mut self, name: &str, service: Service) -> String {
        let mut object = bed::Service::new(name)
            .cluster_ips(service.cluster_ips)
            .port(service.port)
            .failover(service.failover);
        if service.internal_local {
            object = object.internal_local();
        }
        if let Some(seconds) = service.affinity_seconds {
            object = object.affinity(seconds);
        }
        if let Some(exposure) = &service.exposure {
            object = object
                .node_port_at(exposure.node_port)
                .external_ips(exposure.external_ips)
                .load_balancer(exposure.balancer_ips);
            if exposure.local {
                object = object.external_local();
            }
            if let Some(client) = exposure.only_from {
                object = object.source_ranges(client.alone().cidrs());
            }
        }
        self.api.put_service(&object);
        let account = format!("put {name}: {service:?}");
        self.cluster.services.insert(name.to_owned(), service);
        account
    }

    fn put_slice(&mut self, name: &str, slice: Slice) -> String {
        let endpoints = slice.endpoints.iter().map(|endpoint| {
            let entry = bed::Endpoint::at(endpoint.ips)
                .port(slice.port)
                .node(&endpoint.node);
            match endpoint.state {
                State::Ready => entry,
                State::Draining => entry.draining(),
                State::Unready => entry.unready(),
            }
        });
        self.api
            .put_slice(&bed::Slice::new(&slice.service, endpoints).named(name));
        let states = slice.endpoints.iter().map(|e| (e.ips.v4, e.state));
        let account = format!(
            "put {name} of {}: {:?}",
            slice.service,
            Vec::from_iter(states)
        );
        self.cluster.slices.insert(name.to_owned(), slice);
        account
    }
}

fn random_service(number: u16, rng: &mut Rng) -> Service {
    // Below the ranges from which the API server draws addresses and ports by itself.
    let exposure = Exposure {
        node_port: 30_000 + 2 * number + rng.u16(..2),
        external_ips: plan::PUBLIC.nth(10 + u32::from(number)),
        balancer_ips: plan::PUBLIC.nth(20 + 2 * u32::from(number) + rng.u32(..2)),
        local: rng.bool(),
        only_from: rng.bool().then(|| plan::LAN.nth(rng.u32(100..103))),
    };
    Service {
        cluster_ips: plan::SERVICES.nth(20 + u32::from(number)),
        port: rng.u16(80..82),
        internal_local: rng.u8(..3) == 0,
        affinity_seconds: (rng.u8(..3) == 0).then(|| rng.u32(30..32)),
        exposure: rng.bool().then_some(exposure),
        failover: ["disabled", "observe", "enabled"][rng.usize(..3)],
    }
}

fn random_slice(service: String, rng: &mut Rng) -> Slice {
    let (density, health) = (rng.f32(), rng.f32());
    let mut endpoints = Vec::new();
    for n in 1..=ADDRESSES {
        if rng.f32() < density {
            endpoints.push(Endpoint {
                ips: plan::SPARE.nth(n),
                node: ["node-a", "node-b", "node-c"][n as usize % 3].to_owned(),
                state: match (rng.f32() < health, rng.bool()) {
                    (true, _) => State::Ready,
                    (false, true) => State::Draining,
                    (false, false) => State::Unready,
                },
            });
        }
    }
    rng.shuffle(&mut endpoints);
    Slice {
        service,
        port: plan::TARGET_PORT + rng.u16(..4) / 3,
        endpoints,
    }
}
