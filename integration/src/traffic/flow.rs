//! The asking side.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::sctp;
use super::target::{Protocol, Target};
use crate::network::{Family, Host};
use crate::wait::wait_for;

/// TCP repeats a SYN after a second. Giving up earlier keeps that from hiding a lost packet.
const HANDSHAKE: Duration = Duration::from_millis(900);

/// A server's thread may have to wait for a busy machine.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub backend: String,
    /// The client's address as the backend saw it.
    pub source: IpAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Answered(Answer),
    /// Refused with a TCP reset.
    Reset,
    /// Refused with an ICMP "port unreachable".
    Unreachable,
    Silence,
    /// Any other error, such as a missing route.
    Failed(ErrorKind),
}

impl Outcome {
    pub fn backend(&self) -> Option<&str> {
        match self {
            Self::Answered(answer) => Some(&answer.backend),
            _ => None,
        }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Reset | Self::Unreachable)
    }
}

/// One connection, or one pair of UDP ports: one entry in conntrack, however often it asks.
pub struct Flow {
    socket: Socket,
    pub target: Target,
    pub source: SocketAddr,
    connected: bool,
}

impl Host {
    /// A flow that has sent nothing yet.
    pub fn flow(&self, target: Target) -> Flow {
        self.flow_from(self.fresh_port(), target)
    }

    pub fn flow_from(&self, port: u16, target: Target) -> Flow {
        let source = SocketAddr::new(self.ips.get(target.family()), port);
        // A child that another thread has forked holds the port's last socket until it executes.
        let socket = wait_for("the source port", || {
            match self.netns.enter(|| open(target.protocol, source)) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => Err(error),
                outcome => Ok(outcome),
            }
        });
        Flow {
            socket: socket.unwrap_or_else(|error| panic!("cannot send from {source}: {error}")),
            target,
            source,
            connected: false,
        }
    }

    /// Asks once, on a new flow.
    pub fn probe(&self, target: Target) -> Outcome {
        self.flow(target).ask()
    }
}

fn open(protocol: Protocol, source: SocketAddr) -> io::Result<Socket> {
    let bound = |kind| {
        let socket = Socket::new(Domain::for_address(source), kind, None)?;
        socket.bind(&source.into()).map(|()| socket)
    };
    let socket = match protocol {
        Protocol::Tcp => bound(Type::STREAM)?,
        Protocol::Udp => bound(Type::DGRAM)?,
        Protocol::Sctp => sctp::socket(source)?,
    };
    // Closing with a reset leaves no TIME_WAIT for a later connection to run into.
    socket.set_linger(Some(Duration::ZERO))?;
    // Only the error queue tells an ICMP refusal from a reset.
    match Family::of(source.ip()) {
        Family::V4 => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
        Family::V6 => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
    }
    Ok(socket)
}

impl Flow {
    pub fn ask(&mut self) -> Outcome {
        self.ask_within(PATIENCE)
    }

    pub fn ask_within(&mut self, patience: Duration) -> Outcome {
        let connected = self.connect_within(patience.min(HANDSHAKE));
        let answer = connected.and_then(|()| {
            self.exchange(patience)
                .map_err(|error| self.explain(&error))
        });
        answer.map_or_else(|failure| failure, Outcome::Answered)
    }

    /// Completes TCP's handshake, unless that is done. The other protocols send nothing yet.
    pub fn connect_within(&mut self, patience: Duration) -> Result<(), Outcome> {
        if !self.connected {
            let result = self
                .socket
                .connect_timeout(&self.target.address.into(), patience);
            result.map_err(|error| self.explain(&error))?;
            self.connected = true;
        }
        Ok(())
    }

    fn explain(&self, error: &io::Error) -> Outcome {
        let flags = MsgFlags::MSG_ERRQUEUE | MsgFlags::MSG_DONTWAIT;
        let icmp = recv(self.socket.as_raw_fd(), &mut [0], flags).is_ok();
        match error.kind() {
            ErrorKind::ConnectionRefused if icmp => Outcome::Unreachable,
            ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Outcome::Reset,
            ErrorKind::TimedOut | ErrorKind::WouldBlock => Outcome::Silence,
            kind => Outcome::Failed(kind),
        }
    }

    /// Sends a request on a connected flow, and does not wait for the answer.
    pub fn send(&self) -> io::Result<()> {
        match self.socket.send(&self.request()) {
            // The sender's own rules stopped it. Whether they also refused it is still to be heard.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            result => result.map(drop),
        }
    }

    fn exchange(&self, patience: Duration) -> io::Result<Answer> {
        self.socket.set_read_timeout(Some(patience))?;
        self.send()?;
        let mut buffer = [0; 512];
        loop {
            let length = match (&self.socket).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            };
            if let Some(payload) = self.payload(&buffer[..length]) {
                return parse(payload).ok_or(ErrorKind::InvalidData.into());
            }
        }
    }

    fn request(&self) -> Vec<u8> {
        let init = sctp::Packet {
            source: self.source.port(),
            destination: self.target.address.port(),
            cookie: None,
        };
        match self.target.protocol {
            Protocol::Sctp => init.encode(),
            Protocol::Tcp | Protocol::Udp => b"?".to_vec(),
        }
    }

    /// `None` for another flow's packet, which a raw socket receives too.
    fn payload<'a>(&self, received: &'a [u8]) -> Option<&'a [u8]> {
        if self.target.protocol != Protocol::Sctp {
            return Some(received);
        }
        let packet = sctp::Packet::decode(self.target.family(), received)?;
        let ports = (self.target.address.port(), self.source.port());
        packet
            .cookie
            .filter(|_| (packet.source, packet.destination) == ports)
    }
}

fn parse(payload: &[u8]) -> Option<Answer> {
    let (backend, source) = str::from_utf8(payload).ok()?.split_once(' ')?;
    Some(Answer {
        backend: backend.to_owned(),
        source: source.parse().ok()?,
    })
}
