//! The kernel's own word on when a ruleset changed.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};
use sluice_proto::netlink::{Body, Message, messages};
use sluice_proto::nftables::Notification;
use socket2::Socket;

use super::netns::Netns;

/// `NFNLGRP_NFTABLES`, as a bit.
const NFTABLES_GROUP: u32 = 1 << 6;

/// The attribute that names the set of some elements: its length, its type and its value.
const LEASE: &[u8] = b"\x0a\0\x02\0lease\0";

/// How the names of the sets with counters begin.
const COUNTERS: &[u8] = b"counted-";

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

    /// Waits for the first commit that is a change, and returns when the news arrived.
    pub fn first(self, patience: Duration) -> Option<Instant> {
        self.0
            .set_read_timeout(Some(patience))
            .expect("set a timeout");
        let mut datagram = vec![0; 64 << 10];
        loop {
            let received = socket::recv(self.0.as_raw_fd(), &mut datagram, MsgFlags::empty());
            let at = Instant::now();
            match received {
                Ok(length) if !is_change(&datagram[..length]) => {}
                Ok(_) | Err(Errno::ENOBUFS) => return Some(at),
                Err(Errno::EAGAIN) => return None,
                Err(error) => panic!("cannot read notifications: {error}"),
            }
        }
    }
}

/// Whether a datagram of notifications tells of more than Sluice's upkeep of its lease and counters.
pub fn is_change(datagram: &[u8]) -> bool {
    let names = |set: &[u8]| datagram.windows(set.len()).any(|bytes| bytes == set);
    let is_object = |message: Message<'_>| match message.body {
        Body::Data(data) => !matches!(
            Notification::read(data),
            Ok(Some(Notification::Committed { .. }))
        ),
        _ => false,
    };
    !names(LEASE) && !names(COUNTERS) && messages(datagram).flatten().any(is_object)
}
