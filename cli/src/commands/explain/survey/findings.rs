//! What is wrong with each Service. The nodes' answers are reduced as they come.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::net::SocketAddr;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::{self as api, Refusal};

use crate::cluster::inventory::Objects;
use crate::cluster::slice::State;
use crate::commands::explain::{cause, symptom};
use crate::error::Result;
use crate::fleet;
use crate::fleet::traffic::{Sum, Totals};
use crate::summary::{Group, Remark, names, remarks};

/// Of the nodes of which a finding is true.
const MOST_NODES: usize = 3;
/// Fewer recent refusals than this may be a load balancer that has yet to catch up.
const FEWEST_REFUSALS: u64 = 10;

/// The likeliest cause of an incident comes first. Many Services lack endpoints on purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    PileUp,
    NodeLost,
    ProbeFailing,
    Unapplied,
    AgentDiffers,
    SlicesLag,
    FrontendLost,
    Refusing,
    Shortfall,
    NoEndpoint,
}

impl Kind {
    /// Whether a change that is under way looks the same.
    fn may_pass(self) -> bool {
        matches!(
            self,
            Self::PileUp | Self::Unapplied | Self::AgentDiffers | Self::SlicesLag
        )
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub message: String,
    #[serde(flatten)]
    nodes: Nodes,
}

#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Nodes {
    /// The first few.
    nodes: Vec<String>,
    node_count: usize,
}

impl Nodes {
    fn add(&mut self, node: &str) {
        self.node_count += 1;
        let place = self.nodes.partition_point(|other| **other < *node);
        if place < MOST_NODES {
            self.nodes.insert(place, node.to_owned());
            self.nodes.truncate(MOST_NODES);
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Nodes { nodes, node_count } = &self.nodes;
        f.write_str(&self.message)?;
        match (nodes.join(", "), node_count - nodes.len()) {
            _ if nodes.is_empty() => Ok(()),
            (nodes, 0) => write!(f, ", on {nodes}"),
            (nodes, more) => write!(f, ", on {nodes} and {more} more"),
        }
    }
}

/// One round of questions, while the answers come in.
pub struct Round {
    inventory: Vec<Objects>,
    now: Timestamp,
    /// By `namespace/name`: what each agent should say.
    digests: HashMap<String, String>,
    of_nodes: BTreeMap<(String, Kind, String), Nodes>,
    totals: Totals,
}

/// What one round has found.
pub struct Look {
    pub findings: BTreeMap<String, Vec<Finding>>,
    pub services: usize,
    /// The Services that kept changing, so that the agents could not be compared with the API.
    pub changing: Vec<String>,
    pub nodes: usize,
    pub unconfirmed: Vec<Group<Remark>>,
    pub incomplete: Vec<Group<Remark>>,
    /// There was no time for the second look that it needed.
    pub is_hasty: bool,
    digests: HashMap<String, String>,
}

impl Round {
    /// `now` is when the inventory was read.
    pub fn new(inventory: Vec<Objects>, now: Timestamp) -> Self {
        let digests = inventory.iter().map(|it| (it.service.id(), digest(it)));
        Self {
            digests: digests.collect(),
            inventory,
            now,
            of_nodes: BTreeMap::new(),
            totals: Totals::default(),
        }
    }

    pub fn add(&mut self, node: &str, summaries: &api::Summaries, traffic: api::Traffic) {
        self.totals.add(node, traffic);
        let mut found = Vec::new();
        let mut matched = 0;
        for summary in &summaries.services {
            let expected = self.digests.get(&summary.service);
            matched += usize::from(expected.is_some());
            let complaints = complaints(summary, expected).into_iter();
            found.extend(complaints.map(|(kind, text)| (summary.service.clone(), kind, text)));
        }
        if matched < self.digests.len() {
            let known: HashSet<_> = summaries.services.iter().map(|it| &it.service).collect();
            for id in self.digests.keys().filter(|id| !known.contains(id)) {
                let message = "the agent does not know it".to_owned();
                found.push((id.clone(), Kind::AgentDiffers, message));
            }
        }
        for key in found {
            self.of_nodes.entry(key).or_default().add(node);
        }
    }

    pub fn finish(mut self, outcomes: &[(&str, Result<()>)]) -> Look {
        let unreachable = fleet::unreachable(outcomes);
        let mut findings = BTreeMap::<_, Vec<_>>::new();
        let mut add = |id, kind, message, nodes| {
            let finding = Finding {
                kind,
                message,
                nodes,
            };
            findings.entry(id).or_default().push(finding);
        };
        for objects in &self.inventory {
            let id = objects.service.id();
            let total = self.totals.take(&id);
            for message in refusals(&total.sum) {
                add(id.clone(), Kind::Refusing, message, Nodes::default());
            }
            let traffic = total.endpoints;
            let symptoms = symptom::symptoms(objects, &traffic, &unreachable, self.now);
            for (kind, message) in of_api(objects, &symptoms) {
                add(id.clone(), kind, message, Nodes::default());
            }
        }
        for ((id, kind, message), nodes) in self.of_nodes {
            add(id, kind, message, nodes);
        }
        let errors = outcomes.iter();
        let errors = errors.filter_map(|(node, it)| Some((*node, it.as_ref().err()?.to_string())));
        let only_in_agents = findings.keys().filter(|id| !self.digests.contains_key(*id));
        Look {
            services: self.inventory.len() + only_in_agents.count(),
            findings,
            incomplete: self.totals.gaps(),
            is_hasty: false,
            changing: Vec::new(),
            nodes: outcomes.len(),
            unconfirmed: remarks(errors),
            digests: self.digests,
        }
    }
}

impl Look {
    pub fn may_pass(&self) -> bool {
        self.findings
            .values()
            .flatten()
            .any(|it| it.kind.may_pass())
    }

