//! What the rules have noted of the endpoints' answers to clients.

use std::net::IpAddr;

use sluice_proto::nftables::{Concat, Element};

use crate::kernel::Kernel;
use crate::routing::{PortId, Target};
use crate::table::sets::SetId;

/// Whether it has answered any client within a second. `None` if the set cannot be read.
pub fn is_answering(port: &PortId, target: Target, kernel: &mut dyn Kernel) -> Option<bool> {
    has(port, SetId::Answering, key(port, target), kernel)
}

/// Whether it is known to have answered this client of late.
pub fn has_served(port: &PortId, target: Target, client: IpAddr, kernel: &mut dyn Kernel) -> bool {
    let key = Concat::default().ip(client).then(&key(port, target));
    has(port, SetId::Served, key, kernel) == Some(true)
}

fn key(port: &PortId, target: Target) -> Concat {
    Concat::default()
        .ip(target.ip)
        .protocol(port.name.protocol)
        .port(target.port)
}

fn has(port: &PortId, set: SetId, key: Concat, kernel: &mut dyn Kernel) -> Option<bool> {
    let found = kernel.element(port.family, &set.set().name, &Element::new(key));
    found.ok().map(|element| element.is_some())
}
