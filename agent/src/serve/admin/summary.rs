//! A few words on each Service.

use itertools::Itertools;
use sluice_engine::routing::{Exposure, ObjectName, Snapshot};
use sluice_proto::admin as api;

use super::view::{self, Winners};

pub fn of(
    mut ports: Vec<Snapshot>,
    winners: &Winners,
    is_applied: impl Fn(&ObjectName) -> bool,
) -> api::Summaries {
    ports.sort_unstable_by(|a, b| a.port.cmp(&b.port));
    let services = ports.chunk_by(|a, b| a.port.service == b.port.service);
    let summary =
        |ports: &[Snapshot]| of_service(ports, winners, is_applied(&ports[0].port.service));
    api::Summaries {
        services: services.map(summary).collect(),
    }
}

fn of_service(ports: &[Snapshot], winners: &Winners, applied: bool) -> api::ServiceSummary {
    let ids = ports.iter().map(|it| view::port(&it.port)).collect_vec();
    let mut addresses = Vec::new();
    for (id, snapshot) in ids.iter().zip(ports) {
        for &(frontend, exposure) in &snapshot.route.frontends {
            if exposure == Exposure::ClusterIp {
                addresses.push((id, frontend.into()));
            }
        }
        addresses.extend(snapshot.memberships.ready().map(|it| (id, it.into())));
    }
    api::ServiceSummary {
        service: ports[0].port.service.to_string(),
        applied,
        digest: api::digest(addresses),
        conflicts: ports
            .iter()
            .flat_map(|it| view::conflicts(&it.route, winners))
            .collect(),
        shortfalls: ports
            .iter()
            .flat_map(|it| &it.shares)
            .flat_map(|shares| shares.shortfalls())
            .collect(),
        omitted: ports
            .iter()
            .flat_map(|it| view::omitted(&it.route))
            .collect(),
    }
}
