//! Hears of each conntrack entry that one source makes.
//!
//! No dump shows a refused connection: the kernel deletes its entry as the reset passes.

use std::net::IpAddr;
use std::time::Duration;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::RecvFlags;
use sluice_proto::conntrack::{self, Flow};
use sluice_proto::netlink::Body;
use socket2::{SockFilter, SockRef};

use super::{Error, Socket};

const MOST_AT_ONCE: usize = 256;
/// Some two thousand events.
const MOST_UNREAD_BYTES: usize = 2 << 20;

/// While one exists, the kernel builds a message for every new connection of the node.
#[derive(Debug)]
pub struct NewFlows(Socket);

/// What one read gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heard {
    Flows,
    Nothing,
    /// Events were lost.
    Overrun,
}

impl NewFlows {
    /// A read waits no longer than `patience`.
    pub fn from_source(source: IpAddr, patience: Duration) -> Result<Self, Error> {
        let setting = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_events");
        if !setting.is_ok_and(|value| value.trim() != "0") {
            let why = "conntrack events are off: set net.netfilter.nf_conntrack_events to 1";
            return Err(io::Error::other(why).into());
        }
        let socket = Socket::open()?;
        socket.limit_unread(MOST_UNREAD_BYTES)?;
        let options = SockRef::from(&socket.inner);
        options.set_read_timeout(Some(patience))?;
        options.attach_filter(&only_from(source))?;
        socket.inner.add_membership(conntrack::NEW_FLOWS)?;
        Ok(Self(socket))
    }

    /// Waits for one event, and takes those behind it too.
    pub fn read(&mut self, mut each: impl FnMut(&Flow<'_>)) -> Result<Heard, Error> {
        for round in 0..MOST_AT_ONCE {
            let flags = if round == 0 {
                RecvFlags::empty()
            } else {
                RecvFlags::DONTWAIT
            };
            let messages = match self.0.receive(flags) {
                Err(Errno::AGAIN | Errno::INTR) if round == 0 => return Ok(Heard::Nothing),
                Err(Errno::AGAIN) => break,
                Err(Errno::NOBUFS) => return Ok(Heard::Overrun),
                outcome => outcome?,
            };
            for message in messages {
                if let Body::Data(data) = message?.body {
                    Flow::read(data)?.inspect(&mut each);
                }
            }
        }
        Ok(Heard::Flows)
    }
}

/// A socket filter, so that a busy node's other connections wake no thread and fill no buffer.
fn only_from(source: IpAddr) -> Vec<SockFilter> {
    const SET_A: u16 = 0x00;
    const SET_X: u16 = 0x01;
    const RETURN: u16 = 0x06;
    const A_TO_X: u16 = 0x07;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const LOAD_WORD: u16 = 0x20;
    const LOAD_WORD_AT_X: u16 = 0x40;
    /// `SKF_AD_NLATTR` and `SKF_AD_NLATTR_NEST`: attribute X, from or inside the offset A. 0 if none.
    const FIND: u32 = 0xffff_f00c;
    const FIND_INSIDE: u32 = 0xffff_f010;
    const HEADERS: u32 = 20;
    const ATTRIBUTE_HEADER: u32 = 4;

    let step = |code, k| SockFilter::new(code, 0, 0, k);
    let reject = || step(RETURN, 0);
    let mut program = vec![step(SET_A, HEADERS)];
    let path = conntrack::source_attribute(source);
    for (kind, search) in path.into_iter().zip([FIND, FIND_INSIDE, FIND_INSIDE]) {
        program.extend([step(SET_X, kind.into()), step(LOAD_WORD, search)]);
        program.extend([SockFilter::new(JUMP_IF_EQUAL, 0, 1, 0), reject()]);
    }
    program.push(step(A_TO_X, 0));
    let octets = match source {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    for (offset, word) in (ATTRIBUTE_HEADER..).step_by(4).zip(octets.as_chunks().0) {
        program.push(step(LOAD_WORD_AT_X, offset));
        let same = SockFilter::new(JUMP_IF_EQUAL, 1, 0, u32::from_be_bytes(*word));
        program.extend([same, reject()]);
    }
    program.push(step(RETURN, u32::MAX));
    program
}
