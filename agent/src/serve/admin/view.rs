//! Routing's state, in the admin API's terms.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Instant;

use jiff::Timestamp;
use sluice_engine::failover::Suspension;
use sluice_engine::routing::{
    Exposure, Frontend, Hash, ObjectName, Policy, PoolShares, PortId, Route, Snapshot, Target,
};
use sluice_proto::admin as api;
use sluice_proto::netlink::Protocol;

use crate::observe::ip_family;
use crate::observe::journal::Record;
use crate::serve::relay::Listening;

/// The Service that has each frontend which another loses.
pub type Winners = HashMap<Frontend, ObjectName>;

/// Without the kernel's side. The frontends are in the order of the route's.
pub fn port_routing(
    snapshot: &Snapshot,
    winners: &Winners,
    listening: &Listening,
) -> api::PortRouting {
    let route = &*snapshot.route;
    let localhost = route.localhost.iter().map(|&at| {
        let address = at.into();
        api::Localhost {
            address,
            listening: listening.on(address),
        }
    });
    let frontends = route.frontends.iter();
    let pools: Vec<_> = route.pools().collect();
    let targets = snapshot.memberships.targets();
    api::PortRouting {
        port: port(&snapshot.port),
        affinity_seconds: route.affinity.map(|timeout| timeout.as_secs()),
        frontends: frontends
            .map(|&(at, exposure)| frontend(route, at, exposure))
            .collect(),
        localhost: localhost.collect(),
        conflicts: conflicts(route, winners).collect(),
        omitted: omitted(route).collect(),
        balancing: balancing(snapshot),
        endpoints: targets
            .map(|target| endpoint(snapshot, target, &pools))
            .collect(),
    }
}

fn balancing(snapshot: &Snapshot) -> BTreeMap<api::Pool, api::PoolBalance> {
    let Snapshot { route, shares, .. } = snapshot;
    let mut pools = BTreeMap::new();
    if let Some(shares) = shares {
        for policy in route.pools() {
            pools.insert(pool(policy), pool_balance(route, shares.of(policy)));
        }
    }
    pools
}

fn pool_balance(route: &Route, pool: &PoolShares) -> api::PoolBalance {
    let members = pool.members.iter().zip(pool.counts());
    let shares = members.map(|(member, slots)| api::Share {
        address: member.target.into(),
        slots,
        weight: member.weight,
        slow_start_percent: member.slow_start_percent(),
    });
    api::PoolBalance {
        balance: match route.balance.hash.filter(|_| pool.shortfall.is_none()) {
            None => api::Balance::Random,
            Some(Hash::Client) => api::Balance::HashClient,
            Some(Hash::Flow) => api::Balance::HashFlow,
        },
        shortfall: pool.shortfall,
        shares: shares.collect(),
    }
}

pub fn conflicts(route: &Route, winners: &Winners) -> impl Iterator<Item = api::Conflict> {
    // A port whose step is still to come can list a frontend that nobody has any more.
    route.conflicts.iter().filter_map(|&at| {
        Some(api::Conflict {
            address: at.into(),
            winner: winners.get(&at)?.to_string(),
        })
    })
}

pub fn omitted(route: &Route) -> impl Iterator<Item = api::Omitted> {
    route.omitted.iter().map(|&(at, reason)| api::Omitted {
        address: at.into(),
        reason,
    })
}

pub fn listing(snapshot: &Snapshot, target: Target) -> api::Listing {
    let pools: Vec<_> = snapshot.route.pools().collect();
    api::Listing {
        service: snapshot.port.service.to_string(),
        port: port(&snapshot.port),
        endpoint: endpoint(snapshot, target, &pools),
    }
}

pub fn entry(record: &Record) -> api::Entry {
    let entry = &record.entry;
    let moves = entry.moves.iter().map(|step| api::Move {
        port: port(&step.port),
        address: step.target.into(),
        pool: pool(step.pool),
        entered: step.reason.gets_traffic(),
        reason: step.reason,
    });
    api::Entry {
        sequence: record.sequence,
        service: entry.service.to_string(),
        object: entry.origin.as_ref().map(|origin| api::Object {
            kind: origin.kind.to_owned(),
            name: origin.name.to_string(),
            resource_version: origin.version.clone(),
            deleted: origin.deleted,
        }),
        received: record.received,
        applied: record.took.map(|took| record.received + took),
        wrote: entry.wrote,
        rerouted: entry.rerouted,
        moves: moves.collect(),
        omitted_moves: entry.omitted_moves,
        suspension: entry
            .suspension
            .as_ref()
            .map(|it| Box::new(suspension(it, (entry.received, record.received)))),
    }
}

