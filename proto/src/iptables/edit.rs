//! Changes to the table `filter`, encoded as every release of iptables can read them.
//!
//! An expression that iptables does not know makes it refuse the whole table, and the kubelet
//! and the CNI with it. One that it half knows is saved without its match. So matches are
//! extensions, though recent releases would write some as plain expressions.

use netlink_bindings::nftables::PushRuleAttrs;
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{finalize_nested_header, push_header, push_nested_header};

use super::extensions::Extension;
use super::{FILTER, Match, TCP, state};
use crate::netlink::{Family, Protocol};
use crate::nftables::{Batch, Name, Operation, Rule, Statement, Verdict, kind};

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    AddChain(Name),
    FlushChain(Name),
    DeleteChain(Name),
    /// Appends a rule that accepts.
    Accept(Name, Accepted),
    /// Inserts a jump before the rule with this handle, or else appends it.
    Jump {
        from: Name,
        before: Option<u64>,
        to: Name,
    },
    DeleteRule(Name, u64),
}

/// The packets that a rule accepts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accepted {
    /// Those with these bits in their mark.
    Marked(u32),
    /// Those of established connections, and those related to one.
    Established,
    TcpPort(u16),
}

const KNOWN_CONNECTION: u16 = state::ESTABLISHED | state::RELATED;

impl Accepted {
    /// The matches that the rule is read back with.
    pub fn matches(self) -> Vec<Match> {
        match self {
            Self::Marked(mask) => vec![Match::Mark { value: mask, mask }],
            Self::Established => vec![Match::State(KNOWN_CONNECTION)],
            Self::TcpPort(port) => vec![
                Match::Protocol(TCP),
                Match::DestinationPorts(vec![port..=port]),
            ],
        }
    }

    fn expressions(self, family: Family) -> Vec<u8> {
        match self {
            Self::Marked(bits) => extension(&Extension::mark(bits)),
            Self::Established => extension(&Extension::state(KNOWN_CONNECTION)),
            Self::TcpPort(port) => {
                let protocol = Rule::new(family, &[Statement::Protocol(Protocol::Tcp)]);
                [protocol.0, extension(&Extension::tcp_port(port))].concat()
            }
        }
    }
}

impl Edit {
    /// The chain of the rule that it names by a handle.
    pub fn chain_of_handle(&self) -> Option<&Name> {
        match self {
            Self::Jump { from, before, .. } => before.and(Some(from)),
            Self::DeleteRule(chain, _) => Some(chain),
            _ => None,
        }
    }

    pub fn push_to(&self, family: Family, batch: &mut Batch) {
        const HANDLE: u16 = 3;
        const COMPAT: u16 = 5;
        const POSITION: u16 = 6;
        let mut operate = |operation| batch.push(family, &FILTER, &operation);
        match self {
            Self::AddChain(chain) => operate(Operation::AddChain(chain.clone(), None)),
            Self::FlushChain(chain) => operate(Operation::FlushChain(chain.clone())),
            Self::DeleteChain(chain) => operate(Operation::DeleteChain(chain.clone())),
            Self::Accept(chain, accepted) => {
                let flags = Batch::CREATE | Batch::APPEND;
                batch.message(kind::NEW_RULE, flags, Some(family), |to| {
                    let matches = accepted.expressions(family);
                    write_rule(family, chain, &matches, Verdict::Accept, to);
                    // The extension `tcp` asks for the rule's protocol, and for its flags.
                    if let Accepted::TcpPort(_) = accepted {
                        nest(to, COMPAT, |to| {
                            put(to, 1, &u32::from(TCP).to_be_bytes());
                            put(to, 2, &[0; 4]);
                        });
                    }
                });
            }
            Self::Jump { from, before, to } => {
                let flags = match before {
                    Some(_) => Batch::CREATE,
                    None => Batch::CREATE | Batch::APPEND,
                };
                batch.message(kind::NEW_RULE, flags, Some(family), |buffer| {
                    write_rule(family, from, &[], Verdict::Jump(to.clone()), buffer);
                    if let Some(handle) = before {
                        put(buffer, POSITION, &handle.to_be_bytes());
                    }
                });
            }
            Self::DeleteRule(chain, handle) => {
                batch.message(kind::DEL_RULE, 0, Some(family), |to| {
                    let rule = PushRuleAttrs::new(&mut *to).push_table_bytes(FILTER.as_bytes());
                    rule.push_chain_bytes(chain.as_bytes());
                    put(to, HANDLE, &handle.to_be_bytes());
                });
            }
        }
    }
}

fn write_rule(family: Family, chain: &Name, matches: &[u8], verdict: Verdict, to: &mut Vec<u8>) {
    let rule = PushRuleAttrs::new(to).push_table_bytes(FILTER.as_bytes());
    let mut list = rule.push_chain_bytes(chain.as_bytes()).nested_expressions();
    let expressions = list.as_vec_mut();
    expressions.extend(matches);
    expressions.extend(expression(b"counter\0", |_| {}));
    expressions.extend(Rule::new(family, &[Statement::Verdict(verdict)]).0);
}

fn extension(extension: &Extension) -> Vec<u8> {
    expression(b"match\0", |to| {
        put(to, 1, extension.name.to_bytes_with_nul());
        put(to, 2, &extension.revision.to_be_bytes());
        put(to, 3, &extension.info);
    })
}

fn expression(name: &[u8], data: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut buffer = Vec::new();
    nest(&mut buffer, 1, |to| {
        put(to, 1, name);
        nest(to, 2, data);
    });
    buffer
}

fn nest(to: &mut Vec<u8>, kind: u16, inside: impl FnOnce(&mut Vec<u8>)) {
    let start = push_nested_header(to, kind);
    inside(to);
    finalize_nested_header(to, start);
}

fn put(to: &mut Vec<u8>, kind: u16, value: &[u8]) {
    let len = u16::try_from(value.len()).expect("extensions are short");
    push_header(to, kind, len);
    to.extend(value);
}
