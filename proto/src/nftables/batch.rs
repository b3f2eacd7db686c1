//! Batches: the changes that the kernel applies together or not at all.

use std::fmt;

use netlink_bindings::nftables::{
    PushChainAttrs, PushRuleAttrs, PushSetAttrs, PushSetelemListAttrs, PushTableAttrs, VerdictCode,
};
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::push_header;

use super::{Base, Element, Name, Rule, SUBSYSTEM, Set, kind};
use crate::netlink::{Family, Header};

/// An attribute's length has 16 bits. An element takes under 400 bytes, a chain's name included.
const LIST_BYTES: usize = u16::MAX as usize - 1024;

/// A change to one table. Adding what is already there is no error.
#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    /// Also wakes a dormant table.
    AddTable,
    DeleteTable,
    AddChain(Name, Option<Base>),
    FlushChain(Name),
    DeleteChain(Name),
    AddRule(Name, Rule),
    AddSet(Set),
    FlushSet(Name),
    DeleteSet(Name),
    AddElements(Set, Vec<Element>),
    DeleteElements(Set, Vec<Element>),
}

impl Operation {
    /// The operation in the manner of `nft`, a line for each element.
    pub fn display(&self, family: Family) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::AddTable => writeln!(f, "add table"),
            Self::DeleteTable => writeln!(f, "delete table"),
            Self::AddChain(chain, _) => writeln!(f, "add chain {chain}"),
            Self::FlushChain(chain) => writeln!(f, "flush chain {chain}"),
            Self::DeleteChain(chain) => writeln!(f, "delete chain {chain}"),
            Self::AddRule(chain, _) => writeln!(f, "add rule {chain}"),
            Self::AddSet(set) => writeln!(f, "add set {}", set.name),
            Self::FlushSet(set) => writeln!(f, "flush set {set}"),
            Self::DeleteSet(set) => writeln!(f, "delete set {set}"),
            Self::AddElements(set, elements) => elements.iter().try_for_each(|element| {
                write!(f, "add element {} {{ ", set.name)?;
                element.fmt(family, set, f)?;
                writeln!(f, " }}")
            }),
            Self::DeleteElements(set, elements) => elements.iter().try_for_each(|element| {
                write!(f, "delete element {} {{ ", set.name)?;
                element.fmt_key(family, set, f)?;
                writeln!(f, " }}")
            }),
        })
    }
}

/// Messages with consecutive sequence numbers, to be sent as one datagram.
///
/// Only the last asks for an acknowledgement: thousands would overflow the
/// socket. The kernel reports errors regardless.
#[derive(Debug)]
pub struct Batch {
    buffer: Vec<u8>,
    first: u32,
    messages: u32,
    last_message_at: usize,
}

/// A point that a [`Batch`] can go back to.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    len: usize,
    messages: u32,
    last_message_at: usize,
}

impl Batch {
    const BEGIN: u16 = 0x10;
    const END: u16 = 0x11;
    pub(crate) const CREATE: u16 = 0x400;
    pub(crate) const APPEND: u16 = 0x800;

    pub fn new(first_sequence: u32) -> Self {
        Self::begin(first_sequence, |_| {})
    }

    /// The kernel rejects it if any program has committed since that generation.
    pub fn at_generation(first_sequence: u32, generation: u32) -> Self {
        const GENERATION: u16 = 1;
        Self::begin(first_sequence, |to| {
            push_header(to, GENERATION, 4);
            to.extend(generation.to_be_bytes());
        })
    }

    fn begin(first_sequence: u32, attributes: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut batch = Self {
            buffer: Vec::with_capacity(1024),
            first: first_sequence,
            messages: 0,
            last_message_at: 0,
        };
        batch.message(Self::BEGIN, 0, None, attributes);
        batch
    }

    /// The number of messages so far, with the one that begins the batch.
    pub fn messages(&self) -> u32 {
        self.messages
    }

    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    pub fn mark(&self) -> Mark {
        Mark {
            len: self.buffer.len(),
            messages: self.messages,
            last_message_at: self.last_message_at,
        }
    }

    /// Forgets what was pushed since `mark`.
    pub fn rewind(&mut self, mark: Mark) {
        self.buffer.truncate(mark.len);
        self.messages = mark.messages;
        self.last_message_at = mark.last_message_at;
    }

