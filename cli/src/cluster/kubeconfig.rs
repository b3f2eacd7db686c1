//! Reads the kubeconfig as kubectl does, within limits, and makes a client of it.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use http::uri::{Authority, Uri};
use kube::Config;
use kube::config::{Kubeconfig, KubeconfigError};
use secrecy::ExposeSecret;

use crate::error::describe;
use crate::options::Global;

/// An administrator's kubeconfig may have hundreds of clusters.
const SIZE_LIMIT: u64 = 16 << 20;
const TOO_LARGE: &str = "it is larger than the limit of 16 MiB";

/// Blocks. No error quotes what was read.
pub fn load(options: &Global) -> Result<Config, String> {
    // A pod's own cluster stands in only if no other was asked for.
    let named = options.kubeconfig.is_some()
        || options.context.is_some()
        || std::env::var_os("KUBECONFIG").is_some();
    let mut config = match from_files(options) {
        Ok(config) => config,
        Err(problem) if named => return Err(problem),
        Err(problem) => Config::incluster().map_err(|_| problem)?,
    };
    config.cluster_url = without_password(&config.cluster_url)?;
    if let Some(token) = &mut config.auth_info.token {
        let trimmed = token.expose_secret().trim();
        // `kube` would panic.
        if trimmed.contains(char::is_control) {
            return Err("the token has a line break or a control character".to_owned());
        }
        *token = trimmed.to_owned().into();
    }
    Ok(config)
}

fn from_files(options: &Global) -> Result<Config, String> {
    let mut merged = Kubeconfig::default();
    for path in paths(options) {
        let blame = |problem| format!("{}: {problem}", path.display());
        let file = read(&path).map_err(blame)?;
        merged = merged.merge(file).map_err(|e| blame(describe(&e)))?;
    }
    if options.context.is_some() {
        merged.current_context = options.context.clone();
    }
    check_named_files(&merged)?;
    Config::try_from(merged).map_err(|error| describe(&error))
}

fn paths(options: &Global) -> Vec<PathBuf> {
    if let Some(path) = &options.kubeconfig {
        return vec![path.clone()];
    }
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let mut paths: Vec<_> = std::env::split_paths(&listed).collect();
    paths.retain(|path| !path.as_os_str().is_empty());
    if paths.is_empty() {
        paths.extend(std::env::home_dir().map(|home| home.join(".kube").join("config")));
    }
    paths
}

fn read(path: &Path) -> Result<Kubeconfig, String> {
    let unusable = |error: KubeconfigError| describe(&error);
    let about = fs::metadata(path).map_err(|error| error.to_string())?;
    if about.is_file() && about.len() <= SIZE_LIMIT {
        // This also resolves the relative paths in it.
        return Kubeconfig::read_from(path).map_err(unusable);
    }
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| file.take(SIZE_LIMIT + 1).read_to_end(&mut content))
        .map_err(|error| error.to_string())?;
    if content.len() as u64 > SIZE_LIMIT {
        return Err(TOO_LARGE.to_owned());
    }
    Kubeconfig::from_yaml(&encoding_rs::UTF_8.decode(&content).0).map_err(unusable)
}

/// `kube` would read them whatever their length. It reports those that are missing itself.
fn check_named_files(file: &Kubeconfig) -> Result<(), String> {
    let mut contexts = file.contexts.iter();
    let current = contexts.find(|entry| Some(&entry.name) == file.current_context.as_ref());
    let Some(context) = current.and_then(|entry| entry.context.as_ref()) else {
        return Ok(());
    };
    let mut names = Vec::new();
    let cluster = file.clusters.iter().find(|c| c.name == context.cluster);
    if let Some(cluster) = cluster.and_then(|entry| entry.cluster.as_ref()) {
        names.push(&cluster.certificate_authority);
    }
    let mut users = file.auth_infos.iter();
    let user = users.find(|entry| Some(&entry.name) == context.user.as_ref());
    if let Some(user) = user.and_then(|entry| entry.auth_info.as_ref()) {
        names.extend([&user.client_certificate, &user.client_key, &user.token_file]);
    }
    for name in names.into_iter().flatten() {
        match fs::metadata(name) {
            Ok(about) if !about.is_file() => return Err(format!("{name}: it is no regular file")),
            Ok(about) if about.len() > SIZE_LIMIT => return Err(format!("{name}: {TOO_LARGE}")),
            _ => {}
        }
    }
    Ok(())
}

