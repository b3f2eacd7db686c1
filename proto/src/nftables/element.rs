//! The elements of sets and maps.

use std::fmt;
use std::net::IpAddr;

use netlink_bindings::nftables::{
    DataAttrs, IterableSetelemAttrs, PushDataAttrs, PushSetelemAttrs, VerdictCode,
};
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{finalize_nested_header, push_nested_header};
use smallvec::SmallVec;

use super::{Mapping, Name, Selector, Set, Storage, Verdict};
use crate::netlink::{Error, Family, Protocol, attributes, nested};

/// `NFTA_SET_ELEM_KEY_END`. The bindings number it one too low.
const KEY_END: u16 = 10;

/// A key or a value as the kernel stores it: fields that each fill whole registers.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Concat(SmallVec<[u8; 16]>);

impl Concat {
    pub fn ip(self, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.field(&ip.octets()),
            IpAddr::V6(ip) => self.field(&ip.octets()),
        }
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.byte(protocol as u8)
    }

    pub fn byte(self, byte: u8) -> Self {
        self.field(&[byte])
    }

    pub fn port(self, port: u16) -> Self {
        self.field(&port.to_be_bytes())
    }

    /// A result of `numgen`, which is in host byte order.
    pub fn index(self, index: u32) -> Self {
        self.field(&index.to_ne_bytes())
    }

    /// Four bytes of a header.
    pub fn word(self, word: u32) -> Self {
        self.field(&word.to_be_bytes())
    }

    /// Appends the fields of `other`.
    pub fn then(self, other: &Self) -> Self {
        self.field(&other.0)
    }

    fn field(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn fields(&self, family: Family) -> Fields<'_> {
        Fields {
            family,
            rest: &self.0,
        }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Concat {
    fn from(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }
}

/// Reads a [`Concat`] from the front. A field that is missing or unknown is `None`.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    family: Family,
    rest: &'a [u8],
}

impl Fields<'_> {
    pub fn ip(&mut self) -> Option<IpAddr> {
        match self.family {
            Family::Ip => self.take::<4>().map(IpAddr::from),
            Family::Ip6 => self.take::<16>().map(IpAddr::from),
        }
    }

    pub fn protocol(&mut self) -> Option<Protocol> {
        Protocol::from_number(u8::from_be_bytes(self.take()?))
    }

    pub fn port(&mut self) -> Option<u16> {
        self.take().map(u16::from_be_bytes)
    }

    pub fn index(&mut self) -> Option<u32> {
        self.take().map(u32::from_ne_bytes)
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let field = *self.rest.first_chunk()?;
        self.rest = self.rest.get(N.next_multiple_of(4)..).unwrap_or_default();
        Some(field)
    }

    fn text(mut self, types: &[Selector]) -> String {
        let field = |selector: &Selector| match selector {
            Selector::Saddr
            | Selector::Daddr
            | Selector::OriginalSaddr
            | Selector::OriginalDaddr => text(self.ip()),
            Selector::L4proto | Selector::CtProtocol => text(self.protocol()),
            Selector::Sport | Selector::Dport | Selector::OriginalDport => text(self.port()),
            Selector::Random(_) | Selector::Constant(_) | Selector::Jhash(..) => text(self.index()),
            Selector::HeaderByte(_) => text(self.take().map(u8::from_be_bytes)),
            Selector::TransportWord(_) => text(self.take().map(u32::from_be_bytes)),
        };
        types.iter().map(field).collect::<Vec<_>>().join(" . ")
    }
}

