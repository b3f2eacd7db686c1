//! What matters of a Service, and how to find its pods and slices.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use sluice_proto::admin;

use super::pod::Pod;
use super::slice::{Endpoint, SERVICE_LABEL, Slice};
use super::{Cluster, Selection};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    /// Empty if its slices are written by other means.
    pub selector: BTreeMap<String, String>,
    pub cluster_ips: Vec<IpAddr>,
    /// Those that a node translates.
    pub load_balancer_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub ports: Vec<Port>,
    pub publishes_unready: bool,
    /// Its `internalTrafficPolicy` is Local.
    pub is_internally_local: bool,
    /// Why no agent serves it, if none does.
    pub unserved: Option<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Port {
    pub name: String,
    pub protocol: String,
    pub number: u16,
    pub node_port: Option<u16>,
    /// The container port's name, if the target is given that way.
    pub target_name: Option<String>,
}

pub type Listings<'a> = BTreeMap<(&'a admin::Port, SocketAddr), &'a Endpoint>;

/// As slices and the admin API spell it.
pub fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "IPv4" } else { "IPv6" }
}

impl Port {
    pub fn id(&self, cluster_ip: IpAddr) -> admin::Port {
        admin::Port {
            port_name: self.name.clone(),
            protocol: self.protocol.clone(),
            family: family(cluster_ip).to_owned(),
        }
    }
}

impl Service {
    /// `namespace/name`, as the admin API has it.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Each port in each family, as slices and the admin API name them.
    pub fn port_ids(&self) -> Vec<admin::Port> {
        let all = self.ports.iter().cartesian_product(&self.cluster_ips);
        all.map(|(port, &ip)| port.id(ip)).collect()
    }

    /// The endpoints that a proxy takes from these slices. Of two listings the healthier counts.
    pub fn listings<'a>(&self, slices: &'a [Slice]) -> Listings<'a> {
        let own = slices.iter().filter(|slice| slice.service == self.name);
        let ports = self.port_ids();
        let targets = own.flat_map(Slice::targets);
        let targets = targets.filter(|(port, ..)| ports.contains(port));
        let healthiest_last = targets.sorted_by_key(|(.., e)| Reverse(e.conditions.state()));
        let mut listings = Listings::new();
        listings.extend(healthiest_last.map(|(port, address, e)| ((port, address), e)));
        listings
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        let mut wanted = self.selector.iter();
        !self.selector.is_empty() && wanted.all(|(key, value)| pod.labels.get(key) == Some(value))
    }

    pub fn selector_text(&self) -> String {
        let pairs = self.selector.iter();
        pairs.map(|(key, value)| format!("{key}={value}")).join(",")
    }

    pub fn pods(&self) -> Option<Selection> {
        (!self.selector.is_empty()).then(|| self.here().labels(self.selector_text()))
    }

    pub fn slices(&self) -> Selection {
        self.here().labels(format!("{SERVICE_LABEL}={}", self.name))
    }

    pub fn here(&self) -> Selection {
        Selection::within(&self.namespace)
    }
}

impl From<core::Service> for Service {
    fn from(service: core::Service) -> Self {
        let (metadata, spec) = (service.metadata, service.spec.unwrap_or_default());
        let cluster_ips = spec.cluster_ips.iter().flatten().chain(&spec.cluster_ip);
        let cluster_ips = cluster_ips.filter_map(|ip| ip.parse().ok());
        let cluster_ips = cluster_ips.unique().collect_vec();
        let ingress = service
            .status
            .and_then(|status| status.load_balancer?.ingress);
        let ingress = ingress.into_iter().flatten();
        let ingress = ingress.filter(|i| i.ip_mode.as_deref().is_none_or(|mode| mode == "VIP"));
        let external_ips = spec.external_ips.iter().flatten();
        let labels = metadata.labels.unwrap_or_default();
        let unserved = if spec.type_.as_deref() == Some("ExternalName") {
            Some("it is only a name in DNS")
        } else if cluster_ips.is_empty() {
            Some("it is headless, so clients get the pods' addresses from DNS")
        } else if labels.contains_key("service.kubernetes.io/service-proxy-name") {
            Some("its label service.kubernetes.io/service-proxy-name gives it to another proxy")
        } else {
            None
        };
        Self {
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            selector: spec.selector.unwrap_or_default(),
            cluster_ips,
            load_balancer_ips: ingress.filter_map(|i| i.ip?.parse().ok()).collect(),
            external_ips: external_ips.filter_map(|ip| ip.parse().ok()).collect(),
            ports: spec.ports.into_iter().flatten().filter_map(port).collect(),
            publishes_unready: spec.publish_not_ready_addresses == Some(true),
            is_internally_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
            unserved,
        }
    }
}

fn port(port: core::ServicePort) -> Option<Port> {
    Some(Port {
        name: port.name.unwrap_or_default(),
        protocol: port.protocol.unwrap_or_else(|| "TCP".to_owned()),
        number: port.port.try_into().ok()?,
        node_port: port.node_port.and_then(|number| number.try_into().ok()),
        target_name: match port.target_port {
            Some(IntOrString::String(name)) => Some(name),
            _ => None,
        },
    })
}

impl Cluster {
    /// A Service that the agents serve.
    pub async fn service(&self, name: &str) -> Result<Service> {
        let service = Service::from(self.get::<core::Service>(name).await?);
        let refusal = |why| format!("Sluice does not route the Service {}: {why}", service.id());
        match service.unserved.map(refusal) {
            Some(refusal) => Err(Error::Unanswerable(refusal)),
            None => Ok(service),
        }
    }

    /// The pods that a Service selects.
    pub async fn pods_of(&self, service: &Service) -> Result<Vec<Pod>> {
        match service.pods() {
            Some(selection) => self.read::<core::Pod, _>(&selection).await,
            None => Ok(Vec::new()),
        }
    }

    pub async fn slices_of(&self, service: &Service) -> Result<Vec<Slice>> {
        self.read::<EndpointSlice, _>(&service.slices()).await
    }
}
