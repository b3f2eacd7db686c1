//! The kernel's tables as text, for a node that has no `nft`.

use itertools::Itertools;
use sluice_engine::table::sets::SetId;
use sluice_proto::admin as api;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Operation, Set};

use crate::kernel::{self, Error, Socket};

/// Of each set.
const MOST_ELEMENTS: usize = 20_000;

pub fn read(socket: &mut Socket) -> Result<api::Table, Error> {
    let mut lines = Vec::new();
    for family in kernel::families() {
        let found = socket.outline(family)?;
        if !found.exists() {
            continue;
        }
        lines.push(format!("table {family} sluice"));
        for (chain, rules) in found.chains().sorted_by_key(|(chain, _)| &chain.name) {
            lines.push(match chain.priority() {
                Some(priority) => format!("  chain {} priority {priority}", chain.name),
                None => format!("  chain {}", chain.name),
            });
            lines.extend(rules.iter().map(|rule| format!("    {rule}")));
        }
        // The other sets hold the addresses of clients.
        let planned = SetId::all().filter(|id| id.is_planned()).map(SetId::set);
        let planned = planned.collect_vec();
        for name in found.set_names().sorted() {
            lines.push(format!("  set {name}"));
            if let Some(set) = planned.iter().find(|set| set.name == *name) {
                lines.extend(elements(socket, family, set)?);
            }
        }
    }
    let generation = socket.generation()?;
    Ok(api::Table { generation, lines })
}

fn elements(socket: &mut Socket, family: Family, set: &Set) -> Result<Vec<String>, Error> {
    let mut elements = Vec::new();
    let mut omitted = 0;
    socket.elements(family, &set.name, |more| {
        elements.extend(more);
        omitted += elements.len().saturating_sub(MOST_ELEMENTS);
        elements.truncate(MOST_ELEMENTS);
    })?;
    elements.sort_unstable();
    let text = Operation::AddElements(set.clone(), elements)
        .display(family)
        .to_string();
    let mut lines = text.lines().map(|line| format!("    {line}")).collect_vec();
    if omitted > 0 {
        lines.push(format!("    and {omitted} more"));
    }
    Ok(lines)
}
