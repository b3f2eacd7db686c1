//! The API server. Every request has a deadline, and every error says what was asked.

pub mod event;
pub mod exec;
#[cfg(test)]
pub mod fixtures;
pub mod inventory;
mod kubeconfig;
mod permission;
pub mod pod;
pub mod service;
pub mod slice;
pub mod tunnel;
pub mod watch;

use std::any::TypeId;
use std::fmt::Debug;
use std::iter;
use std::time::Duration;

use kube::Client;
use kube::api::{DeleteParams, GetParams, ListParams, ObjectList, Patch, PatchParams, PostParams};
use kube::core::{ClusterResourceScope, Request};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::error::{Access, Error, Result};
use crate::options::Global;

/// The name under which the plugin writes.
pub const MANAGER: &str = "kubectl-sluice";

const PAGE_SIZE: u32 = 500;

/// A built-in kind of object.
pub trait Kind:
    kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

impl<K> Kind for K where
    K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}

/// Which objects of a kind. The default is all of them.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

impl Selection {
    pub fn within(namespace: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..Self::default()
        }
    }

    pub fn labels(self, labels: impl Into<String>) -> Self {
        let labels = Some(labels.into());
        Self { labels, ..self }
    }

    pub fn fields(self, fields: impl Into<String>) -> Self {
        let fields = Some(fields.into());
        Self { fields, ..self }
    }
}

#[derive(Clone)]
pub struct Cluster {
    client: Client,
    /// That of `-n`, or else the context's. Objects that are asked for by name are in it.
    pub namespace: String,
    patience: Duration,
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

impl Cluster {
    /// Reads the kubeconfig as kubectl does, and connects to nothing yet.
    pub async fn connect(options: &Global) -> Result<Self> {
        let options = options.clone();
        // A pipe or a credential plugin may hang, and Ctrl-C must still be heard.
        let connected = tokio::task::spawn_blocking(move || Self::new(&options)).await;
        let connected = connected.unwrap_or_else(|error| Err(error.to_string()));
        connected.map_err(Error::Kubeconfig)
    }

    fn new(options: &Global) -> Result<Self, String> {
        let client = kubeconfig::connect(&options.connection)?;
        let namespace = options.namespace.as_deref();
        Ok(Self {
            namespace: namespace.unwrap_or(client.default_namespace()).to_owned(),
            client,
            patience: options.request_timeout,
        })
    }

    /// The same cluster, in another namespace.
    pub fn within(&self, namespace: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            ..self.clone()
        }
    }

    /// All objects in the namespace.
    pub fn here(&self) -> Selection {
        Selection::within(&self.namespace)
    }

    /// The namespace, unless objects of this kind are in none.
    fn scope<K: Kind>(&self) -> Option<&str> {
        let is_namespaced = TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>();
        is_namespaced.then_some(&self.namespace)
    }

    pub async fn get<K: Kind>(&self, name: &str) -> Result<K> {
        let get = |request: Request| request.get(name, &GetParams::default());
        self.send::<K, _>("get", self.scope::<K>(), get).await
    }

