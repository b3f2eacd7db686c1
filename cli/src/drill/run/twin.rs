//! `--slow-routing`: a Service without a selector, whose slices are the original's, later.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use serde_json::{Value, json};
use sluice_proto::annotation;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::preflight::Target;
use crate::clock::Clock;
use crate::cluster::service::Service;
use crate::cluster::slice::SERVICE_LABEL;
use crate::cluster::watch::{Update, Updates};
use crate::cluster::{Cluster, MANAGER};
use crate::context::Context;
use crate::drill::record;
use crate::error::Result;

pub struct Twin {
    pub service: Service,
    stop: oneshot::Sender<()>,
    copying: JoinHandle<Result<()>>,
}

struct Copier {
    cluster: Cluster,
    name: String,
    owner: Value,
    /// The copy of each slice, by name.
    copies: HashMap<String, String>,
}

impl Twin {
    /// The slices as they are now are copied at once.
    pub async fn start(context: &Context, target: &Target<'_>, lag: Duration) -> Result<Self> {
        let cluster = &context.cluster;
        let name = &target.setup.drill;
        let made: core::Service = cluster.create(&manifest(name, &target.original)).await?;
        let mut copier = Copier {
            cluster: cluster.clone(),
            name: name.clone(),
            owner: json!({"apiVersion": "v1", "kind": "Service", "name": name, "uid": made.uid()}),
            copies: HashMap::new(),
        };
        let selection = target.service.slices();
        let (slices, updates) = cluster.watch(selection, context.clock).await?;
        for slice in slices {
            copier.copy(Update::Put(slice)).await?;
        }
        let (stop, stopped) = oneshot::channel();
        Ok(Self {
            service: made.into(),
            stop,
            copying: tokio::spawn(copier.run(updates, context.clock, lag, stopped)),
        })
    }

    /// Then [`Self::stop`] says why.
    pub fn has_failed(&self) -> bool {
        self.copying.is_finished()
    }

    /// Waits for a write that is under way, so that none lands after the clean-up.
    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        self.copying.await.expect("a panic ends the process")
    }
}

impl Copier {
    async fn run(
        mut self,
        mut updates: Updates<Update<EndpointSlice>>,
        clock: Clock,
        lag: Duration,
        mut stopped: oneshot::Receiver<()>,
    ) -> Result<()> {
        loop {
            let due = async {
                let (seen, update) = updates.next().await?;
                let waited = clock.now().duration_since(seen).unsigned_abs();
                tokio::time::sleep(lag.saturating_sub(waited)).await;
                Some(update)
            };
            tokio::select! {
                _ = &mut stopped => return Ok(()),
                Some(update) = due => self.copy(update).await?,
            }
        }
    }

    async fn copy(&mut self, update: Update<EndpointSlice>) -> Result<()> {
        let slice = match update {
            Update::Put(slice) => slice,
            Update::Deleted(slice) => {
                return match self.copies.remove(&slice.name_any()) {
                    Some(copy) => self.cluster.delete::<EndpointSlice>(&copy).await,
                    None => Ok(()),
                };
            }
            Update::Interrupted(_) | Update::Resumed => return Ok(()),
        };
        let mut copy = json!({"endpoints": slice.endpoints, "ports": slice.ports});
        if let Some(name) = self.copies.get(&slice.name_any()) {
            self.cluster.patch::<EndpointSlice>(name, &copy).await?;
            return Ok(());
        }
        copy["addressType"] = json!(slice.address_type);
        copy["metadata"] = json!({
            "generateName": format!("{}-", self.name),
            "labels": {SERVICE_LABEL: self.name, "endpointslice.kubernetes.io/managed-by": MANAGER},
            "ownerReferences": [self.owner],
        });
        let made: EndpointSlice = self.cluster.create(&copy).await?;
        self.copies.insert(slice.name_any(), made.name_any());
        Ok(())
    }
}

/// It takes over what chooses among endpoints, and nothing that would let others reach it.
fn manifest(name: &str, original: &core::Service) -> Value {
    let spec = original.spec.clone().unwrap_or_default();
    let ports = spec.ports.iter().flatten();
    let ports = ports.map(|p| json!({"name": p.name, "port": p.port, "protocol": p.protocol}));
    let mut annotations = original.annotations().clone();
    annotations.retain(|key, _| annotation::OF_SERVICES.contains(&key.as_str()));
    json!({
        "metadata": {"name": name, "labels": record::labels(name), "annotations": annotations},
        "spec": {
            "ports": Vec::from_iter(ports),
            "ipFamilies": spec.ip_families,
            "ipFamilyPolicy": spec.ip_family_policy,
            "internalTrafficPolicy": spec.internal_traffic_policy,
            "sessionAffinity": spec.session_affinity,
            "sessionAffinityConfig": spec.session_affinity_config,
        },
    })
}
