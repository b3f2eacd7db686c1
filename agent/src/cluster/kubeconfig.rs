//! Reads the API server's address and the credentials. No error quotes what was read.
//!
//! `kube` would read files of any length, so it is given their content instead of their names.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use kube::config::{AuthInfo, Cluster, InClusterError, Kubeconfig, KubeconfigError};

use crate::config::{Config, bounded, server, yaml};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig {path:?}: {problem}")]
    Kubeconfig { path: PathBuf, problem: String },
    #[error("cannot use the pod's service account: {0}")]
    ServiceAccount(String),
    #[error(
        "there is no API server to talk to: give --kubeconfig, --master or \
         clientConnection.kubeconfig, or run in a pod with a service account"
    )]
    Unconfigured(#[source] InClusterError),
}

/// Where the settings come from. The user's own `~/.kube/config` is never consulted.
pub struct Source {
    kubeconfig: Option<PathBuf>,
    master: Option<Uri>,
    files: Files,
}

impl Source {
    pub fn new(config: &Config) -> Self {
        Self {
            kubeconfig: config.kubeconfig.clone(),
            master: config.master.clone(),
            files: Files::default(),
        }
    }

    /// Blocks. The settings name no file but a credential plugin.
    pub fn read(&mut self) -> Result<kube::Config, Error> {
        let mut settings = match self.kubeconfig.clone() {
            Some(path) => self.read_kubeconfig(&path),
            None => match (kube::Config::incluster(), &self.master) {
                (Ok(settings), _) => self.complete(settings, Path::new("/")),
                (Err(_), Some(master)) => Ok(kube::Config::new(master.clone())),
                (Err(error), None) => return Err(Error::Unconfigured(error)),
            },
        }
        .map_err(|problem| self.blame(problem))?;
        if let Some(master) = &self.master {
            settings.cluster_url = master.clone();
        }
        Ok(settings)
    }

    pub fn blame(&self, problem: String) -> Error {
        match self.kubeconfig.clone() {
            Some(path) => Error::Kubeconfig { path, problem },
            None => Error::ServiceAccount(problem),
        }
    }

    fn read_kubeconfig(&mut self, path: &Path) -> Result<kube::Config, String> {
        let content = self.files.read(path).map_err(|error| error.to_string())?;
        // A byte order mark selects UTF-16.
        let (text, ..) = encoding_rs::UTF_8.decode(&content);
        let mut file = Kubeconfig::from_yaml(&text).map_err(|error| describe(&error))?;
        let folder = path.parent().unwrap_or(path);
        if let Some(cluster) = current_cluster(&mut file) {
            self.complete_cluster(cluster, folder)?;
        }
        let settings = kube::Config::try_from(file).map_err(|error| describe(&error))?;
        self.complete(settings, folder)
    }

    fn complete_cluster(&mut self, cluster: &mut Cluster, folder: &Path) -> Result<(), String> {
        let url = match (&self.master, &cluster.server) {
            (Some(master), _) => master.clone(),
            (None, Some(text)) => server::parse(text).map_err(|fix| format!("`server`: {fix}"))?,
            (None, None) => return Err("its cluster has no `server`".to_owned()),
        };
        cluster.server = Some(url.to_string());
        if let Some(name) = cluster.certificate_authority.take()
            && cluster.certificate_authority_data.is_none()
        {
            let pem = self.files.named("certificate-authority", folder, &name)?;
            cluster.certificate_authority_data = Some(BASE64_STANDARD.encode(pem));
        }
        Ok(())
    }

