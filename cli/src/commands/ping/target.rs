//! The throwaway Service and its slice. No write is ever cancelled, so none can land after the removal.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::cluster::service::{Service, family};
use crate::cluster::slice::SERVICE_LABEL;
use crate::cluster::{Cluster, MANAGER, may_exist, random_name};
use crate::error::{Error, Result};

/// The discard port. Nothing is ever sent to it.
const PORT: u16 = 9;

pub struct Target {
    cluster: Cluster,
    name: String,
    /// Two that are reserved for documentation. The first is in the slice.
    addresses: [&'static str; 2],
    may_have_service: bool,
    may_have_slice: bool,
}

impl Target {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            name: random_name("sluice-ping"),
            addresses: ["192.0.2.1", "192.0.2.2"],
            may_have_service: false,
            may_have_slice: false,
        }
    }

    pub fn id(&self) -> String {
        format!("{}/{}", self.cluster.namespace, self.name)
    }

    pub async fn create(&mut self) -> Result<()> {
        let (name, ports) = (&self.name, json!([{"name": "ping", "port": PORT}]));
        let service = json!({
            "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": MANAGER}},
            "spec": {"ports": ports},
        });
        let service = self.cluster.create::<core::Service>(&service).await;
        self.may_have_service = may_exist(&service);
        let service = service?;
        let owner =
            json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": service.uid()});
        let ip = Service::from(service).cluster_ips.first().copied();
        let ip =
            ip.ok_or_else(|| Error::Unanswerable("the Service got no cluster IP".to_owned()))?;
        if ip.is_ipv6() {
            self.addresses = ["2001:db8::1", "2001:db8::2"];
        }
        let labels =
            json!({SERVICE_LABEL: name, "endpointslice.kubernetes.io/managed-by": MANAGER});
        let slice = json!({
            "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
            "addressType": family(ip),
            "ports": ports,
            "endpoints": self.endpoints(),
        });
        let slice = self.cluster.create::<EndpointSlice>(&slice).await;
        self.may_have_slice = may_exist(&slice);
        slice.map(drop)
    }

    /// Replaces the one endpoint, and returns the slice's new resource version.
    pub async fn flip(&mut self) -> Result<String> {
        self.addresses.reverse();
        let patch = json!({"endpoints": self.endpoints()});
        let slice: EndpointSlice = self.cluster.patch(&self.name, &patch).await?;
        Ok(slice.resource_version().unwrap_or_default())
    }

    /// Tries both, even if one fails.
    pub async fn remove(&self) -> Result<()> {
        let mut outcome = Ok(());
        if self.may_have_slice {
            outcome = self.cluster.delete::<EndpointSlice>(&self.name).await;
        }
        if self.may_have_service {
            let deleted = self.cluster.delete::<core::Service>(&self.name).await;
            outcome = deleted.and(outcome);
        }
        outcome
    }

    fn endpoints(&self) -> Value {
        json!([{"addresses": [self.addresses[0]], "conditions": {"ready": true}}])
    }
}
