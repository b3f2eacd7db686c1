//! Finds out who is at the other end of a TCP connection. That needs no capability.

use std::net::{IpAddr, SocketAddr};

use netlink_sys::protocols::{NETLINK_ROUTE, NETLINK_SOCK_DIAG};
use rustix::io::Errno;
use sluice_proto::peers::{Route, TcpSocket};

use super::{Error, Socket};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// A process in this network namespace, by its user id.
    User(u32),
    /// Another host, or a pod with a network of its own.
    Remote,
    /// It is on this node, but its socket is closed, or translated, or cannot be looked up.
    Unknown,
}

#[derive(Debug)]
pub struct Peers {
    sockets: Socket,
    routes: Socket,
}

impl Peers {
    pub fn open() -> Result<Self, Error> {
        Ok(Self {
            sockets: Socket::open_for(NETLINK_SOCK_DIAG)?,
            routes: Socket::open_for(NETLINK_ROUTE)?,
        })
    }

    /// Takes the addresses of a connection that this process has accepted.
    pub fn identify(&mut self, ours: SocketAddr, theirs: SocketAddr) -> Peer {
        let theirs = canonical(theirs);
        if let Ok(Some(user)) = self.owner(theirs, canonical(ours)) {
            return Peer::User(user);
        }
        // A client on this node can keep its socket from being found, so that proves nothing.
        match self.is_remote(theirs.ip()) {
            Ok(true) => Peer::Remote,
            Ok(false) | Err(_) => Peer::Unknown,
        }
    }

    fn owner(&mut self, local: SocketAddr, remote: SocketAddr) -> Result<Option<u32>, Error> {
        let same = |a: SocketAddr, b: SocketAddr| a.ip() == b.ip() && a.port() == b.port();
        let mut owner = None;
        self.sockets
            .ask(&TcpSocket::request(local, remote), |data| {
                owner = TcpSocket::read(data)
                    .filter(|found| same(found.local, local) && same(found.remote, remote))
                    .and_then(|found| found.owner);
                Ok(())
            })?;
        Ok(owner)
    }

    fn is_remote(&mut self, ip: IpAddr) -> Result<bool, Error> {
        let mut is_remote = false;
        let answer = self.routes.ask(&Route::request(ip), |data| {
            is_remote = Route::read(data).is_some_and(|route| route.leaves_host);
            Ok(())
        });
        match answer {
            // The node's own addresses always have a route. Others may have one only by a rule.
            Err(Error::Failed(Errno::NETUNREACH)) => Ok(true),
            answer => answer.and(Ok(is_remote)),
        }
    }
}

/// A listener for both families shows IPv4 addresses in their IPv6 form.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}
