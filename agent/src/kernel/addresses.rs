//! Follows the addresses of the node's interfaces.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;

use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{AsyncSocket, AsyncSocketExt, TokioSocket};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use sluice_proto::addresses::{Address, NOTIFICATIONS};

use super::{Error, Socket};

/// Where kube-proxy's IPVS mode puts every Service's addresses, and leaves them.
pub const IPVS_INTERFACE: &str = "kube-ipvs0";

/// Reports all addresses now and after each change.
pub async fn follow(mut report: impl AsyncFnMut(Vec<IpAddr>)) -> Result<Infallible, Error> {
    let mut changes = TokioSocket::new(NETLINK_ROUTE)?;
    changes.socket_mut().bind_auto()?;
    for group in NOTIFICATIONS {
        changes.socket_ref().add_membership(group)?;
    }
    let mut reader = Socket::open_for(NETLINK_ROUTE)?;
    loop {
        has_changed(&changes)?;
        let addresses = list(&mut reader)?;
        // A dump that a change has interrupted may lack an address that never left.
        if has_changed(&changes)? {
            tokio::task::yield_now().await;
            continue;
        }
        report(addresses).await;
        match changes.recv(&mut &mut [0][..]).await {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::NOBUFS) => {
                return Err(error.into());
            }
            _ => {}
        }
    }
}

/// All addresses now.
pub fn all() -> Result<Vec<IpAddr>, Error> {
    list(&mut Socket::open_for(NETLINK_ROUTE)?)
}

/// Takes all waiting notifications. That some were lost is as good as one.
fn has_changed(changes: &TokioSocket) -> io::Result<bool> {
    let mut any = false;
    loop {
        match rustix::net::recv(changes.socket_ref(), &mut [0], RecvFlags::DONTWAIT) {
            Ok(_) | Err(Errno::NOBUFS) => any = true,
            Err(Errno::AGAIN) => return Ok(any),
            Err(errno) => return Err(errno.into()),
        }
    }
}

fn list(socket: &mut Socket) -> Result<Vec<IpAddr>, Error> {
    let (ipvs, mut ips) = (interface_index(IPVS_INTERFACE), Vec::new());
    socket.ask(&Address::request(), |data| {
        let own = Address::read(data).filter(|address| Some(address.interface) != ipvs);
        ips.extend(own.map(|address| address.ip));
        Ok(())
    })?;
    Ok(ips)
}

pub fn interface_index(name: &str) -> Option<u32> {
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    rustix::net::netdevice::name_to_index(socket, name).ok()
}
