//! Keeps two runs from moving nodes at once.
//!
//! The later run wins, so that one which crashed holds nobody up. The earlier one stops at its next write.

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;
use serde_json::json;

use super::throwaway::RUN;
use crate::cluster::Cluster;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::migrate::survey::{KUBE_PROXY, KUBE_SYSTEM};

/// An annotation on kube-proxy's DaemonSet.
pub struct Claim<'a> {
    cluster: Cluster,
    id: &'a str,
}

impl<'a> Claim<'a> {
    pub async fn take(context: &Context, id: &'a str) -> Result<Self> {
        let cluster = context.cluster.within(KUBE_SYSTEM);
        let claim = Self { cluster, id };
        claim.write(Some(id)).await?;
        Ok(claim)
    }

    pub async fn check(&self) -> Result<()> {
        match self.is_held().await? {
            true => Ok(()),
            false => Err(Error::Unanswerable("another run has taken over".to_owned())),
        }
    }

    pub async fn release(self) -> Result<()> {
        if self.is_held().await? {
            self.write(None).await?;
        }
        Ok(())
    }

    pub async fn is_held(&self) -> Result<bool> {
        let set: DaemonSet = self.cluster.get(KUBE_PROXY).await?;
        Ok(set.annotations().get(RUN).is_some_and(|id| id == self.id))
    }

    async fn write(&self, id: Option<&str>) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {RUN: id}}});
        self.cluster
            .patch::<DaemonSet>(KUBE_PROXY, &patch)
            .await
            .map(drop)
    }
}
