//! Whether the API and a node have reached the goal. Whatever is in doubt holds the wait up.

use std::collections::BTreeSet;
use std::fmt;
use std::net::SocketAddr;

use itertools::Itertools;
use serde::Serialize;
use sluice_proto::admin::{self as api, Reason};

use super::connections::Connection;
use crate::cluster::pod::Pod;
use crate::cluster::service::Service;
use crate::cluster::slice::{Slice, State};
use crate::fleet::health::Health;
use crate::summary;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum Goal {
    /// Every node sends new connections to the pod, but those that a Local policy, a hint or its weight rules out
    Routed,
    /// No node does
    Unrouted,
    /// No node does, and no connection to the pod is left
    Drained,
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    Done,
    /// It does not send to the pod, and is not meant to.
    Exempt,
    Holds(String),
    /// Only these hold it up.
    Connected(Vec<Connection>),
}

impl Finding {
    pub fn holds(&self) -> bool {
        matches!(self, Self::Holds(_) | Self::Connected(_))
    }
}

/// The pod, and what the API says of its addresses.
pub struct Subject {
    pub goal: Goal,
    namespace: String,
    /// As last seen, if it is gone.
    pub pod: Pod,
    gone: bool,
    /// The served Services that select it.
    selecting: Vec<Service>,
    own: Vec<Listed>,
    /// Listings of another pod, which has inherited the address or shares the node's.
    foreign: Vec<Listed>,
    /// Every port that it was ever known to have.
    ports: BTreeSet<u16>,
}

struct Listed {
    /// `namespace/name`
    service: String,
    port: api::Port,
    address: SocketAddr,
    state: State,
    has_zero_weight: bool,
}

impl Listed {
    fn is(&self, listing: &api::Listing) -> bool {
        (&self.service, &self.port, self.address)
            == (&listing.service, &listing.port, listing.endpoint.address)
    }
}

impl Subject {
    pub fn new(goal: Goal, namespace: &str, pod: Pod) -> Self {
        Self {
            goal,
            namespace: namespace.to_owned(),
            ports: pod.ports.iter().map(|port| port.number).collect(),
            pod,
            gone: false,
            selecting: Vec::new(),
            own: Vec::new(),
            foreign: Vec::new(),
        }
    }

    /// Takes the pod of that name, and all Services and slices of the namespace.
    pub fn update(&mut self, pod: Option<Pod>, mut services: Vec<Service>, slices: Vec<Slice>) {
        let pod = pod.filter(|pod| pod.id.uid == self.pod.id.uid);
        self.gone = pod.is_none();
        if let Some(mut pod) = pod {
            // A pod that has ended may lose its addresses before the nodes do.
            if pod.id.addresses.is_empty() {
                pod.id.addresses = std::mem::take(&mut self.pod.id.addresses);
            }
            self.pod = pod;
        }
        services.retain(|service| service.unserved.is_none());
        (self.own, self.foreign) = (Vec::new(), Vec::new());
        let mut slices = slices
            .into_iter()
            .into_group_map_by(|slice| slice.service.clone());
        for service in &services {
            let slices = slices.remove(&service.name).unwrap_or_default();
            for ((port, address), endpoint) in service.listings(&slices) {
                let list = match endpoint.pod.is_none() || endpoint.is_pod(&self.pod.id.uid) {
                    _ if !self.pod.id.addresses.contains(&address.ip()) => continue,
                    true => &mut self.own,
                    false => &mut self.foreign,
                };
                list.push(Listed {
                    service: service.id(),
                    port: port.clone(),
                    address,
                    state: endpoint.conditions.state(),
                    has_zero_weight: endpoint.has_zero_weight,
                });
            }
        }
        self.ports
            .extend(self.own.iter().map(|listed| listed.address.port()));
        services.retain(|service| service.selects(&self.pod));
        self.selecting = services;
    }

    pub fn service_names(&self) -> Vec<&str> {
        let ids = self.own.iter().map(|listed| &listed.service);
        let listing = ids.filter_map(|id| Some(id.split_once('/')?.1));
        let selecting = self.selecting.iter().map(|service| &*service.name);
        selecting.chain(listing).unique().collect()
    }

    pub fn may_fall_back(&self) -> bool {
        self.goal != Goal::Routed && self.listed_as(State::Draining).is_some()
    }

    fn listed_as(&self, state: State) -> Option<&str> {
        let listed = self.own.iter().find(|listed| listed.state == state);
        listed.map(|listed| &*listed.service)
    }

