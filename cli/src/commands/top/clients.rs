//! Whose addresses the refused clients have.

use std::collections::HashMap;
use std::net::IpAddr;

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use serde::Serialize;
use sluice_proto::admin::Client;

use crate::cluster::Selection;
use crate::cluster::pod::Pod;
use crate::context::Context;
use crate::error::Result;
use crate::fleet;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Sender {
    /// `namespace/name`
    Pod(String),
    /// The node itself, or any host-network pod on it.
    Node(String),
}

/// A pod is refused by its own node, so only those nodes' pods are listed.
pub async fn identify(
    context: &Context,
    clients: &[(String, Client)],
) -> Result<HashMap<IpAddr, Sender>> {
    let nodes = clients.iter().map(|(node, _)| node).unique();
    let list = async |node: &String| {
        let selection = Selection::default().fields(format!("spec.nodeName={node}"));
        let pods = context.cluster.read::<core::Pod, Pod>(&selection).await;
        // Someone who may read only one namespace still gets the addresses.
        Ok(senders(pods.unwrap_or_default()))
    };
    let lists = fleet::fan_out(context, nodes, list).await?;
    Ok(lists.into_iter().flatten().flatten().collect())
}

/// A pod that has ended may still show an address that another has by now.
pub fn senders(pods: Vec<Pod>) -> Vec<(IpAddr, Sender)> {
    let mut senders = Vec::new();
    for pod in pods.into_iter().filter(|pod| !pod.ended) {
        let sender = match pod.host_network {
            true => Sender::Node(pod.id.node.unwrap_or_default()),
            false => Sender::Pod(format!("{}/{}", pod.namespace, pod.id.name)),
        };
        senders.extend(pod.id.addresses.iter().map(|&ip| (ip, sender.clone())));
    }
    senders
}
