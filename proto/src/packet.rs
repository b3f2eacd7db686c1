//! The headers of packets that a rule has logged. Any peer may have written them.

use std::net::{IpAddr, SocketAddr};

use etherparse::LaxIpSlice;

use crate::netlink::{Family, Protocol};

/// Offsets in a TCP header.
const TCP_SEQUENCE: u32 = 4;
pub const TCP_ACKSEQ: u32 = 8;
const TCP_FLAGS: usize = 13;

/// TCP's flags.
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

const ICMP_HEADER: u32 = 8;

/// The codes of ICMP's "destination unreachable" that can mean a dead endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    Network,
    Host,
    Port,
}

impl Unreachable {
    pub const ALL: [Self; 3] = [Self::Network, Self::Host, Self::Port];

    pub(crate) fn code(self, family: Family) -> u8 {
        match (self, family) {
            (Self::Network, _) => 0,
            (Self::Host, Family::Ip) => 1,
            (Self::Host, Family::Ip6) | (Self::Port, Family::Ip) => 3,
            (Self::Port, Family::Ip6) => 4,
        }
    }
}

/// The protocol number of a family's ICMP.
pub(crate) fn icmp(family: Family) -> u8 {
    match family {
        Family::Ip => 1,
        Family::Ip6 => 58,
    }
}

/// The ICMP type.
pub(crate) fn destination_unreachable(family: Family) -> u8 {
    match family {
        Family::Ip => 3,
        Family::Ip6 => 1,
    }
}

/// Where an ICMP error has the sequence number of a segment without IP options.
pub const fn quoted_sequence(family: Family) -> u32 {
    let ip_header = match family {
        Family::Ip => 20,
        Family::Ip6 => 40,
    };
    ICMP_HEADER + ip_header + TCP_SEQUENCE
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Syn,
    Reset,
    Datagram,
    /// An ICMP error. The other fields are those of the packet that it quotes.
    Error(Unreachable),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub kind: Kind,
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The sequence number of the SYN that it is, answers or quotes. 0 for UDP.
    pub sequence: u32,
}

impl Packet {
    /// `None` for any other kind of packet. It may be cut short after its headers.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (ip, _) = LaxIpSlice::from_slice(bytes).ok()?;
        let family = Family::of(ip.source_addr());
        let payload = ip.payload();
        if payload.ip_number.0 == icmp(family) {
            return Self::read_error(ip.source_addr(), payload.payload);
        }
        let mut packet = Self::read_transport(&ip)?;
        if packet.protocol == Protocol::Tcp && payload.payload.get(TCP_FLAGS)? & RST != 0 {
            packet.kind = Kind::Reset;
            packet.sequence = word(payload.payload, TCP_ACKSEQ)?.wrapping_sub(1);
        }
        Some(packet)
    }

    fn read_error(sender: IpAddr, message: &[u8]) -> Option<Self> {
        let family = Family::of(sender);
        let (&[kind, code, ..], quoted) =
            message.split_first_chunk::<{ ICMP_HEADER as usize }>()?;
        let mut known = Unreachable::ALL.into_iter();
        let unreachable = known.find(|known| known.code(family) == code)?;
        let (ip, _) = LaxIpSlice::from_slice(quoted).ok()?;
        // From any other host it is a firewall's word, and says nothing of the port.
        if unreachable == Unreachable::Port && sender != ip.destination_addr() {
            return None;
        }
        (kind == destination_unreachable(family)).then_some(Self {
            kind: Kind::Error(unreachable),
            ..Self::read_transport(&ip)?
        })
    }

    /// Reads only the first eight bytes, since an ICMP error need quote no more.
    fn read_transport(ip: &LaxIpSlice<'_>) -> Option<Self> {
        let header = ip.payload().payload;
        let protocol = Protocol::from_number(ip.payload().ip_number.0)?;
        let (kind, sequence) = match protocol {
            Protocol::Tcp => (Kind::Syn, word(header, TCP_SEQUENCE)?),
            Protocol::Udp => (Kind::Datagram, 0),
            Protocol::Sctp => return None,
        };
        let (source, rest) = header.split_first_chunk()?;
        Some(Self {
            kind,
            protocol,
            source: SocketAddr::new(ip.source_addr(), u16::from_be_bytes(*source)),
            destination: SocketAddr::new(
                ip.destination_addr(),
                u16::from_be_bytes(*rest.first_chunk()?),
            ),
            sequence,
        })
    }
}

fn word(header: &[u8], offset: u32) -> Option<u32> {
    let bytes = header.get(offset as usize..)?.first_chunk()?;
    Some(u32::from_be_bytes(*bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From 10.0.0.1 to 10.0.0.2.
    fn ipv4(protocol: u8, payload: &[u8]) -> Vec<u8> {
        let length = u8::try_from(20 + payload.len()).unwrap();
        let header = [
            0x45, 0, 0, length, 0, 0, 0, 0, 64, protocol, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2,
        ];
        [&header, payload].concat()
    }

    /// From port 1 to port 2, with the sequence number 7 and the acknowledgement number 0.
    fn segment(flags: u8) -> Vec<u8> {
        ipv4(
            6,
            &[
                0, 1, 0, 2, 0, 0, 0, 7, 0, 0, 0, 0, 0x50, flags, 0, 0, 0, 0, 0, 0,
            ],
        )
    }

    #[test]
    fn only_the_destination_can_say_that_its_port_is_unreachable() {
        const LAST_BYTE_OF_SOURCE: usize = 15;
        let mut error = ipv4(
            1,
            &[&[3, 3, 0, 0, 0, 0, 0, 0], &segment(SYN)[..28]].concat(),
        );
        assert_eq!(Packet::read(&error), None);
        error[LAST_BYTE_OF_SOURCE] = 2;
        assert_eq!(
            Packet::read(&error).unwrap().kind,
            Kind::Error(Unreachable::Port)
        );
    }

    #[test]
    fn each_kind_names_its_syn_and_no_cut_makes_it_another() {
        let error = |kind, code| {
            ipv4(
                1,
                &[&[kind, code, 0, 0, 0, 0, 0, 0], &segment(SYN)[..28]].concat(),
            )
        };
        for (bytes, expected) in [
            (segment(SYN), Some((Kind::Syn, 7))),
            (segment(RST | ACK), Some((Kind::Reset, u32::MAX))),
            (
                ipv4(17, &[0, 1, 0, 2, 0, 8, 0, 0]),
                Some((Kind::Datagram, 0)),
            ),
            (error(3, 1), Some((Kind::Error(Unreachable::Host), 7))),
            (error(3, 4), None),
            (error(11, 0), None),
        ] {
            let packet = Packet::read(&bytes);
            assert_eq!(packet.map(|it| (it.kind, it.sequence)), expected);
            if let Some(packet) = packet {
                assert_eq!(packet.source.to_string(), "10.0.0.1:1");
                assert_eq!(packet.destination.to_string(), "10.0.0.2:2");
            }
            for cut in 0..bytes.len() {
                assert!([None, packet].contains(&Packet::read(&bytes[..cut])));
            }
        }
    }
}
