//! Who is at the other end of a TCP connection, as sock_diag and rtnetlink tell it.

use std::net::{IpAddr, SocketAddr};

use netlink_bindings::inet_diag::{Msg, Sockid};

use crate::netlink::{ACK, Data, Family, Request};

/// `TCPDIAG_GETSOCK`. Unlike that of `SOCK_DIAG_BY_FAMILY`, its request begins as netfilter's do.
const GET_TCP_SOCKET: u16 = 18;

const NEW_ROUTE: u16 = 24;
const GET_ROUTE: u16 = 26;

/// One end of a TCP connection. IPv4 addresses are never in their IPv6 form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    /// `None` if no process has it open. The kernel may then name root, whoever made it.
    pub owner: Option<u32>,
}

impl TcpSocket {
    /// Looks one socket up by its hash. Without a match, the kernel may answer with a listener.
    pub fn request(local: SocketAddr, remote: SocketAddr) -> Request {
        let mut id = Sockid::new();
        id.set_sport(local.port());
        id.set_dport(remote.port());
        id.src = padded(local.ip());
        id.dst = padded(remote.ip());
        if let SocketAddr::V6(local) = local {
            id.r#if = local.scope_id();
        }
        // `INET_DIAG_NOCOOKIE`
        id.cookie = [0xff; 8];
        let mut rest = id.as_slice().to_vec();
        // The states and tables to list, which only a dump looks at.
        rest.extend([0; 8]);
        Request::new(GET_TCP_SOCKET, ACK, Family::of(local.ip()), rest)
    }

    pub fn read(data: Data<'_>) -> Option<Self> {
        // The family, state and timers have been taken for netfilter's header.
        const TAKEN: usize = 4;
        let family = data.family.filter(|_| data.kind == GET_TCP_SOCKET)?;
        let mut bytes = [0; Msg::len()];
        bytes[TAKEN..].copy_from_slice(data.attributes.get(..Msg::len() - TAKEN)?);
        let message = Msg::new_from_array(bytes);
        let id = &message.sockid;
        Some(Self {
            local: SocketAddr::new(unpadded(family, id.src), id.sport()),
            remote: SocketAddr::new(unpadded(family, id.dst), id.dport()),
            owner: (message.inode != 0).then_some(message.uid),
        })
    }
}

/// The route that the kernel would take to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address is another host's.
    pub leaves_host: bool,
}

/// `struct rtmsg` is netfilter's header of four bytes, then table, protocol, scope, type and flags.
impl Route {
    pub fn request(to: IpAddr) -> Request {
        const DESTINATION: u16 = 1;
        let (length, octets): (u16, _) = match to {
            IpAddr::V4(ip) => (4 + 4, ip.octets().to_vec()),
            IpAddr::V6(ip) => (4 + 16, ip.octets().to_vec()),
        };
        let mut rest = vec![0; 8];
        rest.extend(length.to_ne_bytes());
        rest.extend(DESTINATION.to_ne_bytes());
        rest.extend(octets);
        Request::new(GET_ROUTE, ACK, Family::of(to), rest)
    }

    pub fn read(data: Data<'_>) -> Option<Self> {
        const UNICAST: u8 = 1;
        let &[_, _, _, kind] = data.attributes.first_chunk()?;
        (data.kind == NEW_ROUTE).then_some(Self {
            leaves_host: kind == UNICAST,
        })
    }
}

fn padded(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => {
            let mut bytes = [0; 16];
            bytes[..4].copy_from_slice(&ip.octets());
            bytes
        }
        IpAddr::V6(ip) => ip.octets(),
    }
}

fn unpadded(family: Family, bytes: [u8; 16]) -> IpAddr {
    match family {
        Family::Ip => [bytes[0], bytes[1], bytes[2], bytes[3]].into(),
        Family::Ip6 => IpAddr::from(bytes).to_canonical(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(inode: u32, length: usize) -> Option<TcpSocket> {
        let mut message = Msg::new();
        message.sockid.src = padded("::ffff:127.0.0.1".parse().unwrap());
        message.sockid.set_sport(40_000);
        message.inode = inode;
        TcpSocket::read(Data {
            kind: GET_TCP_SOCKET,
            family: Some(Family::Ip6),
            attributes: &message.as_slice()[4..length],
        })
    }

    #[test]
    fn a_socket_that_was_closed_does_not_pass_for_roots() {
        assert_eq!(read(7, Msg::len()).unwrap().owner, Some(0));
        assert_eq!(read(0, Msg::len()).unwrap().owner, None);
    }

    #[test]
    fn a_mapped_address_is_read_as_ipv4() {
        let local = read(7, Msg::len()).unwrap().local;
        assert_eq!(local.to_string(), "127.0.0.1:40000");
    }

    #[test]
    fn a_short_message_is_no_socket() {
        assert_eq!(read(7, Msg::len() - 1), None);
    }
}