    /// Of what may pass, it keeps only what an earlier look has found too.
    pub fn confirmed_by(mut self, earlier: &Self) -> Self {
        for (id, findings) in &mut self.findings {
            let was_found = |kind| {
                let mut found = earlier.findings.get(id).into_iter().flatten();
                found.any(|it| it.kind == kind)
            };
            findings.retain(|it| !it.kind.may_pass() || was_found(it.kind));
            // The agents were asked after the API, which may have moved on each time.
            let is_about_change =
                |it: &mut Finding| matches!(it.kind, Kind::AgentDiffers | Kind::SlicesLag);
            if self.digests.get(id) != earlier.digests.get(id)
                && findings.extract_if(.., is_about_change).count() > 0
            {
                self.changing.push(id.clone());
            }
        }
        self.findings.retain(|_, findings| !findings.is_empty());
        self
    }
}

/// What an agent that has seen the same objects gives.
pub fn digest(objects: &Objects) -> String {
    let service = &objects.service;
    let frontends = service.ports.iter().cartesian_product(&service.cluster_ips);
    let frontends = frontends.map(|(port, &ip)| (port.id(ip), SocketAddr::new(ip, port.number)));
    let frontends = frontends.collect_vec();
    let mut listings = service.listings(&objects.slices);
    listings.retain(|_, endpoint| endpoint.conditions.state() == State::Ready);
    let frontends = frontends.iter().map(|(port, address)| (port, *address));
    api::digest(frontends.chain(listings.into_keys()).collect())
}

fn complaints(summary: &api::ServiceSummary, expected: Option<&String>) -> Vec<(Kind, String)> {
    let mut lost = Vec::new();
    for conflict in &summary.conflicts {
        // Without the address, which for a NodePort differs from node to node.
        let (port, winner) = (conflict.address.port(), &conflict.winner);
        lost.push(format!(
            "the Service {winner} has its frontend on port {port}"
        ));
    }
    for omitted in &summary.omitted {
        let (port, why) = (omitted.address.port(), omitted.reason);
        lost.push(format!(
            "a frontend on port {port} is left out because {why}"
        ));
    }
    let lost = lost.into_iter().unique();
    let mut complaints = lost.map(|text| (Kind::FrontendLost, text)).collect_vec();
    let mut complain = |kind, text: &str| complaints.push((kind, text.to_owned()));
    for shortfall in &summary.shortfalls {
        complain(Kind::Shortfall, &format!("it {shortfall}"));
    }
    match expected {
        None => complain(Kind::AgentDiffers, "the API lacks it, and the agent has it"),
        Some(digest) if *digest == summary.digest => {}
        Some(_) => complain(
            Kind::AgentDiffers,
            "the agent's cluster IPs or ready endpoints differ from the API's",
        ),
    }
    if !summary.applied {
        complain(
            Kind::Unapplied,
            "the agent has not written all of it to the kernel",
        );
    }
    complaints
}

/// A source range is meant to drop, and a lack of endpoints has its own finding.
fn refusals(sum: &Sum) -> impl Iterator<Item = String> {
    sum.recently_refused.iter().filter_map(|(why, &count)| {
        let what = match why {
            Refusal::LocalPolicy => "dropped on nodes without an endpoint, under its Local policy",
            Refusal::UndefinedPort => "sent to a port that it lacks",
            _ => return None,
        };
        let message = format!("{count} packets have just been {what}; `top` names the clients");
        (count >= FEWEST_REFUSALS).then_some(message)
    })
}

fn of_api(objects: &Objects, symptoms: &[symptom::Symptom]) -> Vec<(Kind, String)> {
    let Objects {
        service,
        slices,
        pods,
        ..
    } = objects;
    let mut findings = Vec::new();
    for symptom in symptoms {
        let kind = match symptom.kind {
            symptom::Kind::NodeLost => Kind::NodeLost,
            symptom::Kind::PileUp => Kind::PileUp,
            symptom::Kind::ProbeFailing => Kind::ProbeFailing,
        };
        findings.push((kind, symptom.to_string()));
    }
    for cause in cause::causes(service, slices, pods) {
        let kind = match cause.kind {
            cause::Kind::SliceLags => Kind::SlicesLag,
            _ => Kind::NoEndpoint,
        };
        findings.push((kind, format!("no endpoint for {cause}")));
    }
    let lagging = cause::lagging(service, slices, pods);
    if !lagging.is_empty() {
        let message = format!("the slices lag behind {}", names(&lagging));
        findings.push((Kind::SlicesLag, message));
    }
    findings
}
