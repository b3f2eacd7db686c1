//! A kubeconfig, as Go reads it: a missing field, a null and an empty value are all the same.
//!
//! Nothing here implements `Debug`, because any field may hold a secret.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{self, Component, Path, PathBuf};

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::yaml;

/// A string, which is not set if it is empty.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Option<String>")]
pub struct Text(String);

impl Text {
    pub fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn get(&self) -> Option<&str> {
        self.is_set().then_some(&self.0)
    }

    pub(crate) fn to_option(&self) -> Option<String> {
        self.get().map(str::to_owned)
    }

    pub(crate) fn override_with(&mut self, other: &Self) {
        if other.is_set() {
            self.clone_from(other);
        }
    }

    pub(crate) fn fall_back_on(&mut self, other: &Self) {
        if !self.is_set() {
            self.clone_from(other);
        }
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl From<Option<String>> for Text {
    fn from(text: Option<String>) -> Self {
        Self(text.unwrap_or_default())
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

fn list<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    let items: Vec<Option<T>> = or_default(deserializer)?;
    Ok(items.into_iter().map(Option::unwrap_or_default).collect())
}

/// The kubeconfig that an entry is in. The default stands for the command line.
#[derive(Clone, Default, PartialEq)]
pub struct Origin(pub(crate) PathBuf);

impl Origin {
    pub(crate) fn of(path: &Path) -> Self {
        Self(path::absolute(path).unwrap_or_else(|_| path.to_owned()))
    }

    /// Go takes `..` by the letter, also where the kubeconfig's folder is a symbolic link.
    pub(crate) fn resolve(&self, name: &str) -> PathBuf {
        let Some(folder) = self.0.parent().filter(|_| Path::new(name).is_relative()) else {
            return name.into();
        };
        let mut path = PathBuf::new();
        for component in folder.join(name).components() {
            match component {
                Component::ParentDir => drop(path.pop()),
                other => path.push(other),
            }
        }
        path
    }
}

/// A field that names a file.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Text")]
pub struct FileName {
    pub(crate) name: Text,
    pub(crate) origin: Origin,
}

impl FileName {
    pub(crate) fn is_set(&self) -> bool {
        self.name.is_set()
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.origin.resolve(&self.name)
    }

    fn place(&mut self, origin: &Origin) {
        if self.is_set() {
            self.origin = origin.clone();
        }
    }
}

impl From<Text> for FileName {
    fn from(name: Text) -> Self {
        let origin = Origin::default();
        Self { name, origin }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Kubeconfig {
    kind: Text,
    pub current_context: Text,
    #[serde(deserialize_with = "list")]
    pub contexts: Vec<NamedContext>,
    #[serde(deserialize_with = "list")]
    pub clusters: Vec<NamedCluster>,
    #[serde(deserialize_with = "list")]
    pub users: Vec<NamedUser>,
}

impl Kubeconfig {
    pub fn parse(content: &[u8], origin: &Origin) -> Result<Self, String> {
        let mut kubeconfig: Self = yaml::read(content)?;
        if kubeconfig.kind.get().is_some_and(|kind| kind != "Config") {
            return Err("its `kind` is not `Config`".to_owned());
        }
        for NamedCluster { cluster, .. } in &mut kubeconfig.clusters {
            cluster.certificate_authority.place(origin);
        }
        for NamedUser { name, user } in &mut kubeconfig.users {
            user.client_certificate.place(origin);
            user.client_key.place(origin);
            user.token_file.place(origin);
            if let Some(exec) = &mut user.exec {
                exec.command.place(origin);
            }
            if let Some(provider) = &mut user.auth_provider {
                provider.origin = origin.clone();
                provider.user = name.clone();
            }
        }
        Ok(kubeconfig)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NamedContext {
    pub name: Text,
    #[serde(deserialize_with = "or_default")]
    pub context: Context,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NamedCluster {
    pub name: Text,
    #[serde(deserialize_with = "or_default")]
    pub cluster: Cluster,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NamedUser {
    pub name: Text,
    #[serde(deserialize_with = "or_default")]
    pub user: User,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Context {
    pub cluster: Text,
    pub user: Text,
    pub namespace: Text,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    pub server: Text,
    pub tls_server_name: Text,
    #[serde(deserialize_with = "or_default")]
    pub insecure_skip_tls_verify: bool,
    pub certificate_authority: FileName,
    pub certificate_authority_data: Text,
    pub proxy_url: Text,
    #[serde(deserialize_with = "or_default")]
    pub disable_compression: bool,
    #[serde(deserialize_with = "list")]
    pub extensions: Vec<Extension>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Extension {
    pub name: Text,
    pub extension: Value,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    pub client_certificate: FileName,
    pub client_certificate_data: Text,
    pub client_key: FileName,
    pub client_key_data: Text,
    pub token: Text,
    #[serde(rename = "tokenFile")]
    pub token_file: FileName,
    pub username: Text,
    pub password: Text,
    #[serde(rename = "as")]
    pub as_user: Text,
    pub as_uid: Text,
    #[serde(deserialize_with = "list")]
    pub as_groups: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub as_user_extra: BTreeMap<String, Option<Vec<Text>>>,
    pub auth_provider: Option<AuthProvider>,
    pub exec: Option<Exec>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AuthProvider {
    pub name: Text,
    #[serde(deserialize_with = "or_default")]
    pub config: ProviderConfig,
    /// With `user`, says where renewed tokens are stored.
    #[serde(skip)]
    pub origin: Origin,
    #[serde(skip)]
    pub user: Text,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct ProviderConfig {
    pub id_token: Text,
    pub refresh_token: Text,
    pub client_id: Text,
    pub client_secret: Text,
    pub idp_issuer_url: Text,
    /// Unlike other names, it is relative to the working directory.
    pub idp_certificate_authority: FileName,
    pub idp_certificate_authority_data: Text,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Exec {
    pub api_version: Text,
    pub command: FileName,
    #[serde(deserialize_with = "list")]
    pub args: Vec<String>,
    #[serde(deserialize_with = "list")]
    pub env: Vec<Variable>,
    pub install_hint: Text,
    #[serde(deserialize_with = "or_default")]
    pub provide_cluster_info: bool,
    pub interactive_mode: Text,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub name: Text,
    pub value: Text,
}
