//! Follows the addresses of the node's interfaces.

use std::io;
use std::net::IpAddr;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::{Handle, MulticastGroup};

/// Where kube-proxy's IPVS mode puts every Service's addresses, and leaves them.
pub const IPVS_INTERFACE: &str = "kube-ipvs0";

/// Reports all addresses now and after each change. It returns only on failure.
pub async fn follow(mut report: impl AsyncFnMut(Vec<IpAddr>)) -> io::Error {
    let groups = [MulticastGroup::Ipv4Ifaddr, MulticastGroup::Ipv6Ifaddr];
    let (connection, handle, mut changes) = match rtnetlink::new_multicast_connection(&groups) {
        Ok(parts) => parts,
        Err(error) => return error,
    };
    tokio::spawn(connection);
    loop {
        let addresses = match list(&handle).await {
            Ok(addresses) => addresses,
            Err(error) => return io::Error::other(error),
        };
        // A dump that a change has interrupted may lack an address that never left.
        let mut settled = true;
        while let Some(Some(_)) = changes.next().now_or_never() {
            settled = false;
        }
        if settled {
            report(addresses).await;
            if changes.next().await.is_none() {
                return io::ErrorKind::UnexpectedEof.into();
            }
        }
    }
}

async fn list(handle: &Handle) -> Result<Vec<IpAddr>, rtnetlink::Error> {
    let messages: Vec<_> = handle.address().get().execute().try_collect().await?;
    let ipvs = interface_index(IPVS_INTERFACE);
    let own = messages.iter().filter(|m| Some(m.header.index) != ipvs);
    Ok(own.filter_map(local_address).collect())
}

/// On a point-to-point link, `Address` is the peer's.
fn local_address(message: &AddressMessage) -> Option<IpAddr> {
    let candidates = message
        .attributes
        .iter()
        .filter_map(|attribute| match attribute {
            AddressAttribute::Local(ip) => Some((0, *ip)),
            AddressAttribute::Address(ip) => Some((1, *ip)),
            _ => None,
        });
    candidates.min().map(|(_, ip)| ip)
}

pub fn interface_index(name: &str) -> Option<u32> {
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    rustix::net::netdevice::name_to_index(socket, name).ok()
}
