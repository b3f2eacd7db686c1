//! The clusters in which labels cannot decide where kube-proxy runs.

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;

use crate::migrate::node::LABEL;
use crate::migrate::placement::Placement;
use crate::migrate::survey::Survey;
use crate::summary::names;

const BY_HAND: &str = "docs/migration.md has the steps, under \"By hand\"";

/// Gives kube-proxy's DaemonSet, or says why no node can move.
pub fn check(survey: &Survey) -> Result<&DaemonSet, String> {
    let is_k3s = |version: &String| version.contains("+k3s");
    if survey
        .nodes
        .iter()
        .any(|node| is_k3s(&node.kubelet_version))
    {
        return Err(format!(
            "k3s runs kube-proxy inside its own process; {BY_HAND}"
        ));
    }
    if !survey.static_pods.is_empty() {
        let pods = names(&survey.static_pods);
        return Err(format!(
            "kube-proxy runs in static pods ({pods}); {BY_HAND}"
        ));
    }
    let Some(kube_proxy) = &survey.kube_proxy else {
        return Err(format!(
            "kube-system has no DaemonSet kube-proxy. If it was deleted, create it again, as \
             `kubeadm init phase addon kube-proxy` does. Otherwise {BY_HAND}"
        ));
    };
    check_manager(kube_proxy)?;
    if let Some(sluice) = &survey.sluice
        && Placement::of(sluice).has_label_in_affinity()
    {
        return Err(format!(
            "Sluice's affinity names the label {LABEL}; give the chart nodeSelector.{LABEL}=sluice instead"
        ));
    }
    for node in survey.nodes.iter().filter(|node| !node.is_labelled()) {
        if let Some(value) = node.labels.get(LABEL) {
            let name = &node.name;
            return Err(format!(
                "{name} has the label {LABEL}={value}, which neither proxy uses; remove it, or else {BY_HAND}"
            ));
        }
    }
    Ok(kube_proxy)
}

pub fn check_manager(set: &DaemonSet) -> Result<(), String> {
    match manager(set) {
        None => Ok(()),
        Some(manager) => Err(format!(
            "{manager} manages the DaemonSet {}, and would undo any change to it. If it no longer does, \
             remove its marks. {BY_HAND}",
            set.name_any()
        )),
    }
}

/// Whoever keeps writing the DaemonSet from a source of their own.
pub fn manager(set: &DaemonSet) -> Option<String> {
    let mark = |key: &str| set.labels().get(key).or(set.annotations().get(key));
    let says = |key, value: &str| mark(key).is_some_and(|found| found == value);
    let is_written_by = |name| {
        let mut entries = set.managed_fields().iter();
        entries.any(|entry| entry.manager.as_deref() == Some(name))
    };
    let is_in_flux = mark("kustomize.toolkit.fluxcd.io/name").is_some()
        && !says("kustomize.toolkit.fluxcd.io/reconcile", "disabled");
    let known = [
        (
            "the add-on manager",
            says("addonmanager.kubernetes.io/mode", "Reconcile"),
        ),
        ("AKS", says("kubernetes.azure.com/managedby", "aks")),
        ("an EKS add-on", is_written_by("eks")),
        (
            "Gardener",
            mark("resources.gardener.cloud/managed-by").is_some(),
        ),
        ("Argo CD", is_written_by("argocd-controller")),
        ("Flux", is_in_flux),
    ];
    if let Some((name, _)) = known.iter().find(|(_, manages)| *manages) {
        return Some((*name).to_owned());
    }
    let mut owners = set.owner_references().iter();
    let owner = owners.find(|owner| owner.controller == Some(true))?;
    Some(format!("the {} {}", owner.kind, owner.name))
}
