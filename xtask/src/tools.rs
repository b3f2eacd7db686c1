//! Finds the programs that a command needs, and fetches those that are missing.

mod conda;
mod debian;
mod etcd;
mod programs;
mod release;

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::programs::{
    ACTIONLINT_VERSION, BUILD, CURL, ETCD, ETCD_VERSION, HELM_VERSION, KIND_VERSION,
    KUBERNETES_VERSION, Program,
};
pub use self::programs::{
    CHECKS, CLUSTER, FIREWALLS, GUEST, KIND, KUBE_PROXY, MONITORING, NODES, TEST_BED,
};
use self::release::Releases;
use crate::process::{announce, is_ci};
use crate::workspace::Workspace;

pub struct Tools {
    /// The folders that hold the machine's own programs, in the order of preference.
    system: Vec<PathBuf>,
    /// Those that hold the pinned versions.
    pinned: Vec<PathBuf>,
    /// In CI a result must not depend on what the machine happens to have.
    only_pinned: bool,
}

impl Tools {
    pub fn provide(workspace: &Workspace, groups: &[&[Program]]) -> Result<Self> {
        let wanted = [BUILD, &groups.concat()].concat();
        // The versions are in the name, so that changing one fetches again.
        let cache = workspace.target.join(format!(
            "tools/kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}-helm-{HELM_VERSION}\
             -kind-{KIND_VERSION}-actionlint-{ACTIONLINT_VERSION}"
        ));
        let (prefix, downloads) = (cache.join("conda"), cache.join("bin"));
        fs::create_dir_all(&downloads).with_context(|| format!("cannot create {downloads:?}"))?;
        // A second command waits here for the first one's downloads.
        let lock = File::create(cache.join("lock"))
            .with_context(|| format!("cannot write to {cache:?}"))?;
        lock.lock()?;

        let mut tools = Self::from_environment()?;
        tools.pinned.push(downloads.clone());
        tools.pinned.extend(conda::installed(&prefix));
        tools.install_packages(&wanted)?;
        if tools.missing(&wanted).contains(&ETCD)
            && etcd::is_available()
            && let Err(error) = etcd::unpack(&downloads)
        {
            announce("Skipping", &format!("Debian's etcd: {error:#}"));
        }
        let conda = conda::NAMES.iter().find_map(|name| tools.find(name));
        let has_some = tools
            .missing(&wanted)
            .iter()
            .any(|&program| program != ETCD);
        if let Some(conda) = conda.filter(|_| has_some) {
            // conda-forge does not have these versions for every processor.
            match conda::install(&conda, &prefix) {
                Ok(folder) => tools.pinned.push(folder),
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
        let path = env::join_paths(self.folders())?;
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
        Ok(Self {
            system: folders,
            pinned: Vec::new(),
            only_pinned: is_ci(),
        })
    }

    fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        match self.only_pinned {
            true => self.pinned.iter().chain(&self.system),
            false => self.system.iter().chain(&self.pinned),
        }
    }

    /// The place of a program that has been provided.
    pub fn path(&self, name: &str) -> Result<PathBuf> {
        self.find(name)
            .with_context(|| format!("cannot find {name}"))
    }

    /// Puts the programs on a command's `PATH`.
    pub fn expose(&self, command: &mut Command) -> Result<()> {
        command.env("PATH", env::join_paths(self.folders())?);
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
        find_in(self.folders(), name)
    }

    fn missing(&self, programs: &[Program]) -> Vec<Program> {
        let is_missing = |program: &Program| match self.only_pinned && program.is_pinned() {
            true => find_in(self.pinned.iter(), program.0).is_none(),
            false => self.find(program.0).is_none(),
        };
        programs.iter().copied().filter(is_missing).collect()
    }
}

fn find_in<'a>(folders: impl Iterator<Item = &'a PathBuf>, name: &str) -> Option<PathBuf> {
    let executable = |file: fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    let mut candidates = folders.map(|folder| folder.join(name));
    candidates.find(|path| fs::metadata(path).is_ok_and(executable))
}

#[cfg(test)]
mod tests {
    use super::programs::Source::{Debian, Etcd, Kubernetes};
    use super::*;

    fn add_file(folder: &Path, name: &str, mode: u32) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join(name), "").unwrap();
        fs::set_permissions(folder.join(name), PermissionsExt::from_mode(mode)).unwrap();
    }

    #[test]
    fn the_first_executable_file_counts() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["a", "b", "c"].map(|name| root.path().join(name));
        for (folder, mode) in folders.iter().zip([0o644, 0o755, 0o755]) {
            fs::create_dir_all(folder.join("kubectl")).unwrap();
            add_file(folder, "etcd", mode);
        }
        let tools = Tools {
            system: folders[..2].to_vec(),
            pinned: folders[2..].to_vec(),
            only_pinned: false,
        };
        let (etcd, kubectl) = (Program("etcd", Etcd), Program("kubectl", Kubernetes));
        assert_eq!(tools.find("etcd"), Some(folders[1].join("etcd")));
        assert_eq!(tools.missing(&[etcd, kubectl]), [kubectl]);
    }

    #[test]
    fn in_ci_only_the_pinned_version_counts() {
        let root = tempfile::tempdir().unwrap();
        let [system, pinned] = ["system", "pinned"].map(|name| root.path().join(name));
        for name in ["etcd", "kubectl", "nft"] {
            add_file(&system, name, 0o755);
        }
        add_file(&pinned, "etcd", 0o755);
        let tools = Tools {
            system: vec![system],
            pinned: vec![pinned.clone()],
            only_pinned: true,
        };
        let kubectl = Program("kubectl", Kubernetes);
        let wanted = [
            Program("etcd", Etcd),
            kubectl,
            Program("nft", Debian("nftables")),
        ];
        assert_eq!(tools.find("etcd"), Some(pinned.join("etcd")));
        assert_eq!(tools.missing(&wanted), [kubectl]);
    }
}
