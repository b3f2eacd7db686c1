//! Deletes Sluice's tables and its chains in `filter`, and nobody else's.

use std::time::Duration;

use sluice_engine::kernel::CommitError;
use sluice_engine::table::{self, Scope, Unit};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::Operation;
use tracing::info;

use super::Socket;

/// Long enough for any packet that is inside the table to leave it.
const DRAIN: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Read(#[from] super::Error),
    #[error("cannot close the tables")]
    Close(#[source] CommitError),
    #[error("cannot delete the tables")]
    Delete(#[source] CommitError),
    #[error("cannot remove Sluice's chains from the table filter")]
    Firewall(#[source] super::iptables::EditError),
}

impl Socket {
    /// The caller holds the lock.
    pub fn tear_down(&mut self) -> Result<(), Error> {
        self.delete_tables()?;
        for family in Family::ALL {
            self.close_firewall(family)?;
        }
        Ok(())
    }

    fn delete_tables(&mut self) -> Result<(), Error> {
        let (mut closings, mut units) = (Vec::new(), Vec::new());
        for family in Family::ALL {
            let found = self.outline(family)?;
            closings.extend(found.close());
            let delete = found.exists().then_some(Operation::DeleteTable);
            units.extend(Unit::new(family, Scope::Table, delete));
        }
        if units.is_empty() {
            info!("Sluice has no tables on this node");
            return Ok(());
        }
        // A table's sets vanish before its rules do, which would refuse a few connections.
        if !closings.is_empty() {
            self.commit(&closings).map_err(Error::Close)?;
            std::thread::sleep(DRAIN);
        }
        self.commit(&units).map_err(Error::Delete)?;
        for unit in units {
            info!("deleted the table {} {}", unit.family, table::NAME);
        }
        Ok(())
    }
}
