//! A netfilter socket.

use std::io::Read;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    self, AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, setsockopt, sockopt,
};
use sluice_integration::network::Netns;
use sluice_proto::netlink::{self, Body, Family};
use sluice_proto::nftables::{Query, Reply};
use socket2::Socket;

const BUFFER_BYTES: usize = 64 << 20;

/// `groups` has a bit for each multicast group to join.
pub fn open(netns: &Netns, groups: u32) -> Socket {
    let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkNetFilter);
    let open = || socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol);
    let socket = netns.enter(open).expect("open a netlink socket");
    // Inside a user namespace the sizes cannot be forced past the machine's limits.
    setsockopt(&socket, sockopt::SndBufForce, &BUFFER_BYTES)
        .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &BUFFER_BYTES))
        .and_then(|()| setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES))
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER_BYTES))
        .and_then(|()| socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups)))
        .expect("set up a netlink socket");
    socket.into()
}

/// Sends a request or a batch, and waits for the acknowledgement. Returns the last object before it.
pub fn ask(socket: &Socket, datagram: &[u8]) -> Option<Reply> {
    let answer = try_ask(socket, datagram);
    answer.unwrap_or_else(|errno| panic!("netfilter answered with error {errno}"))
}

pub fn try_ask(mut socket: &Socket, datagram: &[u8]) -> Result<Option<Reply>, i32> {
    socket.send(datagram).expect("send to netfilter");
    let (mut buffer, mut reply) = ([0; 1024], None);
    loop {
        let length = socket.read(&mut buffer).expect("hear from netfilter");
        for message in netlink::messages(&buffer[..length]) {
            match message.expect("a short answer, and so no error").body {
                Body::Data(data) => reply = Reply::read(data).expect("a known object"),
                Body::Done => return Ok(reply),
                Body::Failed { errno } => return Err(errno),
            }
        }
    }
}

/// A number that each commit in the namespace raises.
pub fn generation(socket: &Socket) -> u32 {
    match ask(socket, &Query::Generation.request(Family::Ip).encode(1)) {
        Some(Reply::Generation(number)) => number,
        other => panic!("asked for the generation, and got {other:?}"),
    }
}
