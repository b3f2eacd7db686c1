//! The other endpoints that are probed beside a suspect.

use crate::routing::{Location, Policy, PortId, Routing, Target};

/// Of those on this node, and again of those elsewhere.
const MOST: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Control {
    pub target: Target,
    pub is_here: bool,
}

impl Control {
    /// Whether its answer shows that a probe could have reached the suspect too.
    ///
    /// A NetworkPolicy lets a node reach its own pods, and may keep it from all others.
    pub fn vouches_for(self, suspect_is_here: bool) -> bool {
        suspect_is_here || !self.is_here
    }
}

/// Chooses among the endpoints that could take the suspect's traffic, whatever their hints.
///
/// They are spread over the addresses, because neighbours share a node. Another `seed` chooses others.
pub fn choose(
    port: &PortId,
    suspect: Target,
    seed: u16,
    is_suspended: impl Fn(Target) -> bool,
    routing: &Routing,
) -> Vec<Control> {
    let (Some(route), Some(endpoints)) = (routing.route(port), routing.endpoints(port)) else {
        return Vec::new();
    };
    let (here, mut elsewhere): (Vec<_>, Vec<_>) = endpoints
        .usable()
        .filter(|&(target, _)| target != suspect && !is_suspended(target))
        .map(|(target, location)| Control {
            target,
            is_here: location == Location::Here,
        })
        .partition(|control| control.is_here);
    if !route.pools().any(|pool| pool == Policy::Cluster) {
        elsewhere.clear();
    }
    let spread = |all: Vec<Control>| {
        let step = all.len().div_ceil(MOST).max(1);
        all.into_iter().skip(usize::from(seed) % step).step_by(step)
    };
    spread(elsewhere).chain(spread(here)).collect()
}

pub fn is_here(port: &PortId, target: Target, routing: &Routing) -> bool {
    let location = routing.endpoints(port).and_then(|all| all.location(target));
    location == Some(Location::Here)
}

/// Whether every client of the suspect could be sent to one of these. A Local policy keeps some on the node.
pub fn can_replace(
    controls: &[Control],
    port: &PortId,
    suspect: Target,
    routing: &Routing,
) -> bool {
    let mut pools = routing
        .route(port)
        .into_iter()
        .flat_map(|route| route.pools());
    let must_be_here = pools.any(|pool| pool == Policy::Local) && is_here(port, suspect, routing);
    controls
        .iter()
        .any(|control| control.is_here || !must_be_here)
}
