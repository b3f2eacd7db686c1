//! In kube-proxy's iptables mode, behind firewalls. Node `a` has the firewall.

mod legacy;
mod programs;
mod real;

use std::net::TcpStream;
use std::time::Duration;

use expect_test::expect;
use serde_json::json;
use sluice_integration::{
    Bed, Family, Frontend, Host, Ips, Launch, Node, Pod, Program, Protocol, Served, Service,
    eventually, eventually_eq, plan,
};

use crate::neighbours::load;

pub use self::legacy::with_legacy_iptables;

tests![
    a_drop_policy_passes_what_kube_proxy_passed_and_no_more,
    ipvs_mode_passes_every_connection_to_a_service,
    iptables_reads_the_rules_and_cleanup_removes_them,
    the_mark_is_the_configured_bit_and_ends_with_the_filter,
    a_node_without_a_firewall_gets_no_rule,
    a_network_policy_still_applies,
    health_check_ports_open_and_close_with_their_services,
];

pub fn all_tests() -> Vec<libtest_mimic::Trial> {
    [tests(), legacy::tests(), real::tests()]
        .into_iter()
        .flatten()
        .collect()
}

fn in_mode(program: Program, mode: &str) -> Launch {
    let iptables = json!({"minSyncPeriod": "1ms", "localhostNodePorts": false});
    Launch::of(program).config(json!({"mode": mode, "iptables": iptables}))
}

fn sluice() -> Launch {
    in_mode(Program::Sluice, "iptables")
}

/// Runs the same in both families. `back_end` is empty, or `-legacy`.
fn iptables(node: &Node, back_end: &str, arguments: &str) {
    let arguments: Vec<_> = arguments.split(' ').collect();
    for program in ["iptables", "ip6tables"] {
        node.netns
            .run(&format!("{program}{back_end}"), &arguments, "");
    }
}

/// Leaves open what any node needs.
fn close_input(node: &Node, back_end: &str) {
    for rule in [
        "-A INPUT -i lo -j ACCEPT",
        "-A INPUT -p ipv6-icmp -j ACCEPT",
        "-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        "-P INPUT DROP",
    ] {
        iptables(node, back_end, rule);
    }
}

/// The table `filter` in each family.
fn rules(node: &Node) -> [String; 2] {
    ["iptables", "ip6tables"].map(|program| node.netns.run(program, &["-S"], ""))
}

#[track_caller]
fn wait_for_rule(node: &Node, rule: &str) {
    eventually(rule, || rules(node).iter().all(|all| all.contains(rule)));
}

/// Waits for an answer in each family, and then asserts that none fails.
#[track_caller]
fn comes_to_reach(client: &Host, frontend: &Frontend, backends: &[&Host]) {
    for target in &frontend.protocol(Protocol::Tcp) {
        eventually("an answer", || client.probe(target).backend().is_some());
    }
    client.assert_reaches(frontend, backends);
}

/// Whether a TCP port of node `a` can be reached from outside, in each family.
fn is_open(bed: &Bed, port: u16) -> [bool; 2] {
    bed.a.ips.both().map(|ip| {
        let connect = || TcpStream::connect_timeout(&(ip, port).into(), Duration::from_millis(200));
        bed.outside.netns.enter(connect).is_ok()
    })
}

/// A Service with an endpoint on each node, and one with a health check port.
struct Services {
    near: Pod,
    far: Pod,
    web: Served,
    local: Served,
}

impl Services {
    fn create(bed: &Bed) -> Self {
        let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
        let web = Service::new("web").exposed();
        let local = Service::new("local").load_balancer(plan::PUBLIC.nth(200));
        Self {
            web: bed.serve(&web, [near.endpoint(), far.endpoint()]),
            local: bed.serve(&local.external_local(), [near.endpoint()]),
            near,
            far,
        }
    }

    #[track_caller]
    fn assert_served(&self, bed: &Bed) {
        let external = self.web.external(&bed.a);
        comes_to_reach(&bed.outside, &external, &[&self.near, &self.far]);
    }

    #[track_caller]
    fn assert_probed(&self, bed: &Bed) {
        let port = self.local.health_check_port();
        eventually_eq("the health check port", [true; 2], || is_open(bed, port));
    }
}

