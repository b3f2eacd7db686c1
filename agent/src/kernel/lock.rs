//! One writer for each network namespace.
//!
//! The lock is an nflog group that no rule logs to. Only a process with `NET_ADMIN` can bind one,
//! only one socket has it at a time, and the kernel frees it however its holder ends.

mod abstract_socket;

use std::sync::Mutex;
use std::time::Duration;

use sluice_proto::nflog;

pub use self::abstract_socket::is_trusted;
use self::abstract_socket::{AbstractSocket, Attempt};
use super::{Error, Socket};

/// The writer has the first. A standby that is ready to take over has the second.
const WRITER: u16 = 0x51ce;
const STANDBY: u16 = WRITER + 1;

const RETRY: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Lock {
    groups: Mutex<Socket>,
    name: AbstractSocket,
}

impl Lock {
    /// `None` if another agent holds it.
    pub fn try_acquire() -> Result<Option<Self>, Error> {
        let mut socket = Socket::open()?;
        // Without the capability, binding a group fails just as if another socket had it.
        socket.generation()?;
        if !socket.bind_group(WRITER)? {
            return Ok(None);
        }
        Ok(match AbstractSocket::take()? {
            Attempt::Taken(name) => Some(Self::new(socket, name)),
            Attempt::HeldByAgent(_) => None,
        })
    }

    /// A look that neither disturbs the holder nor counts as a standby's.
    pub fn seems_free() -> bool {
        AbstractSocket::is_free()
    }

    /// Waits for the holder to exit, and lets it know that it may.
    pub fn acquire() -> Result<Self, Error> {
        let mut socket = Socket::open()?;
        let mut is_announced = false;
        while !socket.bind_group(WRITER)? {
            is_announced = is_announced || socket.bind_group(STANDBY)?;
            std::thread::sleep(RETRY);
        }
        if is_announced {
            socket.unbind_group(STANDBY)?;
        }
        loop {
            match AbstractSocket::take()? {
                Attempt::Taken(name) => return Ok(Self::new(socket, name)),
                Attempt::HeldByAgent(holder) => holder.wait(),
            }
        }
    }

    fn new(socket: Socket, name: AbstractSocket) -> Self {
        let groups = Mutex::new(socket);
        Self { groups, name }
    }

    /// Whether another agent is in [`Self::acquire`].
    pub fn is_awaited(&self) -> Result<bool, Error> {
        let mut socket = self.groups.lock().unwrap();
        if !socket.bind_group(STANDBY)? {
            return Ok(true);
        }
        socket.unbind_group(STANDBY)?;
        Ok(self.name.is_awaited())
    }
}

impl Socket {
    /// Returns whether the group was free.
    pub(super) fn bind_group(&mut self, group: u16) -> Result<bool, Error> {
        match self.ask(&nflog::bind(group), |_| Ok(())) {
            Ok(_) => Ok(true),
            Err(Error::Denied) => Ok(false),
            Err(error) => Err(error.or_unsupported()),
        }
    }

    fn unbind_group(&mut self, group: u16) -> Result<(), Error> {
        self.ask(&nflog::unbind(group), |_| Ok(())).map(drop)
    }
}
