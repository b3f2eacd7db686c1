//! A netlink socket, to netfilter unless it is opened for another protocol.
//!
//! The kernel does a request's work inside `send`, and each step of a dump's
//! inside `recv`. So a reply that is not there yet is lost, and nothing waits.
//!
//! Closing a socket to netfilter can hold up commits for an RCU grace period. Work that
//! repeats therefore keeps its socket.

use std::io;
use std::sync::Arc;

use netlink_sys::protocols::NETLINK_NETFILTER;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, sockopt};
use sluice_proto::netlink::{self, Body, Data, Message, Request};

/// Holds the largest unit: all slots of one frontend, replaced. It is a limit, not an allocation.
const BUFFER_BYTES: usize = 16 << 20;

/// The kernel fills at most 32 KiB of a datagram.
const DATAGRAM_BYTES: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel denies access to netfilter: give the agent the capability NET_ADMIN \
         (securityContext.capabilities.add) on the host's network"
    )]
    Denied,
    #[error(
        "the kernel lacks netfilter's netlink interface: load the modules nfnetlink, \
         nfnetlink_log, nf_tables and nf_conntrack_netlink, or use a kernel that has them"
    )]
    Unsupported(#[source] Errno),
    #[error("the kernel answered with an error")]
    Failed(#[source] Errno),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Unreadable(#[from] netlink::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PERM => Self::Denied,
            Errno::PROTONOSUPPORT | Errno::AFNOSUPPORT | Errno::OPNOTSUPP => {
                Self::Unsupported(errno)
            }
            _ => Self::Failed(errno),
        }
    }
}

impl Error {
    /// For a request that is known to be valid: nfnetlink answers `EINVAL` for a subsystem that it lacks.
    pub(super) fn or_unsupported(self) -> Self {
        match self {
            Self::Failed(errno @ Errno::INVAL) => Self::Unsupported(errno),
            other => other,
        }
    }
}

/// Whether anything changed during a dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dump {
    Whole,
    Interrupted,
}

#[derive(Debug)]
pub struct Socket {
    pub(super) inner: Arc<netlink_sys::Socket>,
    port: u32,
    pub(super) sequence: u32,
    /// The largest datagram that can be sent.
    pub(super) send_limit: usize,
    datagram: Vec<u8>,
}

impl Socket {
    pub fn open() -> Result<Self, Error> {
        Self::open_for(NETLINK_NETFILTER)
    }

    pub(super) fn open_for(protocol: isize) -> Result<Self, Error> {
        let mut inner = netlink_sys::Socket::new(protocol)
            .map_err(|error| Errno::from_io_error(&error).map_or(error.into(), Error::from))?;
        let port = inner.bind_auto()?.port_number();
        // Otherwise each error carries a copy of its message.
        inner.set_cap_ack(true)?;
        // Inside a user namespace the sizes cannot be forced past the machine's limits.
        sockopt::set_socket_send_buffer_size_force(&inner, BUFFER_BYTES)
            .or_else(|_| sockopt::set_socket_send_buffer_size(&inner, BUFFER_BYTES))?;
        set_receive_buffer(&inner, BUFFER_BYTES)?;
        // `netlink_sendmsg` keeps this much back.
        const RESERVED: usize = 32;
        Ok(Self {
            send_limit: sockopt::socket_send_buffer_size(&inner)? - RESERVED,
            inner: Arc::new(inner),
            port,
            sequence: 1,
            datagram: Vec::with_capacity(DATAGRAM_BYTES),
        })
    }

    /// Bounds what the kernel keeps for a reader that may stall.
    pub(super) fn limit_unread(&self, bytes: usize) -> Result<(), Errno> {
        // The kernel doubles the figure.
        set_receive_buffer(&self.inner, bytes / 2)
    }

    /// The number by which notifications name this socket as their cause.
    pub fn port(&self) -> u32 {
        self.port
    }

    /// Sends a request, and passes on each object of its answer.
    ///
    /// The answer is always read to its end: a dump left open blocks the next.
    pub(super) fn ask(
        &mut self,
        request: &Request,
        each: impl FnMut(Data<'_>) -> Result<(), Error>,
    ) -> Result<Dump, Error> {
        let sequence = self.sequence;
        self.sequence = sequence.wrapping_add(1);
        self.send(&request.encode(sequence))?;
        self.answer(sequence, each).inspect_err(|_| self.drain())
    }

    /// A step of a dump that fails for want of memory is tried again by the next read.
    fn drain(&mut self) {
        const MOST_FAILURES: u32 = 100;
        let mut failures = 0;
        while failures < MOST_FAILURES {
            match self.receive(RecvFlags::DONTWAIT).err() {
                None => {}
                Some(Errno::AGAIN) => return,
                Some(_) => failures += 1,
            }
        }
    }

    fn answer(
        &mut self,
        sequence: u32,
        mut each: impl FnMut(Data<'_>) -> Result<(), Error>,
    ) -> Result<Dump, Error> {
        let mut dump = Dump::Whole;
        loop {
            for message in self.receive(RecvFlags::DONTWAIT)? {
                let message = message?;
                if message.sequence != sequence {
                    continue;
                }
                if message.interrupted {
                    dump = Dump::Interrupted;
                }
                match message.body {
                    Body::Data(data) => each(data)?,
                    Body::Done => return Ok(dump),
                    Body::Failed { errno } => return Err(Errno::from_raw_os_error(errno).into()),
                }
            }
        }
    }

    pub(super) fn send(&self, datagram: &[u8]) -> Result<(), Errno> {
        rustix::io::retry_on_intr(|| rustix::net::send(&self.inner, datagram, SendFlags::empty()))
            .map(drop)
    }

    pub(super) fn receive(
        &mut self,
        flags: RecvFlags,
    ) -> Result<impl Iterator<Item = Result<Message<'_>, netlink::Error>>, Errno> {
        self.datagram.clear();
        rustix::io::retry_on_intr(|| {
            let buffer = rustix::buffer::spare_capacity(&mut self.datagram);
            rustix::net::recv(&self.inner, buffer, flags)
        })?;
        Ok(netlink::messages(&self.datagram))
    }
}

fn set_receive_buffer(socket: &netlink_sys::Socket, bytes: usize) -> Result<(), Errno> {
    sockopt::set_socket_recv_buffer_size_force(socket, bytes)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(socket, bytes))
}
