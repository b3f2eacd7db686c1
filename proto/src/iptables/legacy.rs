//! Reads a table of the legacy back end: two socket options give it as one block of C structs.

use std::collections::HashMap;
use std::ffi::CStr;

use super::extensions::{self, network, u16_at, u32_at};
use super::{Chain, FORWARD, INPUT, Match, Rule, Table, Target};
use crate::netlink::Family;
use crate::nftables::Name;

/// The socket options, at the level of IP or IPv6. Each reads its buffer, and then fills it.
pub const GET_INFO: i32 = 64;
pub const GET_ENTRIES: i32 = 65;

const INFO_SIZE: usize = 84;
const NAME_SIZE: usize = 32;
const ENTRIES_AT: usize = 40;
/// Of a match or a target: its size, name and revision.
const HEADER_SIZE: usize = 32;

/// By the number of their hook.
const BASE_CHAINS: [Name; 5] = [
    Name::fixed("PREROUTING"),
    INPUT,
    FORWARD,
    Name::fixed("OUTPUT"),
    Name::fixed("POSTROUTING"),
];

#[derive(Debug, thiserror::Error)]
#[error("the kernel's legacy iptables table is malformed")]
pub struct Malformed;

/// The buffer for [`GET_INFO`].
pub fn info_buffer(table: &Name) -> Vec<u8> {
    let mut buffer = table.as_bytes().to_vec();
    buffer.resize(INFO_SIZE, 0);
    buffer
}

/// The buffer for [`GET_ENTRIES`], given the answer to [`GET_INFO`].
pub fn entries_buffer(info: &[u8]) -> Result<Vec<u8>, Malformed> {
    let size = u32_at(info, INFO_SIZE - 4).ok_or(Malformed)?;
    let mut buffer = info.get(..NAME_SIZE).ok_or(Malformed)?.to_vec();
    buffer.extend(size.to_ne_bytes());
    buffer.resize(ENTRIES_AT + size as usize, 0);
    Ok(buffer)
}

/// Takes the answers to the two options.
pub fn read(family: Family, info: &[u8], entries: &[u8]) -> Result<Table, Malformed> {
    let entries = entries
        .get(ENTRIES_AT..)
        .and_then(|block| split(family, block));
    table(info, &entries.ok_or(Malformed)?).ok_or(Malformed)
}

/// A rule, the end of a chain, or the heading of a user's chain.
struct Entry<'a> {
    family: Family,
    /// Jumps and hooks name an entry by its offset.
    offset: usize,
    /// The addresses, interfaces and protocol.
    head: &'a [u8],
    matches: &'a [u8],
    target: &'a [u8],
}

fn split(family: Family, block: &[u8]) -> Option<Vec<Entry<'_>>> {
    let (offsets_at, head_size) = match family {
        Family::Ip => (88, 112),
        Family::Ip6 => (140, 168),
    };
    let mut entries = Vec::new();
    let mut offset = 0;
    while offset < block.len() {
        let rest = &block[offset..];
        let target_at = usize::from(u16_at(rest, offsets_at)?);
        let size = usize::from(u16_at(rest, offsets_at + 2)?);
        entries.push(Entry {
            family,
            offset,
            head: rest.get(..head_size)?,
            matches: rest.get(head_size..target_at)?,
            target: rest.get(target_at..size)?,
        });
        offset += size;
    }
    Some(entries)
}

