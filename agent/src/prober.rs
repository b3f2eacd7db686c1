//! Sends failover's probes from the node.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use rustix::io::Errno;
use sluice_engine::failover::{Probe, Reply};
use sluice_proto::netlink::Protocol;
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::descriptors::{self, Use};

pub async fn send(probe: Probe) -> Reply {
    let Ok(_place) = descriptors::take(Use::Probe) else {
        return Reply::Failed;
    };
    let outcome = match probe.protocol {
        Protocol::Tcp => handshake(probe.target.into(), probe.patience()).await,
        Protocol::Udp => datagram(probe.target.into(), probe.patience()).await,
        Protocol::Sctp => return Reply::Failed,
    };
    match outcome.map_err(|error| error.kind()) {
        Ok(()) => Reply::Answered,
        Err(ErrorKind::ConnectionRefused) => Reply::Refused,
        Err(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => Reply::Unreachable,
        Err(ErrorKind::TimedOut) => Reply::Silent,
        Err(_) => Reply::Failed,
    }
}

/// Sends a SYN, and a reset in place of the last ACK, so that `accept` never returns it.
async fn handshake(address: SocketAddr, patience: Duration) -> io::Result<()> {
    let socket = open(address, Type::STREAM)?;
    // The kernel then holds that ACK back for 200 ms, in case data follows.
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    match socket.connect(&address.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    // An ICMP error that comes while `connect` runs is stored, and wakes nobody.
    socket.take_error()?.map_or(Ok(()), Err)?;
    let stream = TcpStream::from_std(socket.into())?;
    timeout(patience, stream.writable()).await??;
    stream.take_error()?.map_or(Ok(()), Err)
}

/// It succeeds if no ICMP error comes.
async fn datagram(address: SocketAddr, patience: Duration) -> io::Result<()> {
    let socket = open(address, Type::DGRAM)?;
    socket.connect(&address.into())?;
    socket.send(&[])?;
    let socket = UdpSocket::from_std(socket.into())?;
    let _ = timeout(patience, socket.ready(Interest::ERROR)).await;
    socket.take_error()?.map_or(Ok(()), Err)
}

fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), kind.nonblocking(), None)
}
