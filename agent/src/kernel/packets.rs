//! Hears of the packets that rules log.

use rustix::io::Errno;
use rustix::net::RecvFlags;
use sluice_proto::netlink::Body;
use sluice_proto::nflog;
use sluice_proto::packet::Packet;

use super::{Error, Socket};

/// An ICMP error's headers, and those that it quotes.
const COPIED_BYTES: u32 = 160;

/// A packet takes a page or two. What a stalled reader has missed is of no use later.
const MOST_UNREAD_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub struct Packets(Socket);

impl Packets {
    pub fn listen(group: u16) -> Result<Self, Error> {
        let mut socket = Socket::open()?;
        socket.limit_unread(MOST_UNREAD_BYTES)?;
        if !socket.bind_group(group)? {
            return Err(std::io::Error::other("another program has it").into());
        }
        socket.ask(&nflog::deliver_at_once(group, COPIED_BYTES), |_| Ok(()))?;
        Ok(Self(socket))
    }

    /// Waits for some. Those that cannot be read, or did not fit into the socket, are left out.
    pub fn next(&mut self) -> Result<Vec<Packet>, Error> {
        let messages = match self.0.receive(RecvFlags::empty()) {
            Err(Errno::NOBUFS) => return Ok(Vec::new()),
            outcome => outcome?,
        };
        let packets = messages.flatten().filter_map(|message| match message.body {
            Body::Data(data) => Packet::read(nflog::payload(data)?),
            Body::Done | Body::Failed { .. } => None,
        });
        Ok(packets.collect())
    }
}
