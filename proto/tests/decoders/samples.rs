//! Netlink messages as the kernel writes them.
//!
//! The numbers are those of `include/uapi/linux/netfilter/`. Nothing here uses
//! the generated bindings, which have some of them wrong.

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Batch, Name, Operation};

use crate::exercise::sample_rule;

const NFTABLES: u16 = 10 << 8;
pub const CONNTRACK: u16 = 1 << 8;
pub const NESTED: u16 = 1 << 15;
/// `struct nlmsghdr` and `struct nfgenmsg`.
pub const HEADERS: usize = 20;

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + value.len()).unwrap();
    let mut bytes = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nest(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind, &attributes.concat())
}

pub fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}

/// A message of the family `ip`.
pub fn message(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let attributes = attributes.concat();
    let len = u32::try_from(HEADERS + attributes.len()).unwrap();
    let header = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 10]].concat();
    [&header[..], &[2, 0, 0, 0], &attributes].concat()
}

pub fn table(flags: u32) -> Vec<u8> {
    message(NFTABLES, &[text(1, "t"), number(2, flags), number(3, 0)])
}

pub fn chain(flags: u32) -> Vec<u8> {
    let attributes = [text(1, "t"), text(3, "c"), number(10, flags), number(6, 1)];
    message(NFTABLES + 3, &attributes)
}

pub fn base_chain(hook: u32, priority: i32, policy: u32) -> Vec<u8> {
    let hook = nest(4, &[number(1, hook), number(2, priority.cast_unsigned())]);
    let (table, name, kind) = (text(1, "t"), text(3, "c"), text(7, "nat"));
    let attributes = [table, name, hook, number(5, policy), kind, number(10, 1)];
    message(NFTABLES + 3, &attributes)
}

/// A rule is listed in the form in which it is added.
pub fn rule() -> Vec<u8> {
    let mut batch = Batch::new(0);
    let (begin, add) = (
        batch.bytes(),
        Operation::AddRule(Name::fixed("c"), sample_rule()),
    );
    batch.push(Family::Ip, &Name::fixed("t"), &add);
    batch.rehearse().split_off(begin)
}

/// A set of IPv4 addresses.
pub fn set(flags: u32, size: Option<u32>) -> Vec<u8> {
    let description = nest(9, &Vec::from_iter(size.map(|size| number(1, size))));
    let names = [text(1, "t"), text(2, "s")].concat();
    let key = [number(4, 7), number(5, 4)].concat();
    message(NFTABLES + 9, &[names, number(3, flags), key, description])
}

/// A mapping to data, a jump, an interval and a catch-all.
pub fn elements() -> Vec<u8> {
    let value = |kind, last| nest(kind, &[attribute(1, &[10, 0, 0, last])]);
    let jump = nest(2, &[number(1, (-3i32).cast_unsigned()), text(2, "c")]);
    let elements = [
        nest(1, &[value(1, 1), value(2, 2)]),
        nest(1, &[value(1, 3), nest(2, &[jump])]),
        nest(1, &[value(1, 4), value(10, 5)]),
        nest(1, &[number(3, 2)]),
    ];
    element_list(&elements)
}

pub fn element_list(elements: &[Vec<u8>]) -> Vec<u8> {
    let attributes = [text(1, "t"), text(2, "s"), nest(3, elements)];
    message(NFTABLES + 12, &attributes)
}

pub fn generation() -> Vec<u8> {
    let attributes = [number(1, 7), number(2, 4321), text(3, "nft")];
    message(NFTABLES + 15, &attributes)
}

/// A UDP tuple between two hosts of 10.0.0.0/24, each with a port.
pub fn tuple(kind: u16, from: (u8, u16), to: (u8, u16)) -> Vec<u8> {
    let ip = |kind, host| attribute(kind, &[10, 0, 0, host]);
    let port = |kind, port: u16| attribute(kind, &port.to_be_bytes());
    let ips = nest(NESTED | 1, &[ip(1, from.0), ip(2, to.0)]);
    let ports = [attribute(1, &[17]), port(2, from.1), port(3, to.1)];
    nest(NESTED | kind, &[ips, nest(NESTED | 2, &ports)])
}

pub fn flow(status: u32) -> Vec<u8> {
    let tuples = [tuple(1, (1, 999), (2, 53)), tuple(2, (3, 5353), (1, 999))];
    let (zone, id) = (attribute(18, &[0, 9]), number(12, 0xabcd));
    message(CONNTRACK, &[tuples.concat(), zone, number(3, status), id])
}

pub fn all() -> Vec<Vec<u8>> {
    let mut all = vec![table(0), chain(4), base_chain(0, -101, 1), rule()];
    all.extend([set(0, Some(1)), elements(), generation(), flow(2)]);
    all.push(all.concat());
    all
}
