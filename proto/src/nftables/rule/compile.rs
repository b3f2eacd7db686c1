//! The expressions behind each statement: what `nft --debug=netlink` shows.

mod dynset;

use std::ffi::CStr;
use std::net::IpAddr;

use netlink_bindings::nftables::{
    CtKeys, FibFlags, MetaKeys, NatRangeFlags, PushExprAttrs, PushExprListAttrs,
};
use netlink_bindings::traits::Pusher;
use netlink_bindings::utils::{finalize_nested_header, push_header, push_nested_header};

use self::dynset::Dynset;
use crate::netlink::Family;
use crate::nftables::set::{padded_len, source_offset};
use crate::nftables::{Concat, Interface, Mapping, Selector, Set, Statement};
use crate::packet::{self, TCP_ACKSEQ};

/// The headers that a payload's offset can count from.
const NETWORK: u32 = 1;
const TRANSPORT: u32 = 2;

pub fn expressions(family: Family, statements: &[Statement<'_>]) -> Vec<u8> {
    let mut compiler = Compiler {
        family,
        buffer: Vec::new(),
    };
    for statement in statements {
        compiler.statement(statement);
    }
    compiler.buffer
}

/// A register, by its offset in bytes.
#[derive(Clone, Copy)]
struct Register(u32);

impl Register {
    const VERDICT: u32 = 0;
    const FIRST: Self = Self(0);

    /// A register at a multiple of 16 has two numbers. The kernel lists the lower one.
    fn number(self) -> u32 {
        match self.0 % 16 {
            0 => 1 + self.0 / 16,
            _ => 8 + self.0 / 4,
        }
    }

    fn after(self, fields: &[Selector], family: Family) -> Self {
        Self(self.0 + padded_len(fields, family))
    }
}

#[derive(Clone, Copy)]
enum Comparison {
    Equal = 0,
    NotEqual = 1,
}

struct Compiler {
    family: Family,
    buffer: Vec<u8>,
}

impl Compiler {
    /// Starts an expression, which ends when the builder is dropped.
    fn push(&mut self) -> PushExprAttrs<PushExprListAttrs<&mut Vec<u8>>> {
        PushExprListAttrs::new(&mut self.buffer).nested_elem()
    }

    fn statement(&mut self, statement: &Statement<'_>) {
        match *statement {
            Statement::Protocol(protocol) => {
                self.load(&[Selector::L4proto], Register::FIRST);
                self.compare(Comparison::Equal, &[protocol as u8]);
            }
            Statement::Prefix(address, network, length) => self.prefix(address, network, length),
            Statement::FromLocal => self.fib_local(FibFlags::Saddr, Comparison::Equal),
            Statement::NotFromLocal => self.fib_local(FibFlags::Saddr, Comparison::NotEqual),
            Statement::ToLocal => self.fib_local(FibFlags::Daddr, Comparison::Equal),
            Statement::NotToLocal => self.fib_local(FibFlags::Daddr, Comparison::NotEqual),
            Statement::Invalid => {
                const INVALID: u32 = 1;
                self.state_bit(INVALID, Comparison::NotEqual);
            }
            Statement::Status { mask, set } => {
                self.ct(CtKeys::Status, Register::FIRST);
                self.bitwise(&mask.to_ne_bytes(), &[0; 4]);
                self.compare(Comparison::Equal, &set.to_ne_bytes());
            }
            Statement::Reply => {
                self.ct(CtKeys::Direction, Register::FIRST);
                self.compare(Comparison::Equal, &[1]);
            }
            Statement::CtProtocol(protocol) => {
                self.load(&[Selector::CtProtocol], Register::FIRST);
                self.compare(Comparison::Equal, &[protocol as u8]);
            }
            Statement::DestinationUnreachable => {
                self.icmp(0, packet::destination_unreachable(self.family));
            }
            Statement::Code(code) => self.icmp(1, code.code(self.family)),
            Statement::TcpFlags { mask, set } => {
                const FLAGS: u32 = 13;
                self.payload(TRANSPORT, FLAGS, 1, Register::FIRST);
                self.bitwise(&[mask], &[0]);
                self.compare(Comparison::Equal, &[set]);
            }
            Statement::NoInputInterface => {
                self.meta(MetaKeys::Iif, Register::FIRST);
                self.compare(Comparison::Equal, &[0; 4]);
            }
            Statement::Iifname(name) => self.interface(MetaKeys::Iifname, Comparison::Equal, name),
            Statement::NotIifname(name) => {
                self.interface(MetaKeys::Iifname, Comparison::NotEqual, name);
            }
            Statement::Oifname(name) => self.interface(MetaKeys::Oifname, Comparison::Equal, name),
            Statement::In(key, set) => self.lookup(key, set, Register::FIRST, None, false),
            Statement::NotIn(key, set) => self.lookup(key, set, Register::FIRST, None, true),
            Statement::Vmap(key, map) => {
                self.lookup(key, map, Register::FIRST, Some(Register::VERDICT), false);
            }
            Statement::Dnat(key, maps) => self.dnat(key, maps),
            Statement::Update(map, timeout) => self.dynset(map.key, map, Dynset::Update(timeout)),
            Statement::Count(key, set, timeout) => self.dynset(key, set, Dynset::Count(timeout)),
            Statement::Delete(map) => self.dynset(map.key, map, Dynset::Delete),
            Statement::NotNew => {
                const NEW: u32 = 1 << 3;
                self.state_bit(NEW, Comparison::Equal);
            }
            Statement::SetMark(bits) => self.change_mark(bits, bits),
            Statement::ClearMark(bits) => self.change_mark(bits, 0),
            Statement::Limit(rate) => self.limit(rate),
            Statement::Log(group) => {
                const GROUP: u16 = 1;
                self.untyped(c"log", &[(GROUP, &group.to_be_bytes())]);
            }
            Statement::ClearAckseq => self.clear_ackseq(),
            Statement::Masquerade => {
                const FLAGS: u16 = 1;
                let flags = NatRangeFlags::ProtoRandomFully as u32;
                self.untyped(c"masq", &[(FLAGS, &flags.to_be_bytes())]);
            }
            Statement::Reject => {
                let port_unreachable = packet::Unreachable::Port.code(self.family);
                let reject = self.push().nested_data_reject();
                reject.push_type(0).push_icmp_code(port_unreachable);
            }
            Statement::Reset => drop(self.push().nested_data_reject().push_type(1)),
            Statement::Verdict(ref verdict) => {
                let immediate = self.push().nested_data_immediate();
                verdict.write(immediate.push_dreg(Register::VERDICT).nested_data());
            }
        }
    }

    fn load(&mut self, fields: &[Selector], mut to: Register) {
        let source = source_offset(self.family);
        for &field in fields {
            let len = field.len(self.family);
            match (field, self.family) {
                (Selector::Saddr, _) => self.payload(NETWORK, source, len, to),
                (Selector::Daddr, _) => self.payload(NETWORK, source + len, len, to),
                (Selector::HeaderByte(offset), _) => self.payload(NETWORK, offset, len, to),
                (Selector::Sport, _) => self.payload(TRANSPORT, 0, len, to),
                (Selector::Dport, _) => self.payload(TRANSPORT, 2, len, to),
                (Selector::L4proto, _) => self.meta(MetaKeys::L4Proto, to),
                (Selector::TransportWord(offset), _) => self.payload(TRANSPORT, offset, len, to),
                (Selector::CtProtocol, _) => self.ct(CtKeys::Protocol, to),
                (Selector::OriginalSaddr, Family::Ip) => self.original(CtKeys::SrcIp, to),
                (Selector::OriginalSaddr, Family::Ip6) => self.original(CtKeys::SrcIp6, to),
                (Selector::OriginalDaddr, Family::Ip) => self.original(CtKeys::DstIp, to),
                (Selector::OriginalDaddr, Family::Ip6) => self.original(CtKeys::DstIp6, to),
                (Selector::OriginalDport, _) => self.original(CtKeys::ProtoDst, to),
                (Selector::Jhash(fields, modulus), _) => self.jhash(fields, modulus, to),
                (Selector::Random(modulus), _) => self.numgen(modulus, 0, to),
                (Selector::Constant(value), _) => self.numgen(1, value, to),
            }
            to = to.after(&[field], self.family);
        }
    }

    /// The fields are loaded behind the result, so no field of the key may follow it.
    fn jhash(&mut self, fields: &[Selector], modulus: u32, to: Register) {
        const SREG: u16 = 1;
        const DREG: u16 = 2;
        const LEN: u16 = 3;
        const MODULUS: u16 = 4;
        const SEED: u16 = 5;
        const TYPE: u16 = 7;
        const JENKINS: u32 = 0;
        /// Every node of every release must have the same. Without one, the kernel draws its own.
        const SHARED_SEED: u32 = 0x51;
        let from = Register(to.0 + 4);
        self.load(fields, from);
        let words = [
            (SREG, from.number()),
            (DREG, to.number()),
            (LEN, padded_len(fields, self.family)),
            (MODULUS, modulus),
            (SEED, SHARED_SEED),
            (TYPE, JENKINS),
        ];
        self.untyped_words(c"hash", words);
    }

    fn numgen(&mut self, modulus: u32, offset: u32, to: Register) {
        const RANDOM: u32 = 1;
        // The bindings write this one number in host byte order.
        let dreg = to.number().to_be();
        let numgen = self.push().nested_data_numgen().push_dreg(dreg);
        numgen
            .push_type(RANDOM)
            .push_modulus(modulus)
            .push_offset(offset);
    }

    fn payload(&mut self, base: u32, offset: u32, len: u32, to: Register) {
        let payload = self.push().nested_data_payload().push_dreg(to.number());
        payload.push_base(base).push_offset(offset).push_len(len);
    }

    fn meta(&mut self, key: MetaKeys, to: Register) {
        let meta = self.push().nested_data_meta();
        meta.push_dreg(to.number()).push_key(key as u32);
    }

    fn ct(&mut self, key: CtKeys, to: Register) {
        let ct = self.push().nested_data_ct().push_dreg(to.number());
        ct.push_key(key as u32);
    }

    fn original(&mut self, key: CtKeys, to: Register) {
        let ct = self.push().nested_data_ct().push_dreg(to.number());
        ct.push_key(key as u32).push_direction(0);
    }

    fn compare(&mut self, comparison: Comparison, value: &[u8]) {
        let cmp = self.push().nested_data_cmp().push_op(comparison as u32);
        let cmp = cmp.push_sreg(Register::FIRST.number());
        cmp.nested_data().push_value(value);
    }

    fn prefix(&mut self, address: Selector, network: IpAddr, length: u8) {
        let len = self.family.address_len() as usize;
        let mask = !u128::MAX.checked_shr(length.into()).unwrap_or(0);
        self.load(&[address], Register::FIRST);
        self.bitwise(&mask.to_be_bytes()[..len], &[0; 16][..len]);
        self.compare(Comparison::Equal, Concat::default().ip(network).as_bytes());
    }

    /// Matches one byte of an ICMP header.
    fn icmp(&mut self, offset: u32, value: u8) {
        self.load(&[Selector::L4proto], Register::FIRST);
        self.compare(Comparison::Equal, &[packet::icmp(self.family)]);
        self.payload(TRANSPORT, offset, 1, Register::FIRST);
        self.compare(Comparison::Equal, &[value]);
    }

    fn limit(&mut self, per_second: u32) {
        const RATE: u16 = 1;
        const UNIT: u16 = 2;
        const BURST: u16 = 3;
        let [rate, seconds] = [per_second.into(), 1].map(u64::to_be_bytes);
        let burst = per_second.to_be_bytes();
        self.untyped(
            c"limit",
            &[(RATE, &rate), (UNIT, &seconds), (BURST, &burst)],
        );
    }

    fn clear_ackseq(&mut self) {
        const BASE: u16 = 2;
        const OFFSET: u16 = 3;
        const LEN: u16 = 4;
        const SREG: u16 = 5;
        const CSUM_TYPE: u16 = 6;
        const CSUM_OFFSET: u16 = 7;
        const INTERNET_CHECKSUM: u32 = 1;
        const TCP_CHECKSUM: u32 = 16;
        let register = Register::FIRST.number();
        let immediate = self.push().nested_data_immediate();
        immediate
            .push_dreg(register)
            .nested_data()
            .push_value(&[0; 4]);
        let words = [
            (SREG, register),
            (BASE, TRANSPORT),
            (OFFSET, TCP_ACKSEQ),
            (LEN, 4),
            (CSUM_TYPE, INTERNET_CHECKSUM),
            (CSUM_OFFSET, TCP_CHECKSUM),
        ];
        self.untyped_words(c"payload", words);
    }

    /// Compares one bit of the connection's state with zero.
    fn state_bit(&mut self, bit: u32, comparison: Comparison) {
        self.ct(CtKeys::State, Register::FIRST);
        self.bitwise(&bit.to_ne_bytes(), &[0; 4]);
        self.compare(comparison, &[0; 4]);
    }

    fn change_mark(&mut self, bits: u32, value: u32) {
        self.meta(MetaKeys::Mark, Register::FIRST);
        self.bitwise(&(!bits).to_ne_bytes(), &value.to_ne_bytes());
        let meta = self.push().nested_data_meta();
        meta.push_sreg(Register::FIRST.number())
            .push_key(MetaKeys::Mark as u32);
    }

    fn bitwise(&mut self, mask: &[u8], xor: &[u8]) {
        let register = Register::FIRST.number();
        self.push()
            .nested_data_bitwise()
            .push_sreg(register)
            .push_dreg(register)
            .push_len(mask.len().try_into().expect("registers are short"))
            .nested_mask()
            .push_value(mask)
            .end_nested()
            .nested_xor()
            .push_value(xor);
    }

    fn fib_local(&mut self, address: FibFlags, comparison: Comparison) {
        const RTN_LOCAL: u32 = 2;
        // The bindings' `FibResult` is one too low: it lacks the first member.
        const ADDRESS_TYPE: u32 = 3;
        self.push()
            .nested_data_fib()
            .push_dreg(Register::FIRST.number())
            .push_result(ADDRESS_TYPE)
            .push_flags(address as u32);
        self.compare(comparison, &RTN_LOCAL.to_ne_bytes());
    }

    fn interface(&mut self, key: MetaKeys, comparison: Comparison, interface: Interface<'_>) {
        const IFNAMSIZ: usize = 16;
        let (name, len) = match interface {
            Interface::Named(name) => (name, IFNAMSIZ),
            Interface::Prefixed(prefix) => (prefix, prefix.len()),
        };
        let mut value = name.as_bytes().to_vec();
        value.resize(len, 0);
        self.meta(key, Register::FIRST);
        self.compare(comparison, &value);
    }

    fn lookup(&mut self, key: &[Selector], set: &Set, at: Register, to: Option<u32>, not: bool) {
        // The bindings have other numbers for these than the kernel.
        const SET: u16 = 1;
        const SREG: u16 = 2;
        const DREG: u16 = 3;
        const FLAGS: u16 = 5;
        self.load(key, at);
        let name = [set.name.as_bytes(), &[0]].concat();
        let [from, flags] = [at.number(), not.into()].map(u32::to_be_bytes);
        let to = to.map(u32::to_be_bytes);
        let mut attributes = vec![(SET, &*name), (SREG, &from), (FLAGS, &flags)];
        attributes.extend(to.as_ref().map(|to| (DREG, &to[..])));
        self.untyped(c"lookup", &attributes);
    }

    fn dnat(&mut self, key: &[Selector], maps: &[Set]) {
        const DNAT: u32 = 1;
        let mut at = Register::FIRST;
        for map in maps {
            self.lookup(key, map, at, Some(at.number()), false);
            at = at.after(data(map), self.family);
        }
        let family = self.family;
        self.push()
            .nested_data_nat()
            .push_type(DNAT)
            .push_family(family.number().into())
            .push_reg_addr_min(Register::FIRST.number())
            .push_reg_proto_min(Register::FIRST.after(&[Selector::Daddr], family).number());
    }

    fn untyped_words<const N: usize>(&mut self, name: &CStr, words: [(u16, u32); N]) {
        let words = words.map(|(kind, word)| (kind, word.to_be_bytes()));
        let attributes = words.each_ref().map(|(kind, word)| (*kind, &word[..]));
        self.untyped(name, &attributes);
    }

    /// Writes an expression that the bindings lack, or get wrong.
    fn untyped(&mut self, name: &CStr, attributes: &[(u16, &[u8])]) {
        const DATA: u16 = 2;
        let mut expression = self.push().push_name(name);
        let buffer = expression.as_vec_mut();
        let start = push_nested_header(buffer, DATA);
        for &(kind, value) in attributes {
            let len = u16::try_from(value.len()).expect("names are short");
            push_header(buffer, kind, len);
            buffer.extend(value);
        }
        finalize_nested_header(buffer, start);
    }
}

fn data(map: &Set) -> &[Selector] {
    match map.mapping {
        Some(Mapping::Data(fields)) => fields,
        _ => &[],
    }
}
