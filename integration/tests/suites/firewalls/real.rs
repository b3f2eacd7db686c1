//! Behind the real `ufw` and `firewalld`.

use sluice_integration::{Bed, Family, Frontend, Program, Steady, eventually, plan};

use super::programs::{Firewalld, Ufw};
use super::{Services, in_mode, is_open, rules, sluice, wait_for_rule};

tests![
    no_request_fails_from_kube_proxy_to_sluice_behind_ufw,
    ufw_is_passed_after_a_reboot_and_when_it_rejects,
    firewalld_with_iptables_is_passed_also_after_a_reload,
    firewalld_with_nftables_stays_as_kube_proxy_left_it,
];

fn enable_ufw(bed: &Bed) -> Ufw {
    let ufw = Ufw::install(&bed.a);
    for family in Family::BOTH {
        ufw.run(&format!("route allow from {}", plan::PODS.cidr(family)));
    }
    ufw.run("--force enable");
    ufw
}

/// Neither a pod's own address nor another port of the node can be reached from outside.
#[track_caller]
fn assert_still_closed(bed: &Bed, services: &Services) {
    for target in &Frontend::new(services.near.ips.both(), plan::TARGET_PORT) {
        let mut flow = bed.outside.flow(target);
        let outcome = flow.ask_within(std::time::Duration::from_millis(200));
        assert_eq!(outcome.backend(), None, "{target:?}");
    }
    let _other = bed.a.listen(8443);
    assert_eq!(is_open(bed, 8443), [false; 2]);
}

fn no_request_fails_from_kube_proxy_to_sluice_behind_ufw() {
    let bed = Bed::without_proxies();
    let ufw = enable_ufw(&bed);
    let old = in_mode(Program::KubeProxy, "iptables");
    let kube_proxy = bed.start_proxy(&bed.a, &old);
    let services = Services::create(&bed);
    services.assert_served(&bed);
    let traffic = Steady::start(&bed.outside, &services.web.external(&bed.a));

    let checked = bed.run_proxy(&bed.a, &sluice().flag("--check"));
    assert!(checked.status.success(), "{checked:?}");
    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&["in step with the cluster"]);
    wait_for_rule(&bed.a, "-A INPUT -j SLUICE-INPUT");
    traffic.wait_for_more(100);
    kube_proxy.terminate();
    let cleaned = bed.run_proxy(&bed.a, &old.flag("--cleanup"));
    assert!(cleaned.status.success(), "{cleaned:?}");
    assert!(!rules(&bed.a).concat().contains("KUBE-FORWARD"));
    traffic.wait_for_more(100);
    ufw.run("reload");
    traffic.wait_for_more(100);
    traffic.stop().assert_no_failures();
    services.assert_probed(&bed);
    assert_still_closed(&bed, &services);
}

fn ufw_is_passed_after_a_reboot_and_when_it_rejects() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let services = Services::create(&bed);
    let ufw = enable_ufw(&bed);
    services.assert_served(&bed);
    ufw.run("default reject routed");

    agent.kill();
    bed.a.netns.nft("flush ruleset");
    ufw.boot();
    eventually("ufw", || rules(&bed.a)[1].contains("-P INPUT DROP"));
    bed.start_proxy(&bed.a, &sluice());
    services.assert_served(&bed);
    services.assert_probed(&bed);
    assert_still_closed(&bed, &services);
}

fn firewalld_with_iptables_is_passed_also_after_a_reload() {
    let bed = Bed::without_proxies();
    let firewalld = Firewalld::start(&bed.a, "iptables");
    bed.start_proxy(&bed.a, &sluice());
    let services = Services::create(&bed);
    services.assert_served(&bed);
    services.assert_probed(&bed);

    // It flushes every table of iptables.
    firewalld.reload();
    services.assert_served(&bed);
    services.assert_probed(&bed);
    assert_still_closed(&bed, &services);
}

/// Its own table accepts translated connections, and no proxy can open a port in it.
fn firewalld_with_nftables_stays_as_kube_proxy_left_it() {
    let bed = Bed::without_proxies();
    let firewalld = Firewalld::start(&bed.a, "nftables");
    let old = in_mode(Program::KubeProxy, "iptables");
    let kube_proxy = bed.start_proxy(&bed.a, &old);
    let services = Services::create(&bed);
    let port = services.local.health_check_port();
    services.assert_served(&bed);
    assert_eq!(is_open(&bed, port), [false; 2]);

    kube_proxy.terminate();
    bed.run_proxy(&bed.a, &old.flag("--cleanup"));
    bed.start_proxy(&bed.a, &sluice());
    firewalld.reload();
    services.assert_served(&bed);
    assert_eq!(is_open(&bed, port), [false; 2]);
    assert_still_closed(&bed, &services);
    assert!(!rules(&bed.a).concat().contains("SLUICE"));
}
