//! One node's answer, compared with the API and with that node's kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use itertools::{Itertools, iproduct};
use serde::Serialize;
use sluice_proto::admin::{self as api, FrontendKind, Omission, Pool, Reason};

use super::shares::{self, Share};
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
    /// The same. The lists are empty without hashing, weights and slow start.
    pub shares: Vec<Vec<Share>>,
    pub shortfalls: BTreeSet<api::Shortfall>,
    pub differences: Vec<String>,
    /// Why agreement would prove nothing.
    pub doubt: Option<&'static str>,
    pub suspensions: Vec<api::Suspension>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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
    /// Only with hashing, weights or slow start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balance: Option<api::Balance>,
    pub has_endpoints: bool,
    pub has_outside_endpoints: Option<bool>,
    /// The Service that has the address instead.
    pub lost_to: Option<String>,
    /// Why no Service gets the address.
    pub omitted: Option<Omission>,
    /// For a NodePort on localhost: whether the agent, which relays it, listens there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listening: Option<bool>,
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
    let mut differences = missing_frontends(service, routing);
    differences.extend(against_api(listings, &known));
    differences.extend(routing.ports.iter().flat_map(against_kernel));
    let differences = differences.into_iter().unique().take(MOST_DIFFERENCES);
    let frontends = routing.ports.iter().flat_map(|port| frontends(port, alone));
    let traffic = listings.keys().map(|key| traffic(known.get(key).copied()));
    let mut shares = shares::of(routing);
    let shares = listings
        .keys()
        .map(|key| shares.remove(key).unwrap_or_default());
    let pools = routing
        .ports
        .iter()
        .flat_map(|port| port.balancing.values());
    let unapplied = "the agent has not written all of this Service to the kernel";
    View {
        frontends: frontends.collect(),
        traffic: traffic.collect(),
        shares: shares.collect(),
        shortfalls: pools.filter_map(|pool| pool.shortfall).collect(),
        differences: differences.collect(),
        doubt: health.doubt().or((!routing.applied).then_some(unapplied)),
        suspensions: routing.suspensions.clone(),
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
    let member = |endpoint: &api::Endpoint| {
        let reason = endpoint.pools.get(&pool?)?;
        reason.gets_traffic().then_some(endpoint.address)
    };
    port.endpoints.iter().filter_map(member).collect()
}

fn frontends(port: &api::PortRouting, alone: bool) -> impl Iterator<Item = Frontend> {
    let lost = |address: SocketAddr, winner| Frontend {
        port: port.port.clone(),
        address: address.to_string(),
        lost_to: winner,
        ..Frontend::default()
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
            FrontendKind::NodePort if !alone && !is_cluster_ip(port, frontend.address) => {
                format!("*:{}", frontend.address.port())
            }
            _ => frontend.address.to_string(),
        },
        pool: Some(frontend.pool),
        outside_pool: frontend.outside_pool,
        source_ranges: frontend.source_ranges.clone(),
        closed: frontend.closed,
        affinity_seconds: port.affinity_seconds,
        balance: port.balancing.get(&frontend.pool).map(|pool| pool.balance),
        has_endpoints: has_members(frontend.pool),
        has_outside_endpoints: frontend.outside_pool.map(has_members),
        ..lost(frontend.address, None)
    });
    let localhost = port.localhost.iter().map(move |localhost| Frontend {
        kind: Some("NodePort"),
        pool: Some(Pool::Cluster),
        affinity_seconds: port.affinity_seconds,
        has_endpoints: has_members(Pool::Cluster),
        listening: Some(localhost.listening),
        ..lost(localhost.address, None)
    });
    let conflicts = port.conflicts.iter();
    let conflicts = conflicts.map(move |c| lost(c.address, Some(c.winner.clone())));
    let omitted = port.omitted.iter().map(move |omitted| Frontend {
        omitted: Some(omitted.reason),
        ..lost(omitted.address, None)
    });
    served.chain(localhost).chain(conflicts).chain(omitted)
}

fn is_cluster_ip(port: &api::PortRouting, address: SocketAddr) -> bool {
    let mut frontends = port.frontends.iter();
    frontends.any(|f| f.kind == FrontendKind::ClusterIp && f.address.ip() == address.ip())
}

/// External IPs and NodePorts are not compared: they depend on a node's settings.
fn missing_frontends(service: &Service, routing: &api::ServiceRouting) -> Vec<String> {
    let mut known = BTreeSet::new();
    for port in &routing.ports {
        let protocol = &port.port.protocol;
        known.extend(port.frontends.iter().map(|f| (f.address, protocol)));
        known.extend(port.conflicts.iter().map(|c| (c.address, protocol)));
        known.extend(port.omitted.iter().map(|o| (o.address, protocol)));
    }
    let own = &service.cluster_ips;
    let served_family = |ip: &&_| own.iter().any(|&own| family(own) == family(**ip));
    let balancers = service.load_balancer_ips.iter().filter(served_family);
    let wanted = iproduct!(own.iter().chain(balancers), &service.ports);
    let wanted = wanted.map(|(&ip, port)| (SocketAddr::new(ip, port.number), &port.protocol));
    let describe = |(address, protocol)| {
        format!("the API has the frontend {address}/{protocol}, and the agent does not")
    };
    let missing = wanted.filter(|frontend| !known.contains(frontend));
    missing.map(describe).collect()
}

fn against_api(
    listings: &Listings,
    known: &BTreeMap<(&api::Port, SocketAddr), &api::Endpoint>,
) -> Vec<String> {
    let mut differences = Vec::new();
    for (key @ (_, address), endpoint) in listings {
        let state = endpoint.conditions.state();
        let theirs = match known.get(key) {
            None => "does not know it".to_owned(),
            Some(known) => match known.pools.values().find(|&&r| !state.allows(r)) {
                Some(&reason) => format!("says \"{}\"", summary::reason(reason)),
                None => continue,
            },
        };
        let ours = match state {
            State::Ready => "ready",
            State::Draining => "terminating and serving",
            State::Unusable => "not ready",
        };
        differences.push(format!(
            "the API lists {address} as {ours}, and the agent {theirs}"
        ));
    }
    for (_, address) in known.keys().filter(|key| !listings.contains_key(key)) {
        differences.push(format!(
            "the agent has {address}, which the API does not list"
        ));
    }
    differences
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
        let inside = (&slots.endpoints, &slots.slots, Some(frontend.pool));
        let outside = (
            &slots.outside_endpoints,
            &slots.outside_slots,
            frontend.outside_pool,
        );
        for ((slots, counts, pool), capacity, clients) in [
            (inside, CAPACITY, ""),
            (outside, OUTSIDE_CAPACITY, "outside clients of "),
        ] {
            let wanted = members(port, pool);
            let found = BTreeSet::from_iter(slots.iter().copied());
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
            let balancing = pool.and_then(|pool| port.balancing.get(&pool));
            if let Some((share, count)) =
                balancing.and_then(|it| shares::miscounted(it, &found, counts))
            {
                differences.push(format!(
                    "for {clients}{name}, the agent would give {} {} slots, and the kernel has {count}",
                    share.address, share.slots
                ));
            }
        }
    }
    differences
}
