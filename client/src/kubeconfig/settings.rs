//! Checks one cluster and one user, and decides which of the user's credentials count.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use kube::config::AuthInfo;
use serde_json::{Value, json};

use super::files::Files;
use super::format::{Cluster, Text, User};
use super::select::Selection;
use super::{proxy, server};
use crate::Caller;
use crate::credentials::{Issuer, Settings, exec, oidc, secrets};

/// The extension of a cluster that is meant for credential plugins.
const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

pub fn make(selection: &Selection, caller: Caller, files: &mut Files) -> Result<Settings, String> {
    let Selection { cluster, user, .. } = selection;
    let url = cluster.server.get().ok_or("its cluster has no `server`")?;
    let url = server::parse(url).map_err(|fix| format!("`server`: {fix}"))?;
    let mut config = kube::Config::new(url);
    config.proxy_url = match cluster.proxy_url.get() {
        // It is used whatever NO_PROXY says.
        Some(text) => Some(proxy::parse("`proxy-url`", text)?),
        None => proxy::from_environment(&config.cluster_url, caller)?,
    };
    config.disable_compression = cluster.disable_compression;
    if let Some(namespace) = selection.namespace.to_option() {
        config.default_namespace = namespace;
    }
    impersonate(&mut config.auth_info, user)?;
    // Credentials are never sent in the clear.
    if config.cluster_url.scheme_str() != Some("https") {
        let issuer = None;
        return Ok(Settings { config, issuer });
    }

    let authority = files.data_or_file(
        "certificate-authority",
        &cluster.certificate_authority_data,
        &cluster.certificate_authority,
    )?;
    if cluster.insecure_skip_tls_verify && !authority.is_empty() {
        return Err("its cluster has both an authority and `insecure-skip-tls-verify`".to_owned());
    }
    config.root_cert = secrets::authorities(&authority)?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify;
    config.tls_server_name = cluster.tls_server_name.to_option();
    add_certificate(&mut config.auth_info, user, files)?;
    add_token_or_password(&mut config.auth_info, user, files)?;

    let has_header = config.auth_info.token.is_some() || config.auth_info.username.is_some();
    let has_certificate = config.auth_info.client_certificate_data.is_some();
    let issuer = match (&user.auth_provider, &user.exec) {
        (Some(_), Some(_)) => return Err("its user has both `auth-provider` and `exec`".to_owned()),
        (Some(provider), None) if !has_header => {
            Some(Issuer::Oidc(oidc::Provider::new(provider, files)?))
        }
        (None, Some(exec)) if !has_header && !has_certificate => {
            let about = describe_cluster(cluster, &authority);
            Some(Issuer::Exec(exec::Plugin::new(exec, about)?))
        }
        _ => None,
    };
    Ok(Settings { config, issuer })
}

fn impersonate(auth: &mut AuthInfo, user: &User) -> Result<(), String> {
    if !user.as_user.is_set() {
        if user.as_uid.is_set() || !user.as_groups.is_empty() || !user.as_user_extra.is_empty() {
            return Err("to impersonate a UID, groups or extras, name a user with `as`".to_owned());
        }
        return Ok(());
    }
    let extra = user.as_user_extra.iter().map(|(key, values)| {
        let values = values.iter().flatten().map(|value| value.to_string());
        (key.clone(), values.collect())
    });
    auth.impersonate = user.as_user.to_option();
    auth.impersonate_uid = user.as_uid.to_option();
    auth.impersonate_groups = Some(user.as_groups.clone());
    auth.impersonate_user_extra = Some(extra.collect());

    let extra = auth.impersonate_user_extra.iter().flatten();
    let mut values = (auth.impersonate.iter().chain(&auth.impersonate_uid))
        .chain(&user.as_groups)
        .chain(extra.flat_map(|(_, values)| values));
    match values.all(|value| HeaderValue::from_str(value).is_ok()) {
        true => Ok(()),
        false => Err("a name to impersonate has a line break or a control character".to_owned()),
    }
}

/// A key without a certificate is ignored.
fn add_certificate(auth: &mut AuthInfo, user: &User, files: &mut Files) -> Result<(), String> {
    if !user.client_certificate.is_set() && !user.client_certificate_data.is_set() {
        return Ok(());
    }
    let certificate = files.data_or_file(
        "client-certificate",
        &user.client_certificate_data,
        &user.client_certificate,
    )?;
    if !user.client_key.is_set() && !user.client_key_data.is_set() {
        return Err("its user has a client certificate, but no `client-key`".to_owned());
    }
    let key = files.data_or_file("client-key", &user.client_key_data, &user.client_key)?;
    // Go takes two empty files for no certificate.
    if certificate.is_empty() && key.is_empty() {
        return Ok(());
    }
    secrets::set_certificate(auth, &certificate, &key)
}

fn add_token_or_password(
    auth: &mut AuthInfo,
    user: &User,
    files: &mut Files,
) -> Result<(), String> {
    let token = token(user, files)?;
    match (token.get(), user.username.get()) {
        (Some(_), Some(_)) => Err("its user has both a token and a `username`".to_owned()),
        (Some(token), None) => secrets::set_token(auth, token),
        (None, Some(username)) => {
            auth.username = Some(username.to_owned());
            auth.password = Some(user.password.to_string().into());
            Ok(())
        }
        (None, None) => Ok(()),
    }
}

/// The file is the one that gets renewed, so `token` counts only while the file has none.
fn token(user: &User, files: &mut Files) -> Result<Text, String> {
    if !user.token_file.is_set() {
        return Ok(user.token.clone());
    }
    let content = files.named("tokenFile", &user.token_file);
    let token = content.map(|content| Text::from(String::from_utf8_lossy(&content).trim()));
    match token {
        Ok(token) if token.is_set() => Ok(token),
        _ if user.token.is_set() => Ok(user.token.clone()),
        Ok(_) => Err("the file that `tokenFile` names is empty".to_owned()),
        Err(problem) => Err(problem),
    }
}

/// What `provideClusterInfo` provides.
fn describe_cluster(cluster: &Cluster, authority: &[u8]) -> Value {
    let mut extensions = cluster.extensions.iter();
    let extension = extensions.find(|entry| &*entry.name == EXEC_EXTENSION);
    let mut about = json!({
        "server": &*cluster.server,
        "config": extension.map(|entry| &entry.extension),
    });
    for (key, value) in [
        ("tls-server-name", json!(&*cluster.tls_server_name)),
        (
            "insecure-skip-tls-verify",
            json!(cluster.insecure_skip_tls_verify),
        ),
        (
            "certificate-authority-data",
            json!(BASE64_STANDARD.encode(authority)),
        ),
        ("proxy-url", json!(&*cluster.proxy_url)),
        ("disable-compression", json!(cluster.disable_compression)),
    ] {
        if value != "" && value != false {
            about[key] = value;
        }
    }
    about
}
