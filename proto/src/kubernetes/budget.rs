//! Decodes an object in bounded memory.
//!
//! The limit on an object's bytes is not enough: an empty endpoint takes 2
//! bytes on the wire and 112 in memory. So the decoder's reads are counted.

use bytes::{Buf, Bytes};
use prost::Message;

use super::Error;

/// A field takes two or three reads. The largest valid slice takes about 300,000.
const MOST_READS: usize = 1 << 19;

/// Needs at most 64 MiB, whatever an object of up to [`super::MAX_OBJECT_BYTES`] holds.
pub fn decode<M: Message + Default>(object: Bytes) -> Result<M, Error> {
    decode_within(object, MOST_READS)
}

fn decode_within<M: Message + Default>(bytes: Bytes, reads_left: usize) -> Result<M, Error> {
    let mut input = Budgeted {
        bytes,
        reads_left,
        cut: false,
    };
    let decoded = M::decode(&mut input);
    match input.cut {
        true => Err(Error::TooManyFields),
        false => Ok(decoded?),
    }
}

/// Input that ends early once it has been read too often.
struct Budgeted {
    bytes: Bytes,
    reads_left: usize,
    cut: bool,
}

impl Buf for Budgeted {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        /// prost checks what remains before each read, except within a varint at the very end.
        const LONGEST_VARINT: usize = 10;
        self.bytes.advance(count);
        self.reads_left = self.reads_left.saturating_sub(1);
        if self.reads_left == 0 && self.bytes.len() > LONGEST_VARINT {
            self.bytes.clear();
            self.cut = true;
        }
    }

    /// The default would copy.
    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        self.bytes.split_to(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::{Endpoint, EndpointPort, EndpointSlice};

    #[test]
    fn a_budget_that_ends_anywhere_gives_the_whole_object_or_a_refusal() {
        let endpoint = Endpoint {
            addresses: vec!["10.1.0.1".into(); 2],
            ..Endpoint::default()
        };
        let port = EndpointPort {
            name: Some("web".to_owned()),
            protocol: "TCP".to_owned(),
            port: -1,
        };
        let slice = EndpointSlice {
            endpoints: vec![endpoint; 3],
            ports: vec![port; 2],
            ..EndpointSlice::default()
        };
        let whole = Bytes::from(slice.encode_to_vec());
        let unfinished = Bytes::from([&whole[..], &[0x78, 0x80, 0x80, 0x80]].concat());
        let mut refusals = 0;
        for budget in 0..=whole.len() {
            match decode_within::<EndpointSlice>(whole.clone(), budget) {
                Ok(decoded) => assert_eq!(decoded, slice),
                Err(Error::TooManyFields) => refusals += 1,
                Err(other) => panic!("{other} with a budget of {budget}"),
            }
            assert!(decode_within::<EndpointSlice>(unfinished.clone(), budget).is_err());
        }
        assert!((1..whole.len()).contains(&refusals), "{refusals} refusals");
    }
}
