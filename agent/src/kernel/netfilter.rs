//! The real kernel, as the engine sees it.

use std::time::Instant;

use sluice_engine::kernel::{CommitError, Kernel, ReadError};
use sluice_engine::table::{Found, Unit};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Element, Name, Operation};

use super::{Monitor, Socket};

pub struct Netfilter {
    pub socket: Socket,
    /// Only the loop has it.
    pub monitor: Option<Monitor>,
}

impl From<Socket> for Netfilter {
    fn from(socket: Socket) -> Self {
        Self {
            socket,
            monitor: None,
        }
    }
}

impl Kernel for Netfilter {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn commit(&mut self, units: &[Unit]) -> Result<usize, CommitError> {
        self.socket.commit(units)
    }

    fn rehearse(&mut self, family: Family, operations: Vec<Operation>) -> Result<(), CommitError> {
        self.socket.rehearse(family, operations)
    }

    fn generation(&mut self) -> Result<u32, ReadError> {
        Ok(self.socket.generation()?)
    }

    fn table(&mut self, family: Family) -> Result<Found, ReadError> {
        Ok(self.socket.table(family)?)
    }

    fn survey(&mut self, family: Family) -> Result<Found, ReadError> {
        Ok(self.socket.survey(family)?)
    }

    fn elements(
        &mut self,
        family: Family,
        set: &Name,
        each: &mut dyn FnMut(Vec<Element>),
    ) -> Result<(), ReadError> {
        Ok(self.socket.elements(family, set, each)?)
    }

    fn element(
        &mut self,
        family: Family,
        set: &Name,
        key: &Element,
    ) -> Result<Option<Element>, ReadError> {
        Ok(self.socket.element(family, set, key)?)
    }

    fn listen(&mut self, on: bool) -> Result<(), ReadError> {
        let monitor = self.monitor.as_ref().ok_or("only the loop listens")?;
        Ok(monitor.listen(on)?)
    }
}
