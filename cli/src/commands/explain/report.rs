//! All nodes' views, merged.

use std::net::SocketAddr;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::{self as api, Pool, Reason};

use super::cause::{self, Cause};
use super::compare::{Frontend, Traffic, View};
use super::shares::{self, Share};
use super::symptom::{self, Symptom};
use crate::bypass;
use crate::cluster::inventory::Objects;
use crate::cluster::slice::{Conditions, PodRef};
use crate::error::Result;
use crate::fleet::{self, traffic::Totals};
use crate::summary::{self, Group, Remark, count, group, names};
use crate::suspensions::{self, Suspended};
use crate::terminal::{Page, Report, Span, Tone};

const FRONTEND_HEADER: [&str; 5] = ["PORT", "FRONTEND", "KIND", "NODES", "LEADS TO"];
const ENDPOINT_HEADER: [&str; 8] = [
    "PORT",
    "ENDPOINT",
    "POD",
    "NODE",
    "READY",
    "SERVING",
    "TERMINATING",
    "TRAFFIC",
];

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    service: String,
    nodes_asked: usize,
    nodes_answered: usize,
    frontends: Vec<Group<Frontend>>,
    endpoints: Vec<Endpoint>,
    suspensions: Vec<Suspended>,
    /// Of ports without an endpoint.
    causes: Vec<Cause>,
    /// Of endpoints that seem not to work.
    symptoms: Vec<Symptom>,
    /// Why nodes do not balance as the Service asks.
    shortfalls: Vec<Group<Remark>>,
    lagging_pods: Vec<String>,
    disagreements: Vec<Group<Remark>>,
    unconfirmed: Vec<Group<Remark>>,
    /// The nodes whose connections are not all known.
    traffic_unknown: Vec<Group<Remark>>,
    pub caveats: Vec<String>,
    #[serde(skip)]
    pub all: bool,
}

#[derive(Debug, Serialize)]
struct Endpoint {
    #[serde(flatten)]
    port: api::Port,
    address: SocketAddr,
    pod: Option<PodRef>,
    node: Option<String>,
    conditions: Conditions,
    traffic: Vec<Group<Traffic>>,
    /// Only with hashing, weights or slow start.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shares: Vec<Group<Share>>,
}

impl Explanation {
    /// `now` is when the objects were read.
    pub fn new(
        objects: &Objects,
        answers: &[(&str, Result<View>)],
        mut totals: Totals,
        now: Timestamp,
    ) -> Self {
        let Objects {
            service,
            slices,
            pods,
            ..
        } = objects;
        let views = answers
            .iter()
            .filter_map(|(node, view)| Some((*node, view.as_ref().ok()?)));
        let views = views.collect_vec();
        let listings = service.listings(slices).into_iter().enumerate();
        let endpoints = listings.map(|(index, ((port, address), endpoint))| Endpoint {
            port: port.clone(),
            address,
            pod: endpoint.pod.clone(),
            node: endpoint.node.clone(),
            conditions: endpoint.conditions,
            traffic: gather(&views, |view| view.traffic[index].clone()),
            shares: gather(&views, |view| view.shares[index].clone()),
        });
        let doubts = answers.iter().filter_map(|(node, answer)| match answer {
            Ok(view) => Some((*node, Remark::from(view.doubt?))),
            Err(error) => Some((*node, error.to_string().into())),
        });
        let suspended = views
            .iter()
            .flat_map(|&(node, view)| view.suspensions.iter().map(move |it| (node, it)));
        let mut frontends = gather(&views, |view| view.frontends.clone());
        frontends.sort_by(|a, b| a.what.cmp(&b.what));
        let traffic = totals.take(&service.id()).endpoints;
        Self {
            service: service.id(),
            nodes_asked: answers.len(),
            nodes_answered: views.len(),
            frontends,
            endpoints: endpoints.collect(),
            suspensions: suspensions::merge(suspended),
            causes: cause::causes(service, slices, pods),
            symptoms: symptom::symptoms(objects, &traffic, &fleet::unreachable(answers), now),
            shortfalls: gather(&views, |view| {
                let all = view.shortfalls.iter();
                all.map(|shortfall| format!("it {shortfall}").into())
                    .collect()
            }),
            lagging_pods: cause::lagging(service, slices, pods),
            disagreements: gather(&views, |view| view.differences.iter().map_into().collect()),
            unconfirmed: group(doubts),
            traffic_unknown: totals.gaps(),
            caveats: Vec::new(),
            all: false,
        }
    }

