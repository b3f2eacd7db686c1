//! The kernel's own word on when a ruleset changed.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};
use socket2::Socket;

use super::Netns;

/// `NFNLGRP_NFTABLES`, as a bit.
const NFTABLES_GROUP: u32 = 1 << 6;

/// Hears of the nftables transactions in a namespace from now on, whoever makes them.
///
/// While it exists, the kernel builds a message for each changed element, which slows large loads.
pub struct Commits(Socket);

impl Commits {
    pub fn listen(netns: &Netns) -> Self {
        let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkNetFilter);
        let open = || socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol);
        let socket = netns.enter(open).expect("open a netlink socket");
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, NFTABLES_GROUP))
            .expect("join the group");
        Self(socket.into())
    }

    /// Waits for the first commit, and returns when the news arrived.
    pub fn first(self, patience: Duration) -> Option<Instant> {
        self.0
            .set_read_timeout(Some(patience))
            .expect("set a timeout");
        match socket::recv(self.0.as_raw_fd(), &mut [0], MsgFlags::empty()) {
            Ok(_) | Err(Errno::ENOBUFS) => Some(Instant::now()),
            Err(Errno::EAGAIN) => None,
            Err(error) => panic!("cannot read notifications: {error}"),
        }
    }
}