pub fn suspensions(lasting: &[Suspension]) -> Vec<api::Suspension> {
    let clocks = (Instant::now(), Timestamp::now());
    lasting.iter().map(|it| suspension(it, clocks)).collect()
}

/// The pair is one moment by both clocks, at or after the suspension's times.
fn suspension(suspension: &Suspension, (instant, wall): (Instant, Timestamp)) -> api::Suspension {
    let time = |at| wall - (instant - at);
    api::Suspension {
        service: suspension.port.service.to_string(),
        port: port(&suspension.port),
        address: suspension.target.into(),
        evidence: suspension.evidence,
        since: time(suspension.since),
        until: suspension.until.map(time),
        observed: suspension.observed,
    }
}

pub fn slots(lanes: [Vec<Target>; 2]) -> api::Slots {
    let [(endpoints, slots), (outside_endpoints, outside_slots)] = lanes.map(|targets| {
        let (mut distinct, mut counts) = (Vec::new(), BTreeMap::<SocketAddr, u32>::new());
        for target in targets {
            let count = counts.entry(target.into()).or_default();
            *count += 1;
            if *count == 1 {
                distinct.push(target.into());
            }
        }
        counts.retain(|_, count| *count > 1);
        (distinct, counts)
    });
    api::Slots {
        endpoints,
        outside_endpoints,
        slots,
        outside_slots,
    }
}

fn frontend(route: &Route, frontend: Frontend, exposure: Exposure) -> api::Frontend {
    let (main, outside) = route.pools_of(exposure);
    let ranges = route.guard(exposure).unwrap_or_default();
    api::Frontend {
        address: frontend.into(),
        kind: match exposure {
            Exposure::ClusterIp => api::FrontendKind::ClusterIp,
            Exposure::LoadBalancer => api::FrontendKind::LoadBalancer,
            Exposure::ExternalIp => api::FrontendKind::ExternalIp,
            Exposure::NodePort => api::FrontendKind::NodePort,
        },
        pool: pool(main),
        outside_pool: outside.map(pool),
        source_ranges: ranges.iter().map(ToString::to_string).collect(),
        closed: route.guard(exposure).is_some_and(<[_]>::is_empty),
        kernel: None,
    }
}

fn endpoint(snapshot: &Snapshot, target: Target, pools: &[Policy]) -> api::Endpoint {
    let reason = |&policy| (pool(policy), snapshot.memberships.reason(target, policy));
    api::Endpoint {
        address: target.into(),
        pools: pools.iter().map(reason).collect(),
    }
}

pub fn port(id: &PortId) -> api::Port {
    api::Port {
        port_name: id.name.name.to_string(),
        protocol: protocol(id.name.protocol),
        family: ip_family(id.family).to_owned(),
    }
}

pub fn protocol(protocol: Protocol) -> String {
    protocol.to_string().to_uppercase()
}

pub fn pool(policy: Policy) -> api::Pool {
    match policy {
        Policy::Cluster => api::Pool::Cluster,
        Policy::Local => api::Pool::Local,
    }
}

#[cfg(test)]
mod tests {
    use sluice_engine::routing::fixtures::{ip, name, put_service, routing, service};
    use sluice_engine::routing::{Change, Update};

    use super::*;

    #[test]
    fn a_conflict_ends_with_its_winner_although_the_losers_step_is_still_to_come() {
        let mut routing = routing();
        for (created, named) in [(1, "winner"), (2, "loser")] {
            let mut rival = service(&format!("10.96.0.{created}"));
            rival.created = created;
            rival.external_ips = vec![ip("203.0.113.1")];
            routing.apply(put_service(named, rival));
        }
        routing.begin(Update::Services(Change::Remove(name("loser"))), 0);
        routing.apply(Update::Services(Change::Remove(name("winner"))));
        let ports = Vec::from_iter(routing.snapshots());
        let loser = ports.iter().find(|it| !it.route.conflicts.is_empty());
        let winners = routing.winners(&ports);
        assert_eq!(conflicts(&loser.unwrap().route, &winners).count(), 0);
    }
}
