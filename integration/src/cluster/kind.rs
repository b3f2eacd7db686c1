//! The provider that asks kind for a cluster.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::kubectl::Kubectl;
use super::programs::{deploy_path, run};
use super::settings::ENDPOINTS_PER_SLICE;
use crate::wait::patiently;

/// Names another node image than the one in `deploy/kind.yaml`.
const NODE_IMAGE: &str = "KIND_NODE_IMAGE";

const CONTROLLERS: &str = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const CONTROLLERS_ASIDE: &str = "/etc/kubernetes/kube-controller-manager.yaml";

pub struct Kind {
    control_plane: String,
    directory: PathBuf,
}

impl Kind {
    /// As many as `deploy/kind.yaml` lists.
    pub const NODES: usize = 3;

    pub fn start(name: &str, parent: &Path, archives: &[PathBuf]) -> Self {
        let directory = parent.join(name);
        let config = fs::read_to_string(deploy_path("kind.yaml")).expect("read kind.yaml");
        // Tests move nodes to kubeadm's own kube-proxy.
        let config = config.replace("kubeProxyMode: none", "kubeProxyMode: nftables");
        let config = format!(
            "{config}kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    controllerManager:
      extraArgs:
        max-endpoints-per-slice: \"{ENDPOINTS_PER_SLICE}\"\n"
        );
        fs::create_dir_all(&directory).expect("create a directory");
        fs::write(directory.join("kind.yaml"), config).expect("write kind.yaml");
        let mut create = kind(name, &directory);
        create.args(["create", "cluster", "--config=kind.yaml"]);
        if let Some(image) = env::var_os(NODE_IMAGE).filter(|image| !image.is_empty()) {
            create.arg("--image").arg(image);
        }
        run(&mut create);
        for archive in archives {
            run(kind(name, &directory)
                .args(["load", "image-archive"])
                .arg(archive));
        }
        Self {
            control_plane: format!("{name}-control-plane"),
            directory,
        }
    }

    pub fn remove(name: &str, parent: &Path) {
        let directory = parent.join(name);
        run(kind(name, &directory).args(["delete", "cluster"]));
        fs::remove_dir_all(directory).expect("remove a directory");
    }

    pub fn kubectl(&self) -> Kubectl {
        Kubectl::connect(self.directory.join("kubeconfig"), &self.directory)
    }

    pub fn api_server(&self) -> String {
        format!("https://{}:6443", self.control_plane)
    }

    pub fn exec(node: &str, words: &[&str]) -> String {
        run(Command::new("docker").args(["exec", node]).args(words))
    }

    pub fn stop_controllers(&self) {
        let node = &self.control_plane;
        Self::exec(node, &["mv", CONTROLLERS, CONTROLLERS_ASIDE]);
        patiently("the controller manager to stop", || {
            let list = ["crictl", "ps", "--quiet", "--name=kube-controller-manager"];
            let running = Self::exec(node, &list);
            running.trim().is_empty().then_some(()).ok_or(running)
        });
    }

    pub fn start_controllers(&self) {
        Self::exec(&self.control_plane, &["mv", CONTROLLERS_ASIDE, CONTROLLERS]);
    }
}

/// With a kubeconfig of its own, so that the user's stays as it is.
fn kind(name: &str, directory: &Path) -> Command {
    let mut command = Command::new("kind");
    command
        .current_dir(directory)
        .env("KIND_CLUSTER_NAME", name)
        .env("KUBECONFIG", directory.join("kubeconfig"));
    command
}
