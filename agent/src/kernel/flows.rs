//! Lists and deletes conntrack entries.

use rustix::io::Errno;
use sluice_proto::conntrack::{Filter, Flow};
use sluice_proto::netlink::{Family, Protocol};

use super::{Error, Socket};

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
        Self::open()?.delete(filter, |_| false).map(drop)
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

    /// Deletes the flows that pass the filter and the test, and returns how many.
    pub fn delete(
        &mut self,
        filter: Filter,
        mut is_stale: impl FnMut(&Flow<'_>) -> bool,
    ) -> Result<u64, Error> {
        let mut deleted = 0;
        let dump = self.reader.ask(&filter.request(), |data| {
            let Some(flow) = Flow::read(data)?.filter(&mut is_stale) else {
                return Ok(());
            };
            match self.writer.ask(&flow.delete(), |_| Ok(())) {
                Ok(_) => deleted += 1,
                Err(Error::Failed(Errno::NOENT)) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        });
        dump.map_err(Error::or_unsupported)?;
        Ok(deleted)
    }
}
