//! Lists and deletes conntrack entries.

use std::net::SocketAddr;
use std::time::Instant;

use rustix::io::Errno;
use sluice_engine::failover::Notice;
use sluice_engine::kernel::{self, Cleared, Conntrack as _, ReadError};
use sluice_engine::routing::Frontend;
use sluice_proto::conntrack::{self, Filter, Flow};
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
    pub fn probe() -> Result<(), ReadError> {
        let filter = Filter {
            family: Family::Ip,
            protocol: Protocol::Udp,
            port: Some(0),
            unreplied_only: false,
        };
        let cleared = Self::open()?.delete(filter, &mut |_| false);
        cleared.dump_error.map_or(Ok(()), Err)
    }

    /// Reads the entry that has this source and destination in either direction, if there is one.
    pub fn find<T>(
        &mut self,
        protocol: Protocol,
        (source, destination): (SocketAddr, SocketAddr),
        read: impl Fn(&Flow<'_>) -> T,
    ) -> Result<Option<T>, Error> {
        let mut found = None;
        let outcome = self
            .reader
            .ask(&conntrack::get(protocol, source, destination), |data| {
                found = Flow::read(data)?.as_ref().map(&read);
                Ok(())
            });
        match outcome {
            Ok(_) | Err(Error::Failed(Errno::NOENT)) => Ok(found),
            Err(error) => Err(error),
        }
    }

    /// It reads the entry again, because the endpoint may have answered since the notice.
    pub fn delete_if_stuck(&mut self, notice: &Notice) -> Result<(), Error> {
        let Some(Frontend { ip, protocol, port }) = notice.frontend else {
            return Ok(());
        };
        let deletion = |flow: &Flow<'_>| notice.is_stuck(flow).then(|| flow.delete());
        let tuple = (notice.client, SocketAddr::new(ip, port));
        if let Some(request) = self.find(protocol, tuple, deletion)?.flatten() {
            self.writer.ask(&request, |_| Ok(()))?;
        }
        Ok(())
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
}

impl kernel::Conntrack for Conntrack {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn delete(&mut self, filter: Filter, is_stale: &mut dyn FnMut(&Flow<'_>) -> bool) -> Cleared {
        let mut cleared = Cleared::default();
        let dump = self.reader.ask(&filter.request(), |data| {
            let Some(flow) = Flow::read(data)?.filter(|flow| is_stale(flow)) else {
                return Ok(());
            };
            match self.writer.ask(&flow.delete(), |_| Ok(())) {
                Ok(_) => cleared.deleted += 1,
                Err(Error::Failed(Errno::NOENT)) => {}
                Err(error) => {
                    cleared.undeleted.insert(Frontend::of(&flow));
                    cleared.delete_error = Some(error.into());
                }
            }
            Ok(())
        });
        cleared.dump_error = dump.err().map(|error| error.or_unsupported().into());
        cleared
    }
}
