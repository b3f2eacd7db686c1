//! The programs that each command needs, and where they come from.

use self::Source::{Actionlint, Debian, Etcd, Helm, Kind, Kubernetes};

pub const KUBERNETES_VERSION: &str = "1.34.3";
pub const ETCD_VERSION: &str = "3.5.16";
pub const HELM_VERSION: &str = "4.2.0";
pub const KIND_VERSION: &str = "0.31.0";
pub const ACTIONLINT_VERSION: &str = "1.7.12";

/// A program's name or a file's absolute path, and where to get it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program(pub &'static str, pub Source);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Holds the package's name.
    Debian(&'static str),
    Etcd,
    Kubernetes,
    Helm,
    Kind,
    Actionlint,
}

impl Program {
    /// Whether one of the versions above is its own.
    pub fn is_pinned(&self) -> bool {
        !matches!(self.1, Debian(_))
    }
}

/// What the agent and the plugin are built with. Every command needs it.
pub const BUILD: &[Program] = &[
    Program("pkg-config", Debian("pkg-config")),
    Program("/usr/include/openssl/ssl.h", Debian("libssl-dev")),
];

/// A control plane and nodes in namespaces, and the means to look at them.
pub const TEST_BED: &[Program] = &[
    ETCD,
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
    ETCD,
    Program("kube-apiserver", Kubernetes),
    Program("kube-proxy", Kubernetes),
    Program("cat", Debian("coreutils")),
    Program("conntrack", Debian("conntrack")),
    Program("cp", Debian("coreutils")),
    Program("depmod", Debian("kmod")),
    Program("env", Debian("coreutils")),
    Program("ip", Debian("iproute2")),
    Program("ipset", Debian("ipset")),
    Program("ln", Debian("coreutils")),
    Program("mkdir", Debian("coreutils")),
    Program("modprobe", Debian("kmod")),
    Program("mount", Debian("mount")),
    Program("nft", Debian("nftables")),
    Program("sh", Debian("dash")),
    Program("strace", Debian("strace")),
    Program("stty", Debian("coreutils")),
    Program("true", Debian("coreutils")),
    Program("unshare", Debian("util-linux")),
    Program("xtables-legacy-multi", Debian("iptables")),
    Program("xtables-nft-multi", Debian("iptables")),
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

pub const KIND: &[Program] = &[Program("kind", Kind)];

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

/// What `ufw` and `firewalld` run on. They themselves are only unpacked.
pub const FIREWALLS: &[Program] = &[
    Program("/usr/bin/python3", Debian("python3")),
    Program("dbus-daemon", Debian("dbus-daemon")),
    Program("mount", Debian("mount")),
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

pub const ETCD: Program = Program("etcd", Etcd);
pub const CURL: Program = Program("curl", Debian("curl"));

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_nodes_run_the_tested_kubernetes() {
        let config = include_str!("../../../deploy/kind.yaml");
        assert!(config.contains(&format!("kindest/node:v{KUBERNETES_VERSION}@sha256:")));
    }
}
