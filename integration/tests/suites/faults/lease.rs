//! A table without an agent serves for good when it is alone, and gives way to any other proxy.

use std::time::Duration;

use nix::sys::signal::Signal;
use sluice_integration::json::field;
use sluice_integration::{Bed, Family, Node, Service, Slice, Steady, plan, wait_for, wait_within};

use super::scene::{kube_proxy, sluice};
use crate::affinity::pins;

tests![
    within_a_minute_a_dead_agents_table_gives_way_or_serves_alone,
    kube_proxy_in_iptables_mode_decides_all_once_the_lease_is_out,
    kube_proxy_in_nftables_mode_decides_all_once_the_lease_is_out,
    an_agent_renews_its_lease_and_counts_no_change,
];

/// The seconds that a lease has left.
fn lease(node: &Node, family: Family) -> Option<u64> {
    let list = ["--json", "list", "set", family.nft(), "sluice", "lease"];
    let listing = node.netns.run("nft", &list, "");
    let listing: serde_json::Value = serde_json::from_str(&listing).expect("JSON from nft");
    // An empty set has no such key.
    let elements = field(&listing["nftables"][1], "set").get("elem")?;
    field(&elements[0]["elem"], "expires").as_u64()
}

/// Spares a test the wait. The agent must have ended.
fn expire(node: &Node) {
    let script = "flush set ip sluice lease; flush set ip6 sluice lease";
    node.netns.nft(script);
}

/// The one test that waits for a real lease. Node `a` gets kube-proxy, and node `b` nothing.
fn within_a_minute_a_dead_agents_table_gives_way_or_serves_alone() {
    let bed = Bed::start_with(&sluice());
    let [client, old, new] = bed.a.pods(["client", "old", "new"]);
    let lone_client = bed.client_of(&bed.b);
    let web = bed.serve(&Service::new("web").node_port(), [old.endpoint()]);
    let sticky = Service::new("sticky").affinity(600);
    let sticky = bed.serve(&sticky, [old.endpoint(), new.endpoint()]);
    let crowd = Vec::from_iter((0..4).map(|_| bed.client_of(&bed.b)));
    let pinned = pins(&crowd, &sticky.cluster_ip());
    // Its answers come back only if it is masqueraded.
    let alone = Steady::start(&lone_client, &web.node_port(&bed.b));

    bed.proxy(&bed.a).kill();
    bed.proxy(&bed.b).kill();
    bed.spawn_proxy(&bed.a, &kube_proxy("nftables"));
    bed.api.put_slice(&Slice::new("web", [new.endpoint()]));
    wait_within(Duration::from_secs(60), "both leases to end", || {
        let left = [&bed.a, &bed.b].map(|node| Family::BOTH.map(|family| lease(node, family)));
        (left == [[None; 2]; 2]).then_some(()).ok_or(left)
    });
    client.assert_reaches(&web.cluster_ip(), &[&new]);
    bed.a.assert_reaches(&web.cluster_ip(), &[&new]);

    alone.wait_for_more(100);
    alone.stop().assert_no_failures();
    lone_client.assert_seen_as(&web.node_port(&bed.b), bed.b.ips);
    bed.b.assert_reaches(&web.cluster_ip(), &[&old]);
    assert_eq!(pins(&crowd, &sticky.cluster_ip()), pinned);
}

fn kube_proxy_in_iptables_mode_decides_all_once_the_lease_is_out() {
    kube_proxy_decides_all("iptables");
}

fn kube_proxy_in_nftables_mode_decides_all_once_the_lease_is_out() {
    kube_proxy_decides_all("nftables");
}

fn kube_proxy_decides_all(mode: &str) {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let [old, new] = bed.a.pods(["old", "new"]);
    let service = Service::new("web").node_port_at(30_080);
    let served = bed.serve(&service, [old.endpoint()]);
    let web = served.node_port(&bed.a);
    let open = Service::new("open").load_balancer(plan::PUBLIC.nth(1));
    let balancer = bed.serve(&open, [old.endpoint()]).load_balancer();
    old.assert_reaches(&balancer, &[&old]);
    agent.kill();
    expire(&bed.a);

    // The frozen table has another endpoint, and would masquerade.
    let kube_proxy = bed.start_proxy(&bed.a, &kube_proxy(mode));
    bed.serve(&service.external_local(), [new.endpoint()]);
    bed.outside.assert_reaches(&web, &[&new]);
    bed.outside.assert_seen_as(&web, bed.outside.ips);

    // In its iptables mode it leaves a refused client untranslated, and drops it afterwards.
    new.assert_reaches(&served.cluster_ip(), &[&new]);
    bed.set_service(&open.source_ranges(new.ips.alone().cidrs()));
    old.assert_dropped(&balancer);
    let table = bed.a.table(Family::V4);
    bed.a.netns.nft(&format!("delete table ip sluice\n{table}"));

    // An agent that comes back goes first again, here before rules that have frozen.
    kube_proxy.signal(Signal::SIGSTOP);
    bed.api.put_slice(&Slice::new("web", [old.endpoint()]));
    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&["in step with the cluster"]);
    bed.outside.assert_reaches(&web, &[&old]);
}

fn an_agent_renews_its_lease_and_counts_no_change() {
    let bed = Bed::without_proxies();
    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&["in step with the cluster"]);
    let counts = || {
        let names = [
            "sluice_commits_total",
            "sluice_elements_written_total",
            "sluice_repairs_total",
        ];
        names.map(|name| agent.metric(name))
    };
    let before = counts();
    let mut least = u64::MAX;
    wait_for("a renewal", || {
        let left = lease(&bed.a, Family::V6).expect("a lease");
        least = least.min(left);
        (left > least).then_some(()).ok_or(left)
    });
    assert!(least >= 30, "the lease had only {least} s left");
    assert_eq!(counts(), before);
}
