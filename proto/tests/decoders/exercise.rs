//! Passes bytes through every decoder of one format. The fuzz targets share this file.
//!
//! Each function panics if a decoder does, or if memory is out of proportion to the input.

use std::hint::black_box;

use bytes::Bytes;
use prost::Message;
use sluice_proto::conntrack::Flow;
use sluice_proto::kubernetes::{self, ListDecoder, WatchDecoder};
use sluice_proto::netlink::{Body, Data, Family, messages};
use sluice_proto::nftables::{Notification, Reply};
use sluice_proto::packet::Packet;
use sluice_proto::peers::{Route, TcpSocket};

fn in_proportion(input: &[u8], factor: u64, work: impl FnOnce()) {
    let peak = allocation_counter::measure(work).bytes_max;
    let limit = 4096 + factor * input.len() as u64;
    assert!(peak <= limit, "{} bytes took {peak}", input.len());
}

/// The body of a list or a watch. A length in it must reserve nothing.
pub fn framing(body: &[u8]) {
    // The last byte picks the size of the chunks, so that a fuzzer varies that too.
    let chunks = || body.chunks(1 + usize::from(body.last().copied().unwrap_or_default()));
    in_proportion(body, 8, || {
        let mut list = ListDecoder::default();
        let outcome = chunks().try_for_each(|chunk| {
            list.push(chunk);
            while list.next_item()?.is_some() {}
            Ok(())
        });
        drop(black_box(outcome.and_then(|()| list.finish())));

        let mut watch = WatchDecoder::default();
        let outcome = chunks().try_for_each(|chunk| {
            watch.push(chunk);
            while watch.next_event()?.is_some() {}
            Ok(())
        });
        drop(black_box(outcome.and_then(|()| watch.finish())));
    });
}

/// One object, taken for each kind in turn.
pub fn object(object: &[u8]) {
    fn decode<M: Message + Default>(object: &[u8]) {
        // An empty endpoint grows 56-fold, in a vector that doubles.
        in_proportion(object, 200, || {
            let object = Bytes::copy_from_slice(object);
            drop(black_box(kubernetes::decode::<M>(object)));
        });
    }
    decode::<kubernetes::EndpointSlice>(object);
    decode::<kubernetes::Node>(object);
    decode::<kubernetes::Object>(object);
    decode::<kubernetes::Service>(object);
    decode::<kubernetes::ServiceCidr>(object);
    decode::<kubernetes::Status>(object);
}

/// A datagram from nf_tables, conntrack or nflog, or a logged packet alone.
pub fn netlink(datagram: &[u8]) {
    black_box(Packet::read(datagram));
    in_proportion(datagram, 64, || {
        for message in messages(datagram).flatten() {
            if let Body::Data(data) = message.body {
                netlink_object(data);
            }
        }
    });
}

fn netlink_object(data: Data<'_>) {
    drop(black_box(Notification::read(data)));
    black_box((TcpSocket::read(data), Route::read(data)));
    black_box(sluice_proto::nflog::payload(data).and_then(Packet::read));
    if let Ok(Some(flow)) = Flow::read(data) {
        black_box(flow.delete().encode(1));
    }
    match black_box(Reply::read(data)) {
        Ok(Some(Reply::Rule { rule, .. })) => {
            let ours = sample_rule();
            black_box(ours.is(&rule));
            black_box(sluice_proto::iptables::Rule::read(Family::Ip, 1, &rule));
        }
        Ok(Some(Reply::Elements(elements))) => {
            for (element, family) in elements.iter().zip(Family::ALL.into_iter().cycle()) {
                let mut key = element.key.fields(family);
                black_box((key.ip(), key.protocol(), key.port(), key.index()));
            }
        }
        _ => {}
    }
}

/// Has expressions with nested attributes.
pub fn sample_rule() -> sluice_proto::nftables::Rule {
    use sluice_proto::nftables::{Name, Rule, Selector, Statement, Verdict};
    let inside = Statement::Prefix(Selector::Daddr, [10, 96, 0, 0].into(), 12);
    let leave = Statement::Verdict(Verdict::Goto(Name::fixed("next")));
    Rule::new(Family::Ip, &[inside, leave])
}