    pub async fn find<K: Kind>(&self, name: &str) -> Result<Option<K>> {
        match self.get(name).await {
            Err(error) if error.is_status(404) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn list<K: Kind>(&self, selection: &Selection) -> Result<Vec<K>> {
        self.read::<K, K>(selection).await
    }

    /// Lists objects, and keeps what matters of each.
    pub async fn read<K: Kind, T: From<K>>(&self, selection: &Selection) -> Result<Vec<T>> {
        Ok(self.read_with_version::<K, T>(selection).await?.0)
    }

    async fn read_with_version<K: Kind, T: From<K>>(
        &self,
        selection: &Selection,
    ) -> Result<(Vec<T>, String)> {
        let mut parameters = ListParams::default().limit(PAGE_SIZE);
        parameters.label_selector = selection.labels.clone();
        parameters.field_selector = selection.fields.clone();
        let (namespace, mut objects) = (selection.namespace.as_deref(), Vec::new());
        loop {
            let list = |request: Request| match K::metadata_api() {
                true => request.list_metadata(&parameters),
                false => request.list(&parameters),
            };
            let page: ObjectList<K> = self.send::<K, _>("list", namespace, list).await?;
            objects.extend(page.items.into_iter().map(T::from));
            parameters.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if parameters.continue_token.is_none() {
                return Ok((objects, page.metadata.resource_version.unwrap_or_default()));
            }
        }
    }

    pub async fn create<K: Kind>(&self, object: &Value) -> Result<K> {
        let create = |r: Request| r.create(&PostParams::default(), object.to_string().into());
        self.send::<K, _>("create", self.scope::<K>(), create).await
    }

    /// Sends a JSON merge patch.
    pub async fn patch<K: Kind>(&self, name: &str, patch: &Value) -> Result<K> {
        let parameters = PatchParams {
            field_manager: Some(MANAGER.to_owned()),
            ..PatchParams::default()
        };
        let patch = |r: Request| r.patch(name, &parameters, &Patch::Merge(patch));
        self.send::<K, _>("patch", self.scope::<K>(), patch).await
    }

    /// An object that does not exist counts as deleted.
    pub async fn delete<K: Kind>(&self, name: &str) -> Result<()> {
        let delete = |request: Request| request.delete(name, &DeleteParams::default());
        let outcome = self.send::<K, IgnoredAny>("delete", self.scope::<K>(), delete);
        match outcome.await {
            Err(error) if error.is_status(404) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Such as `v1.34.3`.
    pub async fn version(&self) -> Result<String> {
        let access = Access {
            verb: "get".to_owned(),
            resource: "/version".to_owned(),
            namespace: None,
        };
        let version = self.attempt(access, self.client.apiserver_version());
        Ok(version.await?.git_version)
    }

    async fn send<K: Kind, T: DeserializeOwned>(
        &self,
        verb: &str,
        namespace: Option<&str>,
        build: impl FnOnce(Request) -> Built,
    ) -> Result<T> {
        let request = build(Request::new(K::url_path(&(), namespace)));
        let work = async {
            let request = request.map_err(kube::Error::BuildRequest)?;
            self.client.request(request).await
        };
        self.attempt(access::<K>(verb, namespace), work).await
    }

    async fn attempt<T>(
        &self,
        access: Access,
        work: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        match tokio::time::timeout(self.patience, work).await {
            Ok(outcome) => outcome.map_err(|error| Error::from_kube(access, error)),
            Err(_) => Err(Error::Api {
                access,
                code: None,
                message: Error::Silent(self.patience).to_string(),
            }),
        }
    }
}

/// For an object that the plugin makes. Unlike with `generateName`, it is known before the write.
pub fn random_name(prefix: &str) -> String {
    let suffix: String = iter::repeat_with(|| fastrand::digit(36)).take(8).collect();
    format!("{prefix}-{suffix}")
}

/// Only a refusal proves that a write did not happen.
pub fn may_exist<T>(outcome: &Result<T>) -> bool {
    match outcome {
        Err(Error::Forbidden { .. }) => false,
        Err(Error::Api { code, .. }) => !matches!(code, Some(400..500)),
        _ => true,
    }
}

fn access<K: Kind>(verb: &str, namespace: Option<&str>) -> Access {
    Access {
        verb: verb.to_owned(),
        resource: match &*K::group(&()) {
            "" => K::plural(&()).into_owned(),
            group => format!("{}.{group}", K::plural(&())),
        },
        namespace: namespace.map(str::to_owned),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
    use k8s_openapi::api::core::v1::{Namespace, Pod};

    use super::*;

    #[tokio::test]
    async fn only_namespaced_kinds_are_asked_for_in_the_namespace() {
        let config = kube::Config::new(http::Uri::from_static("http://api.invalid"));
        let cluster = Cluster {
            client: Client::try_from(config).unwrap(),
            namespace: "shop".to_owned(),
            patience: Duration::ZERO,
        };
        assert_eq!(cluster.scope::<Pod>(), Some("shop"));
        assert_eq!(cluster.scope::<Namespace>(), None);
        assert_eq!(cluster.scope::<SelfSubjectAccessReview>(), None);
    }
}
