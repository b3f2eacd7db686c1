//! Asking ahead whether a request would be allowed.

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde_json::json;

use super::{Cluster, Kind, access};
use crate::error::{Error, Result};

impl Cluster {
    /// For work that must not get stuck halfway.
    pub async fn require<K: Kind>(&self, verbs: &[&str]) -> Result<()> {
        let namespace = self.scope::<K>();
        for verb in verbs {
            let (group, resource) = (K::group(&()), K::plural(&()));
            let attributes =
                json!({"verb": verb, "group": group, "resource": resource, "namespace": namespace});
            let review = json!({"spec": {"resourceAttributes": attributes}});
            let review: SelfSubjectAccessReview = self.create(&review).await?;
            if !review.status.is_some_and(|status| status.allowed) {
                return Err(Error::Forbidden {
                    access: access::<K>(verb, namespace),
                    message: "the API server would refuse it".to_owned(),
                });
            }
        }
        Ok(())
    }
}
