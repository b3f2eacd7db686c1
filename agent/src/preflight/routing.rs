//! Whether the settings fit this node, and which Services would not get what they ask for.

use std::collections::{BTreeMap, BTreeSet};

use sluice_engine::routing::{
    Change, Node, NodePortAddresses, ObjectName, Routing, Service, ServiceCidr, Slice, Snapshot,
    Update,
};
use sluice_proto::admin::{Omission, Shortfall};
use sluice_proto::netlink::Family;

use super::Finding;
use crate::cluster::{self, Client, Resource};
use crate::config::Config;
use crate::kernel;
use crate::observe::ip_family;

/// Which EndpointSlices the routing takes in.
#[derive(Clone, Copy, PartialEq)]
pub enum Slices {
    All,
    OfApiServer,
}

/// For a node whose agent can list its objects.
pub async fn check(
    config: &Config,
    client: &Client,
    slices: Slices,
) -> anyhow::Result<(Vec<Finding>, Routing)> {
    let mut findings = Vec::new();
    let mut routing = Routing::new(config.routing(kernel::families()));
    routing.apply(Update::Addresses(kernel::addresses::all().await?));
    list(client, config, |name, node: Node| {
        routing.apply(Update::Node(Change::Put(name, node)));
    })
    .await?;
    // A running agent also goes on without them.
    let _ = list(client, config, |name, cidr: ServiceCidr| {
        routing.apply(Update::ServiceCidrs(Change::Put(name, cidr)));
    })
    .await;
    for mismatch in routing.mismatches() {
        findings.push(match mismatch.closes_node_ports() {
            true => Finding::error(mismatch.to_string(), mismatch.fix()),
            false => Finding::warning(mismatch.to_string(), mismatch.fix()),
        });
    }
    findings.extend(unnamed_family(config, &routing));
    // The watches' check reports a name that cannot be looked up.
    let dialled = cluster::resolve(client).await.unwrap_or_default();
    routing.apply(Update::ApiServer(dialled));
    list(client, config, |name, slice: Slice| {
        if slices == Slices::All || slice.service.parts() == ("default", "kubernetes") {
            routing.apply(Update::Slices(Change::Put(name, slice)));
        }
    })
    .await?;
    list(client, config, |name, service: Service| {
        for closed in service.closed_ips() {
            let problem = format!("Service {name}: {closed}");
            findings.push(Finding::warning(problem, closed.fix()));
        }
        routing.apply(Update::Services(Change::Put(name, service)));
    })
    .await?;
    findings.extend(omitted_frontends(&routing));
    findings.extend(shortfalls(&routing));
    Ok((findings, routing))
}

fn omitted_frontends(routing: &Routing) -> Vec<Finding> {
    let mut findings = Vec::new();
    for snapshot in routing.snapshots() {
        let service = &snapshot.port.service;
        for (frontend, omission) in &snapshot.route.omitted {
            // That is a problem of the node, and among the findings already.
            if *omission != Omission::NoNodePortAddress {
                findings.push(Finding::warning(
                    format!("Service {service} does not get {frontend}: {omission}"),
                    "give the Service another address or port",
                ));
            }
        }
    }
    findings.sort_by(|a, b| a.problem.cmp(&b.problem));
    findings
}

/// One finding for each kind: past the cap, a default of hashing can leave out thousands.
fn shortfalls(routing: &Routing) -> Vec<Finding> {
    let mut services = BTreeMap::<_, BTreeSet<_>>::new();
    for Snapshot { port, shares, .. } in routing.snapshots() {
        for shortfall in shares.iter().flat_map(|shares| shares.shortfalls()) {
            services
                .entry(shortfall)
                .or_default()
                .insert(port.service.clone());
        }
    }
    let finding = |(shortfall, mut names): (Shortfall, BTreeSet<ObjectName>)| {
        let problem = format!("Service {} {}", names.pop_first()?, shortfall.problem());
        Some(match names.len() {
            0 => Finding::warning(problem, shortfall.fix()),
            more => Finding::warning(format!("{problem}, and so do {more} more"), shortfall.fix()),
        })
    };
    services.into_iter().filter_map(finding).collect()
}

/// A list that names one family leaves the other open, as it does for kube-proxy.
fn unnamed_family(config: &Config, routing: &Routing) -> Option<Finding> {
    let NodePortAddresses {
        primary: false,
        cidrs,
    } = &config.node_port_addresses
    else {
        return None;
    };
    let is_named = |family| cidrs.iter().any(|cidr| Family::of(cidr.addr()) == family);
    let narrows = cidrs.iter().any(|cidr| cidr.prefix_len() > 0);
    let mut families = routing.addresses().iter();
    let open = families.find(|of| narrows && of.node_ip.is_some() && !is_named(of.family))?;
    let family = ip_family(open.family);
    Some(Finding::warning(
        format!(
            "nodePortAddresses has no {family} CIDR, so NodePorts answer on every {family} address"
        ),
        format!("add an {family} CIDR, or `localhost` to keep that family to loopback"),
    ))
}

/// Passes on each object that a running agent would route by.
async fn list<T: Resource>(
    client: &Client,
    config: &Config,
    mut each: impl FnMut(ObjectName, T),
) -> anyhow::Result<()> {
    let take = |encoded| {
        if let Ok(reading) = cluster::read::<T>(encoded, config)
            && let Ok(Some(object)) = reading.object
        {
            each(reading.name, object);
        }
    };
    cluster::list::all::<T>(client, config, take).await?;
    Ok(())
}
