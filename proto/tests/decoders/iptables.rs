use proptest::prelude::*;
use sluice_proto::iptables::{FORWARD, Match, Target, legacy};
use sluice_proto::netlink::Family;

use crate::damaged;

/// What `IPT_SO_GET_INFO` answers for [`entries`].
fn info() -> Vec<u8> {
    let mut info = legacy::info_buffer(&sluice_proto::iptables::FILTER);
    // It has the hooks INPUT, FORWARD and OUTPUT.
    info[32..36].copy_from_slice(&0b1110_u32.to_ne_bytes());
    // Where the hooks of INPUT and OUTPUT begin: nowhere. That of FORWARD is the first entry.
    for at in [40, 48] {
        info[at..at + 4].fill(u8::MAX);
    }
    info
}

fn extension(name: &str, data: &[u8]) -> Vec<u8> {
    let size = u16::try_from(32 + data.len()).unwrap();
    let mut bytes = [&size.to_ne_bytes(), name.as_bytes()].concat();
    bytes.resize(32, 0);
    [&bytes, data].concat()
}

fn entry(matches: &[u8], verdict: i32) -> Vec<u8> {
    let target = extension("", &[verdict.to_ne_bytes(), [0; 4]].concat());
    let target_at = u16::try_from(112 + matches.len()).unwrap();
    let mut head = vec![0; 88];
    head.extend([target_at, target_at + 40].map(u16::to_ne_bytes).concat());
    head.resize(112, 0);
    [&head, matches, &target].concat()
}

/// `-A FORWARD -m tcp --dport 22 -j ACCEPT`, and the policy `DROP`.
fn entries() -> Vec<u8> {
    let ports = [0, u16::MAX, 22, 22, 0, 0, 0, 0].map(u16::to_ne_bytes);
    let ssh = extension("tcp", &ports.concat());
    [vec![0; 40], entry(&ssh, -2), entry(&[], -1)].concat()
}

#[test]
fn a_legacy_chain_has_its_rules_and_its_policy() {
    let table = legacy::read(Family::Ip, &info(), &entries()).unwrap();
    let chain = &table[&FORWARD];
    assert!(chain.drops);
    let rules: Vec<_> = chain
        .rules
        .iter()
        .map(|it| (&it.matches, &it.target))
        .collect();
    let ssh = vec![Match::DestinationPorts(vec![22..=22])];
    assert_eq!(rules, [(&ssh, &Target::Accept)]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn a_damaged_legacy_table_causes_no_panic(
        info in damaged(vec![info()]),
        entries in damaged(vec![entries()]),
    ) {
        for family in Family::ALL {
            let _ = legacy::read(family, &info, &entries);
        }
    }
}