    /// Whether a second look may find less. A lost node explains a pile, and is slow to ask.
    pub fn may_pass(&self) -> bool {
        let has = |kind| self.symptoms.iter().any(|symptom| symptom.kind == kind);
        self.has_differences() || has(symptom::Kind::PileUp) && !has(symptom::Kind::NodeLost)
    }

    fn has_differences(&self) -> bool {
        !self.disagreements.is_empty() || !self.lagging_pods.is_empty()
    }

    pub fn is_sound(&self) -> bool {
        let mut frontends = self.frontends.iter().map(|group| &group.what);
        let lost = frontends.any(|what| what.lost_to.is_some() || what.omitted.is_some());
        let has_trouble =
            !self.causes.is_empty() || !self.symptoms.is_empty() || !self.shortfalls.is_empty();
        !has_trouble && self.unconfirmed.is_empty() && !self.has_differences() && !lost
    }

    fn place(&self, nodes: &[String]) -> String {
        match nodes.len() {
            all if all == self.nodes_asked && all > 1 => "all".to_owned(),
            ..=2 => names(nodes),
            many => count(many, "node"),
        }
    }

    fn frontend_row(&self, Group { what, nodes }: &Group<Frontend>) -> Vec<Span> {
        let lead = |pool, filled| match (pool, filled) {
            (Some(Pool::Local), true) => "the node's own endpoints",
            (Some(Pool::Local), false) => "nothing (Local policy)",
            (_, true) => "endpoints",
            (_, false) => "nothing",
        };
        let mut parts = vec![lead(what.pool, what.has_endpoints).to_owned()];
        if let Some(filled) = what.has_outside_endpoints {
            parts.push(format!("from outside: {}", lead(what.outside_pool, filled)));
        }
        parts.extend(what.balance.and_then(shares::describe).map(str::to_owned));
        parts.extend(what.affinity_seconds.map(|s| format!("sticky for {s} s")));
        if !what.source_ranges.is_empty() {
            parts.push(format!("only from {}", names(&what.source_ranges)));
        }
        if what.listening == Some(true) {
            parts.push("relayed by the agent".to_owned());
        }
        let leads = if let Some(winner) = &what.lost_to {
            Tone::Bad.on(format!("lost conflict: the Service {winner} has it"))
        } else if let Some(omission) = what.omitted {
            Tone::Bad.on(format!("left out: {omission}"))
        } else if what.closed {
            Tone::Warning.on("closed to all: loadBalancerSourceRanges has no range of this family")
        } else if what.has_endpoints && what.listening == Some(false) {
            Tone::Warning.on("not relayed: the port is taken, or left to a host-network pod")
        } else if what.has_endpoints {
            parts.join("; ").into()
        } else {
            Tone::Warning.on(parts.join("; "))
        };
        let (port, kind) = (port_label(&what.port), what.kind.unwrap_or("-"));
        vec![
            port.into(),
            Span::from(&what.address),
            kind.into(),
            self.place(nodes).into(),
            leads,
        ]
    }

    /// Such as `Local: no from 3 nodes (Local policy)`.
    fn phrase(&self, Group { what, nodes }: &Group<Traffic>, name_pool: bool) -> String {
        let mut words = Vec::new();
        if name_pool && let Some(pool) = what.pool() {
            words.push(format!("{pool:?}:"));
        }
        words.push(if what.is_sent() { "yes" } else { "no" }.to_owned());
        if nodes.len() < self.nodes_asked {
            words.push(format!("from {}", self.place(nodes)));
        }
        words.extend(what.why().map(|why| format!("({why})")));
        words.join(" ")
    }

    fn endpoint_row(&self, endpoint: &Endpoint) -> Vec<Span> {
        let groups = endpoint.traffic.iter();
        let several_pools = !groups.clone().filter_map(|g| g.what.pool()).all_equal();
        let groups = groups.sorted_by_key(|group| (group.what.pool(), group.what));
        let phrases = groups.map(|g| self.phrase(g, several_pools)).join("; ");
        let traffic = match endpoint.is_used() {
            _ if endpoint.traffic.is_empty() => Tone::Warning.on("unknown"),
            true => Tone::Good.on(phrases),
            false => Tone::Warning.on(phrases),
        };
        vec![
            port_label(&endpoint.port).into(),
            Tone::Plain.on(endpoint.address),
            endpoint.pod.as_ref().map_or("-", |pod| &pod.name).into(),
            endpoint.node.as_deref().unwrap_or("-").into(),
            Tone::Plain.on(endpoint.conditions.ready),
            Tone::Plain.on(endpoint.conditions.serving),
            Tone::Plain.on(endpoint.conditions.terminating),
            traffic,
        ]
    }

