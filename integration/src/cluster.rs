//! A whole cluster, with kubelets, containers and controllers, and Sluice installed by its chart.
//!
//! Tests reach it through the Kubernetes API alone, so they run on either provider:
//!
//! ```text
//! let space = cluster.namespace("example");
//! let web = space.deploy(&App::new("web").replicas(2));
//! cluster.clients.wait_to_reach(web.address, &web.wait_for_ready(2));
//! ```

mod app;
mod client;
mod kind;
mod kubectl;
mod namespace;
mod objects;
pub mod orders;
mod programs;
mod provider;
mod release;
mod sandboxed;
mod settings;
mod supervisor;

use std::env;
use std::path::PathBuf;

pub use self::app::App;
pub use self::client::{Background, Client, Clients, Connection, Traffic};
use self::kind::Kind;
pub use self::kubectl::{Kubectl, Tunnel};
pub use self::namespace::{Namespace, Workload};
use self::objects::is_ready;
pub use self::objects::{Node, Pod};
pub use self::programs::{deploy_path, run};
use self::provider::Provider;
pub use self::release::Release;
use self::sandboxed::Sandboxed;
pub use self::sandboxed::node::run_node_if_asked;
pub use self::settings::ENDPOINTS_PER_SLICE;
use crate::api::{Api, Resource};
use crate::sandbox;
pub use crate::wait::patiently;

/// Names the folder of image archives that xtask made.
const IMAGES: &str = "SLUICE_IMAGES";

pub struct Cluster {
    /// Has every permission.
    pub api: Api,
    pub kubectl: Kubectl,
    pub nodes: Vec<Node>,
    /// One in a pod and one on the host's network, on each node.
    pub clients: Clients,
    provider: Provider,
}

/// Whether xtask has made the images.
pub fn is_prepared() -> bool {
    env::var_os(IMAGES).is_some()
}

pub fn is_in_kind() -> bool {
    env::var("SLUICE_PROVIDER").is_ok_and(|name| name == "kind")
}

/// Starts a cluster for `work`, and removes it when the process ends.
///
/// The program runs again from its start under a supervisor, so do nothing else before this.
pub fn with_cluster<T>(work: impl FnOnce(&'static Cluster) -> T) -> T {
    let images = PathBuf::from(env::var_os(IMAGES).expect("`cargo xtask cluster` to run this"));
    let archives = ["test-app.tar", "sluice.tar", "drill.tar", "kube-proxy.tar"];
    let archives = archives.map(|name| images.join(name));
    let work = |provider| work(Box::leak(Box::new(Cluster::set_up(provider))));
    if is_in_kind() {
        let name = supervisor::enter(|name| Kind::remove(name, &images));
        return work(Provider::Kind(Kind::start(&name, &images, &archives)));
    }
    let name = supervisor::enter(sandboxed::cleanup());
    sandbox::enter();
    let sandboxed = Sandboxed::start(&name, &archives);
    let netns = sandboxed.control.netns.clone();
    netns.enter(|| work(Provider::Sandboxed(Box::new(sandboxed))))
}

impl Cluster {
    fn set_up(provider: Provider) -> Self {
        let kubectl = provider.kubectl();
        let api = kubectl.api();
        let nodes = patiently("the nodes to be ready", || {
            let nodes = api.list(Resource::Nodes);
            match nodes.iter().filter(|node| is_ready(node)).count() == provider.node_count() {
                true => Ok(nodes.iter().map(Node::from).collect::<Vec<_>>()),
                false => Err(kubectl.run(&["get", "nodes"])),
            }
        });
        let cluster = Self {
            clients: Clients::deploy(&api, &kubectl, &nodes),
            api,
            kubectl,
            nodes,
            provider,
        };
        cluster.sluice().set_up();
        cluster
    }

    /// A new namespace, which is emptied when it is dropped.
    pub fn namespace(&self, name: &str) -> Namespace<'_> {
        Namespace::create(&self.api, &self.kubectl, name)
    }

    pub fn sluice(&self) -> Release<'_> {
        Release {
            api: &self.api,
            kubectl: &self.kubectl,
            nodes: &self.nodes,
            provider: &self.provider,
        }
    }

    /// The API server's own address, by a name that the nodes look up in DNS.
    pub fn api_server(&self) -> String {
        self.provider.api_server()
    }

    /// Runs a script of `nft` on a node.
    pub fn nft(&self, node: &Node, script: &str) -> String {
        self.provider.nft(&node.name, script)
    }

    /// Runs `work` while the controller manager, and so the EndpointSlice controller, is stopped.
    pub fn without_controllers<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restart<'a>(&'a Provider);
        impl Drop for Restart<'_> {
            fn drop(&mut self) {
                self.0.start_controllers();
            }
        }
        self.provider.stop_controllers();
        let _restart = Restart(&self.provider);
        work()
    }
}
