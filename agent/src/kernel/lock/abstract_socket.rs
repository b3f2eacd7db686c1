//! The abstract Unix socket `@sluice`, which is the whole lock to Sluice 0.1.0.
//!
//! An upgrade from that release, and a rollback to it, must never have two writers. So the writer
//! listens there too, and a standby of that release connects and waits for the connection's end.
//! Any user can bind the name or connect to it, so only root and the agent's own user count.

use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::process::geteuid;
use sluice_proto::unix::Listener;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::kernel::{self, Error};

const NAME: &str = "sluice";
const RETRY: Duration = Duration::from_millis(100);

/// Whether a user may speak for an agent, or for kube-proxy.
pub fn is_trusted(user: u32) -> bool {
    user == 0 || user == geteuid().as_raw()
}

#[derive(Debug)]
pub struct AbstractSocket {
    standbys: Arc<Mutex<Vec<UnixStream>>>,
}

pub enum Attempt {
    Taken(AbstractSocket),
    HeldByAgent(Holder),
}

/// The connection to an agent that has the name, unless its backlog is full.
pub struct Holder(Option<UnixStream>);

impl Holder {
    /// The holder never writes, so the read ends when it exits or looks for a standby.
    pub fn wait(self) {
        match self.0 {
            Some(mut holder) => drop(holder.read(&mut [0])),
            None => std::thread::sleep(RETRY),
        }
    }
}

impl AbstractSocket {
    /// A name that another user has is taken as soon as that user lets go of it.
    pub fn take() -> Result<Attempt, Error> {
        let listener = match bind() {
            Ok(listener) => Some(listener),
            Err(error) if error.kind() == ErrorKind::AddrInUse => match holding_agent()? {
                Some(holder) => return Ok(Attempt::HeldByAgent(holder)),
                None => None,
            },
            Err(error) => return Err(error.into()),
        };
        let standbys = Arc::<Mutex<Vec<UnixStream>>>::default();
        let accepted = standbys.clone();
        let thread = std::thread::Builder::new().name("abstract-socket".to_owned());
        thread.spawn(move || accept(&listener.unwrap_or_else(bind_patiently), &accepted))?;
        Ok(Attempt::Taken(Self { standbys }))
    }

    pub fn is_free() -> bool {
        bind().is_ok()
    }

    pub fn is_awaited(&self) -> bool {
        self.standbys.lock().unwrap().iter().any(is_open)
    }
}

fn bind() -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?)
}

fn bind_patiently() -> UnixListener {
    loop {
        match bind() {
            Ok(listener) => return listener,
            Err(_) => std::thread::sleep(RETRY),
        }
    }
}

/// Keeps the backlog empty: a standby that cannot connect goes on without the lock.
fn accept(listener: &UnixListener, standbys: &Mutex<Vec<UnixStream>>) {
    for connection in listener.incoming() {
        match connection {
            Ok(peer) if is_agent(&peer) && peer.set_nonblocking(true).is_ok() => {
                let mut standbys = standbys.lock().unwrap();
                standbys.retain(is_open);
                standbys.push(peer);
            }
            Ok(_) => {}
            // Out of descriptors, most likely.
            Err(_) => std::thread::sleep(RETRY),
        }
    }
}

fn holding_agent() -> Result<Option<Holder>, Error> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match socket.connect(&SockAddr::unix(format!("\0{NAME}"))?) {
        Ok(()) => {
            socket.set_nonblocking(false)?;
            let holder = UnixStream::from(socket);
            Ok(is_agent(&holder).then_some(Holder(Some(holder))))
        }
        // Any user can fill the backlog, of an agent or of a socket of their own.
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            // Without the module unix_diag there is no telling, and no user may freeze the node.
            let is_agent = has_trusted_owner().unwrap_or(false);
            Ok(is_agent.then_some(Holder(None)))
        }
        // Bound, and not listening.
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn has_trusted_owner() -> Result<bool, Error> {
    let mut found = false;
    let mut socket = kernel::Socket::open_for(NETLINK_SOCK_DIAG)?;
    socket.ask(&Listener::request(), |data| {
        found |= Listener::read(data).is_some_and(|listener| {
            listener.name.strip_prefix(&[0]) == Some(NAME.as_bytes()) && is_trusted(listener.owner)
        });
        Ok(())
    })?;
    Ok(found)
}

fn is_agent(peer: &UnixStream) -> bool {
    // rustix cannot read this: a peer in another pod has the process id 0.
    getsockopt(peer, PeerCredentials).is_ok_and(|peer| is_trusted(peer.uid()))
}

fn is_open(mut standby: &UnixStream) -> bool {
    let read = standby.read(&mut [0]);
    read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
