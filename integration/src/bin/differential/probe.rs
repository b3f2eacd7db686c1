//! Probes that know silence without a clock.
//!
//! One thread is the client and all backends, so no answer waits for the scheduler.
//! It stays on one CPU, where the kernel has one queue for all packets that cross
//! a veth or loopback. Each time that a datagram of ours has passed that queue, a
//! probe still under way has gone at least one hop further. After more passes than
//! any exchange has hops, no packet of the probe is left, however busy the machine.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use sluice_integration::network::Netns;
use sluice_integration::{Family, Host, Ips, Protocol, Target, wait_for};
use socket2::{Domain, Socket, Type};

use crate::exceptions;
use crate::model::{Backend, Client, SERVICE_PORTS, TARGET_PORTS};

/// A handshake across four links takes 12 hops, and finding each neighbour 4 more.
const MOST_HOPS: usize = 64;
const HOPS_PER_LOOK: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Reached(Backend, u16, Source),
    /// The handshake was completed, and by no backend.
    Accepted,
    Refused,
    Silence,
    /// Any other error, such as a missing route.
    Failed(ErrorKind),
}

/// What is compared of one or two probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sample {
    One(Outcome),
    /// Under affinity, one address got two different outcomes in a row.
    Strayed,
    /// It reached a backend, and which one is left to chance.
    Served,
}

/// The client's address as the backend saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Kept,
    Became(IpAddr),
}

pub struct Prober {
    clients: [Netns; 4],
    listeners: Vec<Listener>,
    /// Connected to itself, in a namespace without rules.
    fence: UdpSocket,
    probes: AtomicU32,
}

struct Listener {
    backend: Backend,
    address: SocketAddr,
    tcp: TcpListener,
    udp: UdpSocket,
}

/// Shows that the thread stays on one CPU.
pub struct Pinned(());

/// Runs `work` on a thread of its own, because child processes would inherit the pinning.
pub fn pinned<T: Send>(work: impl FnOnce(&Pinned) -> T + Send) -> T {
    let pin_and_work = || {
        let mut cpus = CpuSet::new();
        sched_getcpu()
            .and_then(|cpu| cpus.set(cpu))
            .and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus))
            .expect("stay on one CPU");
        work(&Pinned(()))
    };
    thread::scope(|scope| scope.spawn(pin_and_work).join()).expect("the probes to work")
}

