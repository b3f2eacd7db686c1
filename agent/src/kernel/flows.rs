//! Lists and deletes conntrack entries.

use std::collections::HashSet;

use rustix::io::Errno;
use sluice_engine::routing::Frontend;
use sluice_proto::conntrack::{Filter, Flow};
use sluice_proto::netlink::{Family, Protocol};

use super::{Error, Socket};

/// What became of one dump's stale flows.
#[derive(Debug, Default)]
#[must_use]
pub struct Cleared {
    pub deleted: u64,
    /// The destinations of the flows that the kernel would not delete.
    pub undeleted: HashSet<Frontend>,
    /// The last of those refusals.
    pub delete_error: Option<Error>,
    /// Why the dump broke off, if it did.
    pub dump_error: Option<Error>,
}

/// Two sockets, so that entries are deleted while the dump streams.
#[derive(Debug)]
pub struct Conntrack {
    reader: Socket,
    writer: Socket,
}

impl Conntrack {
    pub fn open() -> Result<Self, Error> {
        Ok(Self {
            reader: Socket::open()?,
            writer: Socket::open()?,
        })
    }

    /// Checks that flows can be listed, which also makes the kernel load its modules.
    pub fn probe() -> Result<(), Error> {
        let filter = Filter {
            family: Family::Ip,
            protocol: Protocol::Udp,
            port: Some(0),
            unreplied_only: false,
        };
        let cleared = Self::open()?.delete(filter, |_| false);
        cleared.dump_error.map_or(Ok(()), Err)
    }

    pub fn list(&mut self, family: Family, mut each: impl FnMut(&Flow<'_>)) -> Result<(), Error> {
        for protocol in Protocol::ALL {
            let filter = Filter {
                family,
                protocol,
                port: None,
                unreplied_only: false,
            };
            self.reader.ask(&filter.request(), |data| {
                // An older kernel ignores the filter.
                Flow::read(data)?
                    .filter(|flow| flow.protocol == protocol)
                    .inspect(&mut each);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Deletes the flows that pass the filter and the test, going on past any that resists.
    pub fn delete(
        &mut self,
        filter: Filter,
        mut is_stale: impl FnMut(&Flow<'_>) -> bool,
    ) -> Cleared {
        let mut cleared = Cleared::default();
        let dump = self.reader.ask(&filter.request(), |data| {
            let Some(flow) = Flow::read(data)?.filter(&mut is_stale) else {
                return Ok(());
            };
            match self.writer.ask(&flow.delete(), |_| Ok(())) {
                Ok(_) => cleared.deleted += 1,
                Err(Error::Failed(Errno::NOENT)) => {}
                Err(error) => {
                    cleared.undeleted.insert(Frontend::of(&flow));
                    cleared.delete_error = Some(error);
                }
            }
            Ok(())
        });
        cleared.dump_error = dump.err().map(Error::or_unsupported);
        cleared
    }
}
