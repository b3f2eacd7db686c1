//! Reads the API server's address and the credentials from where kube-proxy would.

use std::path::PathBuf;

use sluice_client::Caller;
use sluice_client::credentials::Settings;
use sluice_client::kubeconfig::{self, Loader, Overrides, Paths};

use crate::config::Config;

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
    Unconfigured,
}

/// Where the settings come from. The user's own `~/.kube/config` is never consulted.
pub struct Source {
    kubeconfig: Option<PathBuf>,
    loader: Loader,
}

impl Source {
    pub fn new(config: &Config) -> Self {
        let paths = match config.kubeconfig.clone() {
            Some(path) => Paths::Explicit(path),
            None => Paths::Precedence(Vec::new()),
        };
        let mut overrides = Overrides::default();
        overrides.cluster.server = config.master.as_ref().map(ToString::to_string).into();
        Self {
            kubeconfig: config.kubeconfig.clone(),
            loader: Loader::new(Caller::Agent, paths, overrides),
        }
    }

    /// Blocks.
    pub fn read(&mut self) -> Result<Settings, Error> {
        let selected = self.loader.select();
        let settings = selected.and_then(|selected| self.loader.settings(&selected));
        settings.map_err(|error| match error {
            kubeconfig::Error::NoCluster(_) if self.kubeconfig.is_none() => Error::Unconfigured,
            kubeconfig::Error::File { problem, .. } => self.blame(problem),
            other => self.blame(other.to_string()),
        })
    }

    pub fn blame(&self, problem: String) -> Error {
        match self.kubeconfig.clone() {
            Some(path) => Error::Kubeconfig { path, problem },
            None => Error::ServiceAccount(problem),
        }
    }
}
