//! What single changes write.

use std::net::IpAddr;
use std::time::Duration;

use expect_test::{Expect, expect};
use itertools::Itertools;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Name, Operation};

use super::{Bench, text};
use crate::kernel::fake::Tables;
use crate::routing::fixtures::*;
use crate::routing::{Change, Hash, Policy, Service, Update};
use crate::table::{MEMBERS, PoolId, Scope, Unit};

fn serving(web: Service, endpoints: &str) -> Bench {
    let mut bench = Bench::new(routing(), Family::Ip);
    bench.apply([put_service("web", web), set(endpoints)]);
    bench
}

fn set(endpoints: &str) -> Update {
    put_slice("s", slice("web", endpoints))
}

fn web() -> Service {
    service("10.96.0.1")
}

fn sticky(seconds: u64) -> Service {
    Service {
        affinity: Some(Duration::from_secs(seconds)),
        ..web()
    }
}

fn check(mut bench: Bench, update: Update, expected: &Expect) {
    let PoolId([first, second]) = PoolId::of(&Name::fixed("pinned/default/web/tcp"));
    let written = text(&bench.apply([update]));
    expected.assert_eq(&written.replace(&format!("{first} . {second}"), "WEB"));
}

#[test]
fn a_new_endpoint_is_appended() {
    check(
        serving(web(), "1, 2, 3"),
        set("0, 1, 2, 3"),
        &expect![[r#"
        add element slots { 10.96.0.1 . tcp . 80 . 3 : 10.1.0.0 . 8080 }
    "#]],
    );
}

#[test]
fn the_last_endpoint_fills_a_hole() {
    check(
        serving(web(), "1, 2, 3, 4"),
        set("1 unready, 2, 3, 4"),
        &expect![[r#"
            delete element slots { 10.96.0.1 . tcp . 80 . 0 }
            delete element slots { 10.96.0.1 . tcp . 80 . 3 }
            add element slots { 10.96.0.1 . tcp . 80 . 0 : 10.1.0.4 . 8080 }
        "#]],
    );
}

#[test]
fn a_replacement_takes_its_predecessors_slot() {
    check(
        serving(web(), "1, 2, 3, 4"),
        set("2, 3, 4, 9"),
        &expect![[r#"
            delete element slots { 10.96.0.1 . tcp . 80 . 0 }
            add element slots { 10.96.0.1 . tcp . 80 . 0 : 10.1.0.9 . 8080 }
        "#]],
    );
}

#[test]
fn growing_past_a_power_of_two_changes_the_class() {
    check(
        serving(web(), "1, 2"),
        set("1, 2, 3 here"),
        &expect![[r#"
        delete element upto-2 { 10.96.0.1 . tcp . 80 }
        add element slots { 10.96.0.1 . tcp . 80 . 2 : 10.1.0.3 . 8080 }
        add element upto-4 { 10.96.0.1 . tcp . 80 }
    "#]],
    );
}

#[test]
fn losing_the_last_endpoint_refuses_clients() {
    check(
        serving(web(), "1"),
        set(""),
        &expect![[r#"
        delete element slots { 10.96.0.1 . tcp . 80 . 0 }
        delete element upto-1 { 10.96.0.1 . tcp . 80 }
    "#]],
    );
}

#[test]
fn a_local_policy_with_only_remote_endpoints_drops() {
    let local = Service {
        internal_policy: Policy::Local,
        ..web()
    };
    check(
        serving(local, "1 here, 2"),
        set("1 here unready, 2"),
        &expect![[r#"
            delete element slots { 10.96.0.1 . tcp . 80 . 0 }
            delete element upto-1 { 10.96.0.1 . tcp . 80 }
            add element elsewhere { 10.96.0.1 . tcp . 80 }
        "#]],
    );
}

#[test]
fn a_new_load_balancer_leaves_the_cluster_ip_alone() {
    let exposed = Service {
        load_balancer_ips: vec![ip("203.0.113.1")],
        source_ranges: Some(vec!["10.9.0.0/16".parse().unwrap()]),
        external_policy: Policy::Local,
        ..web()
    };
    check(
        serving(web(), "1 here, 2"),
        put_service("web", exposed),
        &expect![[r#"
            add element frontends { 203.0.113.1 . tcp . 80 }
            add element external { 203.0.113.1 . tcp . 80 }
            add element local-only { 203.0.113.1 . tcp . 80 }
            add element guarded { 203.0.113.1 . tcp . 80 }
            add element allowed-tcp { 203.0.113.1 . 80 . 10.9.0.0 - 203.0.113.1 . 80 . 10.9.255.255 }
            add element slots { 203.0.113.1 . tcp . 80 . 0 : 10.1.0.1 . 8080 }
            add element slots { 203.0.113.1 . tcp . 80 . 1 : 10.1.0.2 . 8080 }
            add element local-slots { 203.0.113.1 . tcp . 80 . 0 : 10.1.0.1 . 8080 }
            add element upto-2 { 203.0.113.1 . tcp . 80 }
            add element local-upto-1 { 203.0.113.1 . tcp . 80 }
        "#]],
    );
}

#[test]
fn a_new_timeout_keeps_the_pins() {
    check(
        serving(sticky(10), "1"),
        put_service("web", sticky(20)),
        &expect![[r#"
            add set pins/default/web/tcp
            add chain pinned/default/web/tcp
            flush chain pinned/default/web/tcp
            add rule pinned/default/web/tcp
            add chain pinning/default/web/tcp
            flush chain pinning/default/web/tcp
            add rule pinning/default/web/tcp
            add rule pinning/default/web/tcp
        "#]],
    );
}

/// Otherwise they would take every pin for a stale one, as after an upgrade from a set for each pool.
#[test]
fn a_pools_rules_are_replaced_only_once_its_members_are_there() {
    let mut bench = serving(sticky(10), "1");
    let operations = [
        Operation::FlushSet(MEMBERS.name),
        Operation::FlushChain(Name::fixed("pinning/default/web/tcp")),
    ];
    let damage = Unit::new(Family::Ip, Scope::Table, operations);
    bench.kernel.commit(damage.as_slice()).unwrap();
    let written = text(&bench.restart());
    let place = |line| written.find(line).unwrap();
    assert!(
        place("add element members") < place("add rule"),
        "{written}"
    );
}

#[test]
fn a_deleted_service_takes_its_objects_last() {
    let removal = Update::Services(Change::Remove(name("web")));
    check(
        serving(sticky(10), "1 here"),
        removal,
        &expect![[r#"
        delete element members { WEB . 10.1.0.1 . 8080 }
        delete element frontends { 10.96.0.1 . tcp . 80 }
        delete element slots { 10.96.0.1 . tcp . 80 . 0 }
        delete element upto-1 { 10.96.0.1 . tcp . 80 }
        delete element pinned { 10.96.0.1 . tcp . 80 }
        delete element pinning { 10.96.0.1 . tcp . 80 }
        delete element cluster-ips { 10.96.0.1 }
        delete chain pinned/default/web/tcp
        delete chain pinning/default/web/tcp
        delete set pins/default/web/tcp
    "#]],
    );
}

#[test]
fn changes_that_route_alike_write_nothing() {
    for updates in [
        vec![set("1 draining, 2 draining")],
        vec![set("1, 2, 3 unready")],
        vec![set("1, 2, 3"), set("1, 2")],
        vec![put_slice("t", slice("web", "2")), set("1")],
        vec![put_service(
            "web",
            Service {
                created: 5,
                ..web()
            },
        )],
    ] {
        assert_eq!(text(&serving(web(), "1, 2").apply(updates)), "");
    }
}

#[test]
fn one_endpoint_costs_the_same_in_a_service_of_any_size() {
    for size in [10, 5000] {
        let rest = (2..=size).join(", ");
        let mut bench = serving(web(), &format!("1, {rest}"));
        let written = bench.apply([set(&rest)]);
        assert_eq!(written.iter().map(Unit::elements).sum::<usize>(), 3);
    }
}

#[test]
fn endpoints_past_the_last_slot_wait_for_one() {
    let local = Service {
        external_ips: vec![ip("203.0.113.1")],
        external_policy: Policy::Local,
        ..web()
    };
    let here = |from: u16| (from..=1025).map(|n| format!("{n} here")).join(", ");
    let mut bench = serving(local, &here(1));
    let port = bench.routing.everything().next().unwrap().port;
    expect!["Service default/web has more endpoints than slots: only 1024 get traffic"]
        .assert_eq(&bench.table.overflow(&port).unwrap());
    assert_eq!(text(&bench.restart()), "");

    let written = text(&bench.apply([set(&here(2))]));
    expect![[r#"
        delete element local-slots { 203.0.113.1 . tcp . 80 . 0 }
        add element local-slots { 203.0.113.1 . tcp . 80 . 0 : 10.1.4.1 . 8080 }"#]]
    .assert_eq(&written.lines().filter(|l| l.contains("local-")).join("\n"));
    assert_eq!(bench.table.overflow(&port), None);
}

#[test]
fn a_new_table_gets_its_draws_before_its_slots_and_its_entrances_after() {
    let mut bench = serving(web(), "1");
    bench.kernel = Tables::default();
    let written = text(&bench.restart());
    let last_draw = written.rfind("add rule try-").unwrap();
    let slot = written.find("add element slots").unwrap();
    let entrance = written.find("add rule prerouting").unwrap();
    assert!(last_draw < slot && slot < entrance, "{written}");
}

#[test]
fn frontends_that_push_a_service_past_the_cap_get_no_buckets_even_for_a_moment() {
    let mut bench = Bench::new(routing(), Family::Ip);
    let mut web = hashing("10.96.0.1", Hash::Client);
    bench.apply([
        put_service("web", web.clone()),
        put_slice("s", slice("web", "1, 2")),
    ]);
    web.external_ips = (0..600)
        .map(|n| IpAddr::V4((0x0b00_0000 + n).into()))
        .collect();
    let used = allocation_counter::measure(|| drop(bench.apply([put_service("web", web)])));
    assert!(used.bytes_max < 8 << 20, "{} bytes", used.bytes_max);
    assert_eq!(text(&bench.restart()), "");
}
