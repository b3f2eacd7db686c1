//! What matters of an EndpointSlice.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::discovery::v1 as discovery;
use serde::Serialize;
use sluice_proto::admin::{Port, Reason};
use sluice_proto::annotation;

use super::pod::Identity;

pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slice {
    pub namespace: String,
    pub name: String,
    pub version: String,
    pub service: String,
    /// Who writes it, if it says.
    pub manager: Option<String>,
    /// Each with the number that the endpoints listen on.
    pub ports: Vec<(Port, u16)>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub conditions: Conditions,
    pub pod: Option<PodRef>,
    pub node: Option<String>,
    pub has_zero_weight: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PodRef {
    pub name: String,
    pub uid: String,
}

/// With the API's defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Conditions {
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

/// Whether a proxy may use an endpoint. Of several listings, the least counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Ready,
    /// Only while no other is ready.
    Draining,
    Unusable,
}

impl Conditions {
    pub fn state(self) -> State {
        match (self.ready, self.serving && self.terminating) {
            (true, _) => State::Ready,
            (false, true) => State::Draining,
            (false, false) => State::Unusable,
        }
    }
}

impl State {
    /// `None` is an endpoint that is not listed.
    pub fn of(conditions: Option<Conditions>) -> Self {
        conditions.map_or(Self::Unusable, Conditions::state)
    }

    /// Whether an agent that has seen the same listing can give this reason.
    pub fn allows(self, reason: Reason) -> bool {
        match reason {
            Reason::Ready | Reason::OtherZone | Reason::OtherNode => self == Self::Ready,
            Reason::Fallback | Reason::Terminating => self == Self::Draining,
            Reason::NotLocal | Reason::Suspended | Reason::ZeroWeight => self != Self::Unusable,
            Reason::NotReady | Reason::Stopped | Reason::Removed => self == Self::Unusable,
            Reason::Unknown => false,
        }
    }
}

impl Endpoint {
    /// One that is no pod has its address for a name and a UID.
    pub fn identity(&self) -> Identity {
        let (name, uid) = match self.pod.clone() {
            Some(pod) => (pod.name, pod.uid),
            None => (self.ip.to_string(), self.ip.to_string()),
        };
        Identity {
            name,
            uid,
            node: self.node.clone(),
            addresses: vec![self.ip],
        }
    }

    pub fn is_pod(&self, uid: &str) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.uid == uid)
    }
}

impl Slice {
    /// Each endpoint on each port.
    pub fn targets(&self) -> impl Iterator<Item = (&Port, SocketAddr, &Endpoint)> {
        self.ports.iter().flat_map(|(port, number)| {
            let endpoints = self.endpoints.iter();
            endpoints.map(move |endpoint| (port, (endpoint.ip, *number).into(), endpoint))
        })
    }
}

impl From<discovery::EndpointSlice> for Slice {
    fn from(slice: discovery::EndpointSlice) -> Self {
        let mut labels = slice.metadata.labels.unwrap_or_default();
        let annotations = slice.metadata.annotations.unwrap_or_default();
        let weight = |key| annotations.get(key)?.trim().parse::<u16>().ok();
        let has_zero_weight = annotation::WEIGHTS.into_iter().find_map(weight) == Some(0);
        let port = |port: discovery::EndpointPort| {
            let id = Port {
                port_name: port.name?,
                protocol: port.protocol.unwrap_or_else(|| "TCP".to_owned()),
                family: slice.address_type.clone(),
            };
            Some((id, port.port?.try_into().ok()?))
        };
        Self {
            namespace: slice.metadata.namespace.unwrap_or_default(),
            name: slice.metadata.name.unwrap_or_default(),
            version: slice.metadata.resource_version.unwrap_or_default(),
            service: labels.remove(SERVICE_LABEL).unwrap_or_default(),
            manager: labels.remove("endpointslice.kubernetes.io/managed-by"),
            ports: slice.ports.into_iter().flatten().filter_map(port).collect(),
            endpoints: slice
                .endpoints
                .into_iter()
                .filter_map(|it| endpoint(it, has_zero_weight))
                .collect(),
        }
    }
}

fn pod_ref(target: ObjectReference) -> Option<PodRef> {
    let (name, uid) = target.name.zip(target.uid)?;
    (target.kind? == "Pod").then_some(PodRef { name, uid })
}

fn endpoint(endpoint: discovery::Endpoint, has_zero_weight: bool) -> Option<Endpoint> {
    let given = endpoint.conditions.unwrap_or_default();
    Some(Endpoint {
        ip: endpoint.addresses.first()?.parse().ok()?,
        conditions: Conditions {
            ready: given.ready.unwrap_or(true),
            serving: given.serving.unwrap_or(true),
            terminating: given.terminating.unwrap_or(false),
        },
        pod: endpoint.target_ref.and_then(pod_ref),
        node: endpoint.node_name,
        has_zero_weight,
    })
}