    /// What the API itself has against the goal. Without this, nodes that lag could look done.
    pub fn obstacle(&self) -> Option<String> {
        if self.pod.id.addresses.is_empty() {
            return Some("the pod has no address".to_owned());
        }
        let mut selecting = self.selecting.iter().map(Service::id);
        let unlisted = selecting.find(|id| self.own.iter().all(|listed| listed.service != *id));
        if self.goal == Goal::Routed {
            return match (self.listed_as(State::Unusable), unlisted) {
                _ if self.gone => Some("the pod is gone".to_owned()),
                (Some(service), _) => Some(format!("a slice of {service} lists it as not ready")),
                (_, Some(service)) => Some(format!("{service} selects it, and no slice lists it")),
                _ if self.own.is_empty() => Some("no Service selects or lists it".to_owned()),
                _ => None,
            };
        }
        let wants_traffic = |it: &&Listed| it.state == State::Ready && !it.has_zero_weight;
        if let Some(Listed { service, .. }) = self.own.iter().find(wants_traffic) {
            return Some(format!("a slice of {service} lists it as ready"));
        }
        let due = self.pod.ready && !self.pod.deleting && !self.gone;
        let service = self.selecting.first().filter(|_| due)?;
        Some(format!("the pod is ready, and {} selects it", service.id()))
    }

    /// `listings` are the node's, for all of the pod's addresses.
    pub fn judge(&self, health: Health, applied: bool, listings: &[api::Listing]) -> Finding {
        let unapplied = "the agent has not written all that it knows to the kernel";
        if let Some(doubt) = health.doubt().or((!applied).then_some(unapplied)) {
            return Finding::Holds(doubt.to_owned());
        }
        let sends =
            |listing: &&api::Listing| listing.endpoint.pools.values().any(|r| r.gets_traffic());
        let sending = listings.iter().filter(|l| self.may_be_ours(l)).find(sends);
        if let (Goal::Unrouted | Goal::Drained, Some(listing)) = (self.goal, sending) {
            return Finding::Holds(format!("sends {} to it", listing.service));
        }
        let mut finding = Finding::Exempt;
        for listed in &self.own {
            let listing = listings.iter().find(|listing| listed.is(listing));
            let reasons = listing.map(|l| l.endpoint.pools.values().copied().collect_vec());
            let service = &listed.service;
            let in_step = match &reasons {
                Some(reasons) => reasons.iter().all(|&reason| listed.state.allows(reason)),
                None => listed.state == State::Unusable,
            };
            if !in_step {
                return Finding::Holds(format!("has not seen the latest slice of {service}"));
            }
            let reasons = reasons.unwrap_or_default();
            if reasons.contains(&Reason::Suspended) {
                return Finding::Holds(format!("has suspended it in {service}, for now"));
            }
            let by_design = |r: &Reason| {
                matches!(
                    r,
                    Reason::NotLocal | Reason::OtherZone | Reason::OtherNode | Reason::ZeroWeight
                )
            };
            if reasons.iter().any(|reason| reason.gets_traffic()) {
                finding = Finding::Done;
            } else if self.goal == Goal::Routed && !reasons.iter().any(by_design) {
                let why = reasons
                    .first()
                    .map_or("no frontend leads to it", |&r| summary::reason(r));
                return Finding::Holds(format!("does not send {service} to it: {why}"));
            }
        }
        match self.goal {
            Goal::Routed if self.own.is_empty() => Finding::Holds("does not send to it".to_owned()),
            Goal::Routed => finding,
            Goal::Unrouted | Goal::Drained => Finding::Done,
        }
    }

    fn may_be_ours(&self, listing: &api::Listing) -> bool {
        // An unready successor explains no traffic: that would be left over from this pod.
        let mut usable = self.foreign.iter().filter(|l| l.state != State::Unusable);
        let here = listing.service.split('/').next() == Some(&self.namespace);
        !usable.any(|listed| listed.is(listing)) && (here || !self.pod.host_network)
    }

    /// Connections count whether or not they came through a Service.
    pub fn judge_flows(&self, answers: &[api::Flows]) -> Finding {
        let is_open = |flow: &api::Flow| !flow.closed && !flow.closing;
        let counts = |flow: &&api::Flow| {
            let translated = flow.destination != flow.endpoint;
            // On the node's own address, only the port tells whose a connection is.
            let ours = match self.ports.is_empty() {
                _ if !self.pod.host_network => true,
                true => translated,
                false => self.ports.contains(&flow.endpoint.port()),
            };
            ours && is_open(flow) && (flow.replied || translated)
        };
        let flows = answers.iter().flat_map(|answer| &answer.flows);
        let open = flows.filter(counts).map_into().collect_vec();
        // Open flows are listed first, so after a closed one no open one was left out.
        let is_cut = |answer: &api::Flows| answer.omitted > 0 && answer.flows.iter().all(is_open);
        if !open.is_empty() {
            Finding::Connected(open)
        } else if answers.iter().any(is_cut) {
            Finding::Holds("has too many connections to list".to_owned())
        } else {
            Finding::Done
        }
    }
}

#[cfg(test)]
mod tests;
