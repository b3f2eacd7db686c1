//! The answering side.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use socket2::{SockRef, Socket};

use super::sctp;
use crate::network::{Family, Host};

/// Answers on one port, in both families and all protocols, until it is dropped.
pub struct Server {
    workers: Vec<(Socket, JoinHandle<io::Result<()>>)>,
    counts: Arc<Counts>,
}

/// Of TCP.
#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    requests: AtomicUsize,
}

impl Host {
    /// Answers probes on `port` with this host's name, until the server is dropped.
    pub fn listen(&self, port: u16) -> Server {
        Server::start(self, port)
    }
}

impl Server {
    fn start(host: &Host, port: u16) -> Self {
        let mut server = Self {
            workers: Vec::new(),
            counts: Arc::default(),
        };
        // Not the wildcard: a datagram's answer must come from the address that it was sent to.
        for address in host.ips.both().map(|ip| SocketAddr::new(ip, port)) {
            let bound = host.netns.enter(|| server.bind(&host.name, address));
            bound.unwrap_or_else(|error| {
                panic!("{} cannot listen on {address}: {error}", host.name)
            });
        }
        server
    }

    /// The TCP connections that `accept` has returned.
    pub fn accepted(&self) -> usize {
        self.counts.accepted.load(Ordering::SeqCst)
    }

    /// The bytes that have come on those. Each is a request.
    pub fn requests(&self) -> usize {
        self.counts.requests.load(Ordering::SeqCst)
    }

    fn bind(&mut self, name: &str, address: SocketAddr) -> io::Result<()> {
        let counts = self.counts.clone();
        self.spawn(
            name,
            TcpListener::bind(address)?.into(),
            move |name, socket| serve_tcp(name, &socket.into(), &counts),
        )?;
        self.spawn(name, UdpSocket::bind(address)?.into(), |name, socket| {
            serve_udp(name, &socket.into())
        })?;
        self.spawn(name, sctp::socket(address)?, move |name, socket| {
            serve_sctp(name, &socket.into(), address)
        })
    }

    fn spawn(
        &mut self,
        name: &str,
        socket: Socket,
        serve: impl FnOnce(&str, Socket) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (name, handle) = (name.to_owned(), socket.try_clone()?);
        let worker = thread::spawn(move || serve(&name, socket));
        self.workers.push((handle, worker));
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for (socket, worker) in self.workers.drain(..) {
            // This wakes the worker even where it fails for want of a connection.
            let _ = socket.shutdown(Shutdown::Both);
            let _ = worker.join();
        }
    }
}

fn answer(name: &str, client: SocketAddr) -> Vec<u8> {
    format!("{name} {}", client.ip()).into_bytes()
}

fn serve_tcp(name: &str, listener: &TcpListener, counts: &Arc<Counts>) -> io::Result<()> {
    loop {
        let (mut stream, client) = listener.accept()?;
        counts.accepted.fetch_add(1, Ordering::SeqCst);
        let answer = answer(name, client);
        let counts = counts.clone();
        thread::spawn(move || -> io::Result<()> {
            loop {
                stream.read_exact(&mut [0])?;
                counts.requests.fetch_add(1, Ordering::SeqCst);
                stream.write_all(&answer)?;
            }
        });
    }
}

fn serve_udp(name: &str, socket: &UdpSocket) -> io::Result<()> {
    while let Some(client) = next_sender(socket)? {
        socket.recv(&mut [0])?;
        // A firewall's drop shows here as an error, and to the client as silence.
        let _ = socket.send_to(&answer(name, client), client);
    }
    Ok(())
}

fn serve_sctp(name: &str, socket: &UdpSocket, local: SocketAddr) -> io::Result<()> {
    let mut buffer = [0; 512];
    while let Some(client) = next_sender(socket)? {
        let length = socket.recv(&mut buffer)?;
        if let Some(init) = sctp::Packet::decode(Family::of(local.ip()), &buffer[..length])
            && init.destination == local.port()
            && init.cookie.is_none()
        {
            let ack = sctp::Packet {
                source: init.destination,
                destination: init.source,
                cookie: Some(&answer(name, client)),
            };
            let _ = socket.send_to(&ack.encode(), client);
        }
    }
    Ok(())
}

/// Waits for a datagram. There is no sender once the socket has been shut down.
fn next_sender(socket: &UdpSocket) -> io::Result<Option<SocketAddr>> {
    Ok(SockRef::from(socket).peek_sender()?.as_socket())
}