    pub fn push(&mut self, family: Family, table: &Name, operation: &Operation) {
        let (table, id) = (table.as_bytes(), self.messages);
        let (kind, flags) = match operation {
            Operation::AddTable => (kind::NEW_TABLE, Self::CREATE),
            Operation::DeleteTable => (kind::DEL_TABLE, 0),
            Operation::FlushChain(_) => (kind::DEL_RULE, 0),
            Operation::AddChain(..) => (kind::NEW_CHAIN, Self::CREATE),
            Operation::DeleteChain(_) => (kind::DEL_CHAIN, 0),
            Operation::AddRule(..) => (kind::NEW_RULE, Self::CREATE | Self::APPEND),
            Operation::AddSet(_) => (kind::NEW_SET, Self::CREATE),
            Operation::DeleteSet(_) => (kind::DEL_SET, 0),
            Operation::AddElements(..) => (kind::NEW_ELEMENTS, Self::CREATE),
            Operation::FlushSet(_) | Operation::DeleteElements(..) => (kind::DEL_ELEMENTS, 0),
        };
        let (Operation::AddElements(set, elements) | Operation::DeleteElements(set, elements)) =
            operation
        else {
            return self.message(kind, flags, Some(family), |buffer| {
                write_object(family, table, id, operation, buffer);
            });
        };
        // No message is written for no elements: to the kernel it could mean all of them.
        let mut elements = elements.iter().peekable();
        while elements.peek().is_some() {
            self.message(kind, flags, Some(family), |buffer| {
                let limit = buffer.len() + LIST_BYTES;
                let mut list = PushSetelemListAttrs::new(buffer)
                    .push_table_bytes(table)
                    .push_set_bytes(set.name.as_bytes())
                    .nested_elements();
                while let Some(element) = elements.next_if(|_| list.as_vec().len() < limit) {
                    list = match kind {
                        kind::NEW_ELEMENTS => element.write(set.storage, list.nested_elem()),
                        _ => element.write_key(list.nested_elem()),
                    }
                    .end_nested();
                }
            });
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        Header::request_ack(&mut self.buffer[self.last_message_at..]);
        self.message(Self::END, 0, None, |_| {});
        self.buffer
    }

    /// Leaves the batch open. The kernel then checks every message, and commits none.
    pub fn rehearse(mut self) -> Vec<u8> {
        Header::request_ack(&mut self.buffer[self.last_message_at..]);
        self.buffer
    }

    pub(crate) fn message(
        &mut self,
        kind: u16,
        flags: u16,
        family: Option<Family>,
        body: impl FnOnce(&mut Vec<u8>),
    ) {
        let header = Header {
            kind,
            flags,
            sequence: self.first.wrapping_add(self.messages),
            family: family.map_or(0, Family::number),
            resource: if family.is_none() { SUBSYSTEM } else { 0 },
        };
        self.last_message_at = self.buffer.len();
        self.messages += 1;
        header.write(&mut self.buffer, body);
    }
}

fn write_object(family: Family, table: &[u8], id: u32, operation: &Operation, to: &mut Vec<u8>) {
    match operation {
        Operation::AddTable | Operation::DeleteTable => {
            PushTableAttrs::new(to).push_name_bytes(table).push_flags(0);
        }
        Operation::AddChain(name, None) | Operation::DeleteChain(name) => {
            let chain = PushChainAttrs::new(to).push_table_bytes(table);
            chain.push_name_bytes(name.as_bytes());
        }
        Operation::AddChain(name, Some(base)) => {
            PushChainAttrs::new(to)
                .push_table_bytes(table)
                .push_name_bytes(name.as_bytes())
                .push_type(base.r#type.name())
                .push_policy(VerdictCode::Accept as u32)
                .nested_hook()
                .push_num(base.hook as u32)
                .push_priority(base.priority);
        }
        Operation::FlushChain(chain) => {
            let rule = PushRuleAttrs::new(to).push_table_bytes(table);
            rule.push_chain_bytes(chain.as_bytes());
        }
        Operation::AddRule(chain, Rule(expressions)) => {
            let rule = PushRuleAttrs::new(to).push_table_bytes(table);
            let mut list = rule.push_chain_bytes(chain.as_bytes()).nested_expressions();
            list.as_vec_mut().extend(expressions);
        }
        Operation::AddSet(set) => {
            PushSetAttrs::new(&mut *to).push_table_bytes(table);
            set.write(family, id, to);
        }
        Operation::FlushSet(name) => {
            let list = PushSetelemListAttrs::new(to).push_table_bytes(table);
            list.push_set_bytes(name.as_bytes());
        }
        Operation::DeleteSet(name) => {
            let set = PushSetAttrs::new(to).push_table_bytes(table);
            set.push_name_bytes(name.as_bytes());
        }
        Operation::AddElements(..) | Operation::DeleteElements(..) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::netlink::{Body, messages};
    use crate::nftables::{Concat, Mapping, Reply, Selector, Storage, Value, Verdict};

    #[test]
    fn long_lists_of_elements_are_split_and_lose_nothing() {
        let set = Set {
            name: "s".repeat(255).into(),
            key: &[Selector::Random(1)],
            mapping: Some(Mapping::Verdict),
            storage: Storage::Plain,
        };
        for name_len in [1, 100, 255] {
            let jump = Value::Verdict(Box::new(Verdict::Jump("c".repeat(name_len).into())));
            let element = |index| Element::mapping(Concat::default().index(index), jump.clone());
            let elements: Vec<_> = (0..5000).map(element).collect();
            let operation = Operation::AddElements(set.clone(), elements.clone());
            let mut batch = Batch::new(1);
            batch.push(Family::Ip, &Name::fixed("t"), &operation);
            assert!(batch.messages() > 3);

            let mut read = Vec::new();
            for message in messages(&batch.finish()) {
                if let Body::Data(data) = message.unwrap().body
                    && let Some(Reply::Elements(elements)) = Reply::read(data).unwrap()
                {
                    read.extend(elements);
                }
            }
            assert_eq!(read, elements);
        }
    }
}
