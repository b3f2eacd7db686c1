//! Joins the kernel's counters with conntrack's entries, in the admin API's terms.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use itertools::Itertools;
use sluice_engine::kernel::ReadError;
use sluice_engine::routing::{Frontend, ObjectName, Target};
use sluice_engine::table::sets::Refusal;
use sluice_engine::traffic::{Ask, Client, Clients, Count, Counts, Flows, Open, Traffic};
use sluice_proto::admin as api;
use sluice_proto::netlink::Protocol;

use super::query::Scope;
use super::view;
use crate::kernel::{self, flows::Conntrack};
use crate::traffic::Reader;

/// One Service's part of the answer.
#[derive(Default)]
struct Service {
    counts: api::Counts,
    frontends: BTreeMap<Frontend, api::Counts>,
    endpoints: BTreeMap<(Frontend, Target), api::Counts>,
}

pub fn read(
    reader: &mut Reader,
    conntrack: &mut Conntrack,
    scope: &Scope,
) -> Result<api::Traffic, ReadError> {
    let traffic = &reader.traffic;
    let recent_time = traffic.recent_time(Instant::now());
    let mut flows = Flows::default();
    for family in kernel::families() {
        conntrack.list(family, |flow| flows.add(flow, traffic))?;
    }
    let frontends = flows.pairs.keys().map(|&(frontend, _)| frontend);
    let owners = reader.queue.owners(frontends.unique());
    let clients = match scope {
        Scope::Service(name) => traffic.clients(name, &mut reader.kernel, &reader.queue)?,
        Scope::All | Scope::Namespace(_) => Clients::default(),
    };

    let mut node = counts(&traffic.node);
    let mut services = counted(traffic, scope);
    for (&(frontend, target), &open) in &flows.pairs {
        let Some(owner) = owners.get(&frontend) else {
            continue;
        };
        add_open(&mut node, open);
        if scope.has(owner) {
            let service = services.entry(owner).or_default();
            service.add_open(frontend, target, open, scope);
        }
    }
    let services = services.into_iter().sorted_by_key(|&(name, _)| name);
    Ok(api::Traffic {
        since: reader.since.unwrap_or_default(),
        recent_seconds: recent_time.as_secs_f64(),
        node,
        uncounted: traffic.uncounted,
        omitted_flows: flows.omitted,
        clients_omitted: clients.omitted.iter().copied().map(refusal).collect(),
        services: services
            .map(|(name, service)| service.finish(name, &clients.of_service))
            .collect(),
    })
}

fn counted<'a>(traffic: &'a Traffic, scope: &'a Scope) -> HashMap<&'a ObjectName, Service> {
    let mut services = HashMap::<_, Service>::new();
    for (name, its) in traffic.services.iter().filter(|(name, _)| scope.has(name)) {
        services.entry(name).or_default().counts = counts(its);
    }
    let Scope::Service(name) = scope else {
        return services;
    };
    let service = services.entry(name).or_default();
    for (frontend, _, its) in traffic.frontends().filter(|&(_, owner, _)| owner == name) {
        service.frontends.insert(frontend, counts(its));
    }
    for (frontend, target, new) in traffic.connections() {
        if new.total > 0 && service.frontends.contains_key(&frontend) {
            let counts = counts(&new.into());
            service.endpoints.insert((frontend, target), counts);
        }
    }
    services
}

impl Service {
    fn add_open(&mut self, frontend: Frontend, target: Target, open: Open, scope: &Scope) {
        let is_named = matches!(scope, Scope::Service(_));
        add_open(&mut self.counts, open);
        if is_named {
            add_open(self.frontends.entry(frontend).or_default(), open);
        }
        if is_named || frontend.protocol == Protocol::Tcp {
            add_open(self.endpoints.entry((frontend, target)).or_default(), open);
        }
    }

    fn finish(self, name: &ObjectName, clients: &[Client]) -> api::ServiceTraffic {
        let frontend = |(frontend, counts): (Frontend, _)| api::FrontendTraffic {
            address: frontend.into(),
            protocol: view::protocol(frontend.protocol),
            counts,
        };
        let endpoint =
            |((frontend, target), counts): ((Frontend, Target), _)| api::EndpointTraffic {
                frontend: frontend.into(),
                protocol: view::protocol(frontend.protocol),
                address: target.into(),
                counts,
            };
        api::ServiceTraffic {
            service: name.to_string(),
            counts: self.counts,
            frontends: self.frontends.into_iter().map(frontend).collect(),
            endpoints: self.endpoints.into_iter().map(endpoint).collect(),
            clients: clients.iter().map(client).collect(),
        }
    }
}

fn counts(counts: &Counts) -> api::Counts {
    let by_reason = |pick: fn(Count) -> u64| {
        let all = counts.refused().map(|(why, it)| (refusal(why), pick(it)));
        all.filter(|&(_, count)| count > 0).collect()
    };
    api::Counts {
        new: counts.new.total,
        recently_new: counts.new.recent(),
        refused: by_reason(|count| count.total),
        recently_refused: by_reason(Count::recent),
        ..api::Counts::default()
    }
}

fn add_open(counts: &mut api::Counts, open: Open) {
    counts.open += open.answered;
    counts.unanswered += open.unanswered;
    counts.abandoned += open.abandoned;
}

fn client(client: &Client) -> api::Client {
    api::Client {
        address: client.ip,
        destination: client.dialled.into(),
        protocol: view::protocol(client.dialled.protocol),
        reason: refusal(client.refusal),
        packets: client.packets,
        seconds_ago: client.age.as_secs_f64(),
    }
}

fn refusal(why: Refusal) -> api::Refusal {
    match why {
        Refusal::NoEndpoint => api::Refusal::NoEndpoint,
        Refusal::UndefinedPort => api::Refusal::UndefinedPort,
        Refusal::LocalPolicy => api::Refusal::LocalPolicy,
        Refusal::SourceRange => api::Refusal::SourceRange,
    }
}
