//! Reads a rule of the `nf_tables` back end.
//!
//! Each release of iptables writes more matches as plain expressions, as `nft` does, and fewer
//! as extensions. Both forms are read.

use std::ffi::CStr;

use super::extensions::{self, network, u32_at};
use super::{Match, Rule, Target, state};
use crate::netlink::{Family, attributes};
use crate::nftables;

impl Rule {
    pub fn read(family: Family, handle: u64, listed: &nftables::Rule) -> Self {
        let mut reader = Reader {
            family,
            loaded: None,
            mask: None,
            rule: Self {
                handle,
                matches: Vec::new(),
                target: Target::Continue,
            },
        };
        for expression in attributes(&listed.0) {
            if reader.read(Attributes(expression.value)).is_none() {
                reader.rule.matches.push(Match::Other);
            }
        }
        reader.rule
    }
}

/// What a comparison is about.
#[derive(Clone, Copy)]
enum Field {
    Protocol,
    Source,
    Destination,
    DestinationPort,
    TcpFlags,
    InputInterface,
    Mark,
    State,
    Status,
}

struct Reader<'a> {
    family: Family,
    /// What the register holds, and the mask that has been applied to it.
    loaded: Option<Field>,
    mask: Option<&'a [u8]>,
    rule: Rule,
}

impl<'a> Reader<'a> {
    /// `None` for an expression that may end the rule, and is not understood.
    fn read(&mut self, expression: Attributes<'a>) -> Option<()> {
        let data = expression.nested(2).unwrap_or_default();
        match expression.name(1)?.to_bytes() {
            b"counter" | b"log" => {}
            b"meta" => self.load(meta(data)),
            b"payload" => self.load(payload(self.family, data)),
            b"ct" => self.load(ct(data)),
            b"bitwise" => self.apply_mask(data),
            b"cmp" => self.rule.matches.push(self.compare(data)?),
            b"range" => self.rule.matches.push(self.range(data)?),
            b"match" => {
                let name = data.name(1)?.to_bytes();
                let found = extensions::read_match(name, data.number(2)?, data.bytes(3)?);
                self.rule.matches.extend(found);
            }
            b"target" => self.rule.target = extensions::read_target(data.name(1)?.to_bytes()),
            b"reject" => self.rule.target = Target::Drop,
            b"queue" => self.rule.target = Target::Queue,
            b"immediate" => self.rule.target = verdict(data.nested(2)?.nested(2)?)?,
            _ => {
                self.load(None);
                return None;
            }
        }
        Some(())
    }

    fn load(&mut self, field: Option<Field>) {
        self.loaded = field;
        self.mask = None;
    }

    fn apply_mask(&mut self, bitwise: Attributes<'a>) {
        let xor = bitwise.value(5);
        let only_masks = xor.is_some_and(|xor| xor.iter().all(|&byte| byte == 0));
        match bitwise.value(4) {
            Some(mask) if only_masks && self.mask.is_none() => self.mask = Some(mask),
            _ => self.load(None),
        }
    }

    fn compare(&self, cmp: Attributes<'_>) -> Option<Match> {
        const EQUAL: u32 = 0;
        const NOT_EQUAL: u32 = 1;
        const STATUS_DNAT: u32 = 1 << 5;
        let value = cmp.value(3)?;
        let mask = self.mask.and_then(|mask| u32_at(mask, 0));
        let is_zero = value == [0; 4];
        match (self.loaded?, cmp.number(2)?, self.mask) {
            (Field::Protocol, EQUAL, None) => Some(Match::Protocol(*value.first()?)),
            (Field::Source, EQUAL, _) => self.prefix(value).map(Match::Source),
            (Field::Destination, EQUAL, _) => self.prefix(value).map(Match::Destination),
            (Field::DestinationPort, EQUAL, None) => ports(value, value),
            (Field::TcpFlags, EQUAL, Some(&[mask])) => extensions::syn(mask, *value.first()?),
            (Field::InputInterface, EQUAL, None) => Some(extensions::input_interface(value)),
            (Field::InputInterface, NOT_EQUAL, None) => Some(Match::OtherInputInterface),
            (Field::Mark, EQUAL, _) => Some(Match::Mark {
                value: u32_at(value, 0)?,
                mask: mask.unwrap_or(u32::MAX),
            }),
            (Field::State, NOT_EQUAL, _) if is_zero => Some(Match::State(mask?.try_into().ok()?)),
            (Field::State, EQUAL, _) if is_zero => Some(Match::OtherState(mask?.try_into().ok()?)),
            (Field::Status, NOT_EQUAL, _) if is_zero && mask == Some(STATUS_DNAT) => {
                Some(Match::State(state::DNAT))
            }
            _ => None,
        }
    }

