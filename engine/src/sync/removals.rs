//! What an agent would take out of a table that another has written.

use std::collections::BTreeSet;

use itertools::Itertools;
use sluice_proto::admin::Omission;

use crate::kernel::{Kernel, ReadError};
use crate::routing::{Frontend, Routing};
use crate::table::sets::{SetId, read_frontend};

/// The frontends in the kernel's tables.
pub fn served(kernel: &mut dyn Kernel, routing: &Routing) -> Result<Vec<Frontend>, ReadError> {
    let mut served = Vec::new();
    for family in routing.families() {
        kernel.elements(family, &SetId::Frontends.set().name, &mut |elements| {
            let keys = elements.iter().map(|element| &element.key);
            served.extend(keys.filter_map(|key| read_frontend(family, key)));
        })?;
    }
    Ok(served)
}

pub fn unwanted(served: impl Iterator<Item = Frontend>, routing: &Routing) -> BTreeSet<Frontend> {
    served.filter(|it| routing.owner(*it).is_none()).collect()
}

/// Whether one of them is a NodePort that goes because `nodePortAddresses` matches no address.
pub fn include_closed_node_port(removed: &BTreeSet<Frontend>, routing: &Routing) -> bool {
    let port = |frontend: &Frontend| (frontend.family(), frontend.protocol, frontend.port);
    let removed = BTreeSet::from_iter(removed.iter().map(port));
    let is_closed = |(frontend, why): &(Frontend, Omission)| {
        *why == Omission::NoNodePortAddress && removed.contains(&port(frontend))
    };
    let mut ports = routing.snapshots();
    !removed.is_empty() && ports.any(|port| port.route.omitted.iter().any(is_closed))
}

/// `a, b and 98 more`
pub fn describe(frontends: &BTreeSet<Frontend>) -> String {
    const NAMED: usize = 10;
    let named = frontends.iter().take(NAMED).join(", ");
    match frontends.len().saturating_sub(NAMED) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
