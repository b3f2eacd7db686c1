//! Follows the addresses of the node's interfaces.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::IpAddr;

use netlink_sys::protocols::NETLINK_ROUTE;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use sluice_proto::addresses::{Address, NOTIFICATIONS};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Error, Socket};

/// Where kube-proxy's IPVS mode puts every Service's addresses, and leaves them.
pub const IPVS_INTERFACE: &str = "kube-ipvs0";

/// Reports all addresses now and after each change.
pub async fn follow(mut report: impl AsyncFnMut(Vec<IpAddr>)) -> Result<Infallible, Error> {
    let mut changes = netlink_sys::Socket::new(NETLINK_ROUTE)?;
    changes.bind_auto()?;
    for group in NOTIFICATIONS {
        changes.add_membership(group)?;
    }
    let changes = AsyncFd::with_interest(changes, Interest::READABLE)?;
    let mut reader = Socket::open_for(NETLINK_ROUTE)?;
    loop {
        while hear(changes.get_ref()).is_ok() {}
        let addresses = list(&mut reader)?;
        // A dump that a change has interrupted may lack an address that never left.
        match hear(changes.get_ref()) {
            Ok(()) => tokio::task::yield_now().await,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                report(addresses).await;
                changes.async_io(Interest::READABLE, hear).await?;
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Takes one notification, without waiting. That some were lost is as good as one.
fn hear(changes: &netlink_sys::Socket) -> io::Result<()> {
    match rustix::net::recv(changes, &mut [0; 1], RecvFlags::DONTWAIT) {
        Ok(_) | Err(Errno::NOBUFS) => Ok(()),
        Err(errno) => Err(errno.into()),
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