    /// Such as `25.0 % (weight 100) from 3 nodes`.
    fn share_cell(&self, endpoint: &Endpoint) -> Span {
        let mut pools = endpoint
            .traffic
            .iter()
            .filter_map(|group| group.what.pool());
        let name_pool = !pools.all_equal();
        let phrase = |Group { what, nodes }: &Group<Share>| {
            let mut words = vec![what.to_string()];
            if name_pool {
                words.insert(0, format!("{:?}:", what.pool));
            }
            if nodes.len() < self.nodes_asked {
                words.push(format!("from {}", self.place(nodes)));
            }
            words.join(" ")
        };
        match &endpoint.shares[..] {
            [] => "-".into(),
            shares => shares.iter().map(phrase).join("; ").into(),
        }
    }

    fn add_endpoints(&self, page: &mut Page, most: usize) {
        let mut endpoints = self.endpoints.iter().collect_vec();
        if endpoints.len() > most {
            endpoints.sort_by_key(|endpoint| endpoint.is_used());
        }
        let mut header = ENDPOINT_HEADER.to_vec();
        let mut rows = endpoints.iter().map(|e| self.endpoint_row(e)).collect_vec();
        if endpoints.iter().any(|endpoint| !endpoint.shares.is_empty()) {
            header.push("SHARE");
            for (row, endpoint) in rows.iter_mut().zip(endpoints) {
                row.push(self.share_cell(endpoint));
            }
        }
        page.abridged_table(&header, rows, most);
    }
}

impl Endpoint {
    fn is_used(&self) -> bool {
        self.traffic.iter().any(|group| group.what.is_sent())
    }
}

impl Traffic {
    fn is_sent(self) -> bool {
        matches!(self, Self::Sent { .. })
    }

    fn pool(self) -> Option<Pool> {
        match self {
            Self::Sent { pool, .. } | Self::Withheld { pool, .. } => Some(pool),
            Self::LostConflict | Self::UnknownToAgent => None,
        }
    }

    fn why(self) -> Option<&'static str> {
        Some(match self {
            Self::Sent { reason, .. } if reason != Reason::Ready => summary::reason(reason),
            Self::Sent { .. } => return None,
            Self::Withheld { reason, .. } => summary::reason(reason),
            Self::LostConflict => "lost conflict",
            Self::UnknownToAgent => "unknown to the agent",
        })
    }
}

fn gather<T: Ord>(views: &[(&str, &View)], pick: impl Fn(&View) -> Vec<T>) -> Vec<Group<T>> {
    let facts = views
        .iter()
        .flat_map(|&(node, view)| pick(view).into_iter().map(move |fact| (node, fact)));
    group(facts)
}

fn port_label(port: &api::Port) -> String {
    match &*port.port_name {
        "" => port.protocol.clone(),
        name => format!("{name}/{}", port.protocol),
    }
}

impl Report for Explanation {
    fn add_to(&self, page: &mut Page) {
        page.line(Tone::Strong.on(format!("Service {}", self.service)));
        let most = match self.all {
            true => usize::MAX,
            false => Page::MOST_ITEMS,
        };
        let rows = self.frontends.iter().map(|f| self.frontend_row(f));
        page.abridged_table(&FRONTEND_HEADER, rows.collect(), most);
        self.add_endpoints(page, most);
        suspensions::add_to(page, &self.suspensions);
        page.list(Tone::Bad.on("No endpoint gets traffic:"), &self.causes);
        page.list(Tone::Bad.on("Endpoints in trouble:"), &self.symptoms);
        page.list(
            Tone::Bad.on("Not balanced as the Service asks:"),
            &self.shortfalls,
        );
        page.list(
            Tone::Bad.on("The slices lag behind these pods:"),
            &self.lagging_pods,
        );
        page.list(Tone::Bad.on("Nodes that disagree:"), &self.disagreements);
        page.list(
            Tone::Bad.on("Nodes that are not confirmed:"),
            &self.unconfirmed,
        );
        page.list(
            Tone::Warning.on("Nodes whose connections are not all known:"),
            &self.traffic_unknown,
        );
        let troubled = self.disagreements.iter().chain(&self.unconfirmed);
        let troubled = troubled.flat_map(|group| &group.nodes).unique().count();
        let (agreeing, asked) = (self.nodes_asked - troubled, count(self.nodes_asked, "node"));
        let (tone, but) = match (troubled, &self.symptoms[..]) {
            (0, []) => (Tone::Good, ""),
            (_, []) => (Tone::Bad, ""),
            _ => (Tone::Bad, ", but some endpoints are in trouble"),
        };
        page.gap();
        page.line(tone.on(format!(
            "API, agent and kernel agree on {agreeing} of {asked}{but}."
        )));
        bypass::add_to(page, &self.caveats);
    }
}
