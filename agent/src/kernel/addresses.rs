//! Follows the addresses of the node's interfaces.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;

use futures_util::{FutureExt, StreamExt};
use netlink_packet_route::RouteNetlinkMessage::{GetAddress, NewAddress};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv6Ifaddr};
use rtnetlink::packet_core::{NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST};
use rtnetlink::packet_core::{NetlinkMessage, NetlinkPayload};

/// Where kube-proxy's IPVS mode puts every Service's addresses, and leaves them.
pub const IPVS_INTERFACE: &str = "kube-ipvs0";

/// Reports all addresses now and after each change.
pub async fn follow(mut report: impl AsyncFnMut(Vec<IpAddr>)) -> io::Result<Infallible> {
    // Subscribing before the first dump leaves no gap for a change.
    let (mut connection, _handle, mut changes) =
        rtnetlink::new_multicast_connection(&[Ipv4Ifaddr, Ipv6Ifaddr])?;
    loop {
        report(all().await?).await;
        // The channel has no bound, so the connection runs only here, and the rest waits in the
        // socket. An overrun of the socket arrives as one more message.
        tokio::select! {
            Some(_) = changes.next() => {}
            () = &mut connection => return Err(closed()),
        }
        while let Some(Some(_)) = changes.next().now_or_never() {}
    }
}

/// All addresses now.
pub async fn all() -> io::Result<Vec<IpAddr>> {
    loop {
        let (mut connection, handle, _unsolicited) = rtnetlink::new_connection()?;
        connection.set_forward_done(true);
        let dump = tokio::select! {
            dump = dump(handle) => dump?,
            () = connection => return Err(closed()),
        };
        if let Some(mut addresses) = dump {
            let ipvs = interface_index(IPVS_INTERFACE);
            addresses.retain(|address| Some(address.header.index) != ipvs);
            return Ok(addresses.iter().filter_map(own_ip).collect());
        }
    }
}

/// `None` if a change interrupted the dump, which may then lack an address that never left.
/// The library's own request for addresses would not tell.
async fn dump(mut handle: rtnetlink::Handle) -> io::Result<Option<Vec<AddressMessage>>> {
    let mut request = NetlinkMessage::from(GetAddress(AddressMessage::default()));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    let mut replies = handle.request(request).map_err(io::Error::other)?;
    let mut addresses = Vec::new();
    while let Some(reply) = replies.next().await {
        if reply.header.flags & NLM_F_DUMP_INTR != 0 {
            return Ok(None);
        }
        match reply.payload {
            NetlinkPayload::InnerMessage(NewAddress(address)) => addresses.push(address),
            NetlinkPayload::Done(done) if done.code == 0 => return Ok(Some(addresses)),
            NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
            NetlinkPayload::Error(error) => return Err(error.to_io()),
            _ => {}
        }
    }
    Err(closed())
}

fn own_ip(address: &AddressMessage) -> Option<IpAddr> {
    let mut own = None;
    for attribute in &address.attributes {
        match *attribute {
            AddressAttribute::Local(ip) => return Some(ip),
            // On a point-to-point link this is the peer's, and `Local` follows.
            AddressAttribute::Address(ip) => own = Some(ip),
            _ => {}
        }
    }
    own
}

fn closed() -> io::Error {
    io::Error::other("the netlink socket has failed")
}

pub fn interface_index(name: &str) -> Option<u32> {
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    rustix::net::netdevice::name_to_index(socket, name).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_not_taken_for_our_own_address() {
        let own = IpAddr::from([10, 0, 0, 1]);
        let peer = IpAddr::from([10, 0, 0, 2]);
        let mut address = AddressMessage::default();
        address.attributes = vec![
            AddressAttribute::Address(peer),
            AddressAttribute::Local(own),
        ];
        assert_eq!(own_ip(&address), Some(own));
        address.attributes = vec![AddressAttribute::Address(own)];
        assert_eq!(own_ip(&address), Some(own));
    }
}
