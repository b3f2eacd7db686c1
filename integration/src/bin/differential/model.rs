//! What a cluster consists of, and the objects that say so.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use serde_json::{Value, json};
use sluice_integration::{Endpoint, Family, Ips, Service, Slice, Subnet, plan};

use crate::setup::Setup;

/// The node under test, and the other one.
pub const NODES: [&str; 2] = ["node-a", "node-b"];
pub const SERVICE_PORTS: [u16; 2] = [80, 81];
pub const TARGET_PORTS: [u16; 2] = [9090, 9091];
pub const HOST_PORT: u16 = 8000;

/// Addresses of the node under test that its Node does not list.
pub const SECONDARY: Ips = plan::LAN.nth(21);
pub const IN_SERVICE_CIDR: Ips = plan::SERVICES.nth(201);

/// No Service has it.
pub const UNALLOCATED: Ips = plan::SERVICES.nth(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    RoutedClient,
    Routed,
    BridgedClient,
    Bridged,
    HostNetwork,
    Remote1,
    Remote2,
    RemoteHostNetwork,
    /// No endpoint, but a real host that has every Service's addresses. It gets what a proxy passes on.
    Gateway,
}

impl Backend {
    /// Those that can be endpoints.
    pub const ALL: [Self; 8] = [
        Self::RoutedClient,
        Self::Routed,
        Self::BridgedClient,
        Self::Bridged,
        Self::HostNetwork,
        Self::Remote1,
        Self::Remote2,
        Self::RemoteHostNetwork,
    ];

