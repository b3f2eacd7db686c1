//! EndpointSlices. No controller runs, so tests write them.

use json_patch::merge;
use serde_json::{Value, json};

use super::client::Api;
use super::resource::{NAMESPACE, Resource};
use super::service::ports;
use crate::network::{Family, Ips, plan};

/// An endpoint in both families. It is ready until it is told otherwise.
#[derive(Clone, Debug)]
pub struct Endpoint {
    ips: Ips,
    port: u16,
    fields: Value,
}

impl Endpoint {
    pub fn at(ips: Ips) -> Self {
        Self {
            ips,
            port: plan::TARGET_PORT,
            fields: json!({"conditions": {"ready": true, "serving": true, "terminating": false}}),
        }
    }

    /// Merges a patch into the entry, for whatever has no method.
    pub fn with(mut self, patch: Value) -> Self {
        merge(&mut self.fields, &patch);
        self
    }

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    pub fn node(self, name: &str) -> Self {
        self.with(json!({"nodeName": name}))
    }

    /// Replaces all conditions. Those that are left out are nil.
    pub fn conditions(mut self, conditions: Value) -> Self {
        self.fields["conditions"] = conditions;
        self
    }

    /// A pod that fails its readiness probe.
    pub fn unready(self) -> Self {
        self.conditions(json!({"ready": false, "serving": false, "terminating": false}))
    }

    /// A pod that is being deleted, and still passes its readiness probe.
    pub fn draining(self) -> Self {
        self.conditions(json!({"ready": false, "serving": true, "terminating": true}))
    }

    /// A pod that is being deleted, and no longer passes it.
    pub fn stopped(self) -> Self {
        self.conditions(json!({"ready": false, "serving": false, "terminating": true}))
    }

    pub fn for_zone(self, zone: &str) -> Self {
        self.with(json!({"hints": {"forZones": [{"name": zone}]}}))
    }

    pub fn for_node(self, node: &str) -> Self {
        self.with(json!({"hints": {"forNodes": [{"name": node}]}}))
    }

    fn entry(&self, family: Family) -> Value {
        let mut entry = json!({"addresses": [self.ips.get(family)]});
        merge(&mut entry, &self.fields);
        entry
    }
}

/// Twin slices, one for each family, with the ports of [`super::Service::new`].
#[derive(Clone, Debug)]
pub struct Slice {
    service: String,
    name: String,
    endpoints: Vec<Endpoint>,
    patches: Vec<Value>,
}

impl Slice {
    #[track_caller]
    pub fn new(service: &str, endpoints: impl IntoIterator<Item = Endpoint>) -> Self {
        let endpoints = Vec::from_iter(endpoints);
        let one_port = endpoints.windows(2).all(|two| two[0].port == two[1].port);
        assert!(
            one_port,
            "endpoints with different ports need different slices"
        );
        Self {
            service: service.to_owned(),
            name: service.to_owned(),
            endpoints,
            patches: Vec::new(),
        }
    }

    /// Sets it apart from the Service's first slice.
    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    /// Merges a patch into both objects, for whatever has no method.
    pub fn with(mut self, patch: Value) -> Self {
        self.patches.push(patch);
        self
    }

    pub fn annotated(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    pub fn object(&self, family: Family) -> Value {
        let port = self
            .endpoints
            .first()
            .map_or(plan::TARGET_PORT, |endpoint| endpoint.port);
        let endpoints = self.endpoints.iter().map(|endpoint| endpoint.entry(family));
        let mut object = json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{}-{family}", self.name).to_lowercase(),
                "namespace": NAMESPACE,
                "labels": {"kubernetes.io/service-name": self.service},
            },
            "addressType": family.to_string(),
            "ports": ports(port),
            "endpoints": Vec::from_iter(endpoints),
        });
        for patch in &self.patches {
            merge(&mut object, patch);
        }
        object
    }
}

impl Api {
    /// Creates or updates both twins.
    #[track_caller]
    pub fn put_slice(&self, slice: &Slice) {
        for family in Family::BOTH {
            self.put_slice_of(family, slice);
        }
    }

    #[track_caller]
    pub fn put_slice_of(&self, family: Family, slice: &Slice) -> Value {
        let object = slice.object(family);
        self.apply(&Resource::Slices.path_of(&object), &object)
    }

    #[track_caller]
    pub fn delete_slice(&self, slice: &Slice) {
        for family in Family::BOTH {
            self.delete(&Resource::Slices.path_of(&slice.object(family)));
        }
    }
}
