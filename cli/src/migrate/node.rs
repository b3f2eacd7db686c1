//! A node, the labels that give it its proxies, and the record of a move that has begun.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// With the value [`SLUICE`], the node runs Sluice in place of kube-proxy.
pub const LABEL: &str = "service-proxy";
pub const SLUICE: &str = "sluice";

/// The node runs kube-proxy, whatever [`LABEL`] says.
pub const KEEP_LABEL: &str = "sluice/keep-kube-proxy";

/// The annotation that holds the [`Record`].
const RECORD: &str = "sluice/migration";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Proxy {
    Sluice,
    KubeProxy,
}

impl Proxy {
    pub fn other(self) -> Self {
        match self {
            Self::Sluice => Self::KubeProxy,
            Self::KubeProxy => Self::Sluice,
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sluice => "Sluice",
            Self::KubeProxy => "kube-proxy",
        })
    }
}

/// What the labels can say. None of these leaves a node without a proxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assignment {
    Only(Proxy),
    Both,
}

impl Assignment {
    pub fn labels(self) -> Value {
        let label = (self != Self::Only(Proxy::KubeProxy)).then_some(SLUICE);
        json!({LABEL: label, KEEP_LABEL: (self == Self::Both).then_some("true")})
    }

    /// One patch of the Node, so that the labels and the record never disagree.
    pub fn patch(self, record: Option<&Record>) -> Value {
        let record = record.map(|record| json!(record).to_string());
        json!({"metadata": {"labels": self.labels(), "annotations": {RECORD: record}}})
    }
}

/// It lasts from a move's first change to its last check.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The paths that have worked. A later run could not tell them from those that never did.
    #[serde(default)]
    pub worked: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub record: Option<Record>,
    pub ready: bool,
    /// Its kubelet has stopped reporting.
    pub lost: bool,
    pub kubelet_version: String,
    pub internal_ips: Vec<IpAddr>,
}

impl Node {
    pub fn is_labelled(&self) -> bool {
        self.labels.get(LABEL).is_some_and(|value| value == SLUICE)
    }
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let status = node.status.unwrap_or_default();
        let mut conditions = status.conditions.iter().flatten();
        let readiness = conditions
            .find(|it| it.type_ == "Ready")
            .map(|it| &*it.status);
        let addresses = status.addresses.iter().flatten();
        let internal = addresses.filter(|address| address.type_ == "InternalIP");
        let annotations = node.metadata.annotations.unwrap_or_default();
        // A record that cannot be read still says that a move has begun.
        let read = |text: &String| serde_json::from_str(text).unwrap_or_default();
        Self {
            name: node.metadata.name.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            record: annotations.get(RECORD).map(read),
            ready: readiness == Some("True"),
            lost: matches!(readiness, None | Some("Unknown")),
            internal_ips: internal.filter_map(|it| it.address.parse().ok()).collect(),
            kubelet_version: status.node_info.unwrap_or_default().kubelet_version,
        }
    }
}
