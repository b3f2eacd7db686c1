//! One writer for each network namespace.
//!
//! The lock is an abstract Unix socket: it needs no shared folder, and the
//! kernel frees it however its holder ends.

use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use rustix::process::geteuid;
use socket2::{Domain, SockAddr, Socket, Type};

const NAME: &str = "sluice";

#[derive(Debug)]
pub struct Lock(UnixListener);

impl Lock {
    /// `None` if another process holds it.
    pub fn try_acquire() -> io::Result<Option<Self>> {
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?) {
            Ok(listener) => listener.set_nonblocking(true).and(Ok(Some(Self(listener)))),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `None` if the holder is no agent. Any user may bind the name, and must not freeze the node.
    pub fn acquire() -> io::Result<Option<Self>> {
        const MOST_REFUSALS: u32 = 50;
        let mut refusals = 0;
        while refusals < MOST_REFUSALS {
            match connect() {
                Err(_) => refusals += 1,
                Ok(mut holder) => {
                    // rustix cannot read this: a holder in another pod has the process id 0.
                    let user = getsockopt(&holder, PeerCredentials)?.uid();
                    if user != 0 && user != geteuid().as_raw() {
                        return Ok(None);
                    }
                    // The holder never writes, so the read ends when the holder does.
                    let _ = holder.read(&mut [0]);
                    refusals = 0;
                }
            }
            if let Some(lock) = Self::try_acquire()? {
                return Ok(Some(lock));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(None)
    }

    /// Whether another agent is in [`Self::acquire`]. Asking makes it connect again.
    pub fn is_awaited(&self) -> bool {
        let is_open = |mut waiter: UnixStream| {
            let read = waiter
                .set_nonblocking(true)
                .and_then(|()| waiter.read(&mut [0]));
            read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        self.0.incoming().map_while(Result::ok).any(is_open)
    }
}

/// Fails, instead of waiting, if the holder's backlog is full.
fn connect() -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&SockAddr::unix(format!("\0{NAME}"))?)?;
    socket.set_nonblocking(false)?;
    Ok(socket.into())
}
