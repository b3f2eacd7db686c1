//! The addresses of network interfaces, as rtnetlink lists them.

use std::net::IpAddr;

use crate::netlink::{DUMP, Data, Family, Request, attributes};

/// The multicast groups that announce changes: `RTNLGRP_IPV4_IFADDR` and `RTNLGRP_IPV6_IFADDR`.
pub const NOTIFICATIONS: [u32; 2] = [5, 9];

const NEW_ADDRESS: u16 = 20;
const GET_ADDRESS: u16 = 22;

const ADDRESS: u16 = 1;
const LOCAL: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The interface's index.
    pub interface: u32,
    pub ip: IpAddr,
}

/// `struct ifaddrmsg` is netfilter's header of four bytes, and then an interface's index.
impl Address {
    /// Asks for the addresses of every interface and family.
    pub fn request() -> Request {
        Request {
            kind: GET_ADDRESS,
            flags: DUMP,
            family: 0,
            resource: 0,
            attributes: 0u32.to_ne_bytes().into(),
        }
    }

    /// `None` for anything but an IP address.
    pub fn read(data: Data<'_>) -> Option<Self> {
        let family = data.family.filter(|_| data.kind == NEW_ADDRESS)?;
        let (&interface, rest) = data.attributes.split_first_chunk()?;
        let find = |kind| attributes(rest).find(|attribute| attribute.kind == kind);
        // On a point-to-point link, `ADDRESS` is the peer's.
        let bytes = find(LOCAL).or_else(|| find(ADDRESS))?.value;
        Some(Self {
            interface: u32::from_ne_bytes(interface),
            ip: match family {
                Family::Ip => <[u8; 4]>::try_from(bytes).ok()?.into(),
                Family::Ip6 => <[u8; 16]>::try_from(bytes).ok()?.into(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(family: Family, listed: &[(u16, &[u8])]) -> Option<String> {
        let mut attributes = Vec::from(7u32.to_ne_bytes());
        for &(kind, value) in listed {
            attributes.extend(u16::try_from(4 + value.len()).unwrap().to_ne_bytes());
            attributes.extend(kind.to_ne_bytes());
            attributes.extend(value);
        }
        let Address { interface, ip } = Address::read(Data {
            kind: NEW_ADDRESS,
            family: Some(family),
            attributes: &attributes,
        })?;
        Some(format!("{ip} on {interface}"))
    }

    #[test]
    fn a_peer_is_not_taken_for_our_own_address() {
        let listed: [(u16, &[u8]); 2] = [(ADDRESS, &[10, 0, 0, 2]), (LOCAL, &[10, 0, 0, 1])];
        assert_eq!(read(Family::Ip, &listed).unwrap(), "10.0.0.1 on 7");
        assert_eq!(
            read(Family::Ip6, &[(ADDRESS, &[0; 16])]).unwrap(),
            ":: on 7"
        );
    }

    #[test]
    fn an_address_of_the_wrong_length_is_skipped() {
        assert_eq!(read(Family::Ip6, &[(ADDRESS, &[10, 0, 0, 1])]), None);
        assert_eq!(read(Family::Ip, &[]), None);
    }
}