    fn range(&self, range: Attributes<'_>) -> Option<Match> {
        const INSIDE: u32 = 0;
        match (self.loaded?, range.number(2)?, self.mask) {
            (Field::DestinationPort, INSIDE, None) => ports(range.value(3)?, range.value(4)?),
            _ => None,
        }
    }

    /// A prefix of whole bytes has no mask: only those bytes are loaded.
    fn prefix(&self, value: &[u8]) -> Option<ipnet::IpNet> {
        let len = self.family.address_len() as usize;
        let mut mask = self.mask.map_or(vec![u8::MAX; value.len()], <[u8]>::to_vec);
        mask.resize(len, 0);
        let mut address = value.to_vec();
        address.resize(len, 0);
        network(&address, &mask)
    }
}

fn ports(first: &[u8], last: &[u8]) -> Option<Match> {
    let port = |bytes: &[u8]| bytes.try_into().ok().map(u16::from_be_bytes);
    Some(Match::DestinationPorts(vec![port(first)?..=port(last)?]))
}

fn meta(meta: Attributes<'_>) -> Option<Field> {
    match meta.number(2)? {
        3 => Some(Field::Mark),
        6 => Some(Field::InputInterface),
        16 => Some(Field::Protocol),
        _ => None,
    }
}

fn ct(ct: Attributes<'_>) -> Option<Field> {
    match ct.number(2)? {
        0 => Some(Field::State),
        2 => Some(Field::Status),
        _ => None,
    }
}

fn payload(family: Family, payload: Attributes<'_>) -> Option<Field> {
    const NETWORK: u32 = 1;
    const TRANSPORT: u32 = 2;
    match (family, payload.number(2)?, payload.number(3)?) {
        (Family::Ip, NETWORK, 9) | (Family::Ip6, NETWORK, 6) => Some(Field::Protocol),
        (Family::Ip, NETWORK, 12) | (Family::Ip6, NETWORK, 8) => Some(Field::Source),
        (Family::Ip, NETWORK, 16) | (Family::Ip6, NETWORK, 24) => Some(Field::Destination),
        (_, TRANSPORT, 2) => Some(Field::DestinationPort),
        (_, TRANSPORT, 13) => Some(Field::TcpFlags),
        _ => None,
    }
}

fn verdict(verdict: Attributes<'_>) -> Option<Target> {
    match verdict.number(1)?.cast_signed() {
        0 => Some(Target::Drop),
        1 => Some(Target::Accept),
        -1 => Some(Target::Continue),
        -3 => Some(Target::Jump(verdict.name(2)?.into())),
        -4 => Some(Target::Goto(verdict.name(2)?.into())),
        -5 => Some(Target::Return),
        _ => None,
    }
}

/// Attributes, by their numbers in `nf_tables.h`. The bindings lack several of these expressions.
#[derive(Clone, Copy, Default)]
struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        Some(attributes(self.0).find(|it| it.kind == kind)?.value)
    }

    fn nested(self, kind: u16) -> Option<Self> {
        self.bytes(kind).map(Self)
    }

    fn number(self, kind: u16) -> Option<u32> {
        self.bytes(kind)?.try_into().ok().map(u32::from_be_bytes)
    }

    fn name(self, kind: u16) -> Option<&'a CStr> {
        CStr::from_bytes_until_nul(self.bytes(kind)?).ok()
    }

    /// The constant that an expression compares or masks with.
    fn value(self, kind: u16) -> Option<&'a [u8]> {
        self.nested(kind)?.bytes(1)
    }
}
