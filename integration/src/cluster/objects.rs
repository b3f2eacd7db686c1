//! Nodes and pods, as the API server lists them.

use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

use crate::api::Api;
use crate::json::{field, items, text};
use crate::network::plan::TARGET_PORT;

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub ip: IpAddr,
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

/// A pod as it was when it was listed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub ip: Option<IpAddr>,
    pub running: bool,
    pub ready: bool,
    pub terminating: bool,
    pub restarts: u64,
    pub image: String,
}

impl Pod {
    pub fn list(api: &Api, namespace: &str, selector: &str) -> Vec<Self> {
        let path = format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}");
        api.list_at(&path).iter().map(Self::from).collect()
    }

    /// Where the test application listens.
    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.ip.expect("a pod with an address"), TARGET_PORT)
    }
}

impl From<&Value> for Pod {
    fn from(pod: &Value) -> Self {
        let spec = field(pod, "spec");
        let status = field(pod, "status");
        // A pending pod may have no such list yet.
        let containers = match status.get("containerStatuses") {
            None if status["phase"] != "Running" => [].iter(),
            _ => items(&status["containerStatuses"]),
        };
        let restarts = |container: &Value| container["restartCount"].as_u64().expect("a count");
        Self {
            name: text(&pod["metadata"]["name"]).to_owned(),
            node: spec["nodeName"].as_str().unwrap_or_default().to_owned(),
            ip: status["podIP"].as_str().and_then(|ip| ip.parse().ok()),
            running: status["phase"] == "Running",
            ready: is_ready(pod),
            terminating: !pod["metadata"]["deletionTimestamp"].is_null(),
            restarts: containers.map(restarts).sum(),
            image: text(&spec["containers"][0]["image"]).to_owned(),
        }
    }
}

/// For a Node or a Pod. A new one has no conditions.
pub fn is_ready(object: &Value) -> bool {
    let is_ready =
        |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    let conditions = field(object, "status").get("conditions");
    conditions.is_some_and(|conditions| items(conditions).any(is_ready))
}
