//! Finds the programs that a command needs, and fetches those that are missing.

mod conda;
mod debian;
mod release;

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::Source::{Actionlint, Debian, Etcd, Helm, Kubernetes};
use self::release::Releases;
use crate::process::announce;
use crate::workspace::Workspace;

const KUBERNETES_VERSION: &str = "1.34.3";
const ETCD_VERSION: &str = "3.4.16";
const HELM_VERSION: &str = "4.2.0";
const ACTIONLINT_VERSION: &str = "1.7.12";

/// A program's name, and where to get it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program(&'static str, Source);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    /// Holds the package's name.
    Debian(&'static str),
    Etcd,
    Kubernetes,
    Helm,
    Actionlint,
}

/// A control plane and nodes in namespaces, and the means to look at them.
pub const TEST_BED: &[Program] = &[
    Program("etcd", Etcd),
    Program("kube-apiserver", Kubernetes),
    Program("kubectl", Kubernetes),
    Program("ip", Debian("iproute2")),
    Program("nft", Debian("nftables")),
    Program("nsenter", Debian("util-linux")),
    Program("strace", Debian("strace")),
    Program("unshare", Debian("util-linux")),
];

/// What the virtual machine of `test --kernel` holds: a test bed, and enough to boot.
pub const GUEST: &[Program] = &[
    Program("etcd", Etcd),
    Program("kube-apiserver", Kubernetes),
    Program("cat", Debian("coreutils")),
    Program("conntrack", Debian("conntrack")),
    Program("depmod", Debian("kmod")),
    Program("ip", Debian("iproute2")),
    Program("mkdir", Debian("coreutils")),
    Program("modprobe", Debian("kmod")),
    Program("mount", Debian("mount")),
    Program("nft", Debian("nftables")),
    Program("sh", Debian("dash")),
    Program("strace", Debian("strace")),
    Program("stty", Debian("coreutils")),
    Program("true", Debian("coreutils")),
    Program("unshare", Debian("util-linux")),
];

/// The proxy to compare with, and what it runs.
pub const KUBE_PROXY: &[Program] = &[
    Program("kube-proxy", Kubernetes),
    Program("conntrack", Debian("conntrack")),
    Program("iptables", Debian("iptables")),
];

/// What the cluster suite needs with either provider.
pub const CLUSTER: &[Program] = &[
    Program("helm", Helm),
    Program("kube-proxy", Kubernetes),
    Program("kubectl", Kubernetes),
    Program("nft", Debian("nftables")),
];

/// What turns a test bed into a cluster that runs containers.
pub const NODES: &[Program] = &[
    Program("kube-controller-manager", Kubernetes),
    Program("kube-scheduler", Kubernetes),
    Program("kubelet", Kubernetes),
    Program("containerd", Debian("containerd")),
    Program("runc", Debian("runc")),
    // The CNI plugins are on no `PATH`.
    Program("/usr/lib/cni/ptp", Debian("containernetworking-plugins")),
];

/// For the tests of the dashboard and the alerts.
pub const MONITORING: &[Program] = &[
    Program("kube-controller-manager", Kubernetes),
    Program("prometheus", Debian("prometheus")),
    Program("promtool", Debian("prometheus")),
];

/// For the lints, and for the tests of the release downloads.
pub const CHECKS: &[Program] = &[
    Program("actionlint", Actionlint),
    Program("helm", Helm),
    Program("shellcheck", Debian("shellcheck")),
    CURL,
];

const CURL: Program = Program("curl", Debian("curl"));

/// The folders that hold the programs, in the order of preference.
pub struct Tools {
    folders: Vec<PathBuf>,
}

impl Tools {
    pub fn provide(workspace: &Workspace, groups: &[&[Program]]) -> Result<Self> {
        let wanted = groups.concat();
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
        debian::install(&tools, &tools.missing(&wanted))?;
        if let Some(conda) = conda::find(&tools).filter(|_| !tools.missing(&wanted).is_empty()) {
            // conda-forge does not have these versions for every processor.
            match conda::install(&conda, &prefix) {
                Ok(folder) => tools.folders.push(folder),
                Err(error) => announce("Skipping", &format!("conda-forge: {error:#}")),
            }
        }
        for program in tools.missing(&wanted) {
            debian::install(&tools, &tools.missing(&[CURL]))?;
            Releases::from_environment()?.fetch(program, &downloads).with_context(|| {
                format!("cannot get {}; put it on PATH, or in the folder that KUBEBUILDER_ASSETS names", program.0)
            })?;
        }
        Ok(tools)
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