/// kube-proxy shows that the expectations are its own.
fn a_drop_policy_passes_what_kube_proxy_passed_and_no_more() {
    for program in [Program::KubeProxy, Program::Sluice] {
        let bed = Bed::without_proxies();
        iptables(&bed.a, "", "-P FORWARD DROP");
        bed.start_proxy(&bed.a, &in_mode(program, "iptables"));
        let services = Services::create(&bed);
        let Services { near, far, .. } = &services;
        services.assert_served(&bed);
        let cluster_ip = services.web.cluster_ip();
        bed.outside.assert_reaches(&cluster_ip, &[near, far]);
        near.assert_reaches(&services.local.cluster_ip(), &[near]);

        // These are not masqueraded.
        bed.a.pod("client").assert_dropped(&cluster_ip);
        bed.outside.assert_dropped(&services.local.load_balancer());
        // These are no Service's.
        let pod = Frontend::new(near.ips.both(), plan::TARGET_PORT);
        bed.outside.assert_dropped(&pod);
        let host_port = format!(
            "-t nat -A PREROUTING -p tcp --dport 81 -j DNAT --to-destination {}:{}",
            near.ips.v4,
            plan::TARGET_PORT
        );
        let arguments: Vec<_> = host_port.split(' ').collect();
        bed.a.netns.run("iptables", &arguments, "");
        let host_port = Frontend::new([bed.a.ips.v4.into()], 81).protocol(Protocol::Tcp);
        bed.outside.assert_dropped(&host_port);
        iptables(&bed.a, "", "-P FORWARD ACCEPT");
        bed.outside.assert_reaches(&pod.and(&host_port), &[near]);
    }
}

fn ipvs_mode_passes_every_connection_to_a_service() {
    let bed = Bed::without_proxies();
    iptables(&bed.a, "", "-P FORWARD DROP");
    bed.start_proxy(&bed.a, &in_mode(Program::Sluice, "ipvs"));
    let services = Services::create(&bed);
    let Services { near, far, .. } = &services;
    services.assert_served(&bed);
    let client = bed.a.pod("client");
    client.assert_reaches(&services.web.cluster_ip(), &[near, far]);
    bed.outside
        .assert_reaches(&services.local.load_balancer(), &[near]);
    client.assert_dropped(&Frontend::new(near.ips.both(), plan::TARGET_PORT));
}