/// The user and the password are never sent.
fn without_password(url: &Uri) -> Result<Uri, String> {
    let invalid = || "`server` must be a URL such as https://192.168.0.1:6443".to_owned();
    let mut parts = url.clone().into_parts();
    let authority = parts.authority.take().ok_or_else(invalid)?;
    let address = authority.as_str().rsplit('@').next().unwrap_or_default();
    let address: Authority = address.parse().map_err(|_| invalid())?;
    // A password with a slash would pass for a port and a path.
    let has_bad_port = address.as_str() != address.host() && address.port_u16().is_none();
    if url.scheme().is_none() || url.path().contains('@') || has_bad_port {
        return Err(invalid());
    }
    parts.authority = Some(address);
    Uri::from_parts(parts).map_err(|_| invalid())
}

#[cfg(all(test, unix))]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;
    use crate::cluster::Cluster;

    async fn complaint(kubeconfig: &Path) -> String {
        let command = Global::augment_args(clap::Command::new("test"));
        let line = [Path::new("test"), Path::new("--kubeconfig"), kubeconfig];
        let options = Global::from_arg_matches(&command.get_matches_from(line)).unwrap();
        let outcome = Cluster::connect(&options).await;
        outcome.err().expect("a refusal").to_string()
    }

    #[tokio::test]
    async fn a_mistake_is_named_and_no_secret_is_quoted() {
        const SERVER: &str = "server: 'http://api.invalid'";
        let plugin = |script| {
            format!("exec: {{command: sh, args: [-c, '{script}'], interactiveMode: Never}}")
        };
        for (cluster, user, cause) in [
            (SERVER, "username: a\n\ttoken: hush", "tab at line 9"),
            (SERVER, "as-groups: hush", "line 9"),
            (SERVER, r#"token: "hush\nhush""#, "line break"),
            (SERVER, "tokenFile: hush", "`tokenFile`"),
            (SERVER, "tokenFile: /dev/zero", "no regular file"),
            (SERVER, "client-key: hush", "client key"),
            (SERVER, &plugin("echo hush; exit 7"), "exit status: 7"),
            (SERVER, &plugin("echo status: hush"), "no ExecCredential"),
            ("server: 'https://me:1/hush@api.invalid'", "{}", "`server`"),
            ("server: 'me:hush@api.invalid'", "{}", "`server`"),
            (
                &format!("{SERVER}, proxy-url: 'ftp://me:hush@proxy.invalid'"),
                "{}",
                "proxy",
            ),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let text = format!(
                "current-context: a\ncontexts:\n- {{name: a, context: {{cluster: a, user: a}}}}\n\
                 clusters:\n- {{name: a, cluster: {{{cluster}}}}}\nusers:\n- name: a\n  user:\n    {user}\n"
            );
            fs::write(&file, text).unwrap();
            let message = complaint(file.path()).await;
            assert!(message.contains(cause), "{cluster} {user}: {message}");
            assert!(!message.contains("hush"), "{cluster} {user}: {message}");
        }
    }

    #[tokio::test]
    async fn a_kubeconfig_that_never_ends_is_refused() {
        let message = complaint(Path::new("/dev/zero")).await;
        assert!(message.contains("/dev/zero: it is larger"), "{message}");
    }

    #[test]
    fn a_url_loses_its_password() {
        let url = without_password(&Uri::from_static("https://me:hush@[::1]:1/a"));
        assert_eq!(url.unwrap(), "https://[::1]:1/a");
    }
}