impl Prober {
    /// The hosts are in the order of [`Client::ALL`] and [`Backend::ALL`].
    pub fn new(clients: [&Host; 4], backends: [&Host; 8], gateway: &Host) -> Self {
        let mut listeners = Vec::new();
        for (backend, host) in Backend::ALL.into_iter().zip(backends) {
            for (ip, port) in host
                .ips
                .both()
                .iter()
                .flat_map(|&ip| TARGET_PORTS.map(|p| (ip, p)))
            {
                let listener = host
                    .netns
                    .enter(|| Listener::bind(backend, (ip, port).into()));
                listeners.push(listener.expect("listen for probes"));
            }
        }
        gateway.netns.set_sysctl("ipv6/bindv6only", "1");
        for ip in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
            for port in SERVICE_PORTS {
                let bind = || Listener::bind(Backend::Gateway, SocketAddr::new(ip, port));
                listeners.push(gateway.netns.enter(bind).expect("listen for probes"));
            }
        }
        let fence = Netns::create().enter(|| {
            let socket = UdpSocket::bind((Ips::LOOPBACK.v4, 0))?;
            socket.connect(socket.local_addr()?).map(|()| socket)
        });
        Self {
            clients: clients.map(|host| host.netns.clone()),
            listeners,
            fence: fence.expect("open a loopback socket"),
            probes: AtomicU32::new(0),
        }
    }

    /// Opens one new connection. For UDP, the arrival of the first datagram counts as that.
    pub fn probe(&self, _: &Pinned, client: Client, source: IpAddr, target: Target) -> Outcome {
        // Above the listeners and the proxies' own ports, and below NodePorts.
        let port = 11_000 + (self.probes.fetch_add(1, Ordering::Relaxed) % 19_000) as u16;
        let socket = self.clients[client as usize].enter(|| open(target, (source, port).into()));
        let socket = socket.unwrap_or_else(|error| panic!("cannot bind {source}: {error}"));
        if let Err(error) = send(&socket, target) {
            return failure(&error);
        }
        for _ in 0..MOST_HOPS / HOPS_PER_LOOK {
            if let Some(outcome) = self.look(&socket, source, target) {
                return outcome;
            }
            for _ in 0..HOPS_PER_LOOK {
                let passed = self
                    .fence
                    .send(&[0])
                    .and_then(|_| self.fence.recv(&mut [0]));
                passed.expect("loopback to work");
            }
        }
        if let Some(outcome) = self.look(&socket, source, target) {
            return outcome;
        }
        if target.protocol != Protocol::Tcp || socket.peer_addr().is_err() {
            // A relay may have reset it just now.
            let error = socket.take_error().expect("read a socket's error");
            return error.map_or(Outcome::Silence, |error| failure(&error));
        }
        if !target.address.ip().is_loopback() {
            return Outcome::Accepted;
        }
        // A relay has taken it, and that is a process, which waits for the scheduler.
        wait_for("the relay to pass a connection on, or to end it", || {
            if let Some(outcome) = self.arrival(source, target) {
                return Ok(outcome);
            }
            match (&socket).read(&mut [0]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Err(target),
                Err(error) => Ok(failure(&error)),
                Ok(_) => Ok(Outcome::Refused),
            }
        })
    }

    fn look(&self, socket: &Socket, source: IpAddr, target: Target) -> Option<Outcome> {
        if let Some(error) = socket.take_error().expect("read a socket's error") {
            return Some(failure(&error));
        }
        // Even an `accept` that finds nobody is costly.
        if target.protocol == Protocol::Tcp && socket.peer_addr().is_err() {
            return None;
        }
        self.arrival(source, target)
    }

    fn arrival(&self, source: IpAddr, target: Target) -> Option<Outcome> {
        let listeners = self.listeners.iter();
        let mut listeners = listeners.filter(|l| Family::of(l.address.ip()) == target.family());
        listeners.find_map(|listener| {
            let source = match listener.visitor(target.protocol)? {
                seen if seen == source => Source::Kept,
                seen => Source::Became(seen),
            };
            let port = listener.address.port();
            Some(Outcome::Reached(listener.backend, port, source))
        })
    }
}

impl Listener {
    fn bind(backend: Backend, address: SocketAddr) -> io::Result<Self> {
        let (tcp, udp) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
        tcp.set_nonblocking(true)?;
        udp.set_nonblocking(true)?;
        Ok(Self {
            backend,
            address,
            tcp,
            udp,
        })
    }

    fn visitor(&self, protocol: Protocol) -> Option<IpAddr> {
        let peer = match protocol {
            Protocol::Tcp => self.tcp.accept().and_then(|(stream, peer)| {
                reset_on_close(&stream.into())?;
                Ok(peer)
            }),
            _ => self.udp.recv_from(&mut [0]).map(|(_, peer)| peer),
        };
        match peer {
            Ok(peer) => Some(peer.ip()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(error) => panic!("cannot listen on {}: {error}", self.address),
        }
    }
}

fn open(target: Target, source: SocketAddr) -> io::Result<Socket> {
    let kind = match target.protocol {
        Protocol::Tcp => Type::STREAM,
        _ => Type::DGRAM,
    };
    let socket = Socket::new(Domain::for_address(source), kind.nonblocking(), None)?;
    reset_on_close(&socket)?;
    socket.bind(&source.into()).map(|()| socket)
}

/// Leaves no TIME_WAIT for a later probe to run into.
fn reset_on_close(socket: &Socket) -> io::Result<()> {
    socket.set_linger(Some(std::time::Duration::ZERO))
}

fn send(socket: &Socket, target: Target) -> io::Result<()> {
    let mut sent = socket.connect(&target.address.into());
    if target.protocol != Protocol::Tcp {
        sent = sent.and_then(|()| socket.send(&[0]).map(drop));
    }
    // `EPERM`: the sender's own rules stopped it. Whether they also refused it is still to be heard.
    sent.or_else(|error| match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EINPROGRESS | Errno::EPERM) => Ok(()),
        _ => Err(error),
    })
}

fn failure(error: &io::Error) -> Outcome {
    match error.kind() {
        kind if exceptions::is_refusal(kind) => Outcome::Refused,
        kind => Outcome::Failed(kind),
    }
}
