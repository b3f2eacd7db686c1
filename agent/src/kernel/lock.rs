//! One writer for each network namespace.
//!
//! The lock is an abstract Unix socket: it needs no shared folder, and the
//! kernel frees it however its holder ends.

use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

const NAME: &str = "sluice";

#[derive(Debug)]
pub struct Lock {
    _listener: UnixListener,
}

impl Lock {
    /// `None` if another process holds it.
    pub fn try_acquire() -> io::Result<Option<Self>> {
        match UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?) {
            Ok(_listener) => Ok(Some(Self { _listener })),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn acquire() -> io::Result<Self> {
        loop {
            if let Some(lock) = Self::try_acquire()? {
                return Ok(lock);
            }
            // The holder never accepts, so the read ends exactly when the holder does.
            let waited = UnixStream::connect_addr(&SocketAddr::from_abstract_name(NAME)?)
                .map(|mut holder| holder.read(&mut [0]));
            // Something other than an agent has the name, and must not make this spin.
            if !matches!(waited, Ok(Err(_))) {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }
}
