//! Counts conntrack's entries by frontend and endpoint.

use std::collections::HashMap;

use sluice_proto::conntrack::{Flow, State};

use super::Traffic;
use crate::routing::{Frontend, Target};

/// As many as the kernel counts connections for in one family.
const MOST_PAIRS: usize = 65_535;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Open {
    pub answered: u64,
    pub unanswered: u64,
    /// The client has closed its end, and the endpoint has not.
    pub abandoned: u64,
}

#[derive(Debug, Default)]
pub struct Flows {
    /// Not all are a Service's: a `hostPort` is translated too.
    pub pairs: HashMap<(Frontend, Target), Open>,
    pub omitted: u64,
}

impl Flows {
    /// Only the node that has translated a connection counts it, so the sum over nodes has it once.
    pub fn add(&mut self, flow: &Flow<'_>, traffic: &Traffic) {
        let (frontend, target) = (Frontend::of(flow), flow.reply_source.into());
        // A host-network endpoint can equal its frontend.
        let is_translated =
            flow.destination != flow.reply_source || traffic.has_connected(frontend, target);
        if !is_translated || matches!(flow.state, State::Closing | State::Closed) {
            return;
        }
        if self.pairs.len() >= MOST_PAIRS && !self.pairs.contains_key(&(frontend, target)) {
            self.omitted += 1;
            return;
        }
        let open = self.pairs.entry((frontend, target)).or_default();
        match (flow.replied, flow.state) {
            (false, _) => open.unanswered += 1,
            (true, State::ClosedByClient) => open.abandoned += 1,
            (true, _) => open.answered += 1,
        }
    }
}
