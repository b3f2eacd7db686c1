//! Sends a TCP segment that is far out of its connection's window.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::network::Host;

const ACK: u8 = 0x10;
const FAR: u32 = 1 << 30;

/// Follows the TCP segments that come to one port of a host, to learn their numbers.
pub struct Tap {
    socket: UdpSocket,
    local: SocketAddr,
}

impl Host {
    /// It sees only what arrives from now on.
    pub fn tap(&self, local: SocketAddr) -> Tap {
        let open = || {
            let tcp = Some(socket2::Protocol::TCP);
            let socket = Socket::new(Domain::for_address(local), Type::RAW, tcp)?;
            socket.bind(&SocketAddr::new(local.ip(), 0).into())?;
            socket.set_read_timeout(Some(Duration::from_secs(3)))?;
            std::io::Result::Ok(socket.into())
        };
        Tap {
            socket: self.netns.enter(open).expect("open a raw socket"),
            local,
        }
    }
}

impl Tap {
    /// Answers the first segment with data. The acknowledgement is right, so that a reset in
    /// reply would end the connection.
    pub fn send_out_of_window(&self) {
        let (peer, received) = self.next_with_data();
        let number = |at: usize| u32::from_be_bytes(received[at..at + 4].try_into().expect("4"));
        let length = u32::try_from(data(&received).len()).expect("a short segment");
        let mut segment = Vec::new();
        segment.extend(self.local.port().to_be_bytes());
        segment.extend(&received[..2]);
        segment.extend(number(8).wrapping_add(FAR).to_be_bytes());
        segment.extend(number(4).wrapping_add(length).to_be_bytes());
        // The header's length in words, the flags, a window, the checksum and the urgent pointer.
        segment.extend([5 << 4, ACK, 1, 0, 0, 0, 0, 0]);
        segment.extend(b"late");
        let checksum = checksum(self.local.ip(), peer, &segment);
        segment[16..18].copy_from_slice(&checksum.to_be_bytes());
        match self.socket.send_to(&segment, (peer, 0)) {
            // The sender's own rules may drop it.
            Err(error) if error.kind() != ErrorKind::PermissionDenied => {
                panic!("cannot send a segment to {peer}: {error}")
            }
            _ => {}
        }
    }

    fn next_with_data(&self) -> (IpAddr, Vec<u8>) {
        let mut buffer = [0; 2048];
        loop {
            let (length, peer) = self.socket.recv_from(&mut buffer).expect("a segment");
            // Only IPv4 hands over its own header.
            let start = match peer {
                SocketAddr::V4(_) => usize::from(buffer[0] & 0xf) * 4,
                SocketAddr::V6(_) => 0,
            };
            let segment = &buffer[start..length];
            if segment[2..4] == self.local.port().to_be_bytes() && !data(segment).is_empty() {
                return (peer.ip(), segment.to_vec());
            }
        }
    }
}

fn data(segment: &[u8]) -> &[u8] {
    &segment[usize::from(segment[12] >> 4) * 4..]
}

/// For a segment of even length. The two families' pseudo-headers add up in the same way.
fn checksum(source: IpAddr, destination: IpAddr, segment: &[u8]) -> u16 {
    const TCP: u8 = 6;
    let octets = |ip| match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let length = u8::try_from(segment.len()).expect("a short segment");
    let rest = [0, TCP, 0, length];
    let bytes = [&octets(source), &octets(destination), &rest[..], segment].concat();
    let word = |pair: &[u8]| u32::from(u16::from_be_bytes([pair[0], pair[1]]));
    let sum: u32 = bytes.chunks(2).map(word).sum();
    !u16::try_from(sum % 0xffff).expect("a remainder")
}
