//! A port that only this node can reach, and that a writer shares with its standby.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, SockFilter, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::connection;

pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv4() {
            // Under `route_localnet`, the address alone would not keep a neighbour out.
            socket.bind_device(Some(b"lo"))?;
        }
        socket.set_reuse_address(true)?;
        // The kernel shares the port only among sockets of one user.
        socket.set_reuse_port(true)?;
        // Accepted connections inherit these options.
        connection::configure(&socket)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        Ok(Self(TcpListener::from_std(socket.into())?))
    }

    pub async fn accept(&self) -> TcpStream {
        const RETRY: Duration = Duration::from_millis(100);
        loop {
            match self.0.accept().await {
                Ok((client, _)) => return client,
                // The machine is out of descriptors or memory, most likely.
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }

    /// Passes on the clients that still wait, which closing would reset.
    pub fn close(self, mut each: impl FnMut(TcpStream)) -> io::Result<()> {
        let socket = SockRef::from(&self.0);
        // A client that comes from now on sends its SYN again, and then finds the standby.
        socket.attach_filter(&dropping_syns())?;
        while let Ok((client, _)) = socket.accept() {
            client.set_nonblocking(true)?;
            each(TcpStream::from_std(client.into())?);
        }
        Ok(())
    }
}

/// A TCP socket's filter sees a segment from its TCP header on.
fn dropping_syns() -> [SockFilter; 4] {
    const LOAD_BYTE: u16 = 0x30;
    const JUMP_IF_SET: u16 = 0x45;
    const RETURN: u16 = 0x06;
    const FLAGS: u32 = 13;
    const SYN: u32 = 0x02;
    [
        SockFilter::new(LOAD_BYTE, 0, 0, FLAGS),
        SockFilter::new(JUMP_IF_SET, 0, 1, SYN),
        SockFilter::new(RETURN, 0, 0, 0),
        SockFilter::new(RETURN, 0, 0, u32::MAX),
    ]
}
