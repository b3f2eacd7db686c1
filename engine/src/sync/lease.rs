//! Renews the lease of the tables. A renewal is no change: no journal or metric shows it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Family;

use super::turn::Turn;
use crate::kernel::Kernel;
use crate::problems::{Board, ProblemKind, Problems};
use crate::table::sets::{LEASE, SetId};
use crate::table::{self, Unit};

/// A fifth of the lease, so that neither a long repair nor a restart lets it run out.
const PERIOD: Duration = Duration::from_secs(LEASE.as_secs() / 5);

pub struct Lease {
    pub due: Instant,
    problems: Problems<()>,
}

impl Lease {
    pub fn new(board: &Arc<Board>, now: Instant) -> Self {
        Self {
            due: now,
            problems: Problems::new(board, ProblemKind::Kernel),
        }
    }

    /// Only for tables that are up to date: any other is better off behind another proxy.
    pub fn renew(&mut self, turn: &mut Turn<'_>) {
        let renewals: Vec<_> = turn
            .desired
            .routing
            .families()
            .map(table::renewal)
            .collect();
        self.commit(&renewals, turn.kernel);
    }

    /// Keeps an earlier run's tables in front until the first lists, unless they have given way.
    pub fn keep(&mut self, turn: &mut Turn<'_>) {
        let mut renewals = Vec::new();
        for family in turn.desired.routing.families() {
            if is_held(turn.kernel, family) {
                renewals.push(table::renewal(family));
            }
        }
        self.commit(&renewals, turn.kernel);
    }

    fn commit(&mut self, renewals: &[Unit], kernel: &mut dyn Kernel) {
        let failure = match renewals {
            [] => None,
            _ => kernel.commit(renewals).err(),
        };
        let message = failure.map(|error| format!("cannot renew the table's lease: {error}"));
        self.problems.set(&(), message);
        self.due = kernel.now() + PERIOD;
    }
}

fn is_held(kernel: &mut dyn Kernel, family: Family) -> bool {
    let mut is_held = false;
    let read = kernel.elements(family, &SetId::Lease.set().name, &mut |elements| {
        is_held |= !elements.is_empty();
    });
    read.is_ok() && is_held
}
