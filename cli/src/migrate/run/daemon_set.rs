//! Reads the two DaemonSets, and changes where they run without restarting a pod.
//!
//! Any change to a template makes its pods outdated. But a pod does not depend on where others may
//! run. So updates are paused, the pods are labelled with the new revision, and updates go on.

use itertools::Itertools;
use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::pods::{self, Source};
use super::policy::{self, NODES, STRATEGY};
use super::{Run, wait};
use crate::cluster::pod::Pod;
use crate::cluster::{Cluster, Kind, MANAGER};
use crate::error::Result;
use crate::migrate::node::Proxy;
use crate::migrate::placement::Placement;

const REVISION: &str = "controller-revision-hash";

/// `--image`, or else the chart's.
pub fn source(run: &Run<'_>) -> Option<Source> {
    let installed = run
        .survey
        .sluice
        .as_ref()
        .and_then(|set| Source::of(&pods::template(set)));
    let Some(image) = &run.options.image else {
        return installed;
    };
    let secrets = match &run.options.image_pull_secret {
        Some(name) => json!([{"name": name}]),
        None => installed.map(|source| source.secrets).unwrap_or_default(),
    };
    Some(Source {
        image: image.to_string(),
        policy: Value::Null,
        secrets,
    })
}

/// The same, and then those of earlier revisions. The newest image may be why a node goes back.
pub async fn sources(run: &Run<'_>) -> Result<Vec<Source>> {
    let mut sources = Vec::from_iter(source(run));
    if let Some(set) = run
        .survey
        .sluice
        .as_ref()
        .filter(|_| run.options.back && run.options.image.is_none())
    {
        for revision in revisions(&cluster_of(run, set), set).await?.iter().rev() {
            sources.extend(Source::of(&template_of(revision)));
        }
    }
    Ok(sources
        .into_iter()
        .unique_by(|source| source.image.clone())
        .collect())
}

/// A proxy's pods on a node, but for those that have ended.
pub async fn pods_on(run: &Run<'_>, proxy: Proxy, node: &str) -> Result<Vec<Pod>> {
    let Some(set) = run.survey.daemon_set(proxy) else {
        return Ok(Vec::new());
    };
    let on_node = format!("spec.nodeName={node}");
    let pods = owned::<core::Pod>(&cluster_of(run, set), set, &on_node).await?;
    Ok(pods
        .into_iter()
        .map(Pod::from)
        .filter(|pod| !pod.ended)
        .collect())
}

pub fn cluster_of(run: &Run<'_>, set: &DaemonSet) -> Cluster {
    run.context
        .cluster
        .within(&set.namespace().unwrap_or_default())
}

pub async fn place(run: &Run<'_>, proxy: Proxy, placement: &Placement) -> Result<()> {
    let known = run
        .survey
        .daemon_set(proxy)
        .expect("a plan places only what exists");
    let (cluster, name) = (cluster_of(run, known), known.name_any());
    let set: DaemonSet = cluster.get(&name).await?;
    let old = Placement::of(&set);
    if old == *placement {
        return Ok(());
    }
    let strategy = json!(set.spec.as_ref().map(|spec| &spec.update_strategy));
    // Another run may have paused the updates already.
    let strategy = set
        .annotations()
        .get(STRATEGY)
        .cloned()
        .unwrap_or(strategy.to_string());
    let mut annotations = json!({STRATEGY: strategy});
    if proxy == Proxy::Sluice {
        policy::create(&cluster, &set).await?;
        annotations[NODES] = json!(if placement.selects_label() {
            "labelled"
        } else {
            "all"
        });
    }
    let spec = json!({
        "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
        "template": {"spec": placement.patch(&old)},
    });
    let patch = json!({"metadata": {"annotations": annotations}, "spec": spec});
    resume_updates(&cluster, &cluster.patch(&name, &patch).await?).await
}

