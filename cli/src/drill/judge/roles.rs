//! Which of a Service's pods are the Deployment's, and of which template.

use std::collections::HashSet;

use crate::cluster::pod::Pod;
use crate::drill::receipt::format::Role;
use crate::drill::workload::Workload;

const TEMPLATE_HASH: &str = "pod-template-hash";

pub struct Roles {
    workload: Workload,
    old_hashes: HashSet<String>,
    /// The UIDs of those that were on their way out already.
    leaving: HashSet<String>,
}

impl Roles {
    pub fn new(workload: &Workload, pods: &[Pod]) -> Self {
        let (leaving, old): (Vec<_>, Vec<_>) =
            pods.iter().partition(|pod| pod.deleting || pod.ended);
        let hashes = old.iter().filter_map(|pod| pod.labels.get(TEMPLATE_HASH));
        Self {
            workload: workload.clone(),
            old_hashes: hashes.cloned().collect(),
            leaving: leaving.iter().map(|pod| pod.id.uid.clone()).collect(),
        }
    }

    /// A Deployment's selector may match another's pods, whose names have that one's prefix.
    pub fn of(&self, pod: &Pod) -> Role {
        let is_ours = |hash: &&String| {
            let set = format!("{}-{hash}-", self.workload.name);
            let stem = pod.id.name.len().saturating_sub(5).min(set.len());
            self.workload.owns(pod) && pod.id.name.as_bytes()[..stem] == set.as_bytes()[..stem]
        };
        match pod.labels.get(TEMPLATE_HASH).filter(is_ours) {
            _ if self.leaving.contains(&pod.id.uid) => Role::Other,
            Some(hash) if self.old_hashes.contains(hash) => Role::Old,
            Some(_) => Role::New,
            None => Role::Other,
        }
    }
}
