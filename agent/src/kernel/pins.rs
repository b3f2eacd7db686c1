//! Deletes the pins of endpoints that have left their pool.

use std::collections::HashMap;
use std::io;

use sluice_engine::kernel::CommitError;
use sluice_engine::table::{Pool, Scope, Unit};
use sluice_proto::nftables::{Concat, Element, Operation};

use super::{Error, Socket};

/// A pin that expires meanwhile fails its batch, so batches are small and passes repeat.
const PINS_PER_BATCH: usize = 256;
const PASSES: usize = 5;

/// Tells `count` how many pins each batch deleted. A batch that fails holds up no other.
pub fn sweep(socket: &mut Socket, pool: &Pool, count: impl Fn(usize)) -> Result<(), Error> {
    let mut outcome = Ok(());
    for _ in 0..PASSES {
        let stale = stale_clients(socket, pool)?;
        if stale.is_empty() {
            return Ok(());
        }
        outcome = Ok(());
        for clients in stale.chunks(PINS_PER_BATCH) {
            let delete = |map| Operation::DeleteElements(map, clients.to_vec());
            let operations = pool.pins().into_iter().map(delete);
            let unit = Unit::new(pool.family(), Scope::Pool(pool.clone()), operations);
            match socket.commit(unit.as_slice()) {
                Ok(_) => count(clients.len()),
                Err(CommitError::Rejected(all)) => outcome = Err(all[0].errno.into()),
                Err(lost @ CommitError::Unconfirmed) => {
                    outcome = Err(io::Error::other(lost).into())
                }
            }
        }
    }
    outcome
}

/// Asks the kernel who the members are: by now a later commit may have changed them.
fn stale_clients(socket: &mut Socket, pool: &Pool) -> Result<Vec<Element>, Error> {
    let (family, maps, members) = (pool.family(), pool.pins(), pool.members().name);
    let mut parts = HashMap::<Concat, Vec<Concat>>::new();
    for (index, map) in maps.iter().enumerate() {
        socket.elements(family, &map.name, |pins| {
            for pin in pins {
                let part = pin.data().cloned();
                let parts = parts.entry(pin.key).or_default();
                // A dump may list a pin twice.
                parts.extend(part.filter(|_| parts.len() == index));
            }
        })?;
    }
    let mut clients = HashMap::<Concat, Vec<Element>>::new();
    for (client, parts) in parts {
        // Half a pin is being written or is expiring, and sends no packet anywhere.
        if parts.len() == maps.len() {
            let endpoint = parts.iter().fold(Concat::default(), Concat::then);
            clients
                .entry(endpoint)
                .or_default()
                .push(Element::new(client));
        }
    }
    let mut stale = Vec::new();
    for (endpoint, clients) in clients {
        if socket
            .element(family, &members, &Element::new(endpoint))?
            .is_none()
        {
            stale.extend(clients);
        }
    }
    Ok(stale)
}
