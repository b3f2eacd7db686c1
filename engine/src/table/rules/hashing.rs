//! Picks a slot by a hash of the client, in place of a random number.
//!
//! A hashed pool fills its size class, so these rules are part of that class's draw, and other
//! frontends never meet them. Without them, a draw is random among the same slots.

use sluice_proto::nftables::Rule;
use sluice_proto::nftables::Selector::{Daddr, Dport, Jhash, L4proto, Saddr, Sport};
use sluice_proto::nftables::Statement::{Dnat, In};

use super::Rules;
use crate::routing::{BUCKETS, Hash};
use crate::table::sets::{FRONTEND, Lane, SetId};

impl Rules<'_> {
    pub(super) fn hashing(&self, lane: Lane, class: u32) -> Vec<Rule> {
        if !self.0.hashing || !BUCKETS.contains(&class) {
            return Vec::new();
        }
        let rule = |hash| {
            let bucket = match hash {
                Hash::Client => Jhash(&[Saddr], class),
                Hash::Flow => Jhash(&[Saddr, Sport], class),
            };
            let rule = self.rule(&[
                In(FRONTEND, &SetId::Hashed(lane, hash).set()),
                Dnat(
                    &[Daddr, L4proto, Dport, bucket],
                    &[SetId::Slots(lane).set()],
                ),
            ]);
            // Twice: before Linux 6.17, a lookup that races a commit can miss.
            [rule.clone(), rule].concat()
        };
        Hash::ALL.into_iter().flat_map(rule).collect()
    }
}
