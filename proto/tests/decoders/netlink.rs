use proptest::prelude::*;
use sluice_proto::conntrack::{Filter, Flow};
use sluice_proto::netlink::{Body, Data, Error, Family, Protocol, messages};
use sluice_proto::nftables::{
    Base, ChainType, Concat, Element, Hook, ListedChain, Name, Notification,
};
use sluice_proto::nftables::{Reply, Selector, Set, Storage, Value, Verdict};

use crate::samples::{self, HEADERS, NESTED, attribute, nest, number};
use crate::{damaged, exercise};

fn data(message: &[u8]) -> Data<'_> {
    match messages(message).next().unwrap().unwrap().body {
        Body::Data(data) => data,
        other => panic!("{other:?}"),
    }
}

fn reply(message: &[u8]) -> Reply {
    Reply::read(data(message)).unwrap().unwrap()
}

fn chain(message: &[u8]) -> ListedChain {
    match reply(message) {
        Reply::Chain { chain, .. } => chain,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_dormant_table_is_recognised() {
    for (flags, dormant) in [(0, false), (1, true), (2, false)] {
        let name = Name::fixed("t");
        let expected = Reply::Table { name, dormant };
        assert_eq!(reply(&samples::table(flags)), expected);
    }
}

#[test]
fn a_chain_inside_a_rule_is_recognised() {
    assert!(chain(&samples::chain(4)).bound);
    assert!(!chain(&samples::chain(0)).bound);
    assert!(!chain(&samples::base_chain(0, 0, 1)).bound);
}

#[test]
fn a_base_chain_has_its_hook_priority_and_policy() {
    let ours = Some(Base {
        r#type: ChainType::Nat,
        hook: Hook::Output,
        priority: -101,
    });
    assert!(chain(&samples::base_chain(3, -101, 1)).has_base(ours));
    for (hook, priority, policy) in [(4, -101, 1), (3, 101, 1), (3, -101, 0)] {
        assert!(!chain(&samples::base_chain(hook, priority, policy)).has_base(ours));
    }
    let firewall = chain(&samples::base_chain(2, 0, 0));
    assert!(firewall.is_on(Hook::Forward) && firewall.drops());
}

#[test]
fn a_set_with_a_size_or_other_flags_is_another_set() {
    let ours = Set {
        name: Name::fixed("s"),
        key: &[Selector::Daddr],
        mapping: None,
        storage: Storage::Plain,
    };
    for (flags, size, same) in [(0, None, true), (0, Some(8), false), (0x10, None, false)] {
        let Reply::Set(listed) = reply(&samples::set(flags, size)) else {
            panic!("no set");
        };
        assert_eq!(listed.is(Family::Ip, &ours), same);
    }
}

#[test]
fn every_kind_of_element_is_read() {
    let ip = |last| Concat::default().ip([10, 0, 0, last].into());
    let jump = Box::new(Verdict::Jump(Name::fixed("c")));
    let expected = vec![
        Element::mapping(ip(1), Value::Data(ip(2))),
        Element::mapping(ip(3), Value::Verdict(jump)),
        Element::interval(ip(4), ip(5)),
        Element::new(Concat::default()),
    ];
    assert_eq!(reply(&samples::elements()), Reply::Elements(expected));
}

#[test]
fn notifications_name_the_table_and_the_process() {
    for (message, chain, elements) in [
        (samples::chain(0), None, None),
        (samples::rule(), Some(&b"c"[..]), None),
        (samples::elements(), None, Some(4)),
    ] {
        let Some(Notification::Changed(change)) = Notification::read(data(&message)).unwrap()
        else {
            panic!("it is no change");
        };
        assert_eq!((change.family, change.table), (Family::Ip, &b"t"[..]));
        assert_eq!(change.chain, chain);
        assert_eq!(change.elements().map(|(_, list)| list.len()), elements);
    }
    let committed = Notification::Committed {
        generation: 7,
        process: Name::fixed("nft"),
        pid: 4321,
    };
    let message = samples::generation();
    assert_eq!(Notification::read(data(&message)).unwrap(), Some(committed));
}

#[test]
fn a_flow_is_deleted_by_its_tuple_zone_and_id() {
    let message = samples::flow(2);
    let flow = Flow::read(data(&message)).unwrap().unwrap();
    let addresses = [flow.source, flow.destination, flow.reply_source].map(|a| a.to_string());
    assert_eq!(addresses, ["10.0.0.1:999", "10.0.0.2:53", "10.0.0.3:5353"]);
    assert!(flow.replied);
    let unreplied = samples::flow(!2);
    assert!(!Flow::read(data(&unreplied)).unwrap().unwrap().replied);

    let tuple = samples::tuple(1, (1, 999), (2, 53));
    let expected = [number(12, 0xabcd), attribute(18, &[0, 9]), tuple];
    assert_eq!(flow.delete().encode(0)[HEADERS..], expected.concat());
}

/// The kernel would take a wrong filter without complaint, and list nothing.
#[test]
fn a_filter_has_its_flags_in_host_order_and_the_rest_in_network_order() {
    let filter = Filter {
        family: Family::Ip,
        protocol: Protocol::Tcp,
        port: Some(80),
        unreplied_only: true,
    };
    let protocol = nest(NESTED | 2, &[attribute(1, &[6]), attribute(3, &[0, 80])]);
    let flags = [attribute(1, &0x28u32.to_ne_bytes()), number(2, 0)];
    let status = [number(3, 0), number(26, 2)].concat();
    let expected = [
        nest(NESTED | 1, &[protocol]),
        status,
        nest(NESTED | 25, &flags),
    ];
    assert_eq!(filter.request().encode(0)[HEADERS..], expected.concat());
}

#[test]
fn a_message_cut_anywhere_is_an_error() {
    let message = samples::elements();
    for len in 1..message.len() {
        let read: Vec<_> = messages(&message[..len]).collect();
        assert!(matches!(read[..], [Err(Error::Truncated)]), "{len} bytes");
    }
}

#[test]
fn a_rule_with_any_value_changed_is_another_rule() {
    let is_ours = |message: &[u8]| match Reply::read(data(message)) {
        Ok(Some(Reply::Rule { rule, .. })) => exercise::sample_rule().is(&rule),
        _ => false,
    };
    let message = samples::rule();
    assert!(is_ours(&message));
    for value in [&[10, 96, 0, 0][..], &[255, 240, 0, 0], b"next", b"bitwise"] {
        let at = message.windows(value.len()).position(|w| w == value);
        let mut changed = message.clone();
        changed[at.unwrap()] ^= 1;
        assert!(!is_ours(&changed), "{value:?}");
    }
}

#[test]
fn a_datagram_of_empty_elements_stays_in_proportion() {
    exercise::netlink(&samples::element_list(&vec![nest(1, &[]); 8000]));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn damage_causes_no_panic_and_takes_little_memory(datagram in damaged(samples::all())) {
        exercise::netlink(&datagram);
    }
}