    /// Fills in the user's files. The order of precedence is `kube`'s.
    fn complete(
        &mut self,
        mut settings: kube::Config,
        folder: &Path,
    ) -> Result<kube::Config, String> {
        // `kube` would read it again during handshakes.
        settings.root_cert_file = None;
        let user = &mut settings.auth_info;
        if let Some(name) = user.client_certificate.take()
            && user.client_certificate_data.is_none()
        {
            let pem = self.files.named("client-certificate", folder, &name)?;
            user.client_certificate_data = Some(BASE64_STANDARD.encode(pem));
        }
        if let Some(name) = user.client_key.take()
            && user.client_key_data.is_none()
        {
            let pem = self.files.named("client-key", folder, &name)?;
            user.client_key_data = Some(BASE64_STANDARD.encode(pem).into());
        }
        take_provider_token(user)?;
        if let Some(name) = user.token_file.take()
            && user.token.is_none()
        {
            let token = self.files.named("tokenFile", folder, &name)?;
            user.token = Some(String::from_utf8_lossy(&token).into_owned().into());
        }
        let has_password = user.username.is_some() && user.password.is_some();
        if user.token.is_some() || has_password {
            user.exec = None;
        }
        // A name without a slash is looked up in PATH.
        if let Some(command) = user.exec.as_mut().and_then(|exec| exec.command.as_mut())
            && command.contains('/')
        {
            *command = folder.join(&command).to_string_lossy().into_owned();
        }
        Ok(settings)
    }
}

fn current_cluster(file: &mut Kubeconfig) -> Option<&mut Cluster> {
    let name = file.current_context.as_ref()?;
    let context = file.contexts.iter().find(|entry| entry.name == *name)?;
    let name = &context.context.as_ref()?.cluster;
    let entry = file.clusters.iter_mut().find(|entry| entry.name == *name)?;
    entry.cluster.as_mut()
}

/// `kube` would run a provider's command without any limit. Kubernetes 1.26 dropped such providers.
fn take_provider_token(user: &mut AuthInfo) -> Result<(), String> {
    let Some(mut provider) = user.auth_provider.take() else {
        return Ok(());
    };
    let Some(token) = provider.config.remove("id-token") else {
        return Err("its `auth-provider` has no `id-token`: use `exec` instead".to_owned());
    };
    user.token = Some(token.into());
    Ok(())
}

/// Several of `kube`'s own messages quote the file.
pub fn describe(error: &KubeconfigError) -> String {
    let problem = match error {
        KubeconfigError::Parse(error) => return yaml::describe(error),
        KubeconfigError::CurrentContextNotSet => "it has no `current-context`",
        KubeconfigError::LoadContext(_) => "its `current-context` is not among its `contexts`",
        KubeconfigError::LoadClusterOfContext(_) => {
            "the cluster of its current context is not among its `clusters`"
        }
        KubeconfigError::KindMismatch | KubeconfigError::ApiVersionMismatch => {
            "its documents differ in `kind` or `apiVersion`"
        }
        KubeconfigError::ParseProxyUrl(_) => "`proxy-url`, or else HTTPS_PROXY, is not a URL",
        KubeconfigError::LoadCertificateAuthority(_) => {
            "`certificate-authority-data` is not base64"
        }
        KubeconfigError::ParseCertificates(_) => "the certificate authority is not valid PEM",
        KubeconfigError::LoadClientCertificate(_) => {
            "the client certificate is missing, or `client-certificate-data` is not base64"
        }
        KubeconfigError::LoadClientKey(_) => {
            "the client key is missing, or `client-key-data` is not base64"
        }
        _ => "it is not a valid kubeconfig",
    };
    problem.to_owned()
}

/// What each file held when it was last read.
#[derive(Default)]
struct Files(HashMap<PathBuf, Vec<u8>>);

impl Files {
    /// A pipe gives its content only once, and some remove a secret once it has been read.
    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let is_spent = match fs::metadata(path) {
            Ok(about) => about.file_type().is_fifo(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        if is_spent && let Some(content) = self.0.get(path) {
            return Ok(content.clone());
        }
        let content = bounded::read_file(path)?;
        self.0.insert(path.to_owned(), content.clone());
        Ok(content)
    }

    fn named(&mut self, field: &str, folder: &Path, name: &str) -> Result<Vec<u8>, String> {
        let path = folder.join(name);
        self.read(&path).map_err(|error| {
            // Any other name may be the secret itself, written into the wrong field.
            if name.starts_with('/') || path.exists() {
                format!("cannot read `{field}` {path:?}: {error}")
            } else {
                format!("cannot read the file that `{field}` names in {folder:?}: {error}")
            }
        })
    }
}