fn table(info: &[u8], entries: &[Entry<'_>]) -> Option<Table> {
    const HOOKS_AT: usize = 36;
    let mut starts = HashMap::new();
    let valid_hooks = u32_at(info, NAME_SIZE)?;
    for (hook, name) in BASE_CHAINS.into_iter().enumerate() {
        if valid_hooks & (1 << hook) != 0 {
            starts.insert(u32_at(info, HOOKS_AT + 4 * hook)? as usize, name);
        }
    }
    for (entry, next) in entries.iter().zip(entries.iter().skip(1)) {
        if entry.is_heading() {
            starts.insert(next.offset, text(entry.target.get(HEADER_SIZE..)?)?.into());
        }
    }
    let mut table = Table::new();
    for entries in entries.chunk_by(|_, next| !starts.contains_key(&next.offset)) {
        let Some(name) = starts.get(&entries[0].offset) else {
            continue;
        };
        let rules = entries.iter().filter(|entry| !entry.is_heading());
        let mut rules: Vec<_> = rules
            .map(|entry| entry.rule(&starts))
            .collect::<Option<_>>()?;
        // The last entry is the policy, or a user's chain's return.
        let drops = rules.pop()?.target == Target::Drop;
        table.insert(name.clone(), Chain { drops, rules });
    }
    Some(table)
}

impl Entry<'_> {
    fn is_heading(&self) -> bool {
        name(self.target) == Some(b"ERROR")
    }

    fn rule(&self, starts: &HashMap<usize, Name>) -> Option<Rule> {
        let head = Head::read(self.family, self.head)?;
        let mut matches = head.matches;
        let mut rest = self.matches;
        while !rest.is_empty() {
            let (one, others) = rest.split_at_checked(u16_at(rest, 0)?.into())?;
            let (header, info) = one.split_at_checked(HEADER_SIZE)?;
            let revision = header[HEADER_SIZE - 1].into();
            matches.extend(extensions::read_match(name(header)?, revision, info));
            rest = others;
        }
        Some(Rule {
            handle: 0,
            matches,
            target: self.target(head.is_goto, starts)?,
        })
    }

    fn target(&self, is_goto: bool, starts: &HashMap<usize, Name>) -> Option<Target> {
        let name = name(self.target)?;
        if !name.is_empty() {
            return Some(extensions::read_target(name));
        }
        let verdict = u32_at(self.target, HEADER_SIZE)?;
        let chain = starts.get(&(verdict as usize)).cloned();
        Some(match (verdict.cast_signed(), chain) {
            (-1, _) => Target::Drop,
            (-2, _) => Target::Accept,
            (-4, _) => Target::Queue,
            (-5, _) => Target::Return,
            (_, Some(chain)) if is_goto => Target::Goto(chain),
            (_, Some(chain)) => Target::Jump(chain),
            // A rule without a target jumps to the next.
            (_, None) => Target::Continue,
        })
    }
}

/// What `ipt_ip` or `ip6t_ip6` says.
struct Head {
    matches: Vec<Match>,
    is_goto: bool,
}

impl Head {
    fn read(family: Family, head: &[u8]) -> Option<Self> {
        const INTERFACE_SIZE: usize = 16;
        const NOT_INPUT: u8 = 1;
        let len = family.address_len() as usize;
        let address = |index: usize| head.get(index * len..(index + 1) * len);
        let (input, output) = head.get(4 * len..)?.split_at_checked(INTERFACE_SIZE)?;
        let protocol_at = 4 * len + 4 * INTERFACE_SIZE;
        // Of the other flags, IPv4's selects fragments, and IPv6's the traffic class.
        let (flags_at, goto, other) = match family {
            Family::Ip => (protocol_at + 2, 2, 1),
            Family::Ip6 => (protocol_at + 3, 4, 2),
        };
        let flags = *head.get(flags_at)?;
        let is_goto = flags & goto != 0;
        let negations = *head.get(flags_at + 1)?;
        let has_negation = negations & !NOT_INPUT != 0;
        let source = network(address(0)?, address(2)?);
        let destination = network(address(1)?, address(3)?);
        let (Some(source), Some(destination), false) = (source, destination, has_negation) else {
            let matches = vec![Match::Other];
            return Some(Self { matches, is_goto });
        };

        let mut matches = Vec::new();
        if source.prefix_len() > 0 {
            matches.push(Match::Source(source));
        }
        if destination.prefix_len() > 0 {
            matches.push(Match::Destination(destination));
        }
        if negations & NOT_INPUT != 0 {
            matches.push(Match::OtherInputInterface);
        } else if input[0] != 0 {
            matches.push(extensions::input_interface(input));
        }
        if *output.first()? != 0 || flags & other != 0 {
            matches.push(Match::Other);
        }
        match u16_at(head, protocol_at)? {
            0 => {}
            protocol => matches.push(Match::Protocol(protocol.try_into().ok()?)),
        }
        Some(Self { matches, is_goto })
    }
}

/// Of a match or a target.
fn name(extension: &[u8]) -> Option<&[u8]> {
    text(extension.get(2..HEADER_SIZE - 1)?).map(CStr::to_bytes)
}

fn text(bytes: &[u8]) -> Option<&CStr> {
    CStr::from_bytes_until_nul(bytes).ok()
}
