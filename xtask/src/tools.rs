//! Finds the programs that a command needs, and fetches those that are missing.

mod conda;
mod debian;
mod programs;
mod release;

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::programs::{BUILD, CURL, ETCD_VERSION, KUBERNETES_VERSION, Program};
pub use self::programs::{
    CHECKS, CLUSTER, FIREWALLS, GUEST, KUBE_PROXY, MONITORING, NODES, TEST_BED,
};
use self::release::Releases;
use crate::process::announce;
use crate::workspace::Workspace;

/// The folders that hold the programs, in the order of preference.
pub struct Tools {
    folders: Vec<PathBuf>,
}

impl Tools {
    pub fn provide(workspace: &Workspace, groups: &[&[Program]]) -> Result<Self> {
        let wanted = [BUILD, &groups.concat()].concat();
        // The versions are in the name, so that changing one fetches again.
        let cache = workspace.target.join(format!(
            "tools/kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}"
        ));
        let (prefix, downloads) = (cache.join("conda"), cache.join("bin"));
        fs::create_dir_all(&downloads).with_context(|| format!("cannot create {downloads:?}"))?;
        // A second command waits here for the first one's downloads.
        let lock = File::create(cache.join("lock"))
            .with_context(|| format!("cannot write to {cache:?}"))?;
        lock.lock()?;

        let mut tools = Self::from_environment()?;
        tools.folders.push(downloads.clone());
        tools.folders.extend(conda::installed(&prefix));
        tools.install_packages(&wanted)?;
        let conda = conda::NAMES.iter().find_map(|name| tools.find(name));
        if let Some(conda) = conda.filter(|_| !tools.missing(&wanted).is_empty()) {
            // conda-forge does not have these versions for every processor.
            match conda::install(&conda, &prefix) {
                Ok(folder) => tools.folders.push(folder),
                Err(error) => announce("Skipping", &format!("conda-forge: {error:#}")),
            }
        }
        for program in tools.missing(&wanted) {
            tools.install_packages(&[CURL])?;
            Releases::from_environment()?.fetch(program, &downloads).with_context(|| {
                format!("cannot get {}; put it on PATH, or in the folder that KUBEBUILDER_ASSETS names", program.0)
            })?;
        }
        Ok(tools)
    }

    fn install_packages(&self, wanted: &[Program]) -> Result<()> {
        let path = env::join_paths(&self.folders)?;
        debian::install(self.find("apt-get"), &path, &self.missing(wanted))
    }

    fn from_environment() -> Result<Self> {
        let mut folders = Vec::new();
        if let Some(assets) = env::var_os("KUBEBUILDER_ASSETS").filter(|assets| !assets.is_empty())
        {
            ensure!(
                Path::new(&assets).is_dir(),
                "KUBEBUILDER_ASSETS is {assets:?}, which is no folder; correct or unset it"
            );
            folders.push(std::path::absolute(assets)?);
        }
        folders.extend(env::var_os("PATH").iter().flat_map(env::split_paths));
        // An ordinary user's PATH lacks the folders that hold `nft`.
        folders.extend(["/usr/local/sbin", "/usr/sbin", "/sbin"].map(PathBuf::from));
        Ok(Self { folders })
    }

    /// The place of a program that has been provided.
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        self.find(name)
            .with_context(|| format!("cannot find {name}"))
    }

    /// Puts the programs on a command's `PATH`.
    pub fn expose(&self, command: &mut Command) -> Result<()> {
        command.env("PATH", env::join_paths(&self.folders)?);
        Ok(())
    }

    /// The name and the place of each program. They must have been provided.
    pub fn paths(&self, programs: &[Program]) -> impl Iterator<Item = (&'static str, PathBuf)> {
        let path = |program: &Program| Some((program.0, self.find(program.0)?));
        programs.iter().filter_map(path)
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let path = Path::new(name);
        if path.is_absolute() {
            return path.is_file().then(|| path.to_owned());
        }
        let executable =
            |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
        let mut candidates = self.folders.iter().map(|folder| folder.join(name));
        candidates.find(|path| fs::metadata(path).is_ok_and(executable))
    }

    fn missing(&self, programs: &[Program]) -> Vec<Program> {
        programs
            .iter()
            .copied()
            .filter(|program| self.find(program.0).is_none())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::programs::Source::{Etcd, Kubernetes};
    use super::*;

    #[test]
    fn the_first_executable_file_counts() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["a", "b", "c"].map(|name| root.path().join(name));
        for (folder, mode) in folders.iter().zip([0o644, 0o755, 0o755]) {
            fs::create_dir_all(folder.join("kubectl")).unwrap();
            fs::write(folder.join("etcd"), "").unwrap();
            fs::set_permissions(folder.join("etcd"), PermissionsExt::from_mode(mode)).unwrap();
        }
        let tools = Tools {
            folders: folders.to_vec(),
        };
        let (etcd, kubectl) = (Program("etcd", Etcd), Program("kubectl", Kubernetes));
        assert_eq!(tools.find("etcd"), Some(folders[1].join("etcd")));
        assert_eq!(tools.missing(&[etcd, kubectl]), [kubectl]);
    }
}
