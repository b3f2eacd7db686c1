//! `sluice --check`, and the same findings in the log of a starting agent.

use serde_json::json;
use sluice_integration::bed::User;
use sluice_integration::network::ruleset::Table;
use sluice_integration::{Bed, Finished, Launch, Node, Program, Resource, eventually, plan};

tests![
    a_clean_node_passes_and_stays_as_it_is,
    missing_permissions_fail,
    an_unreachable_api_server_fails,
    a_missing_node_fails,
    a_missing_capability_fails,
    a_forward_policy_of_drop_is_reported,
    findings_begin_and_end_while_the_agent_runs,
    legacy_iptables_is_reported_with_its_command,
    the_interface_of_ipvs_mode_is_reported,
    the_rules_of_kube_proxy_are_reported,
    calicos_table_is_reported,
];

fn sluice() -> Launch {
    Launch::of(Program::Sluice)
}

fn check(bed: &Bed, node: &Node, launch: Launch) -> Finished {
    bed.run_proxy(node, &launch.flag("--check"))
}

#[track_caller]
fn assert_mentions(finished: &Finished, words: &[&str]) {
    for word in words {
        assert!(
            finished.output.contains(word),
            "no {word:?} in:\n{}",
            finished.output
        );
    }
}

/// Asserts that node `a` has a finding about `subject`, in `--check` and in a starting agent.
#[track_caller]
fn assert_found(bed: &Bed, subject: &str, fix: &str) {
    let finished = check(bed, &bed.a, sluice());
    assert_mentions(&finished, &[subject, fix]);
    // Whether a neighbour breaks traffic depends on rules and clients that Sluice cannot judge.
    assert!(finished.status.success(), "{finished:?}");
    let clean = check(bed, &bed.b, sluice());
    assert!(
        !clean.output.contains(fix),
        "a clean node gets the same advice:\n{}",
        clean.output
    );

    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&[subject]);
    eventually("the finding in the metrics", || {
        agent.metric(r#"sluice_problems{kind="preflight"}"#) > 0.0
    });
}

fn a_clean_node_passes_and_stays_as_it_is() {
    let bed = Bed::without_proxies();
    let state = || {
        let timeout = bed
            .a
            .netns
            .sysctl("netfilter/nf_conntrack_tcp_timeout_established");
        (
            bed.a.netns.nft("list ruleset"),
            timeout,
            bed.api.events_of_proxies(),
        )
    };
    let before = state();
    let finished = check(&bed, &bed.a, sluice());
    assert!(finished.status.success(), "{finished:?}");
    assert_eq!(state(), before);

    // It also runs beside an agent, whose tables and ports are no finding.
    let agent = bed.start_proxy(&bed.a, &sluice());
    let beside = check(&bed, &bed.a, sluice());
    assert!(beside.status.success(), "{beside:?}");
    agent.wait_for_metric(r#"sluice_problems{kind="preflight"}"#, 0.0);
}

fn missing_permissions_fail() {
    let bed = Bed::without_proxies();
    let finished = check(&bed, &bed.a, sluice().user(User::Nobody));
    assert!(!finished.status.success(), "{finished:?}");
    assert_mentions(
        &finished,
        &["services", "endpointslices", "nodes", "system:node-proxier"],
    );
}

fn an_unreachable_api_server_fails() {
    let bed = Bed::without_proxies();
    let closed = (plan::GATEWAY.v4, 6443).into();
    let finished = check(&bed, &bed.a, sluice().server(closed));
    assert!(!finished.status.success(), "{finished:?}");
    assert_mentions(&finished, &[&closed.to_string()]);
}

fn a_missing_node_fails() {
    let bed = Bed::without_proxies();
    bed.api.delete(&Resource::Nodes.named(&bed.a.name));
    let finished = check(&bed, &bed.a, sluice());
    assert!(!finished.status.success(), "{finished:?}");
    assert_mentions(&finished, &[&bed.a.name, "--hostname-override"]);
}

fn a_missing_capability_fails() {
    let bed = Bed::without_proxies();
    let powerless = [
        "setpriv",
        "--bounding-set=-net_admin",
        "--inh-caps=-net_admin",
    ];
    let finished = check(&bed, &bed.a, sluice().under(&powerless));
    assert!(!finished.status.success(), "{finished:?}");
    assert_mentions(&finished, &["NET_ADMIN"]);
}

fn a_forward_policy_of_drop_is_reported() {
    for program in ["iptables", "ip6tables"] {
        let bed = Bed::without_proxies();
        bed.a
            .netns
            .run(program, &["--policy", "FORWARD", "DROP"], "");
        assert_found(&bed, "FORWARD", "ACCEPT");
    }
}

fn findings_begin_and_end_while_the_agent_runs() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    for (policy, findings) in [("DROP", 1.0), ("ACCEPT", 0.0)] {
        let arguments = ["--policy", "FORWARD", policy];
        bed.a.netns.run("iptables", &arguments, "");
        agent.wait_for_metric(r#"sluice_problems{kind="preflight"}"#, findings);
    }
}

fn legacy_iptables_is_reported_with_its_command() {
    let bed = Bed::without_proxies();
    let arguments = ["--table", "nat", "--new-chain", "KUBE-SERVICES"];
    bed.a.netns.run("iptables-legacy", &arguments, "");
    assert_found(&bed, "legacy iptables", "kube-proxy --cleanup");
}

fn the_interface_of_ipvs_mode_is_reported() {
    let bed = Bed::without_proxies();
    // A bridge stands in for the dummy link, which not every kernel has.
    bed.a.netns.ip("link add kube-ipvs0 type bridge");
    bed.a.add_addresses("kube-ipvs0", plan::SERVICES.nth(80));
    assert_found(&bed, "kube-ipvs0", "kube-proxy --cleanup");
}

fn the_rules_of_kube_proxy_are_reported() {
    for (mode, subject) in [
        ("nftables", "ip6 kube-proxy"),
        ("iptables", "KUBE-SERVICES"),
    ] {
        let bed = Bed::without_proxies();
        // The agent gets the metrics port.
        let config = json!({
            "mode": mode,
            "metricsBindAddress": "127.0.0.1:10248",
            "iptables": {"minSyncPeriod": "1ms", "localhostNodePorts": false},
        });
        bed.start_proxy(&bed.a, &Launch::of(Program::KubeProxy).config(config));
        assert_found(&bed, subject, "stop kube-proxy");
    }
}

fn calicos_table_is_reported() {
    let bed = Bed::without_proxies();
    bed.a.netns.add_table(&Table::calico());
    assert_found(&bed, "Calico", "nftablesMode");
}