pub async fn finish_interrupted(run: &Run<'_>) -> Result<()> {
    for set in [&run.survey.kube_proxy, &run.survey.sluice]
        .into_iter()
        .flatten()
    {
        resume_updates(&cluster_of(run, set), set).await?;
    }
    Ok(())
}

async fn resume_updates(cluster: &Cluster, set: &DaemonSet) -> Result<()> {
    let Some(strategy) = set.annotations().get(STRATEGY) else {
        return Ok(());
    };
    let name = set.name_any();
    wait::until(
        &format!("the controller of the DaemonSet {name}"),
        async || {
            let now: DaemonSet = cluster.get(&name).await?;
            let is_seen =
                now.status.and_then(|it| it.observed_generation) >= set.metadata.generation;
            Ok(wait::seen(is_seen, "it has not seen the change"))
        },
    )
    .await?;
    relabel_pods(cluster, set).await?;
    let strategy: Value = serde_json::from_str(strategy).unwrap_or_default();
    let patch = json!({"metadata": {"annotations": {STRATEGY: null}}, "spec": {"updateStrategy": strategy}});
    cluster.patch::<DaemonSet>(&name, &patch).await?;
    disown_fields(cluster, &name).await
}

async fn relabel_pods(cluster: &Cluster, set: &DaemonSet) -> Result<()> {
    let without_placement = |revision: &ControllerRevision| {
        let mut template = template_of(revision);
        template["spec"]["nodeSelector"] = Value::Null;
        template["spec"]["affinity"] = Value::Null;
        template
    };
    let mut revisions = revisions(cluster, set).await?;
    let Some(newest) = revisions.pop() else {
        return Ok(());
    };
    revisions.retain(|revision| without_placement(revision) == without_placement(&newest));
    let alike = Vec::from_iter(revisions.iter().map(|it| it.labels().get(REVISION)));
    let patch = json!({"metadata": {"labels": {REVISION: newest.labels().get(REVISION)}}});
    for pod in owned::<core::Pod>(cluster, set, "").await? {
        if alike.contains(&pod.labels().get(REVISION)) {
            match cluster.patch::<core::Pod>(&pod.name_any(), &patch).await {
                Err(error) if !error.is_status(404) => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}

/// Otherwise a later server-side apply, such as Helm's, would be refused for a conflict.
async fn disown_fields(cluster: &Cluster, name: &str) -> Result<()> {
    wait::until(&format!("a write to the DaemonSet {name}"), async || {
        let set: DaemonSet = cluster.get(name).await?;
        let mut entries = set.managed_fields().to_vec();
        entries.retain(|entry| entry.manager.as_deref() != Some(MANAGER));
        let metadata = json!({"resourceVersion": set.resource_version(), "managedFields": entries});
        cluster
            .patch::<DaemonSet>(name, &json!({"metadata": metadata}))
            .await?;
        Ok(Ok(()))
    })
    .await
}

/// Oldest first.
async fn revisions(cluster: &Cluster, set: &DaemonSet) -> Result<Vec<ControllerRevision>> {
    let mut revisions = owned::<ControllerRevision>(cluster, set, "").await?;
    revisions.sort_by_key(|revision| revision.revision);
    Ok(revisions)
}

fn template_of(revision: &ControllerRevision) -> Value {
    json!(revision.data)["spec"]["template"].take()
}

async fn owned<K: Kind>(cluster: &Cluster, set: &DaemonSet, fields: &str) -> Result<Vec<K>> {
    let labels = set
        .spec
        .iter()
        .flat_map(|spec| spec.selector.match_labels.iter().flatten());
    let labels = labels
        .map(|(key, value)| format!("{key}={value}"))
        .join(",");
    let mut objects = cluster
        .list::<K>(&cluster.here().labels(labels).fields(fields))
        .await?;
    objects.retain(|it| {
        it.owner_references()
            .iter()
            .any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
    });
    Ok(objects)
}
