//! One node's answer, compared with the API and with that node's kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use itertools::Itertools;
use serde::Serialize;
use sluice_proto::admin::{self as api, FrontendKind, Omission, Pool, Reason};

use crate::cluster::service::{Listings, Service, family};
use crate::cluster::slice::State;
use crate::fleet::health::Health;
use crate::summary::{self, names};

/// A frontend has at most this many slots, and fewer for outside clients. The rest get nothing.
const CAPACITY: usize = 65_536;
const OUTSIDE_CAPACITY: usize = 1024;
const MOST_DIFFERENCES: usize = 10;

#[derive(Debug)]
pub struct View {
    pub frontends: Vec<Frontend>,
    /// One list for each of the API's listings, in their order.
    pub traffic: Vec<Vec<Traffic>>,
    pub differences: Vec<String>,
    /// Why agreement would prove nothing.
    pub doubt: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    #[serde(flatten)]
    pub port: api::Port,
    /// `None` if it is lost or left out.
    pub kind: Option<&'static str>,
    /// A NodePort's IP is `*`, unless only one node is asked.
    pub address: String,
    pub pool: Option<Pool>,
    pub outside_pool: Option<Pool>,
    pub source_ranges: Vec<String>,
    /// It admits nobody: the Service has source ranges, and none of this family.
    pub closed: bool,
    pub affinity_seconds: Option<u64>,
    pub has_endpoints: bool,
    pub has_outside_endpoints: Option<bool>,
    /// The Service that has the address instead.
    pub lost_to: Option<String>,
    /// Why no Service gets the address.
    pub omitted: Option<Omission>,
}

/// What a node does with an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "state", rename_all = "camelCase")]
pub enum Traffic {
    Sent {
        pool: Pool,
        reason: Reason,
    },
    Withheld {
        pool: Pool,
        reason: Reason,
    },
    /// Other Services have all of the port's frontends.
    LostConflict,
    UnknownToAgent,
}

pub fn view(
    service: &Service,
    listings: &Listings,
    routing: &api::ServiceRouting,
    health: Health,
    alone: bool,
) -> View {
    let known = routing.ports.iter().flat_map(|port| {
        let endpoints = port.endpoints.iter();
        endpoints.map(|endpoint| ((&port.port, endpoint.address), endpoint))
    });
    let known: BTreeMap<_, _> = known.collect();
    let differences = missing_frontends(service, routing)
        .chain(against_api(listings, &known))
        .chain(routing.ports.iter().flat_map(against_kernel));
    let unapplied = "the agent has not written all of this Service to the kernel";
    View {
        frontends: routing
            .ports
            .iter()
            .flat_map(|port| frontends(port, alone))
            .collect(),
        traffic: listings
            .keys()
            .map(|key| traffic(known.get(key).copied()))
            .collect(),
        differences: differences.unique().take(MOST_DIFFERENCES).collect(),
        doubt: health.doubt().or((!routing.applied).then_some(unapplied)),
    }
}

fn traffic(endpoint: Option<&api::Endpoint>) -> Vec<Traffic> {
    let one = |(&pool, &reason): (_, &Reason)| match reason.gets_traffic() {
        true => Traffic::Sent { pool, reason },
        false => Traffic::Withheld { pool, reason },
    };
    match endpoint {
        None => vec![Traffic::UnknownToAgent],
        Some(endpoint) if endpoint.pools.is_empty() => vec![Traffic::LostConflict],
        Some(endpoint) => endpoint.pools.iter().map(one).collect(),
    }
}

fn members(port: &api::PortRouting, pool: Option<Pool>) -> BTreeSet<SocketAddr> {
    let is_in = |e: &&api::Endpoint| {
        pool.and_then(|p| e.pools.get(&p))
            .is_some_and(|r| r.gets_traffic())
    };
    port.endpoints
        .iter()
        .filter(is_in)
        .map(|e| e.address)
        .collect()
}

