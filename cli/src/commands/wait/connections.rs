//! The open connections to a pod. The client's node and the pod's both know each.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use sluice_proto::admin::Flow;

use crate::summary::count;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The protocol and both ends, as the pod sees them. That is the same on every node.
    id: (String, SocketAddr, SocketAddr),
    client: IpAddr,
    is_translated: bool,
}

impl From<&Flow> for Connection {
    fn from(flow: &Flow) -> Self {
        let source = flow.masqueraded_as.unwrap_or(flow.source);
        Self {
            id: (flow.protocol.clone(), source, flow.endpoint),
            client: flow.source.ip(),
            is_translated: flow.destination != flow.endpoint,
        }
    }
}

/// A sentence for each node. A connection counts on the node that has translated it, if one has.
pub fn count_once<'a>(
    nodes: impl Iterator<Item = (&'a str, &'a [Connection])>,
) -> impl Iterator<Item = (&'a str, String)> {
    let all = nodes.flat_map(|(node, its)| its.iter().map(move |one| (node, one)));
    let mut seen = HashSet::new();
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for (node, one) in all.sorted_by_key(|(_, one)| !one.is_translated) {
        if seen.insert(&one.id) {
            by_node.entry(node).or_default().push(one.client);
        }
    }
    by_node.into_iter().map(|(node, clients)| {
        let open = count(clients.len(), "open connection");
        (node, format!("has {open} to it, as from {}", clients[0]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connection(source: &str, destination: &str, masqueraded_as: Option<&str>) -> Connection {
        Connection::from(&Flow {
            protocol: "TCP".into(),
            source: source.parse().unwrap(),
            destination: destination.parse().unwrap(),
            endpoint: "10.1.0.1:8080".parse().unwrap(),
            masqueraded_as: masqueraded_as.map(|address| address.parse().unwrap()),
            replied: true,
            closing: false,
            closed: false,
        })
    }

    #[test]
    fn a_connection_that_two_nodes_know_counts_once() {
        let pods_node = [
            connection("10.2.0.1:1000", "10.1.0.1:8080", None),
            connection("192.168.0.2:7", "10.1.0.1:8080", None),
            connection("10.2.0.1:1001", "10.1.0.1:8080", None),
        ];
        let clients_node = [
            connection("10.2.0.1:1000", "10.96.0.1:80", None),
            connection(
                "203.0.113.1:1000",
                "192.168.0.2:30080",
                Some("192.168.0.2:7"),
            ),
            connection("10.2.0.1:1001", "10.1.0.1:8080", None),
        ];
        let nodes = [("a", &pods_node[..]), ("b", &clients_node)];
        let told = count_once(nodes.into_iter()).map(|(node, text)| format!("{node} {text}"));
        assert_eq!(
            told.collect_vec(),
            [
                "a has 1 open connection to it, as from 10.2.0.1",
                "b has 2 open connections to it, as from 10.2.0.1",
            ]
        );
    }
}
