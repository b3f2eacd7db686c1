//! The objects of a small cluster, in which load balancer IPs keep colliding.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use fastrand::Rng;
use sluice_proto::netlink::{Family, Protocol};

use crate::routing::fixtures::{self, name, port_name};
use crate::routing::{
    DEFAULT_WEIGHT, Endpoint, Failover, Hash, Hint, Location, ObjectName, Policy, Service,
    ServicePort, Slice, State,
};
use crate::watch::fake::{Fault, Server, Streaming};

pub const SERVICES: u8 = 4;
pub const NODE_IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 168, 0, 1));

pub struct Cluster {
    pub families: Vec<Family>,
    pub services: Server<Service>,
    pub slices: Server<Slice>,
    /// Whether random Services have it.
    pub uses_failover: bool,
    /// The same for hashing, weights and slow start.
    pub uses_balancing: bool,
}

pub fn service_name(index: u8) -> ObjectName {
    name(&format!("s{index}"))
}

pub fn address(family: Family, subnet: u8, host: u8) -> IpAddr {
    match family {
        Family::Ip => [10, subnet, 0, host].into(),
        Family::Ip6 => [0xfd00, subnet.into(), 0, 0, 0, 0, 0, host.into()].into(),
    }
}

pub fn cluster_ip(family: Family, index: u8) -> IpAddr {
    address(family, 96, index)
}

impl Cluster {
    pub fn new(families: Vec<Family>) -> Self {
        Self {
            families,
            services: Server::new("Service"),
            slices: Server::new("EndpointSlice"),
            uses_failover: false,
            uses_balancing: false,
        }
    }

    /// It has the ports 80/TCP and 53/UDP.
    pub fn plain_service(&self, index: u8) -> Service {
        let port = |protocol, label, port| ServicePort {
            name: port_name(protocol, label),
            port,
            node_port: None,
        };
        let ips = self
            .families
            .iter()
            .map(|&family| cluster_ip(family, index));
        Service {
            created: index.into(),
            cluster_ips: ips.collect(),
            ports: vec![
                port(Protocol::Tcp, "web", 80),
                port(Protocol::Udp, "dns", 53),
            ],
            ..fixtures::service("10.96.0.1")
        }
    }

    pub fn make_local_load_balancer(&self, service: &mut Service, index: u8, host: u8) {
        let ips = self
            .families
            .iter()
            .map(|&family| address(family, 200, host));
        service.load_balancer_ips = ips.collect();
        service.external_policy = Policy::Local;
        service.health_check_port = Some(31_000 + u16::from(index));
        for port in &mut service.ports {
            port.node_port = Some(30_000 + u16::from(index));
        }
    }

    /// Each endpoint is the last byte of its address, its state and its place.
    pub fn put_slice(
        &mut self,
        index: u8,
        family: Family,
        part: u8,
        endpoints: &[(u8, State, Location)],
    ) {
        self.put_weighted_slice(index, family, part, DEFAULT_WEIGHT, endpoints);
    }

    pub fn put_weighted_slice(
        &mut self,
        index: u8,
        family: Family,
        part: u8,
        weight: u16,
        endpoints: &[(u8, State, Location)],
    ) {
        let endpoint = |&(host, state, location): &(u8, State, Location)| Endpoint {
            ip: address(family, 1 + index, host),
            state,
            weight,
            location,
            node_hint: Hint::Absent,
            zone_hints: None,
        };
        let ports = [
            (port_name(Protocol::Tcp, "web"), 8080),
            (port_name(Protocol::Udp, "dns"), 5353),
        ];
        let slice = Slice {
            service: service_name(index),
            family,
            ports: ports.into(),
            endpoints: endpoints.iter().map(endpoint).collect(),
        };
        self.slices.put(slice_name(index, family, part), slice);
    }

    pub fn change_service(&mut self, rng: &mut Rng) {
        let index = rng.u8(..SERVICES);
        if rng.u8(..6) == 0 {
            return self.services.delete(&service_name(index));
        }
        let mut service = self.plain_service(index);
        service.ports.truncate(rng.usize(1..=2));
        if rng.bool() {
            self.make_local_load_balancer(&mut service, index, rng.u8(..2));
        }
        if rng.u8(..4) == 0 {
            service.external_policy = Policy::Cluster;
            service.health_check_port = None;
        }
        if rng.u8(..5) == 0 {
            service.internal_policy = Policy::Local;
        }
        if rng.bool() {
            service.affinity = Some(Duration::from_secs(rng.u64(600..602)));
        }
        if self.uses_failover {
            use Failover::{Disabled, Enabled, Observe};
            service.failover = rng
                .choice([Enabled, Enabled, Enabled, Observe, Disabled])
                .unwrap();
        }
        if self.uses_balancing {
            // Seldom, because each frontend then has a thousand slots.
            service.balance.hash = Hash::ALL.get(rng.usize(..12)).copied();
            service.balance.slow_start = Duration::from_secs(rng.choice([0, 0, 1, 20]).unwrap());
        }
        self.services.put(service_name(index), service);
    }

    pub fn change_slice(&mut self, rng: &mut Rng) {
        use State::{Draining, Ready, Serving, Stopped, Unready};
        let index = rng.u8(..SERVICES);
        let family = *rng.choice(&self.families).unwrap();
        let part = rng.u8(..2);
        if rng.u8(..10) == 0 {
            return self.slices.delete(&slice_name(index, family, part));
        }
        let mut endpoints = Vec::new();
        for host in 3 * part..3 * (part + 1) {
            let state = rng.choice([Ready, Ready, Ready, Draining, Serving, Unready, Stopped]);
            let location = rng.choice([Location::Here, Location::Elsewhere]);
            if rng.u8(..4) > 0 {
                endpoints.push((host, state.unwrap(), location.unwrap()));
            }
        }
        let weight = match self.uses_balancing {
            true => rng.choice([100, 100, 0, 0, 50, 300]).unwrap(),
            false => DEFAULT_WEIGHT,
        };
        self.put_weighted_slice(index, family, part, weight, &endpoints);
    }

    pub fn inject(&mut self, rng: &mut Rng, now: Instant) {
        let fault = rng.choice(Fault::ALL).unwrap();
        // Another replica answers from now on, or a relay has changed.
        let streaming = rng.choice(Streaming::ALL).unwrap();
        self.services.streaming = streaming;
        self.slices.streaming = streaming;
        if rng.bool() {
            self.services.inject(fault, now);
        }
        self.slices.inject(fault, now);
    }
}

fn slice_name(index: u8, family: Family, part: u8) -> ObjectName {
    name(&format!("s{index}-{family}-{part}"))
}
