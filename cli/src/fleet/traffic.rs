//! The nodes' traffic, added up. Each answer is added as it comes, so memory ignores their number.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::Serialize;
use sluice_proto::admin::{self as api, Refusal};

use crate::error::Result;
use crate::summary::{Group, Remark, remarks};

/// Of one Service, over all nodes.
pub const MOST_CLIENTS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sum {
    /// Since each agent started.
    pub new: u64,
    pub new_per_second: f64,
    pub open: u64,
    pub unanswered: u64,
    pub abandoned: u64,
    /// Since each agent started.
    pub refused: BTreeMap<Refusal, u64>,
    pub refused_per_second: f64,
    #[serde(skip)]
    pub recently_refused: BTreeMap<Refusal, u64>,
}

impl Sum {
    fn add(&mut self, counts: &api::Counts, recent_seconds: f64) {
        // An agent that has just started would turn one connection into a high rate.
        let rate = |count: u64| count as f64 / recent_seconds.max(1.0);
        self.new += counts.new;
        self.new_per_second += rate(counts.recently_new);
        self.open += counts.open;
        self.unanswered += counts.unanswered;
        self.abandoned += counts.abandoned;
        for (&why, count) in &counts.refused {
            *self.refused.entry(why).or_default() += count;
        }
        for (&why, &count) in &counts.recently_refused {
            *self.recently_refused.entry(why).or_default() += count;
            self.refused_per_second += rate(count);
        }
    }

    pub fn all_refused(&self) -> u64 {
        self.refused.values().sum()
    }

    /// The connections for which the endpoint owes an answer.
    pub fn stuck(&self) -> u64 {
        self.unanswered + self.abandoned
    }
}

/// By address and protocol.
pub type Endpoints = BTreeMap<(SocketAddr, String), Sum>;

#[derive(Debug, Default)]
pub struct ServiceSum {
    pub sum: Sum,
    pub endpoints: Endpoints,
    /// Those with the most packets, each after the node that refused it.
    pub clients: Vec<(String, api::Client)>,
    pub omitted_clients: usize,
}

#[derive(Debug, Default)]
pub struct Totals {
    /// By `namespace/name`.
    pub services: BTreeMap<String, ServiceSum>,
    /// Each node whose counts are not whole, and why.
    gaps: Vec<(String, String)>,
}

impl Totals {
    pub fn gaps(&self) -> Vec<Group<Remark>> {
        remarks(self.gaps.iter().map(|(node, why)| (&**node, why)))
    }

    pub fn add(&mut self, node: &str, traffic: api::Traffic) {
        let gaps = gaps(&traffic).into_iter();
        self.gaps.extend(gaps.map(|why| (node.to_owned(), why)));
        for service in traffic.services {
            let total = self.services.entry(service.service).or_default();
            total.sum.add(&service.counts, traffic.recent_seconds);
            for endpoint in service.endpoints {
                let key = (endpoint.address, endpoint.protocol);
                let sum = total.endpoints.entry(key).or_default();
                sum.add(&endpoint.counts, traffic.recent_seconds);
            }
            total.add_clients(node, service.clients);
        }
    }

    /// For a command whose answer stands without the traffic.
    pub fn add_or_note(&mut self, node: &str, answer: Result<api::Traffic>) {
        match answer {
            Ok(traffic) => self.add(node, traffic),
            Err(error) => self.gaps.push((node.to_owned(), error.to_string())),
        }
    }

    /// It is empty for a Service without traffic.
    pub fn take(&mut self, id: &str) -> ServiceSum {
        self.services.remove(id).unwrap_or_default()
    }
}

impl ServiceSum {
    fn add_clients(&mut self, node: &str, clients: Vec<api::Client>) {
        let clients = clients.into_iter().map(|it| (node.to_owned(), it));
        self.clients.extend(clients);
        self.clients
            .sort_by_key(|(_, it)| (Reverse(it.packets), it.address, it.destination));
        self.omitted_clients += self.clients.len().saturating_sub(MOST_CLIENTS);
        self.clients.truncate(MOST_CLIENTS);
    }
}

fn gaps(traffic: &api::Traffic) -> Vec<String> {
    let mut gaps = Vec::new();
    if traffic.uncounted > 0 {
        gaps.push("some connections or refusals did not fit into the kernel's counters".to_owned());
    }
    if traffic.omitted_flows > 0 {
        gaps.push("some open connections were too many to count".to_owned());
    }
    for why in &traffic.clients_omitted {
        gaps.push(format!(
            "the kernel's list of clients is full for \"{why}\""
        ));
    }
    gaps
}
