//! What makes a cluster's nodes.

use super::kind::Kind;
use super::kubectl::Kubectl;
use super::sandboxed::Sandboxed;

pub enum Provider {
    Sandboxed(Box<Sandboxed>),
    Kind(Kind),
}

impl Provider {
    pub fn kubectl(&self) -> Kubectl {
        match self {
            Self::Sandboxed(sandboxed) => sandboxed.kubectl(),
            Self::Kind(kind) => kind.kubectl(),
        }
    }

    pub fn node_count(&self) -> usize {
        match self {
            Self::Sandboxed(sandboxed) => sandboxed.nodes.len(),
            Self::Kind(_) => Kind::NODES,
        }
    }

    pub fn api_server(&self) -> String {
        match self {
            Self::Sandboxed(_) => Sandboxed::api_server(),
            Self::Kind(kind) => kind.api_server(),
        }
    }

    pub fn nft(&self, node: &str, script: &str) -> String {
        match self {
            Self::Sandboxed(sandboxed) => sandboxed.machine(node).node.netns.nft(script),
            Self::Kind(_) => Kind::exec(node, &["nft", script]),
        }
    }

    /// Runs containerd's client on a node.
    pub fn ctr(&self, node: &str, words: &[&str]) {
        match self {
            Self::Sandboxed(sandboxed) => sandboxed.machine(node).ctr(words),
            Self::Kind(_) => drop(Kind::exec(
                node,
                &[&["ctr", "--namespace=k8s.io"], words].concat(),
            )),
        }
    }

    pub fn stop_controllers(&self) {
        match self {
            Self::Sandboxed(sandboxed) => sandboxed.stop_controllers(),
            Self::Kind(kind) => kind.stop_controllers(),
        }
    }

    pub fn start_controllers(&self) {
        match self {
            Self::Sandboxed(sandboxed) => sandboxed.start_controllers(),
            Self::Kind(kind) => kind.start_controllers(),
        }
    }
}
