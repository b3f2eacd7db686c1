//! Renews the lease of the tables. A renewal is no change: no journal or metric shows it.

use std::time::{Duration, Instant};

use sluice_engine::problems::{ProblemKind, Problems};
use sluice_engine::table::{self, Table};

use crate::kernel::Socket;
use crate::report::Metrics;

/// A fifth of the lease, so that neither a long repair nor a restart lets it run out.
const PERIOD: Duration = Duration::from_secs(table::sets::LEASE.as_secs() / 5);

pub struct Lease {
    socket: Socket,
    due: Instant,
    problems: Problems<()>,
}

impl Lease {
    /// The monitor must ignore `socket`.
    pub fn new(socket: Socket, metrics: &Metrics) -> Self {
        Self {
            socket,
            due: Instant::now(),
            problems: Problems::new(&metrics.board, ProblemKind::Kernel),
        }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// Only for tables that are up to date: any other is better off behind another proxy.
    pub fn renew(&mut self, tables: &[Table], now: Instant) {
        let families = tables.iter().map(Table::family);
        let renewals: Vec<_> = families.map(table::renewal).collect();
        let failure = self.socket.commit(&renewals).err();
        let message = failure.map(|error| format!("cannot renew the table's lease: {error}"));
        self.problems.set(&(), message);
        self.due = now + PERIOD;
    }
}
