//! The rules of a kube-proxy that has stopped go. Those of one that runs stay.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::network::ruleset::Table;
use sluice_integration::{
    Bed, Family, Launch, Node, Proxy, Service, Slice, Steady, eventually, plan, wait_within,
};

use super::scene::{kube_proxy, sluice};

tests![
    nftables_rules_stop_deciding_once_kube_proxy_stops,
    iptables_rules_stop_deciding_if_kube_proxy_stopped_before,
    a_kube_proxy_without_ports_keeps_its_rules_when_the_agent_restarts,
    a_kube_proxy_out_of_sight_loses_its_rules_when_it_misses_a_change,
];

const FINDINGS: &str = r#"sluice_problems{kind="preflight"}"#;

/// The agent sees no process but its own, as in a pod.
pub fn in_a_pod(launch: Launch) -> Launch {
    launch.under(&["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"])
}

#[track_caller]
fn wait_for_removal(agent: &Proxy) {
    wait_within(
        Duration::from_secs(60),
        "the removal in both families",
        || {
            let removals = agent.log().matches("kube-proxy has stopped").count();
            (removals == 2).then_some(()).ok_or(removals)
        },
    );
}

/// With the handles, so that a table that was made again would differ.
fn kube_proxys_tables(node: &Node) -> [String; 2] {
    Family::BOTH.map(|family| {
        let list = ["--handle", "list", "table", family.nft(), "kube-proxy"];
        node.netns.run("nft", &list, "")
    })
}

fn nftables_rules_stop_deciding_once_kube_proxy_stops() {
    let bed = stop_deciding("nftables", |bed, old| {
        // Calico may choose its mode by whether kube-proxy's table has a chain.
        bed.a.netns.add_table(&Table::calico());
        let agent = bed.start_proxy(&bed.a, &in_a_pod(sluice()));
        agent.wait_for_line(&["ip6 kube-proxy is present"]);
        old.kill();
    });
    let tables = bed.a.netns.nft("list tables");
    assert!(!tables.contains("ip6 kube-proxy"), "{tables}");
    assert_eq!(
        bed.a.netns.nft("list table ip kube-proxy"),
        "table ip kube-proxy {\n\tchain kept-for-calico {\n\t}\n}\n"
    );
    bed.proxy(&bed.a).wait_for_metric(FINDINGS, 1.0);
}

fn iptables_rules_stop_deciding_if_kube_proxy_stopped_before() {
    let bed = stop_deciding("iptables", |bed, old| {
        old.kill();
        bed.start_proxy(&bed.a, &in_a_pod(sluice()));
    });
    for save in ["iptables-save", "ip6tables-save"] {
        let rules = bed.a.netns.run(save, &[], "");
        for gone in ["KUBE-SVC-", "KUBE-SEP-", "KUBE-FW-", "-A KUBE-SERVICES"] {
            assert!(!rules.contains(gone), "{gone} is in:\n{rules}");
        }
        // Firewalls and CNIs may rely on these.
        for kept in [
            "-A KUBE-FORWARD",
            "-A KUBE-MARK-MASQ",
            "-A KUBE-POSTROUTING",
        ] {
            assert!(rules.contains(kept), "{kept} is not in:\n{rules}");
        }
    }
    bed.proxy(&bed.a).wait_for_metric(FINDINGS, 0.0);
    let cleanup = bed.run_proxy(&bed.a, &kube_proxy("iptables").flag("--cleanup"));
    assert!(cleanup.status.success(), "{cleanup:?}");
}

/// `replace` starts the agent and stops kube-proxy.
fn stop_deciding(mode: &str, replace: impl FnOnce(&Bed, &Proxy)) -> Bed {
    let bed = Bed::without_proxies();
    let old = bed.start_proxy(&bed.a, &kube_proxy(mode));
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let deleted = bed.serve(&Service::new("deleted").node_port(), [backend.endpoint()]);
    let filled = bed.serve(&Service::new("filled"), []);
    let guarded = Service::new("guarded").load_balancer(plan::PUBLIC.nth(7));
    let closed = guarded.clone().source_ranges(plan::SPARE.cidrs());
    let balancer = bed.serve(&closed, [backend.endpoint()]).load_balancer();
    let steady = bed.serve(&Service::new("steady"), [backend.endpoint()]);
    let steady = Steady::start(&client, &steady.cluster_ip());
    bed.outside.assert_dropped(&balancer);

    replace(&bed, &old);
    bed.api.delete(&deleted.path());
    bed.set_endpoints(&filled, [backend.endpoint()]);
    bed.set_service(&guarded.source_ranges(plan::LAN.cidrs()));
    wait_for_removal(&bed.proxy(&bed.a));

    client.assert_dropped(&deleted.cluster_ip());
    let node_port = deleted.node_port(&bed.a);
    for target in &node_port {
        let outcome = bed
            .outside
            .flow(target)
            .ask_within(Duration::from_millis(200));
        assert_eq!(outcome.backend(), None, "{target:?}");
    }
    client.assert_reaches(&filled.cluster_ip(), &[&backend]);
    bed.outside.assert_reaches(&balancer, &[&backend]);
    steady.stop().assert_no_failures();
    bed
}

/// The new agent sees no process, no port and no commit of it.
fn a_kube_proxy_without_ports_keeps_its_rules_when_the_agent_restarts() {
    let bed = Bed::without_proxies();
    let first = bed.start_proxy(&bed.a, &sluice());
    let running = bed.spawn_proxy(&bed.a, &kube_proxy("nftables").flag("-v=2"));
    for family in ["IPv4", "IPv6"] {
        running.wait_for_line(&["SyncProxyRules complete", family]);
    }
    // Stopped, it cannot win the ports while they pass from one agent to the other.
    running.signal(Signal::SIGSTOP);
    first.terminate();
    let before = kube_proxys_tables(&bed.a);
    let second = bed.spawn_proxy(&bed.a, &in_a_pod(sluice()));
    for port in [Proxy::METRICS_PORT, Proxy::HEALTH_PORT] {
        assert_eq!(second.get(port, "/healthz").headers["server"], "sluice");
    }
    running.signal(Signal::SIGCONT);

    eventually("kube-proxy to take the port that it is offered", || {
        let answer = second.get(Proxy::METRICS_PORT, "/proxyMode");
        !answer.headers.contains_key("server")
    });
    // The agent wants the port back only when it has decided.
    second.wait_for_line(&["cannot listen", "for metrics"]);
    assert_eq!(kube_proxys_tables(&bed.a), before);

    running.kill();
    wait_for_removal(&second);
}

fn a_kube_proxy_out_of_sight_loses_its_rules_when_it_misses_a_change() {
    let bed = Bed::without_proxies();
    let launch = sluice().config(json!({"nftables": {"syncPeriod": "2s"}}));
    let agent = bed.start_proxy(&bed.a, &in_a_pod(launch));
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    agent.wait_for_metric(FINDINGS, 0.0);

    let later = bed.spawn_proxy(&bed.a, &kube_proxy("nftables"));
    agent.wait_for_metric(FINDINGS, 2.0);
    later.kill();
    bed.api.delete(&web.path());
    bed.api.delete_slice(&Slice::new("web", []));
    wait_for_removal(&agent);
    bed.a.assert_dropped(&web.cluster_ip());
}
