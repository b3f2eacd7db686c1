//! Frees an agent that an earlier run's table keeps from the API server.
//!
//! This is the one write that precedes the first lists, which could never arrive without it.

use std::time::{Duration, Instant};

use sluice_engine::routing::Frontend;
use sluice_engine::table::sets::{SetId, frontend_key};
use sluice_engine::table::{Scope, Unit};
use sluice_proto::nftables::{Element, Operation};
use tracing::warn;

use super::Applier;
use crate::kernel::Socket;

const RETRY: Duration = Duration::from_secs(5);

impl Applier {
    pub(super) fn end_lockout(&mut self, now: Instant) {
        let mut retry = None;
        for &frontend in self.routing.api_server() {
            match withdraw(&mut self.committer.socket, frontend) {
                Ok(false) => continue,
                Ok(true) => {
                    warn!("removed the frontend {frontend}, which is the API server's address");
                }
                Err(error) => {
                    warn!("cannot keep frontends off the API server's {frontend}: {error:#}");
                    retry = Some(now + RETRY);
                }
            }
            // What was read before may no longer be true.
            self.found = None;
        }
        self.gate.set_retry(retry);
    }
}

/// Returns whether the table had the frontend. The first repair deletes its other elements.
fn withdraw(socket: &mut Socket, frontend: Frontend) -> anyhow::Result<bool> {
    let family = frontend.family();
    let key = Element::new(frontend_key(frontend));
    // A cluster IP stays: an agent that dials the `kubernetes` Service depends on it.
    for set in [SetId::External, SetId::Frontends] {
        if socket.element(family, &set.set().name, &key)?.is_none() {
            return Ok(false);
        }
    }
    let delete = Operation::DeleteElements(SetId::Frontends.set(), vec![key]);
    let unit = Unit::new(family, Scope::Frontend(frontend), [delete]);
    socket.commit(unit.as_slice())?;
    Ok(true)
}