    pub fn node(self) -> &'static str {
        NODES[usize::from(self >= Self::Remote1)]
    }

    /// As a bed hands them out to pods that are made in this order.
    pub fn ips(self) -> Ips {
        let pod = |node, number| plan::PODS.part(node, 8).nth(number);
        match self {
            Self::RoutedClient => pod(1, 2),
            Self::Routed => pod(1, 3),
            Self::BridgedClient => pod(1, 128 + 4),
            Self::Bridged => pod(1, 128 + 5),
            Self::HostNetwork => plan::LAN.nth(11),
            Self::Remote1 => pod(2, 2),
            Self::Remote2 => pod(2, 3),
            Self::RemoteHostNetwork => plan::LAN.nth(12),
            Self::Gateway => plan::GATEWAY,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    RoutedPod,
    BridgedPod,
    Node,
    Outside,
}

impl Client {
    pub const ALL: [Self; 4] = [Self::RoutedPod, Self::BridgedPod, Self::Node, Self::Outside];

    pub fn ips(self) -> Ips {
        match self {
            Self::RoutedPod => Backend::RoutedClient.ips(),
            Self::BridgedPod => Backend::BridgedClient.ips(),
            Self::Node => Backend::HostNetwork.ips(),
            Self::Outside => plan::LAN.nth(100),
        }
    }

    /// Further addresses of the client. Under affinity, one address would see one backend only.
    pub fn crowd(self) -> Subnet {
        match self {
            Self::RoutedPod => plan::PODS.part(1, 14),
            Self::BridgedPod => plan::PODS.part(2, 14),
            Self::Node => plan::SPARE.part(1, 14),
            Self::Outside => plan::SPARE.part(2, 14),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub setup: Setup,
    /// A patch for the `KubeProxyConfiguration`.
    pub config: Value,
    pub services: Vec<Workload>,
}

impl Cluster {
    /// In iptables mode. The one setting that narrows them leaves the routed pods' gateway.
    pub fn has_node_ports_at(&self, ip: IpAddr) -> bool {
        let gateway = plan::PODS.part(1, 8).nth(1);
        self.config["nodePortAddresses"] != json!(plan::PODS.cidrs())
            || gateway.both().contains(&ip)
    }

    /// One Service with one ready endpoint.
    pub fn plain() -> Self {
        let mut service = Workload::empty(0);
        service.spec = Some(Spec::default());
        service.slices[0] = Some(Listing {
            port: TARGET_PORTS[0],
            backends: [Backend::Remote1].into(),
        });
        Self {
            setup: Setup::Nftables,
            config: json!({}),
            services: vec![service],
        }
    }
}

/// A Service and its slices. Either may exist without the other.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    /// Decides its name and its addresses.
    pub index: u8,
    pub spec: Option<Spec>,
    pub slices: [Option<Listing>; 3],
    /// What every slice that lists a backend says of it, in the order of [`Backend::ALL`].
    pub entries: [Entry; 8],
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub only_family: Option<Family>,
    pub second_port: bool,
    pub kind: Kind,
    pub external_ips: bool,
    pub internal_local: bool,
    pub external_local: bool,
    pub affinity: bool,
    pub other_proxy: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    ClusterIp,
    NodePort,
    LoadBalancer {
        ip_mode: Option<&'static str>,
        source_ranges: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub port: u16,
    pub backends: BTreeSet<Backend>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Entry {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
    pub lacks_node_name: bool,
    pub for_zone: Option<&'static str>,
    pub for_node: Option<&'static str>,
}

impl Workload {
    pub fn empty(index: u8) -> Self {
        Self {
            index,
            spec: None,
            slices: Default::default(),
            entries: Default::default(),
        }
    }

    pub fn name(&self) -> String {
        format!("service-{}", self.index)
    }

    /// The API server keeps the lowest addresses and NodePorts for those who ask for them.
    pub fn cluster_ips(&self) -> Ips {
        plan::SERVICES.nth(10 + u32::from(self.index))
    }

    pub fn node_port(&self) -> u16 {
        30_000 + u16::from(self.index)
    }

    pub fn health_check_port(&self) -> u16 {
        30_020 + u16::from(self.index)
    }

    pub fn external_ips(&self) -> Ips {
        plan::PUBLIC.nth(10 + u32::from(self.index))
    }

    pub fn balancer_ips(&self) -> Ips {
        plan::PUBLIC.nth(110 + u32::from(self.index))
    }

    pub fn has_affinity(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.affinity)
    }

    pub fn has_source_ranges(&self) -> bool {
        let kind = self.spec.as_ref().map(|spec| &spec.kind);
        matches!(kind, Some(Kind::LoadBalancer { source_ranges, .. }) if !source_ranges.is_empty())
    }

    pub fn port(&self) -> u16 {
        SERVICE_PORTS[usize::from(self.spec.as_ref().is_some_and(|spec| spec.second_port))]
    }

    pub fn service(&self) -> Option<Service> {
        let spec = self.spec.as_ref()?;
        let service = Service::new(&self.name()).port(self.port());
        let mut service = match spec.only_family {
            None => service.cluster_ips(self.cluster_ips()),
            Some(family) => service
                .single_stack(family)
                .spec(json!({"clusterIP": self.cluster_ips().get(family)})),
        };
        if spec.kind != Kind::ClusterIp {
            service = service.node_port_at(self.node_port());
        }
        if let Kind::LoadBalancer {
            ip_mode,
            source_ranges,
        } = &spec.kind
        {
            let ips = self.balancer_ips().both();
            let ingress = json!(ips.map(|ip| json!({"ip": ip, "ipMode": ip_mode})));
            service = service
                .ingress(ingress)
                .source_ranges(source_ranges.clone());
            if spec.external_local {
                service = service.spec(json!({"healthCheckNodePort": self.health_check_port()}));
            }
        }
        if spec.external_ips {
            service = service.external_ips(self.external_ips());
        }
        if spec.internal_local {
            service = service.internal_local();
        }
        // The API server rejects the policy where there is nothing external.
        if spec.external_local && (spec.external_ips || spec.kind != Kind::ClusterIp) {
            service = service.external_local();
        }
        if spec.affinity {
            service = service.affinity(10_800);
        }
        if spec.other_proxy {
            let labels = json!({"service.kubernetes.io/service-proxy-name": "other"});
            service = service.with(json!({"metadata": {"labels": labels}}));
        }
        Some(service)
    }

    pub fn slice(&self, number: usize) -> Option<Slice> {
        let Listing { port, backends } = self.slices[number].as_ref()?;
        let endpoint = |&backend| self.entries[backend as usize].endpoint(backend).port(*port);
        let slice = Slice::new(&self.name(), backends.iter().map(endpoint));
        Some(slice.named(&format!("{}-{number}", self.name())))
    }
}

impl Entry {
    fn endpoint(self, backend: Backend) -> Endpoint {
        let mut endpoint = Endpoint::at(backend.ips()).with(json!({"conditions": {
            "ready": self.ready, "serving": self.serving, "terminating": self.terminating,
        }}));
        if !self.lacks_node_name {
            endpoint = endpoint.node(backend.node());
        }
        if let Some(zone) = self.for_zone {
            endpoint = endpoint.for_zone(zone);
        }
        if let Some(node) = self.for_node {
            endpoint = endpoint.for_node(node);
        }
        endpoint
    }
}

/// One object to a line. Each slice has an IPv6 twin, which is left out.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.service() {
            Some(service) => write!(f, "  {}", service.object())?,
            None => write!(f, "  no Service {}", self.name())?,
        }
        let mut slices = (0..self.slices.len()).filter_map(|number| self.slice(number));
        slices.try_for_each(|slice| write!(f, "\n  {}", slice.object(Family::V4)))
    }
}
