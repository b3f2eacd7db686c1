//! A listening port, which takes a descriptor for a connection only when it is its turn.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::task::Poll;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, MutexGuard};

pub struct Listener(TcpListener);

impl Listener {
    pub(super) fn bind(wanted: SocketAddr, dual_stack: bool) -> io::Result<Self> {
        let both = dual_stack && wanted.ip().is_unspecified();
        let (socket, address) = match both.then(|| Socket::new(Domain::IPV6, Type::STREAM, None)) {
            Some(Ok(socket)) => (socket, (Ipv6Addr::UNSPECIFIED, wanted.port()).into()),
            _ => (
                Socket::new(Domain::for_address(wanted), Type::STREAM, None)?,
                wanted,
            ),
        };
        if address.is_ipv6() {
            socket.set_only_v6(!both)?;
            // A new address is tentative for a second or two.
            socket.set_freebind_v6(!dual_stack)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        Ok(Self(TcpListener::from_std(socket.into())?))
    }

    /// Accepts with `connections` locked. Otherwise each of the ports that share them could
    /// have a connection open that no limit counts yet.
    pub async fn accept<'a, T>(&self, connections: &'a Mutex<T>) -> (TcpStream, MutexGuard<'a, T>) {
        const RETRY: Duration = Duration::from_millis(100);
        loop {
            let turn = connections.lock().await;
            let attempt = poll_fn(|context| Poll::Ready(self.0.poll_accept(context))).await;
            if let Poll::Ready(Ok((stream, _))) = attempt {
                return (stream, turn);
            }
            drop(turn);
            match attempt {
                // The attempt has asked for this task to be woken by the next client.
                Poll::Pending => until_woken().await,
                // The machine is out of descriptors or memory, most likely.
                Poll::Ready(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }
}

async fn until_woken() {
    let mut has_waited = false;
    poll_fn(|_| match std::mem::replace(&mut has_waited, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}
