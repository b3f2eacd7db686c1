//! Turns kubeconfigs, flags and a pod's service account into settings, as client-go does.
//!
//! No error quotes what was read. `kube` would read files of any length and run programs without
//! limits, so the settings hold the content of each file, and name none.

pub(crate) mod files;
pub(crate) mod format;
mod pod;
pub(crate) mod proxy;
mod select;
pub mod server;
mod settings;
#[cfg(all(test, unix))]
mod tests;

use std::io::ErrorKind;
use std::path::PathBuf;

use self::files::Files;
pub use self::format::{Cluster, Text, User};
use self::format::{Kubeconfig, Origin};
pub use self::select::Overrides;
use self::select::Selection;
use crate::Caller;
use crate::credentials::Settings;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// Nothing names a cluster, and this is no pod with a service account.
    #[error("{0}")]
    NoCluster(&'static str),
    #[error("{0}")]
    Unusable(String),
}

/// Which kubeconfigs to read.
pub enum Paths {
    /// This one, which must exist.
    Explicit(PathBuf),
    /// Those of these that exist. The first to set a value or to use a name wins.
    Precedence(Vec<PathBuf>),
}

pub struct Loader {
    caller: Caller,
    paths: Paths,
    overrides: Overrides,
    files: Files,
}

/// One cluster and one user. Later changes to the kubeconfigs do not affect it.
pub struct Selected(Selection);

impl Loader {
    pub fn new(caller: Caller, paths: Paths, overrides: Overrides) -> Self {
        Self {
            caller,
            paths,
            overrides,
            files: Files::new(caller.file_limits()),
        }
    }

    /// Reads the kubeconfigs. Blocks.
    pub fn select(&mut self) -> Result<Selected, Error> {
        let kubeconfigs = self.read()?;
        let mut selection =
            select::select(&kubeconfigs, &self.overrides).map_err(Error::Unusable)?;
        let has_server = self.overrides.cluster.server.is_set();
        // `--master` brings no credentials of its own. kubectl shows a pod's token to no other server.
        let is_master_alone = self.caller == Caller::Agent && kubeconfigs.is_empty();
        let account = pod::account(&mut self.files);
        if let Some(reason) = selection.no_cluster {
            match &account {
                Some(account) if !has_server || is_master_alone => {
                    selection.cluster = account.cluster.clone();
                    selection.user = account.user.clone();
                }
                None if !has_server => return Err(Error::NoCluster(reason)),
                _ => {}
            }
        }
        if let Some(account) = account {
            selection.namespace.fall_back_on(&account.namespace);
        }
        selection.apply(&self.overrides);
        Ok(Selected(selection))
    }

    /// Reads the certificates and the token. Blocks.
    pub fn settings(&mut self, selected: &Selected) -> Result<Settings, Error> {
        settings::make(&selected.0, self.caller, &mut self.files).map_err(Error::Unusable)
    }

    fn read(&mut self) -> Result<Vec<Kubeconfig>, Error> {
        let (paths, may_be_missing) = match &self.paths {
            Paths::Explicit(path) => (std::slice::from_ref(path), false),
            Paths::Precedence(paths) => (&paths[..], true),
        };
        let mut kubeconfigs = Vec::new();
        for path in paths {
            let blame = |problem| Error::File {
                path: path.clone(),
                problem,
            };
            let content = match self.files.read(path) {
                Err(error) if may_be_missing && error.kind() == ErrorKind::NotFound => continue,
                outcome => outcome.map_err(|error| blame(error.to_string()))?,
            };
            kubeconfigs.push(Kubeconfig::parse(&content, &Origin::of(path)).map_err(blame)?);
        }
        Ok(kubeconfigs)
    }
}
