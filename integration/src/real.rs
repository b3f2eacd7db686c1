//! A whole cluster, with kubelets, containers and controllers, and Sluice installed by its chart.
//!
//! Tests reach it through the Kubernetes API alone, so they run on either provider:
//!
//! ```text
//! let space = cluster.namespace("example");
//! let web = space.deploy(&App::new("web").replicas(2));
//! cluster.clients.wait_to_reach(web.address, &web.wait_for_ready(2));
//! ```

mod api;
mod app;
mod client;
mod kind;
mod namespaces;
pub mod orders;
mod release;
mod space;
mod supervisor;

use std::env;
use std::fmt::Debug;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

pub use self::api::{Api, Tunnel};
pub use self::app::{App, Pod, Workload};
pub use self::client::{Client, Clients, Connection, Traffic};
use self::kind::Kind;
use self::namespaces::Namespaces;
pub use self::namespaces::node::run_node_if_asked;
pub use self::release::Release;
pub use self::space::Space;
use crate::{sandbox, wait_within};

/// Low, so that a few pods fill several slices.
pub const ENDPOINTS_PER_SLICE: usize = 3;

/// Names the folder of image archives that xtask made.
const IMAGES: &str = "SLUICE_IMAGES";

pub struct Cluster {
    pub api: Api,
    pub nodes: Vec<Node>,
    /// One in a pod and one on the host's network, on each node.
    pub clients: Clients,
    provider: Provider,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub ip: IpAddr,
}

enum Provider {
    Namespaces(Box<Namespaces>),
    Kind(Kind),
}

/// Whether xtask has made the images.
pub fn is_prepared() -> bool {
    env::var_os(IMAGES).is_some()
}

/// Starts a cluster for `work`, and removes it when the process ends.
///
/// The program runs again from its start under a supervisor, so do nothing else before this.
pub fn with_cluster<T>(work: impl FnOnce(&'static Cluster) -> T) -> T {
    let images = PathBuf::from(env::var_os(IMAGES).expect("`cargo xtask cluster` to run this"));
    let archives = ["test-app.tar", "sluice.tar", "drill.tar", "kube-proxy.tar"];
    let archives = archives.map(|name| images.join(name));
    let work = |provider| work(Box::leak(Box::new(Cluster::furnish(provider))));
    if env::var("SLUICE_PROVIDER").is_ok_and(|name| name == "kind") {
        let name = supervisor::enter(|name| Kind::remove(name, &images));
        return work(Provider::Kind(Kind::start(&name, &images, &archives)));
    }
    let name = supervisor::enter(namespaces::janitor());
    sandbox::enter();
    let namespaces = Namespaces::start(&name, &archives);
    let netns = namespaces.control.netns.clone();
    netns.enter(|| work(Provider::Namespaces(Box::new(namespaces))))
}

impl Cluster {
    fn furnish(provider: Provider) -> Self {
        let (api, count) = match &provider {
            Provider::Namespaces(inner) => (inner.api(), inner.nodes.len()),
            Provider::Kind(inner) => (inner.api(), Kind::NODES),
        };
        let nodes = patiently("the nodes to be ready", || {
            let nodes = api.list("/api/v1/nodes");
            match nodes.iter().filter(|node| is_ready(node)).count() == count {
                true => Ok(nodes.iter().map(Node::from).collect::<Vec<_>>()),
                false => Err(api.kubectl(&["get", "nodes"])),
            }
        });
        let cluster = Self {
            clients: Clients::deploy(&api, &nodes),
            api,
            nodes,
            provider,
        };
        cluster.sluice().set_up();
        cluster
    }

    /// A new namespace, which is emptied when it is dropped.
    pub fn namespace(&self, name: &str) -> Space<'_> {
        Space::create(&self.api, name)
    }

    pub fn sluice(&self) -> Release<'_> {
        Release { cluster: self }
    }

    /// The API server's own address, by a name that the nodes look up in DNS.
    pub fn api_server(&self) -> String {
        match &self.provider {
            Provider::Namespaces(_) => Namespaces::api_server(),
            Provider::Kind(kind) => kind.api_server(),
        }
    }

    /// Runs a script of `nft` on a node.
    pub fn nft(&self, node: &Node, script: &str) -> String {
        match &self.provider {
            Provider::Namespaces(inner) => inner.nft(&node.name, script),
            Provider::Kind(_) => Kind::exec(&node.name, &["nft", script]),
        }
    }

    /// Runs `work` while the controller manager, and so the EndpointSlice controller, is stopped.
    pub fn without_controllers<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restart<'a>(&'a Provider);
        impl Drop for Restart<'_> {
            fn drop(&mut self) {
                match self.0 {
                    Provider::Namespaces(inner) => inner.start_controllers(),
                    Provider::Kind(kind) => kind.start_controllers(),
                }
            }
        }
        match &self.provider {
            Provider::Namespaces(inner) => inner.stop_controllers(),
            Provider::Kind(kind) => kind.stop_controllers(),
        }
        let _restart = Restart(&self.provider);
        work()
    }
}

impl From<&Value> for Node {
    fn from(node: &Value) -> Self {
        let mut addresses = items(&node["status"]["addresses"]);
        let internal = addresses.find(|address| address["type"] == "InternalIP");
        let ip = internal.and_then(|address| text(&address["address"]).parse().ok());
        Self {
            name: text(&node["metadata"]["name"]).to_owned(),
            ip: ip.expect("a node with an address"),
        }
    }
}

/// Waits for something that takes kubelets and controllers a while.
#[track_caller]
pub fn patiently<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    // Each attempt costs the API server a request, and the cluster needs the processor.
    let paced = || attempt().inspect_err(|_| sleep(Duration::from_millis(200)));
    wait_within(Duration::from_secs(180), what, paced)
}

/// A file or folder under `deploy/`.
pub fn deploy_path(name: &str) -> PathBuf {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.with_file_name("deploy").join(name)
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, errors] = [output.stdout, output.stderr];
    let [out, errors] = [out, errors].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {out}{errors}");
    out
}

/// The elements of a JSON array, or none.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// For a Node or a Pod.
fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"]).any(|c| c["type"] == "Ready" && c["status"] == "True")
}
