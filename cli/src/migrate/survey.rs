//! What a migration needs to know of the cluster.

use itertools::Itertools;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use super::node::{Node, Proxy};
use crate::cluster::Selection;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::fleet::{self, AGENT_LABEL};

pub const KUBE_SYSTEM: &str = "kube-system";
pub const KUBE_PROXY: &str = "kube-proxy";

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// All of them, by name.
    pub nodes: Vec<Node>,
    pub selected: Vec<String>,
    pub kube_proxy: Option<DaemonSet>,
    pub sluice: Option<DaemonSet>,
    /// The mirrors of static pods that run kube-proxy.
    pub static_pods: Vec<String>,
}

impl Survey {
    pub async fn take(context: &Context) -> Result<Self> {
        let system = context.cluster.within(KUBE_SYSTEM);
        let nodes = system.list::<core::Node>(&Selection::default()).await?;
        let nodes = nodes.into_iter().map(Node::from);
        let pods = system
            .list::<PartialObjectMeta<core::Pod>>(&system.here())
            .await?;
        let mirrors = pods.iter().filter(|pod| {
            pod.annotations()
                .contains_key("kubernetes.io/config.mirror")
        });
        let mirrors = mirrors.map(ResourceExt::name_any);
        Ok(Self {
            nodes: nodes.sorted_by(|a, b| a.name.cmp(&b.name)).collect(),
            selected: fleet::selected_nodes(context).await?,
            kube_proxy: system.find(KUBE_PROXY).await?,
            sluice: find_sluice(context).await?,
            static_pods: mirrors
                .filter(|name| name.starts_with(KUBE_PROXY))
                .collect(),
        })
    }

    pub fn daemon_set(&self, proxy: Proxy) -> Option<&DaemonSet> {
        match proxy {
            Proxy::Sluice => self.sluice.as_ref(),
            Proxy::KubeProxy => self.kube_proxy.as_ref(),
        }
    }

    /// Where the throwaway pods run. Sluice's has its pull secrets, and allows the host's network.
    pub fn namespace(&self) -> String {
        let namespace = self.sluice.as_ref().and_then(ResourceExt::namespace);
        namespace.unwrap_or_else(|| KUBE_SYSTEM.to_owned())
    }
}

async fn find_sluice(context: &Context) -> Result<Option<DaemonSet>> {
    let selection = Selection {
        namespace: context.options.agent_namespace.clone(),
        labels: Some(AGENT_LABEL.to_owned()),
        fields: None,
    };
    let sets = context.cluster.list::<DaemonSet>(&selection).await?;
    sets.into_iter().at_most_one().map_err(|sets| {
        let id =
            |set: DaemonSet| format!("{}/{}", set.namespace().unwrap_or_default(), set.name_any());
        Error::Unanswerable(format!(
            "Sluice has several DaemonSets ({}); choose one with --agent-namespace",
            sets.map(id).join(", ")
        ))
    })
}
