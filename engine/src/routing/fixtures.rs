//! Objects for tests: written in few words, or drawn at random.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use itertools::Itertools;
use sluice_proto::netlink::{Family, Protocol};

use super::*;

pub fn name(name: &str) -> ObjectName {
    ObjectName::new("default", name)
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn frontend(address: &str, port: u16) -> Frontend {
    Frontend {
        ip: ip(address),
        protocol: Protocol::Tcp,
        port,
    }
}

pub fn port_name(protocol: Protocol, name: &str) -> PortName {
    PortName {
        protocol,
        name: name.into(),
    }
}

pub fn settings() -> Settings {
    Settings {
        families: Family::ALL.into(),
        mode: super::Mode::Nftables,
        bind_address: None,
        detect_local: DetectLocal::NodeCidr,
        node_port_addresses: NodePortAddresses::PRIMARY,
        localhost_node_ports: true,
        masquerade_all: false,
        masquerade_priority: 99,
        masquerade_mark: 1 << 14,
        listeners: vec!["0.0.0.0:10256".parse().unwrap()],
    }
}

/// The node 192.168.0.1, in the zone `east`.
pub fn routing() -> Routing {
    let mut routing = Routing::new(settings());
    let node = Node {
        ips: vec![ip("192.168.0.1")],
        zone: Some("east".to_owned()),
        ..Node::default()
    };
    routing.apply(Update::Node(Change::Put(name("node"), node)));
    routing.apply(Update::Addresses(vec![
        ip("192.168.0.1"),
        ip("192.168.9.1"),
    ]));
    routing
}

/// A Service with the one port 80/TCP.
pub fn service(cluster_ip: &str) -> Service {
    Service {
        created: 0,
        cluster_ips: vec![ip(cluster_ip)],
        external_ips: Vec::new(),
        load_balancer_ips: Vec::new(),
        source_ranges: None,
        ports: vec![ServicePort {
            name: port_name(Protocol::Tcp, ""),
            port: 80,
            node_port: None,
        }],
        internal_policy: Policy::Cluster,
        external_policy: Policy::Cluster,
        affinity: None,
        health_check_port: None,
        failover: Failover::Disabled,
        balance: Balance::default(),
    }
}

pub fn hashing(cluster_ip: &str, hash: Hash) -> Service {
    let mut service = service(cluster_ip);
    service.balance.hash = Some(hash);
    service
}

/// A slice with the one port 8080/TCP. `"1, 2 draining here"` is two endpoints:
/// 10.1.0.1, which is ready and on another node, and 10.1.0.2.
pub fn slice(service: &str, endpoints: &str) -> Slice {
    let endpoints = endpoints.split(", ").filter(|words| !words.is_empty());
    Slice {
        service: name(service),
        family: Family::Ip,
        ports: [(port_name(Protocol::Tcp, ""), 8080)].into(),
        endpoints: endpoints.map(endpoint).sorted().collect(),
    }
}

fn endpoint(words: &str) -> Endpoint {
    let mut words = words.split(' ');
    let [high, low] = words.next().unwrap().parse::<u16>().unwrap().to_be_bytes();
    let mut endpoint = Endpoint {
        ip: [10, 1, high, low].into(),
        state: State::Ready,
        weight: DEFAULT_WEIGHT,
        location: Location::Elsewhere,
        node_hint: Hint::Absent,
        zone_hints: None,
    };
    for word in words {
        match word {
            "serving" => endpoint.state = State::Serving,
            "unready" => endpoint.state = State::Unready,
            "draining" => endpoint.state = State::Draining,
            "stopped" => endpoint.state = State::Stopped,
            "here" => endpoint.location = Location::Here,
            "nowhere" => endpoint.location = Location::Unknown,
            "for-us" => endpoint.node_hint = Hint::Us,
            "for-others" => endpoint.node_hint = Hint::Others,
            "east" | "west" => endpoint.zone_hints = Some(Arc::new(vec![word.to_owned()])),
            _ if let Some(weight) = word.strip_prefix("weight=") => {
                endpoint.weight = weight.parse().unwrap();
            }
            _ => panic!("unknown word {word}"),
        }
    }
    endpoint
}

pub fn put_service(named: &str, service: Service) -> Update {
    Update::Services(Change::Put(name(named), service))
}

pub fn put_slice(named: &str, slice: Slice) -> Update {
    Update::Slices(Change::Put(name(named), slice))
}

/// Updates within a world so small that addresses, names and ports keep colliding.
pub struct Dice(pub Rng);

impl Dice {
    pub fn update(&mut self) -> Update {
        match self.0.u8(..21) {
            0..5 => Update::Services(self.change(&["a", "b", "c"], Self::service)),
            5..17 => Update::Slices(self.change(&["s", "t", "u", "v", "w", "x"], Self::slice)),
            17 => Update::Node(Change::Put(name("node"), self.node())),
            18 => Update::Addresses(self.ips(2)),
            19 => Update::ApiServer(self.ips(2).into_iter().map(|ip| (ip, 80).into()).collect()),
            _ => Update::ServiceCidrs(self.change(&["cidr"], |dice| ServiceCidr {
                cidrs: dice.ips(2).into_iter().map(Into::into).collect(),
            })),
        }
    }

    fn change<T>(&mut self, names: &[&str], object: fn(&mut Self) -> T) -> Change<T> {
        let one = name(self.pick(names));
        match self.0.u8(..12) {
            0 => Change::Remove(one),
            1 => {
                let listed = self.some(names).into_iter();
                let listed = listed.map(|n| (name(n), (self.0.u8(..4) > 0).then(|| object(self))));
                Change::Replace(listed.collect())
            }
            _ => Change::Put(one, object(self)),
        }
    }

    fn service(&mut self) -> Service {
        let ports = self.port_names().into_iter().map(|name| ServicePort {
            name,
            port: self.pick(&[80, 80, 81, 81, 8080, 10_256, 31_000]),
            node_port: self.pick(&[None, Some(80), Some(30_000)]),
        });
        let ports = ports.collect();
        // That of the cluster IPs, or that of the endpoints.
        let subnet = self.pick(&[0, 0, 1]);
        let ranges = [
            "0.0.0.0/0",
            "10.2.0.0/16",
            "10.2.0.0/24",
            "10.9.0.0/24",
            "fd00::/16",
        ];
        let ranges = self.some(&ranges).into_iter().map(|r| r.parse().unwrap());
        Service {
            ports,
            created: self.0.i64(0..2),
            cluster_ips: self
                .ips(0)
                .into_iter()
                .unique_by(|ip| Family::of(*ip))
                .collect(),
            external_ips: self.ips(2),
            load_balancer_ips: self.ips(subnet),
            source_ranges: self.0.bool().then(|| ranges.collect()),
            internal_policy: self.pick(&Policy::ALL),
            external_policy: self.pick(&Policy::ALL),
            affinity: self
                .pick(&[None, None, Some(1), Some(2)])
                .map(Duration::from_secs),
            health_check_port: self.pick(&[None, Some(31_000)]),
            failover: self.pick(&Failover::ALL),
            balance: Balance {
                // Seldom, because each frontend then has a thousand slots.
                hash: (self.0.u8(..30) == 0).then(|| self.pick(&Hash::ALL)),
                ..Balance::default()
            },
        }
    }

    fn slice(&mut self) -> Slice {
        use State::*;
        let (family, hinted) = (self.pick(&Family::ALL), self.0.bool());
        let hints: &[_] = if hinted {
            &[Hint::Us, Hint::Others]
        } else {
            &[Hint::Absent]
        };
        let zones = if self.0.bool() {
            [Some("east"), Some("west")]
        } else {
            [None; 2]
        };
        let weight = self.pick(&[100, 100, 100, 100, 0, 50, 300]);
        let endpoints = (0..self.0.u8(..8)).map(|_| Endpoint {
            weight,
            ip: address(family, 1, self.0.u8(..9)),
            state: self.pick(&[Ready, Ready, Serving, Unready, Draining, Draining, Stopped]),
            location: self.pick(&[Location::Here, Location::Unknown, Location::Elsewhere]),
            node_hint: self.pick(hints),
            zone_hints: self
                .pick(&zones)
                .map(|zone| Arc::new(vec![zone.to_owned()])),
        });
        let endpoints = endpoints.sorted().collect();
        let ports = self
            .port_names()
            .into_iter()
            .map(|name| (name, self.0.u16(8080..8082)));
        Slice {
            ports: ports.sorted().collect(),
            service: name(self.pick(&["a", "a", "b", "b", "c", "c", "kubernetes"])),
            family,
            endpoints,
        }
    }

    fn node(&mut self) -> Node {
        Node {
            ips: self.ips(2),
            pod_cidrs: self.ips(1).into_iter().map(Into::into).collect(),
            zone: self
                .pick(&[None, Some("east"), Some("west")])
                .map(str::to_owned),
            leaving: false,
        }
    }

    fn port_names(&mut self) -> Vec<PortName> {
        let others = self.some(&[(Protocol::Tcp, "b"), (Protocol::Udp, "")]);
        let names = [(Protocol::Tcp, "")].into_iter().chain(others);
        names
            .map(|(protocol, name)| port_name(protocol, name))
            .collect()
    }

    fn ips(&mut self, subnet: u8) -> Vec<IpAddr> {
        let all = Family::ALL.map(|family| [1, 2, 3].map(|host| address(family, subnet, host)));
        self.some(all.as_flattened())
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *self.0.choice(choices).unwrap()
    }

    fn some<T: Copy>(&mut self, choices: &[T]) -> Vec<T> {
        choices
            .iter()
            .copied()
            .filter(|_| self.0.u8(..5) < 2)
            .collect()
    }
}

fn address(family: Family, subnet: u8, host: u8) -> IpAddr {
    match family {
        Family::Ip => [10, subnet, 0, host].into(),
        Family::Ip6 => [0xfd00, subnet.into(), 0, 0, 0, 0, 0, host.into()].into(),
    }
}
