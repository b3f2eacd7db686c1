//! Sets and maps, and the types of their keys.

use std::time::Duration;

use netlink_bindings::nftables::{PushSetAttrs, SetFlags};

use super::Name;
use crate::netlink::Family;

/// A value that a rule reads from a packet. It also stands for that value's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Selector {
    /// `ip saddr`
    Saddr,
    /// `ip daddr`
    Daddr,
    /// `meta l4proto`
    L4proto,
    /// `th sport`
    Sport,
    /// `th dport`
    Dport,
    /// `ct protocol`. For an ICMP error, it is that of the flow which caused it.
    CtProtocol,
    /// `ct original ip saddr`
    OriginalSaddr,
    /// `ct original ip daddr`
    OriginalDaddr,
    /// `ct original proto-dst`
    OriginalDport,
    /// `numgen random mod N`
    Random(u32),
    /// `numgen random mod 1 offset N`, which is how `nft` can write a constant into a key.
    Constant(u32),
    /// `jhash FIELDS mod N seed SEED`, with the same seed everywhere.
    Jhash(&'static [Selector], u32),
    /// `@nh,OFFSET,8`: one byte of the IP header, by its offset in bytes.
    HeaderByte(u32),
    /// `@th,OFFSET,32`: four bytes from the transport header on, by their offset in bytes.
    TransportWord(u32),
}

impl Selector {
    /// The bytes of the source address and of the destination address, in pairs.
    pub fn address_bytes(family: Family) -> impl DoubleEndedIterator<Item = [Self; 2]> {
        let source = source_offset(family);
        let len = family.address_len();
        (source..source + len).map(move |at| [Self::HeaderByte(at), Self::HeaderByte(at + len)])
    }

    pub(super) fn len(self, family: Family) -> u32 {
        match self {
            Self::Saddr | Self::Daddr | Self::OriginalSaddr | Self::OriginalDaddr => {
                family.address_len()
            }
            Self::L4proto | Self::CtProtocol | Self::HeaderByte(_) => 1,
            Self::Sport | Self::Dport | Self::OriginalDport => 2,
            Self::Random(_) | Self::Constant(_) | Self::Jhash(..) | Self::TransportWord(_) => 4,
        }
    }

    /// `enum datatypes` of `nft`. The kernel only stores it.
    fn datatype(self, family: Family) -> u32 {
        match self {
            Self::Random(_)
            | Self::Constant(_)
            | Self::Jhash(..)
            | Self::HeaderByte(_)
            | Self::TransportWord(_) => 4,
            Self::Saddr | Self::Daddr | Self::OriginalSaddr | Self::OriginalDaddr => match family {
                Family::Ip => 7,
                Family::Ip6 => 8,
            },
            Self::L4proto | Self::CtProtocol => 12,
            Self::Sport | Self::Dport | Self::OriginalDport => 13,
        }
    }
}

/// Where the source address is in the IP header. The destination address follows it.
pub(super) fn source_offset(family: Family) -> u32 {
    match family {
        Family::Ip => 12,
        Family::Ip6 => 8,
    }
}