fn text(field: Option<impl ToString>) -> String {
    field.map_or_else(|| "?".to_owned(), |field| field.to_string())
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    /// Empty for the catch-all element, `*`.
    pub key: Concat,
    /// The last key of an interval.
    pub key_end: Option<Box<Concat>>,
    pub value: Option<Value>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Data(Concat),
    Verdict(Box<Verdict>),
    /// Only rules write these.
    Counter(Counter),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Counter {
    pub packets: u64,
    /// Zero for an element without a timeout.
    pub expires_in_millis: u64,
}

impl Counter {
    /// Takes the attributes of an element.
    fn read(element: &[u8]) -> Option<Self> {
        const EXPIRATION: &[u16] = &[5];
        const EXPRESSION_NAME: &[u16] = &[7, 1];
        const PACKETS: &[u16] = &[7, 2, 2];
        let number = |path| Some(u64::from_be_bytes(nested(element, path)?.try_into().ok()?));
        if nested(element, EXPRESSION_NAME)? != c"counter".to_bytes_with_nul() {
            return None;
        }
        Some(Self {
            packets: number(PACKETS)?,
            expires_in_millis: number(EXPIRATION).unwrap_or(0),
        })
    }
}

impl Element {
    pub fn new(key: Concat) -> Self {
        Self {
            key,
            key_end: None,
            value: None,
        }
    }

    pub fn mapping(key: Concat, value: Value) -> Self {
        Self {
            value: Some(value),
            ..Self::new(key)
        }
    }

    pub fn interval(first: Concat, last: Concat) -> Self {
        Self {
            key_end: Some(Box::new(last)),
            ..Self::new(first)
        }
    }

    pub fn data(&self) -> Option<&Concat> {
        match &self.value {
            Some(Value::Data(data)) => Some(data),
            _ => None,
        }
    }

    pub fn counter(&self) -> Option<Counter> {
        match self.value {
            Some(Value::Counter(counter)) => Some(counter),
            _ => None,
        }
    }

    pub(super) fn write_key<P: Pusher>(&self, mut to: PushSetelemAttrs<P>) -> PushSetelemAttrs<P> {
        const CATCH_ALL: u32 = 2;
        if self.key.0.is_empty() {
            return to.push_flags(&CATCH_ALL.to_be_bytes());
        }
        to = to.nested_key().push_value(&self.key.0).end_nested();
        if let Some(end) = &self.key_end {
            let buffer = to.as_vec_mut();
            let start = push_nested_header(buffer, KEY_END);
            PushDataAttrs::new(&mut *buffer).push_value(&end.0);
            finalize_nested_header(buffer, start);
        }
        to
    }

    pub(super) fn write<P: Pusher>(
        &self,
        storage: Storage,
        to: PushSetelemAttrs<P>,
    ) -> PushSetelemAttrs<P> {
        let mut to = self.write_key(to);
        if let Storage::Timeout(timeout) = storage {
            // The bindings write this number in host byte order.
            to = to.push_timeout((timeout.as_secs() * 1000).to_be());
        }
        match &self.value {
            None | Some(Value::Counter(_)) => to,
            Some(Value::Data(data)) => to.nested_data().push_value(&data.0).end_nested(),
            Some(Value::Verdict(verdict)) => verdict.write(to.nested_data()).end_nested(),
        }
    }

    pub(super) fn read(from: &IterableSetelemAttrs<'_>) -> Result<Self, Error> {
        let key = from.get_key().and_then(|key| key.get_value());
        let key_end = attributes(from.get_buf()).find(|attribute| attribute.kind == KEY_END);
        let key_end = key_end.map(|end| DataAttrs::new(end.value).get_value());
        let value = match from.get_data() {
            Err(_) => Counter::read(from.get_buf()).map(Value::Counter),
            Ok(data) => Some(match data.get_verdict() {
                Err(_) => Value::Data(data.get_value()?.into()),
                Ok(verdict) => {
                    let chain = verdict.get_chain().map(Name::from);
                    let code = VerdictCode::from_value(verdict.get_code()?.into());
                    Value::Verdict(Box::new(match code {
                        Some(VerdictCode::Jump) => Verdict::Jump(chain?),
                        Some(VerdictCode::Goto) => Verdict::Goto(chain?),
                        Some(VerdictCode::Accept) => Verdict::Accept,
                        Some(VerdictCode::Drop) => Verdict::Drop,
                        Some(VerdictCode::Return) => Verdict::Return,
                        _ => Verdict::Continue,
                    }))
                }
            }),
        };
        Ok(Self {
            key: key.map(Concat::from).unwrap_or_default(),
            key_end: key_end.transpose()?.map(|end| Box::new(end.into())),
            value,
        })
    }

    pub(super) fn fmt_key(
        &self,
        family: Family,
        set: &Set,
        f: &mut impl fmt::Write,
    ) -> fmt::Result {
        f.write_str(&self.key.fields(family).text(set.key))?;
        match &self.key_end {
            Some(end) => write!(f, " - {}", end.fields(family).text(set.key)),
            None => Ok(()),
        }
    }

    pub(super) fn fmt(&self, family: Family, set: &Set, f: &mut impl fmt::Write) -> fmt::Result {
        self.fmt_key(family, set, f)?;
        match (&self.value, set.mapping) {
            (Some(Value::Data(data)), Some(Mapping::Data(types))) => {
                write!(f, " : {}", data.fields(family).text(types))
            }
            (Some(Value::Verdict(verdict)), _) => write!(f, " : {verdict}"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel lists a map's value in its own length, as it does the port of an IPv6 pin.
    #[test]
    fn a_short_value_fills_its_register_when_it_is_appended() {
        let listed = Concat::from(&8080_u16.to_be_bytes()[..]);
        assert_eq!(
            Concat::default().then(&listed),
            Concat::default().port(8080)
        );
    }
}
