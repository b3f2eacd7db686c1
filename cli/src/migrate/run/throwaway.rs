//! The pods and Services that a run makes. A label finds them again, also after a crash.

use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use serde_json::{Value, json};

use super::wait::{self, why_not_ready};
use crate::cluster::pod::Pod;
use crate::cluster::{Cluster, Kind, MANAGER, random_name};
use crate::context::Context;
use crate::error::Result;
use crate::migrate::node::Proxy;
use crate::migrate::survey::{KUBE_SYSTEM, Survey};

/// The label whose value is the run's ID.
pub const RUN: &str = "sluice/migration-run";

/// The label whose value is the object's own name, by which a Service selects one pod.
pub const NAME: &str = "sluice/migration-object";

pub struct Throwaway<'a> {
    context: &'a Context,
    id: String,
    /// For a pod of the checks to start.
    patience: Duration,
    namespaces: Vec<String>,
}

impl<'a> Throwaway<'a> {
    pub fn new(context: &'a Context, survey: &Survey, to: Proxy) -> Self {
        let namespaces = [KUBE_SYSTEM.to_owned(), survey.namespace()];
        Self {
            context,
            id: random_name("run"),
            patience: match to {
                Proxy::Sluice => wait::PATIENCE,
                Proxy::KubeProxy => wait::SHORT_PATIENCE,
            },
            namespaces: namespaces.into_iter().dedup().collect(),
        }
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// No write is cancelled, so none can land after the removal.
    pub async fn create<K: Kind>(&self, cluster: &Cluster, mut object: Value) -> Result<K> {
        let name = random_name("sluice-migrate");
        object["metadata"]["labels"] =
            json!({RUN: self.id, NAME: name, "app.kubernetes.io/managed-by": MANAGER});
        object["metadata"]["name"] = name.into();
        cluster.create(&object).await
    }

    /// Returns its name.
    pub async fn create_pod(&self, cluster: &Cluster, pod: Value) -> Result<String> {
        Ok(self.create::<core::Pod>(cluster, pod).await?.name_any())
    }

    /// Returns the pod once it runs. One that does not start is deleted.
    pub async fn start(&self, cluster: &Cluster, what: &str, pod: Value) -> Result<Pod> {
        let name = self.create_pod(cluster, pod).await?;
        let is_up = |pod: &Pod| pod.ready && !pod.id.addresses.is_empty();
        let outcome = self
            .context
            .stop
            .or(wait_for(cluster, self.patience, what, &name, is_up))
            .await;
        if outcome.is_err() {
            cluster.delete::<core::Pod>(&name).await?;
        }
        outcome
    }

    pub async fn remove_own(&self) -> Result<()> {
        self.remove(&format!("{RUN}={}", self.id)).await
    }

    pub async fn remove_others(&self) -> Result<()> {
        self.remove(&format!("{RUN},{RUN}!={}", self.id)).await
    }

    async fn remove(&self, labels: &str) -> Result<()> {
        for namespace in &self.namespaces {
            let cluster = self.context.cluster.within(namespace);
            let selection = cluster.here().labels(labels);
            for service in cluster
                .list::<PartialObjectMeta<core::Service>>(&selection)
                .await?
            {
                cluster.delete::<core::Service>(&service.name_any()).await?;
            }
            for pod in cluster
                .list::<PartialObjectMeta<core::Pod>>(&selection)
                .await?
            {
                cluster.delete::<core::Pod>(&pod.name_any()).await?;
            }
        }
        Ok(())
    }
}

/// Waits for a pod to end, and deletes it.
pub async fn log_at_the_end(cluster: &Cluster, what: &str, name: &str) -> Result<String> {
    let has_run = |pod: &Pod| pod.exits.iter().any(|exit| exit.has_run);
    let pod = wait_for(cluster, wait::PATIENCE, what, name, has_run).await?;
    let log = cluster.log(&pod).await?;
    cluster.delete::<core::Pod>(name).await?;
    Ok(log)
}

async fn wait_for(
    cluster: &Cluster,
    patience: Duration,
    what: &str,
    name: &str,
    is_there: fn(&Pod) -> bool,
) -> Result<Pod> {
    wait::within(patience, what, async || {
        let pod = Pod::from(cluster.get::<core::Pod>(name).await?);
        match is_there(&pod) {
            true => Ok(Ok(pod)),
            false => why_not_ready(cluster, what, &pod).await,
        }
    })
    .await
}
