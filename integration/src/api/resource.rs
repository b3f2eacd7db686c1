//! The kinds of objects that a proxy reads or writes, and their paths.

use serde_json::Value;

/// The namespace of all objects, unless a test says otherwise.
pub const NAMESPACE: &str = "default";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Services,
    Slices,
    Events,
    Nodes,
    ServiceCidrs,
}

impl Resource {
    pub const ALL: [Self; 5] = [
        Self::Services,
        Self::Slices,
        Self::Events,
        Self::Nodes,
        Self::ServiceCidrs,
    ];

    /// The collection's path, in one namespace or in all.
    pub fn path(self, namespace: Option<&str>) -> String {
        let (group, plural, namespaced) = match self {
            Self::Services => ("api/v1", "services", true),
            Self::Slices => ("apis/discovery.k8s.io/v1", "endpointslices", true),
            Self::Events => ("apis/events.k8s.io/v1", "events", true),
            Self::Nodes => ("api/v1", "nodes", false),
            Self::ServiceCidrs => ("apis/networking.k8s.io/v1", "servicecidrs", false),
        };
        match namespace.filter(|_| namespaced) {
            Some(namespace) => format!("/{group}/namespaces/{namespace}/{plural}"),
            None => format!("/{group}/{plural}"),
        }
    }

    /// The path of an object in the usual namespace.
    pub fn named(self, name: &str) -> String {
        format!("{}/{name}", self.path(Some(NAMESPACE)))
    }

    pub fn path_of(self, object: &Value) -> String {
        let metadata = &object["metadata"];
        let name = metadata["name"].as_str().expect("an object with a name");
        format!("{}/{name}", self.path(metadata["namespace"].as_str()))
    }
}
