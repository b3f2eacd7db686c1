//! Netlink messages with netfilter's header, as which that of an interface's address begins.

use std::net::IpAddr;

use netlink_bindings::builtin::Nlmsghdr;
use netlink_bindings::utils::{ErrorContext, align, chop_header, nla_align_up};

pub(crate) const REQUEST: u16 = 0x1;
pub(crate) const ACK: u16 = 0x4;
pub(crate) const DUMP: u16 = 0x300;
const DUMP_INTERRUPTED: u16 = 0x10;

const HEADER: usize = Nlmsghdr::len();
/// `struct nfgenmsg`: family, version and resource id.
const NFGENMSG: usize = 4;

/// A message from the kernel that cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("truncated netlink message")]
    Truncated,
    #[error("malformed netlink message: {0}")]
    Malformed(String),
}

impl From<ErrorContext> for Error {
    fn from(context: ErrorContext) -> Self {
        Self::Malformed(context.to_string())
    }
}

/// An address family, by nftables' name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    Ip,
    Ip6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::Ip, Self::Ip6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::Ip } else { Self::Ip6 }
    }

    pub(crate) fn number(self) -> u8 {
        match self {
            Self::Ip => 2,
            Self::Ip6 => 10,
        }
    }

    pub(crate) fn address_len(self) -> u32 {
        match self {
            Self::Ip => 4,
            Self::Ip6 => 16,
        }
    }
}

/// The transport protocols of Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|known| *known as u8 == number)
    }
}

/// One message to the kernel. Its answer ends with [`Body::Done`] or [`Body::Failed`].
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) kind: u16,
    pub(crate) flags: u16,
    /// The number of an address family, or 0.
    pub(crate) family: u8,
    pub(crate) resource: u16,
    pub(crate) attributes: Vec<u8>,
}

impl Request {
    pub(crate) fn new(kind: u16, flags: u16, family: Family, attributes: Vec<u8>) -> Self {
        Self {
            kind,
            flags,
            family: family.number(),
            resource: 0,
            attributes,
        }
    }

    /// The same question about the family `inet`, whose tables see both IPv4 and IPv6.
    pub fn of_inet(self) -> Self {
        Self { family: 1, ..self }
    }

    pub fn encode(&self, sequence: u32) -> Vec<u8> {
        let mut buffer = Vec::new();
        let header = Header {
            kind: self.kind,
            flags: self.flags,
            sequence,
            family: self.family,
            resource: self.resource,
        };
        header.write(&mut buffer, |body| body.extend(&self.attributes));
        buffer
    }
}

pub(crate) struct Header {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub family: u8,
    pub resource: u16,
}

impl Header {
    /// Appends a whole message, whose attributes `body` writes.
    pub fn write(self, buffer: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
        let start = buffer.len();
        buffer.resize(start + HEADER, 0);
        buffer.extend([self.family, 0]);
        buffer.extend(self.resource.to_be_bytes());
        body(buffer);
        align(buffer);
        let header = Nlmsghdr {
            len: u32::try_from(buffer.len() - start).expect("a message is far below 4 GiB"),
            r#type: self.kind,
            flags: self.flags | REQUEST,
            seq: self.sequence,
            pid: 0,
        };
        buffer[start..start + HEADER].copy_from_slice(header.as_slice());
    }

    /// Asks for an acknowledgement of the message that `buffer` begins with.
    pub fn request_ack(buffer: &mut [u8]) {
        let mut header = Nlmsghdr::new_from_zeroed(buffer);
        header.flags |= ACK;
        buffer[..HEADER].copy_from_slice(header.as_slice());
    }
}

/// One message from the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message<'a> {
    pub sequence: u32,
    /// The socket whose request caused this message.
    pub port: u32,
    /// Something changed during the dump that this message belongs to.
    pub interrupted: bool,
    pub body: Body<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body<'a> {
    Data(Data<'a>),
    /// An acknowledgement, or the end of a dump.
    Done,
    Failed {
        errno: i32,
    },
}

/// An object, for the `nftables`, `conntrack` or `addresses` module to read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Data<'a> {
    pub(crate) kind: u16,
    pub(crate) family: Option<Family>,
    pub(crate) attributes: &'a [u8],
}

/// Splits a datagram into its messages. An error is the last item.
pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = Result<Message<'_>, Error>> {
    std::iter::from_fn(move || {
        let unread = std::mem::take(&mut datagram);
        (!unread.is_empty()).then(|| {
            let (message, rest) = split_message(unread).ok_or(Error::Truncated)?;
            datagram = rest;
            Ok(message)
        })
    })
}

fn split_message(datagram: &[u8]) -> Option<(Message<'_>, &[u8])> {
    const ERROR: u16 = 2;
    const DONE: u16 = 3;
    let header = Nlmsghdr::new_from_array(*datagram.first_chunk()?);
    let payload = datagram.get(HEADER..header.len as usize)?;
    let body = match header.r#type {
        ERROR | DONE => match i32::from_ne_bytes(*payload.first_chunk()?) {
            0 => Body::Done,
            negated => Body::Failed {
                errno: negated.saturating_neg(),
            },
        },
        kind => {
            let (&[family, ..], attributes) = payload.split_first_chunk::<NFGENMSG>()?;
            let family = Family::ALL.into_iter().find(|f| f.number() == family);
            Body::Data(Data {
                kind,
                family,
                attributes,
            })
        }
    };
    let message = Message {
        sequence: header.seq,
        port: header.pid,
        interrupted: header.flags & DUMP_INTERRUPTED != 0,
        body,
    };
    let rest = datagram.get(nla_align_up(header.len as usize)..);
    Some((message, rest.unwrap_or_default()))
}

/// An attribute that the generated bindings have no type for.
#[derive(Clone, Copy)]
pub(crate) struct Attribute<'a> {
    pub kind: u16,
    pub nested: bool,
    pub value: &'a [u8],
}

pub(crate) fn attributes(buffer: &[u8]) -> impl Iterator<Item = Attribute<'_>> {
    let mut position = 0;
    std::iter::from_fn(move || {
        let (header, value) = chop_header(buffer, &mut position)?;
        Some(Attribute {
            kind: header.r#type,
            nested: header.is_nested,
            value,
        })
    })
}

/// The value at the end of a path of nested attributes.
pub(crate) fn nested<'a>(mut value: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    for &kind in path {
        value = attributes(value).find(|it| it.kind == kind)?.value;
    }
    Some(value)
}
