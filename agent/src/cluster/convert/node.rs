//! This node's Node.

use sluice_engine::routing::{Change, Node, Update};
use sluice_proto::kubernetes::{self as wire, ObjectMeta};

use super::{Remarks, Resource};
use crate::config::Config;

impl Resource for Node {
    type Wire = wire::Node;

    const KIND: &str = "Node";
    const API: &str = "/api/v1";
    const PLURAL: &str = "nodes";
    const UPDATE: fn(Change<Self>) -> Update = Update::Node;

    fn selector(config: &Config) -> Option<(&'static str, String)> {
        let name = format!("metadata.name={}", config.node_name);
        Some(("fieldSelector", name))
    }

    fn metadata(wire: &mut Self::Wire) -> &mut ObjectMeta {
        &mut wire.metadata
    }

    fn convert(
        wire: &Self::Wire,
        _: &Config,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, String> {
        let listed = &wire.status.addresses;
        let addresses = ["InternalIP", "ExternalIP"].into_iter().flat_map(|kind| {
            let addresses = listed.iter().filter(move |a| a.r#type == kind);
            addresses.map(|address| &address.address)
        });
        let zone = wire.metadata.label("topology.kubernetes.io/zone");
        let zone = zone.filter(|zone| !zone.is_empty());
        let mut taints = wire.spec.taints.iter();
        let doomed = taints.any(|taint| taint.key == "ToBeDeletedByClusterAutoscaler");
        Ok(Some(Self {
            ips: remarks.ips("the address", addresses),
            pod_cidrs: remarks.cidrs("the pod CIDR", &wire.spec.pod_cidrs),
            zone: zone.map(|zone| String::from_utf8_lossy(zone).into_owned()),
            leaving: doomed || wire.metadata.deletion_timestamp.is_some(),
        }))
    }
}