fn iptables_reads_the_rules_and_cleanup_removes_them() {
    let bed = Bed::without_proxies();
    close_input(&bed.a, "");
    iptables(&bed.a, "", "-A FORWARD -j DROP");
    let before = rules(&bed.a);
    let checked = bed.run_proxy(&bed.a, &sluice().flag("--check"));
    assert!(checked.output.contains("Nothing stands"), "{checked:?}");
    assert_eq!(rules(&bed.a), before);

    let agent = bed.start_proxy(&bed.a, &sluice());
    let services = Services::create(&bed);
    services.assert_probed(&bed);
    let open = rules(&bed.a);
    assert_eq!(open[0], open[1]);
    let port = services.local.health_check_port().to_string();
    expect![[r#"
        -P INPUT DROP
        -P FORWARD ACCEPT
        -P OUTPUT ACCEPT
        -N SLUICE-FORWARD
        -N SLUICE-INPUT
        -A INPUT -i lo -j ACCEPT
        -A INPUT -p ipv6-icmp -j ACCEPT
        -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        -A INPUT -j SLUICE-INPUT
        -A FORWARD -j SLUICE-FORWARD
        -A FORWARD -j DROP
        -A SLUICE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
        -A SLUICE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        -A SLUICE-INPUT -p tcp -m tcp --dport PORT -j ACCEPT
    "#]]
    .assert_eq(&open[0].replace(&port, "PORT"));

    // As `netfilter-persistent` does. iptables writes the same rules in its own way.
    agent.terminate();
    for program in ["iptables", "ip6tables"] {
        let saved = bed.a.netns.run(&format!("{program}-save"), &[], "");
        bed.a.netns.run(&format!("{program}-restore"), &[], &saved);
    }
    let agent = bed.start_proxy(&bed.a, &sluice());
    services.assert_served(&bed);
    assert_eq!(rules(&bed.a), open);
    assert!(!agent.log().contains("updated Sluice's chains"));

    iptables(&bed.a, "", "-F SLUICE-FORWARD");
    iptables(&bed.a, "", "-D INPUT -j SLUICE-INPUT");
    eventually_eq("the rules", open, || rules(&bed.a));
    assert_eq!(agent.metric("sluice_problems"), 0.0);

    agent.terminate();
    let cleaned = bed.run_proxy(&bed.a, &sluice().flag("--cleanup"));
    assert!(cleaned.status.success(), "{cleaned:?}");
    assert_eq!(rules(&bed.a), before);
}

fn the_mark_is_the_configured_bit_and_ends_with_the_filter() {
    let bed = Bed::without_proxies();
    iptables(&bed.a, "", "-P FORWARD DROP");
    // Another program's bit must last, and Sluice's must not.
    iptables(&bed.a, "", "-t mangle -A PREROUTING -j MARK --set-mark 0x1");
    let changed = "-t mangle -A POSTROUTING -m conntrack --ctstate DNAT -m addrtype ! --src-type \
                   LOCAL -m mark ! --mark 0x1 -j DROP";
    iptables(&bed.a, "", changed);
    let launch = sluice().config(json!({"iptables": {"masqueradeBit": 31}}));
    bed.start_proxy(&bed.a, &launch);
    Services::create(&bed).assert_served(&bed);
    wait_for_rule(&bed.a, "--mark 0x80000000/0x80000000");

    // `nft` can load its own listing of the chains that mark.
    let listing = bed.a.table(Family::V4);
    bed.b.netns.nft(&listing);
    assert_eq!(bed.b.table(Family::V4).matches("meta mark set").count(), 2);
}

fn a_node_without_a_firewall_gets_no_rule() {
    let bed = Bed::without_proxies();
    // The kubelet makes the table, and a NetworkPolicy is no firewall.
    iptables(
        &bed.a,
        "",
        "-A INPUT -m conntrack --ctstate INVALID -j DROP",
    );
    load_policy(&bed.a, plan::LAN.nth(200), plan::PODS.nth(200));
    let before = rules(&bed.a);
    bed.start_proxy(&bed.a, &sluice());
    bed.start_proxy(&bed.b, &sluice());
    let services = Services::create(&bed);
    services.assert_served(&bed);
    services.assert_probed(&bed);
    assert_eq!(rules(&bed.a), before);
    let tables = bed.b.netns.nft("list tables");
    assert_eq!(tables, "table ip sluice\ntable ip6 sluice\n");

    // It does once a firewall comes, and loses them again in nftables mode.
    iptables(&bed.a, "", "-P FORWARD DROP");
    services.assert_served(&bed);
    bed.proxy(&bed.a).terminate();
    bed.start_proxy(&bed.a, &in_mode(Program::Sluice, "nftables"));
    eventually("the chains to go", || {
        !rules(&bed.a).concat().contains("SLUICE")
    });
    bed.outside.assert_dropped(&services.web.external(&bed.a));
}

fn load_policy(node: &Node, friend: Ips, backend: Ips) {
    let fixture = include_str!("neighbours/network-policy.rules");
    load(node, fixture, |family| {
        [
            ("$FRIEND", friend.get(family).to_string()),
            ("$BACKEND", backend.get(family).to_string()),
        ]
    });
}

fn a_network_policy_still_applies() {
    for policy_first in [true, false] {
        let bed = Bed::without_proxies();
        let (backend, stranger) = (bed.a.pod("backend"), bed.client_of(&bed.a));
        iptables(&bed.a, "", "-P FORWARD DROP");
        if policy_first {
            load_policy(&bed.a, bed.outside.ips, backend.ips);
        }
        bed.start_proxy(&bed.a, &sluice());
        let web = bed.serve(&Service::new("web").exposed(), [backend.endpoint()]);
        let external = web.external(&bed.a);
        if !policy_first {
            comes_to_reach(&stranger, &external, &[&backend]);
            load_policy(&bed.a, bed.outside.ips, backend.ips);
        }
        wait_for_rule(&bed.a, "-A FORWARD -j POLICY\n-A FORWARD -j SLUICE-FORWARD");
        bed.outside.assert_reaches(&external, &[&backend]);
        stranger.assert_dropped(&external);
    }
}

fn health_check_ports_open_and_close_with_their_services() {
    let bed = Bed::without_proxies();
    close_input(&bed.a, "");
    let before = rules(&bed.a);
    bed.start_proxy(&bed.a, &sluice());
    let services = Services::create(&bed);
    services.assert_probed(&bed);
    let port = services.local.health_check_port();
    for ip in bed.a.ips.both() {
        let response = bed.outside.get((ip, port).into(), "/healthz");
        assert_eq!(response.expect("an answer").json()["localEndpoints"], 1);
    }
    let _other = bed.a.listen(port - 1);
    assert_eq!(is_open(&bed, port - 1), [false; 2]);

    bed.api.delete(&services.local.path());
    eventually_eq("the rules", before, || rules(&bed.a));
}
