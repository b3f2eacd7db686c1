//! Failover's suspensions, merged over the nodes.

use std::fmt;
use std::net::SocketAddr;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::{Evidence, Suspension};

use crate::summary::names;
use crate::terminal::{Page, Tone};

/// An endpoint that some nodes have found dead, on the same evidence.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Suspended {
    service: String,
    address: SocketAddr,
    protocol: String,
    evidence: Evidence,
    observed: bool,
    /// On the first of the nodes, by its clock.
    since: Timestamp,
    nodes: Vec<String>,
}

/// The newest comes first.
pub fn merge<'a>(all: impl Iterator<Item = (&'a str, &'a Suspension)>) -> Vec<Suspended> {
    let groups = all.into_group_map_by(|(_, it)| {
        let endpoint = (&it.service, it.address, &it.port.protocol);
        (endpoint, it.evidence, it.observed)
    });
    let mut merged = Vec::new();
    for (_, mut group) in groups.into_iter().sorted() {
        group.sort_by_key(|(_, it)| it.since);
        let (_, first) = group[0];
        let nodes = group.iter().map(|&(node, _)| node).sorted().dedup();
        merged.push(Suspended {
            service: first.service.clone(),
            address: first.address,
            protocol: first.port.protocol.clone(),
            evidence: first.evidence,
            observed: first.observed,
            since: first.since,
            nodes: nodes.map_into().collect(),
        });
    }
    merged.sort_by_key(|it| std::cmp::Reverse(it.since));
    merged
}

pub fn add_to(page: &mut Page, merged: &[Suspended]) {
    for (heading, observed) in [
        ("Suspended by failover:", false),
        ("Failover only observes, and would suspend:", true),
    ] {
        let items = merged.iter().filter(|it| it.observed == observed);
        page.list(Tone::Warning.on(heading), &items.collect_vec());
    }
}

/// What a node has just done. `at` is by the plugin's clock, and `pod` has the address.
pub fn announce(suspension: &Suspension, pod: Option<&str>, at: Timestamp) -> String {
    let pod = pod.map_or(String::new(), |name| format!(" ({name})"));
    let endpoint = format!("{}/{}{pod}", suspension.address, suspension.port.protocol);
    let (time, evidence) = (time(at), suspension.evidence);
    match (suspension.until, suspension.observed) {
        (None, false) => format!("suspended {endpoint} at {time}: {evidence}"),
        (None, true) => format!("would suspend {endpoint} at {time}: {evidence}"),
        (Some(_), false) => format!("ended the suspension of {endpoint} at {time}"),
        (Some(_), true) => format!("would end the suspension of {endpoint} at {time}"),
    }
}

/// In whole seconds, so that nodes share a line.
fn time(at: Timestamp) -> impl fmt::Display {
    at.strftime("%H:%M:%S UTC")
}

impl fmt::Display for Suspended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{} of {}, on {} since {}: {}",
            self.address,
            self.protocol,
            self.service,
            names(&self.nodes),
            time(self.since),
            self.evidence
        )
    }
}