fn frontends(port: &api::PortRouting, alone: bool) -> impl Iterator<Item = Frontend> {
    let lost = |address: SocketAddr, winner| Frontend {
        port: port.port.clone(),
        kind: None,
        address: address.to_string(),
        pool: None,
        outside_pool: None,
        source_ranges: Vec::new(),
        closed: false,
        affinity_seconds: None,
        has_endpoints: false,
        has_outside_endpoints: None,
        lost_to: winner,
        omitted: None,
    };
    let has_members = |pool| !members(port, Some(pool)).is_empty();
    let served = port.frontends.iter().map(move |frontend| Frontend {
        kind: Some(match frontend.kind {
            FrontendKind::ClusterIp => "ClusterIP",
            FrontendKind::LoadBalancer => "LoadBalancer",
            FrontendKind::ExternalIp => "ExternalIP",
            FrontendKind::NodePort => "NodePort",
            FrontendKind::Unknown => "Unknown",
        }),
        address: match frontend.kind {
            FrontendKind::NodePort if !alone => format!("*:{}", frontend.address.port()),
            _ => frontend.address.to_string(),
        },
        pool: Some(frontend.pool),
        outside_pool: frontend.outside_pool,
        source_ranges: frontend.source_ranges.clone(),
        closed: frontend.closed,
        affinity_seconds: port.affinity_seconds,
        has_endpoints: has_members(frontend.pool),
        has_outside_endpoints: frontend.outside_pool.map(has_members),
        ..lost(frontend.address, None)
    });
    let conflicts = port.conflicts.iter();
    let conflicts = conflicts.map(move |c| lost(c.address, Some(c.winner.clone())));
    let omitted = port.omitted.iter().map(move |omitted| Frontend {
        omitted: Some(omitted.reason),
        ..lost(omitted.address, None)
    });
    served.chain(conflicts).chain(omitted)
}

/// External IPs and NodePorts are not compared: they depend on a node's settings.
fn missing_frontends(
    service: &Service,
    routing: &api::ServiceRouting,
) -> impl Iterator<Item = String> {
    let served_family = |ip: &&_| {
        service
            .cluster_ips
            .iter()
            .any(|&own| family(own) == family(**ip))
    };
    let balancers = service.load_balancer_ips.iter().filter(served_family);
    let wanted = service
        .cluster_ips
        .iter()
        .chain(balancers)
        .cartesian_product(&service.ports);
    wanted.filter_map(|(&ip, own)| {
        let (address, protocol) = (SocketAddr::new(ip, own.number), &own.protocol);
        let mut ports = routing
            .ports
            .iter()
            .filter(|p| p.port.protocol == *protocol);
        let known = ports.any(|port| {
            let lost = port.conflicts.iter().map(|conflict| conflict.address);
            let omitted = port.omitted.iter().map(|omitted| omitted.address);
            port.frontends
                .iter()
                .map(|f| f.address)
                .chain(lost)
                .chain(omitted)
                .contains(&address)
        });
        (!known).then(|| {
            format!("the API has the frontend {address}/{protocol}, and the agent does not")
        })
    })
}

fn against_api(
    listings: &Listings,
    known: &BTreeMap<(&api::Port, SocketAddr), &api::Endpoint>,
) -> impl Iterator<Item = String> {
    let listed = listings
        .iter()
        .filter_map(|(key @ (_, address), endpoint)| {
            let state = endpoint.conditions.state();
            let theirs = match known.get(key) {
                None => "does not know it".to_owned(),
                Some(known) => {
                    let reason = known.pools.values().find(|&&r| !state.allows(r))?;
                    format!("says \"{}\"", summary::reason(*reason))
                }
            };
            let ours = match state {
                State::Ready => "ready",
                State::Draining => "terminating and serving",
                State::Unusable => "not ready",
            };
            Some(format!(
                "the API lists {address} as {ours}, and the agent {theirs}"
            ))
        });
    let extra = known.keys().filter(|key| !listings.contains_key(key));
    listed.chain(
        extra.map(|(_, address)| format!("the agent has {address}, which the API does not list")),
    )
}

fn against_kernel(port: &api::PortRouting) -> Vec<String> {
    let mut differences = Vec::new();
    for frontend in &port.frontends {
        let name = format!("{}/{}", frontend.address, port.port.protocol);
        let Some(slots) = &frontend.kernel else {
            differences.push(format!(
                "the agent has the frontend {name}, and the kernel does not"
            ));
            continue;
        };
        for (slots, pool, capacity, clients) in [
            (&slots.endpoints, Some(frontend.pool), CAPACITY, ""),
            (
                &slots.outside_endpoints,
                frontend.outside_pool,
                OUTSIDE_CAPACITY,
                "outside clients of ",
            ),
        ] {
            let (wanted, found) = (
                members(port, pool),
                BTreeSet::from_iter(slots.iter().copied()),
            );
            let list = |a: &BTreeSet<SocketAddr>, b| {
                names(&a.difference(b).map(|a| a.to_string()).collect_vec())
            };
            if !found.is_subset(&wanted) {
                let extra = list(&found, &wanted);
                differences.push(format!(
                    "the kernel sends {clients}{name} to {extra}, and the agent would not"
                ));
            }
            if !wanted.is_subset(&found) && found.len() < capacity {
                let missing = list(&wanted, &found);
                differences.push(format!(
                    "the agent would send {clients}{name} to {missing}, and the kernel does not"
                ));
            }
        }
    }
    differences
}