/// A set, or a map if it has a [`Mapping`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Set {
    pub name: Name,
    pub key: &'static [Selector],
    pub mapping: Option<Mapping>,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mapping {
    Verdict,
    Data(&'static [Selector]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Storage {
    Plain,
    /// `flags interval`, for a key of several fields.
    Interval,
    /// `flags dynamic,timeout`
    Dynamic,
    /// The same, with a `size`.
    Sized(u32),
    /// `flags timeout`. Each element is added with this timeout.
    Timeout(Duration),
}

/// What the kernel keeps of a set's definition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature {
    pub flags: u32,
    pub key: Type,
    pub data: Option<Type>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Type {
    pub id: u32,
    pub len: u32,
}

impl Type {
    const VERDICT: Self = Self {
        id: 0xffff_ff00,
        len: 16,
    };

    fn of(fields: &[Selector], family: Family) -> Self {
        let id = fields.iter().fold(0, |id, f| id << 6 | f.datatype(family));
        let len = match fields {
            [only] => only.len(family),
            _ => padded_len(fields, family),
        };
        Self { id, len }
    }
}

/// Each field of a concatenation fills whole 32-bit registers.
pub(super) fn padded_len(fields: &[Selector], family: Family) -> u32 {
    let padded = |field: &Selector| field.len(family).next_multiple_of(4);
    fields.iter().map(padded).sum()
}

impl Set {
    pub(super) fn signature(&self, family: Family) -> Signature {
        let storage = match self.storage {
            Storage::Plain => 0,
            Storage::Interval => SetFlags::Interval as u32 | SetFlags::Concat as u32,
            Storage::Dynamic | Storage::Sized(_) => {
                SetFlags::Eval as u32 | SetFlags::Timeout as u32
            }
            Storage::Timeout(_) => SetFlags::Timeout as u32,
        };
        Signature {
            flags: storage | self.mapping.map_or(0, |_| SetFlags::Map as u32),
            key: Type::of(self.key, family),
            data: self.mapping.map(|mapping| match mapping {
                Mapping::Verdict => Type::VERDICT,
                Mapping::Data(fields) => Type::of(fields, family),
            }),
        }
    }

    /// Writes every attribute but the table's name. Few sets have a size, because
    /// the kernel allocates a table for all of it at once.
    pub(super) fn write(&self, family: Family, id: u32, buffer: &mut Vec<u8>) {
        let Signature { flags, key, data } = self.signature(family);
        let mut set = PushSetAttrs::new(buffer)
            .push_name_bytes(self.name.as_bytes())
            .push_id(id)
            .push_flags(flags)
            .push_key_type(key.id)
            .push_key_len(key.len)
            .push_userdata(&self.userdata(family));
        if let Some(data) = data {
            set = set.push_data_type(data.id).push_data_len(data.len);
        }
        if let Storage::Sized(size) = self.storage {
            set.nested_desc().push_size(size).end_nested();
        } else if self.storage == Storage::Interval {
            let mut fields = set.nested_desc().nested_concat();
            for field in self.key {
                let field = fields.nested_elem().push_len(field.len(family));
                fields = field.end_nested();
            }
            fields.end_nested().end_nested();
        }
    }

    /// Notes that only `nft` reads. Without `typeof`, it cannot name the type of `numgen`
    /// or of a header's bytes.
    fn userdata(&self, family: Family) -> Vec<u8> {
        const KEY_BYTE_ORDER: u8 = 0;
        const DATA_BYTE_ORDER: u8 = 1;
        const KEY_TYPEOF: u8 = 3;
        const DATA_TYPEOF: u8 = 4;
        const BIG_ENDIAN: u32 = 2;
        let order = |fields: &[Selector]| if fields.len() == 1 { BIG_ENDIAN } else { 0 };
        let mut notes = note(KEY_BYTE_ORDER, &order(self.key).to_ne_bytes());
        if let Some(Mapping::Data(data)) = self.mapping {
            notes.extend(note(DATA_BYTE_ORDER, &order(data).to_ne_bytes()));
            notes.extend(note(KEY_TYPEOF, &describe(self.key, family)));
            notes.extend(note(DATA_TYPEOF, &describe(data, family)));
        } else if let [
            Selector::HeaderByte(_)
            | Selector::TransportWord(_)
            | Selector::Random(_)
            | Selector::Constant(_),
            ..,
        ] = self.key
        {
            notes.extend(note(KEY_TYPEOF, &describe(self.key, family)));
        }
        notes
    }
}

/// An expression as `typeof` stores it: its `enum expr_types`, then its own notes.
fn describe(fields: &[Selector], family: Family) -> Vec<u8> {
    const PAYLOAD: u32 = 7;
    const META: u32 = 9;
    const CT: u32 = 12;
    const CONCAT: u32 = 13;
    const NUMGEN: u32 = 23;
    let words = |words: &[u32]| numbered(words.iter().map(|word| word.to_ne_bytes().to_vec()));
    // A payload is a protocol header and a field of it, a `ct` a key and a direction.
    let (kind, notes) = match (fields, family) {
        ([Selector::Saddr], Family::Ip) => (PAYLOAD, words(&[12, 11])),
        ([Selector::Daddr], Family::Ip) => (PAYLOAD, words(&[12, 12])),
        ([Selector::Saddr], Family::Ip6) => (PAYLOAD, words(&[13, 8])),
        ([Selector::Daddr], Family::Ip6) => (PAYLOAD, words(&[13, 9])),
        // No known header: a base, then an offset and a length in bits.
        ([Selector::HeaderByte(offset)], _) => (PAYLOAD, words(&[0, 0, 2, offset * 8, 8])),
        ([Selector::TransportWord(offset)], _) => (PAYLOAD, words(&[0, 0, 3, offset * 8, 32])),
        ([Selector::Sport], _) => (PAYLOAD, words(&[11, 1])),
        ([Selector::Dport], _) => (PAYLOAD, words(&[11, 2])),
        ([Selector::L4proto], _) => (META, words(&[16])),
        ([Selector::CtProtocol], _) => (CT, words(&[10, u32::MAX])),
        ([Selector::OriginalSaddr], Family::Ip) => (CT, words(&[19, 0])),
        ([Selector::OriginalSaddr], Family::Ip6) => (CT, words(&[21, 0])),
        ([Selector::OriginalDaddr], Family::Ip) => (CT, words(&[20, 0])),
        ([Selector::OriginalDaddr], Family::Ip6) => (CT, words(&[22, 0])),
        ([Selector::OriginalDport], _) => (CT, words(&[12, 0])),
        // As a type, both are just an index.
        ([Selector::Random(modulus) | Selector::Jhash(_, modulus)], _) => {
            (NUMGEN, words(&[1, *modulus, 0]))
        }
        ([Selector::Constant(value)], _) => (NUMGEN, words(&[1, 1, *value])),
        _ => {
            let parts = fields.iter().map(|field| describe(&[*field], family));
            (CONCAT, numbered(parts))
        }
    };
    numbered([kind.to_ne_bytes().to_vec(), notes].into_iter())
}

fn numbered(values: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    let notes = values.zip(0..).map(|(value, kind)| note(kind, &value));
    notes.flatten().collect()
}

fn note(kind: u8, value: &[u8]) -> Vec<u8> {
    let len = u8::try_from(value.len()).expect("a key has few fields");
    [&[kind, len], value].concat()
}
