//! Tables for the kernel to rehearse.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Operation;

use super::{Found, Table};
use crate::routing::{
    Balance, Exposure, Failover, Frontend, Membership, ObjectName, Policy, PortChange, PortId,
    PortName, Route, Shape, Target,
};

/// About as many slots as a batch holds with the smallest socket buffer.
const SLOTS_PER_PART: usize = 1000;

/// The chains and sets of a port with affinity take as much room as this many slots.
const SLOTS_FOR_AFFINITY: usize = 100;

/// Builds a table from nothing, with every kind of rule and element that any Service could need.
pub fn sample(shape: Shape) -> Vec<Operation> {
    let port = port(shape.family);
    build(shape, vec![port])
}

/// Builds a table from nothing for each few of the ports, since a rehearsal is one batch.
/// A port that would not fit alone keeps only its first endpoints, with one slot for each.
pub fn in_parts(
    shape: &Shape,
    ports: impl Iterator<Item = PortChange>,
) -> impl Iterator<Item = Vec<Operation>> {
    let ports = ports.filter(|change| change.port.family == shape.family);
    let parts = ports.batching(|ports| {
        let mut part = Vec::new();
        let mut slots = 0;
        for mut change in ports {
            let frontends = change.route.as_ref().map_or(0, |it| it.frontends.len());
            change.shares = None;
            change.endpoints.truncate(SLOTS_PER_PART / frontends.max(1));
            slots += frontends * (change.endpoints.len() + 1);
            if change
                .route
                .as_ref()
                .is_some_and(|it| it.affinity.is_some())
            {
                slots += SLOTS_FOR_AFFINITY;
            }
            part.push(change);
            if slots >= SLOTS_PER_PART {
                break;
            }
        }
        (!part.is_empty()).then_some(part)
    });
    parts.map(|part| build(shape.clone(), part))
}

fn build(shape: Shape, ports: Vec<PortChange>) -> Vec<Operation> {
    let found = Found::absent(shape.family);
    let table = Table::adopt(shape, ports.into_iter(), &found);
    let mut operations = Vec::new();
    table.resync(found, &mut |unit| operations.extend(unit.operations));
    operations
}

fn port(family: Family) -> PortChange {
    let protocol = Protocol::Tcp;
    let ip = |last: u8| -> IpAddr {
        match family {
            Family::Ip => Ipv4Addr::new(192, 0, 2, last).into(),
            Family::Ip6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last.into()).into(),
        }
    };
    let frontend = |ip| Frontend {
        ip,
        protocol,
        port: 80,
    };
    let route = Route {
        frontends: vec![
            (frontend(ip(1)), Exposure::ClusterIp),
            (frontend(ip(2)), Exposure::LoadBalancer),
        ],
        localhost: Box::default(),
        conflicts: Vec::new(),
        omitted: Box::default(),
        internal_policy: Policy::Cluster,
        external_policy: Policy::Local,
        affinity: Some(Duration::from_secs(1)),
        health_check_port: None,
        failover: Failover::Enabled,
        balance: Balance::default(),
        source_ranges: Some(vec![ip(3).into()]),
    };
    let endpoint = Target {
        ip: ip(4),
        port: 80,
    };
    let membership = Membership {
        in_cluster_pool: true,
        in_local_pool: true,
        serving: true,
        suspended: false,
        wants_traffic: true,
    };
    PortChange {
        port: PortId {
            service: ObjectName::new("default", "sample"),
            family,
            name: PortName {
                protocol,
                name: "".into(),
            },
        },
        route: Some(Arc::new(route)),
        previous: None,
        endpoints: vec![(endpoint, membership)],
        before: Vec::new(),
        shares: None,
    }
}
