//! The decoders, against messages built from the specifications, and against damaged ones.

mod exercise;
mod iptables;
mod kubernetes;
mod netlink;
mod samples;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

/// One of the samples with a few bytes changed, and sometimes cut short.
fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    // Small numbers make lengths and tags that are wrong and still plausible.
    let byte = prop_oneof![0..32u8, any::<u8>(), Just(u8::MAX)];
    let edits = vec((any::<Index>(), byte), 0..5);
    let cut = proptest::option::weighted(0.2, any::<Index>());
    (select(samples), edits, cut).prop_map(|(mut bytes, edits, cut)| {
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        bytes
    })
}

/// The most memory that `work` holds at once.
fn peak(work: impl FnOnce()) -> usize {
    usize::try_from(allocation_counter::measure(work).bytes_max).unwrap()
}
