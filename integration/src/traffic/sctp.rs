//! The first half of SCTP's handshake, over raw sockets.
//!
//! That is enough for conntrack and NAT, and needs no SCTP sockets in the kernel.
//! The server's answer travels as the state cookie of its INIT ACK.

use std::io;
use std::net::SocketAddr;

use crc::{CRC_32_ISCSI, Crc};
use socket2::{Domain, Protocol, Socket, Type};

use crate::network::Family;

const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
const STATE_COOKIE: u16 = 7;
const COMMON_HEADER: usize = 12;
const INIT_CHUNK: usize = 20;
const PARAMETER_HEADER: usize = 4;

/// Both sides use this verification tag. Ports are enough to tell probes apart.
const TAG: u32 = 0x51c3_0001;

const CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// An INIT, or with a cookie an INIT ACK.
pub struct Packet<'a> {
    pub source: u16,
    pub destination: u16,
    pub cookie: Option<&'a [u8]>,
}

/// A socket that receives all SCTP packets for the IP of `local`, whatever their port.
pub fn socket(local: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(local), Type::RAW, Some(Protocol::SCTP))?;
    socket.bind(&SocketAddr::new(local.ip(), 0).into())?;
    Ok(socket)
}

impl<'a> Packet<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let length = |bytes: usize| u16::try_from(bytes).expect("a short chunk").to_be_bytes();
        let (kind, tag, parameter) = match self.cookie {
            None => (INIT, 0, Vec::new()),
            Some(cookie) => {
                let length = length(PARAMETER_HEADER + cookie.len());
                let parameter = [&STATE_COOKIE.to_be_bytes(), &length, cookie].concat();
                (INIT_ACK, TAG, parameter)
            }
        };
        let mut packet = [
            &self.source.to_be_bytes()[..],
            &self.destination.to_be_bytes(),
            &tag.to_be_bytes(),
            &[0; 4], // checksum
            &[kind, 0],
            &length(INIT_CHUNK + parameter.len()),
            &TAG.to_be_bytes(),
            &65_535_u32.to_be_bytes(), // receiver window
            &[0, 1, 0, 1],             // one stream each way
            &1_u32.to_be_bytes(),      // first sequence number
            &parameter,
        ]
        .concat();
        packet.resize(packet.len().next_multiple_of(4), 0);
        let checksum = CRC32C.checksum(&packet);
        packet[8..COMMON_HEADER].copy_from_slice(&checksum.to_le_bytes());
        packet
    }

    /// Reads what a raw socket received, which in IPv4 begins with the IP header.
    pub fn decode(family: Family, received: &'a [u8]) -> Option<Self> {
        let packet = match family {
            Family::V4 => received.get(usize::from(received.first()? & 0xf) * 4..)?,
            Family::V6 => received,
        };
        let word = |at: usize| Some(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?));
        let cookie = match *packet.get(COMMON_HEADER)? {
            INIT => None,
            INIT_ACK => {
                let end = COMMON_HEADER + usize::from(word(COMMON_HEADER + 2)?);
                Some(packet.get(COMMON_HEADER + INIT_CHUNK + PARAMETER_HEADER..end)?)
            }
            _ => return None,
        };
        Some(Self {
            source: word(0)?,
            destination: word(2)?,
            cookie,
        })
    }
}
