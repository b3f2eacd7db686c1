//! Frees an agent that an earlier run's table keeps from the API server.
//!
//! This change precedes the first lists, which could never arrive without it.

use sluice_proto::nftables::{Element, Operation};
use tracing::warn;

use crate::kernel::{Kernel, ReadError};
use crate::problems::describe;
use crate::routing::Frontend;
use crate::table::sets::{SetId, frontend_key};
use crate::table::{Scope, Unit};

/// Takes the table's frontends off the addresses at which the agent dials the API server.
///
/// Returns whether the table may have changed.
pub fn end(kernel: &mut dyn Kernel, api_server: &[Frontend]) -> bool {
    let mut has_changed = false;
    for &frontend in api_server {
        match withdraw(kernel, frontend) {
            Ok(false) => continue,
            Ok(true) => {
                warn!("removed the frontend {frontend}, which is the API server's address");
            }
            Err(error) => {
                let why = describe(&*error);
                warn!("cannot keep frontends off the API server's {frontend}: {why}");
            }
        }
        has_changed = true;
    }
    has_changed
}

/// Returns whether the table had the frontend. The first repair deletes its other elements.
fn withdraw(kernel: &mut dyn Kernel, frontend: Frontend) -> Result<bool, ReadError> {
    let family = frontend.family();
    let key = Element::new(frontend_key(frontend));
    // A cluster IP stays: an agent that dials the `kubernetes` Service depends on it.
    for set in [SetId::External, SetId::Frontends] {
        if kernel.element(family, &set.set().name, &key)?.is_none() {
            return Ok(false);
        }
    }
    let delete = Operation::DeleteElements(SetId::Frontends.set(), vec![key]);
    let unit = Unit::new(family, Scope::Frontend(frontend), [delete]);
    kernel.commit(unit.as_slice())?;
    Ok(true)
}
