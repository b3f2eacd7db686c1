//! The admission policy that keeps Sluice's `nodeSelector` as a migration has set it.
//!
//! A rollback would bring the old one back, and take Sluice from nodes that have no other proxy.

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Kind, MANAGER};
use crate::error::Result;
use crate::migrate::node::LABEL;

/// The annotation that holds the update strategy while a migration has paused updates.
pub const STRATEGY: &str = "sluice/update-strategy";

/// The annotation that tells the chart whether Sluice runs on `all` nodes or on the `labelled`.
pub const NODES: &str = "sluice/nodes";

pub async fn create(cluster: &Cluster, set: &DaemonSet) -> Result<()> {
    let name = set.name_any();
    let mut metadata = json!({"name": name, "labels": {"app.kubernetes.io/managed-by": MANAGER}});
    // The chart's role has this name, so that uninstalling removes the policy.
    if let Some(role) = cluster.find::<ClusterRole>(&name).await? {
        let version = "rbac.authorization.k8s.io/v1";
        metadata["ownerReferences"] = json!([{"apiVersion": version, "kind": "ClusterRole", "name": name, "uid": role.uid()}]);
    }
    let rule = json!({"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["daemonsets"], "resourceNames": [name], "operations": ["UPDATE"]});
    let has_annotation = format!(
        "has(oldObject.metadata.annotations) && '{NODES}' in oldObject.metadata.annotations"
    );
    let selects_label = |object| {
        let selector = format!("{object}.spec.template.spec.nodeSelector");
        format!("(has({selector}) && '{LABEL}' in {selector})")
    };
    let is_migrating =
        format!("has(object.metadata.annotations) && '{STRATEGY}' in object.metadata.annotations");
    let validation = json!({
        "expression": format!("{} == {} || ({is_migrating})", selects_label("oldObject"), selects_label("object")),
        "message": format!(
            "this would undo the nodeSelector that `kubectl sluice migrate` has set, and could leave nodes without \
             a proxy. Use `helm upgrade` with the old values, or remove the annotation {NODES} first"
        ),
    });
    let policy = json!({"metadata": metadata, "spec": {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "migrated", "expression": has_annotation}],
        "validations": [validation],
    }});
    let binding =
        json!({"metadata": metadata, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    create_if_possible::<ValidatingAdmissionPolicy>(cluster, &policy).await?;
    create_if_possible::<ValidatingAdmissionPolicyBinding>(cluster, &binding).await
}

/// It may exist already, and Kubernetes before 1.30 lacks the kind.
async fn create_if_possible<K: Kind>(cluster: &Cluster, object: &Value) -> Result<()> {
    match cluster.create::<K>(object).await {
        Err(error) if !error.is_status(409) && !error.is_status(404) => Err(error),
        _ => Ok(()),
    }
}
