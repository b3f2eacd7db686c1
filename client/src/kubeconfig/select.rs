//! Picks a cluster and a user from several kubeconfigs, and lays the flags over them.

use super::format::{Cluster, Context, FileName, Kubeconfig, Text, User};

/// What flags say. Each value that is set replaces the kubeconfig's.
#[derive(Clone, Default)]
pub struct Overrides {
    pub context_name: Text,
    pub cluster_name: Text,
    pub user_name: Text,
    pub cluster: Cluster,
    pub user: User,
}

pub struct Selection {
    pub cluster: Cluster,
    pub user: User,
    pub namespace: Text,
    /// Why the kubeconfigs give no cluster, if they give none.
    pub no_cluster: Option<&'static str>,
}

/// A name that is left out is the empty name, which an entry without a name has.
pub fn select(kubeconfigs: &[Kubeconfig], overrides: &Overrides) -> Result<Selection, String> {
    let mut name = overrides.context_name.clone();
    for kubeconfig in kubeconfigs {
        name.fall_back_on(&kubeconfig.current_context);
    }
    let mut contexts = kubeconfigs.iter().flat_map(|file| &file.contexts);
    let entry = contexts.find(|entry| entry.name == name);
    require(entry, "context", &overrides.context_name)?;
    if entry.is_none() && name.is_set() {
        return Err("its `current-context` is not among its `contexts`".to_owned());
    }
    let mut context = entry.map_or_else(Context::default, |entry| entry.context.clone());
    context.cluster.override_with(&overrides.cluster_name);
    context.user.override_with(&overrides.user_name);

    let mut clusters = kubeconfigs.iter().flat_map(|file| &file.clusters);
    let cluster = clusters.find(|entry| entry.name == context.cluster);
    require(cluster, "cluster", &overrides.cluster_name)?;
    let mut users = kubeconfigs.iter().flat_map(|file| &file.users);
    let user = users.find(|entry| entry.name == context.user);
    require(user, "user", &overrides.user_name)?;

    let no_cluster = match cluster {
        Some(found) if found.cluster != Cluster::default() => None,
        Some(_) => Some("its cluster has no `server`"),
        None if kubeconfigs.is_empty() => Some("there is none"),
        None if entry.is_none() => Some("it has no `current-context`"),
        None => Some("the cluster of its current context is not among its `clusters`"),
    };
    Ok(Selection {
        cluster: cluster.map_or_else(Cluster::default, |entry| entry.cluster.clone()),
        user: user.map_or_else(User::default, |entry| entry.user.clone()),
        namespace: context.namespace,
        no_cluster,
    })
}

/// What a flag names must exist.
fn require<T>(entry: Option<T>, kind: &str, flag: &Text) -> Result<(), String> {
    match (entry, flag.get()) {
        (None, Some(name)) => Err(format!("it has no {kind} named {name:?}")),
        _ => Ok(()),
    }
}

impl Selection {
    pub fn apply(&mut self, overrides: &Overrides) {
        add_scheme(&mut self.cluster, &self.user);
        let mut cluster = overrides.cluster.clone();
        add_scheme(&mut cluster, &overrides.user);
        override_cluster(&mut self.cluster, &cluster);
        override_user(&mut self.user, &overrides.user);
    }
}

/// To client-go a bare `host:port` is plain HTTP, as `kubectl proxy` serves it. Whoever gives an
/// authority or credentials with the address means HTTPS, because they count for nothing else.
fn add_scheme(cluster: &mut Cluster, user: &User) {
    if !cluster.server.is_set() || cluster.server.contains("://") {
        return;
    }
    let means_tls = has_trust(cluster)
        || user.client_certificate.is_set()
        || user.client_certificate_data.is_set()
        || user.token.is_set()
        || user.token_file.is_set()
        || user.exec.is_some()
        || user.auth_provider.is_some();
    let scheme = if means_tls { "https" } else { "http" };
    cluster.server = Text::from(&*format!("{scheme}://{}", &*cluster.server));
}

fn has_trust(cluster: &Cluster) -> bool {
    cluster.insecure_skip_tls_verify
        || cluster.certificate_authority.is_set()
        || cluster.certificate_authority_data.is_set()
}

fn override_cluster(cluster: &mut Cluster, flags: &Cluster) {
    // The kubeconfig's name is that of its own server.
    if flags.server.is_set() || flags.tls_server_name.is_set() {
        cluster.tls_server_name = flags.tls_server_name.clone();
    }
    cluster.server.override_with(&flags.server);
    if has_trust(flags) {
        cluster.insecure_skip_tls_verify = flags.insecure_skip_tls_verify;
        cluster.certificate_authority = flags.certificate_authority.clone();
        cluster.certificate_authority_data = flags.certificate_authority_data.clone();
    }
    cluster.disable_compression |= flags.disable_compression;
}

fn override_user(user: &mut User, flags: &User) {
    if flags.client_certificate.is_set() {
        user.client_certificate = flags.client_certificate.clone();
        user.client_certificate_data = Text::default();
    }
    if flags.client_key.is_set() {
        user.client_key = flags.client_key.clone();
        user.client_key_data = Text::default();
    }
    if flags.token.is_set() {
        user.token = flags.token.clone();
        user.token_file = FileName::default();
    }
    user.username.override_with(&flags.username);
    user.password.override_with(&flags.password);
    user.as_user.override_with(&flags.as_user);
    user.as_uid.override_with(&flags.as_uid);
    if !flags.as_groups.is_empty() {
        user.as_groups = flags.as_groups.clone();
    }
    user.as_user_extra.extend(flags.as_user_extra.clone());
}
