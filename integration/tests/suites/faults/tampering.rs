//! Other programs that change Sluice's tables, or their own.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use sluice_integration::network::ruleset::{
    ACCEPT, MASQUERADE, NfFamily, Table, oifname, tcp_port_in,
};
use sluice_integration::{Family, Outcome, Protocol, Service, eventually, wait_for};

use super::scene::Scene;

tests![
    damage_is_repaired_counted_and_blamed,
    foreign_objects_go_without_a_loss,
    flows_that_began_without_rules_are_freed,
    a_persistent_adversary_causes_no_busy_loop,
    changes_to_other_tables_cost_nothing,
];

const REPAIRS: &str = r#"sluice_repairs_total{cause="tampering"}"#;
/// How often a table was read back, whether or not it needed a write.
const READINGS: &str =
    r#"kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#;

/// Runs a script, and waits for one repair that undoes it and names `nft`.
#[track_caller]
fn assert_undone(scene: &Scene, script: &str) {
    let agent = scene.agent();
    let (before, repairs) = (scene.listing(), agent.metric(REPAIRS));
    let blamed = || agent.log().matches("after nft (pid ").count();
    let blamed_before = blamed();
    scene.bed.a.netns.nft(script);
    let title = script.lines().next().unwrap_or_default();
    wait_for(&format!("the repair of `{title}`"), || {
        scene.listing().matches(&before)
    });
    agent.wait_for_metric(REPAIRS, repairs + 1.0);
    eventually("the culprit in the log", || blamed() == blamed_before + 1);
}

fn dump(scene: &Scene) -> String {
    Family::BOTH
        .map(|family| scene.bed.a.table(family))
        .concat()
}

fn damage_is_repaired_counted_and_blamed() {
    let mut scene = Scene::start();
    let old = dump(&scene);
    scene.assert_follows_changes();
    let sticky = Service::new("sticky").affinity(600);
    let sticky = scene.bed.serve(&sticky, [scene.far.endpoint()]);
    let web = scene.web.cluster_ip();
    let [v4, v6] = Family::BOTH.map(|family| web.target(family, Protocol::Tcp).address.ip());
    for script in [
        "flush ruleset".to_owned(),
        "delete table ip6 sluice".to_owned(),
        "add table ip sluice { flags dormant; }".to_owned(),
        format!("delete element ip sluice frontends {{ {v4} . tcp . 80 }}"),
        format!("delete element ip6 sluice upto-2 {{ {v6} . udp . 80 }}"),
        format!("delete element ip sluice slots {{ {v4} . tcp . 80 . 0 }}"),
        "flush set ip6 sluice cluster-ips; flush set ip sluice equal-bytes".to_owned(),
        "flush map ip sluice pinned".to_owned(),
        "flush map ip sluice slots".to_owned(),
        "flush chain ip6 sluice pick".to_owned(),
        "delete chain ip sluice prerouting".to_owned(),
        "flush chain ip sluice leaving; delete set ip sluice equal-bytes".to_owned(),
        "insert rule ip sluice frontend drop".to_owned(),
        "add chain ip sluice prerouting { policy drop; }".to_owned(),
        "add chain ip sluice wall { type filter hook forward priority 0; policy drop; }".to_owned(),
        format!("flush ruleset\n{old}"),
    ] {
        scene.excusing(|| assert_undone(&scene, &script));
    }
    scene
        .client
        .assert_reaches(&sticky.cluster_ip(), &[&scene.far]);
    scene.assert_follows_changes();
    scene.stop_traffic();
}

fn foreign_objects_go_without_a_loss() {
    let mut scene = Scene::start();
    // Loaded on top of the table, a dump doubles its rules. `nft` 1.0.6 refuses to double a `dnat`.
    let doubles = dump(&scene).replace("\tdnat ", "\t# dnat ");
    for script in [
        "add element ip sluice frontends { 10.96.200.1 . tcp . 80 }",
        "add element ip6 sluice equal-bytes { 1 . 2 }",
        "add rule ip sluice pick counter",
        "insert rule ip6 sluice prerouting counter",
        "add chain ip sluice guest; insert rule ip sluice frontend jump guest",
        "add set ip sluice guests { type ipv4_addr; elements = { 10.0.0.1 }; }",
        "add chain ip sluice guest; add map ip sluice ways { type ipv4_addr : verdict; \
         elements = { 10.0.0.1 : jump guest }; }; insert rule ip sluice pick ip saddr vmap @ways",
        &doubles,
    ] {
        assert_undone(&scene, script);
    }
    scene.assert_follows_changes();
    scene.stop_traffic();
}

fn flows_that_began_without_rules_are_freed() {
    let mut scene = Scene::start();
    let (agent, node, web) = (scene.agent(), &scene.bed.a, scene.web.cluster_ip());
    let before = scene.listing();
    scene.excusing(|| {
        agent.signal(Signal::SIGSTOP);
        // A firewall's reload. Its own rules keep connection tracking and NAT switched on.
        let firewall = Table::new(NfFamily::INet, "firewall")
            .source_nat_chain()
            .rule([oifname("nowhere"), MASQUERADE]);
        node.netns.replace_ruleset(&firewall);
        let udp = web.protocol(Protocol::Udp);
        let mut flows = Vec::from_iter(udp.into_iter().map(|target| scene.client.flow(target)));
        for flow in &mut flows {
            assert_eq!(flow.ask_within(Duration::from_millis(50)), Outcome::Silence);
            let filter = format!("-p udp --sport {}", flow.source.port());
            let entries = node.conntrack(flow.target.family(), &filter);
            assert!(entries.concat().contains("UNREPLIED"), "{entries:?}");
        }
        agent.signal(Signal::SIGCONT);
        scene.wait_for_listing(&before);
        // Each try renews the entry, so only its deletion can help.
        for flow in &mut flows {
            eventually("an answer on the old flow", || {
                flow.ask_within(Duration::from_millis(200))
                    .backend()
                    .is_some()
            });
        }
    });
    scene.stop_traffic();
}

fn a_persistent_adversary_causes_no_busy_loop() {
    const BURST: f64 = 11.0;
    let mut scene = Scene::start();
    let (agent, began) = (scene.agent(), Instant::now());
    let (readings, used) = (agent.metric(READINGS), agent.processor_time());
    let mut attacks = 0.0;
    // Goes on until an agent that answered every attack would be far past the limit.
    while attacks < 3.0 * (BURST + began.elapsed().as_secs_f64()) || agent.metric(REPAIRS) < 14.0 {
        assert!(began.elapsed() < Duration::from_secs(60), "repairs ceased");
        scene.bed.a.netns.nft("add chain ip sluice squatter");
        attacks += 1.0;
    }
    let readings = agent.metric(READINGS) - readings;
    let (used, elapsed) = (agent.processor_time() - used, began.elapsed());
    assert!(
        readings <= BURST + 1.0 + elapsed.as_secs_f64(),
        "{readings} readings for {attacks} attacks in {elapsed:?}"
    );
    assert!(used < elapsed / 2, "busy for {used:?} of {elapsed:?}");

    scene.assert_follows_changes();
    eventually("the last attack to be undone", || {
        !scene
            .listing()
            .definitions
            .contains_key("ip chain squatter")
    });
    scene.stop_traffic();
}

fn changes_to_other_tables_cost_nothing() {
    let mut scene = Scene::start();
    let (agent, node) = (scene.agent(), &scene.bed.a);
    let readings = agent.metric(READINGS);
    for (family, name) in [
        (NfFamily::IP, "filter"),
        (NfFamily::IP6, "sluice-not"),
        (NfFamily::INet, "sluice"),
    ] {
        let table = Table::new(family, name)
            .port_set("slots", &[1, 2])
            .chain("pick")
            .rule([tcp_port_in("dport", "slots"), ACCEPT]);
        for _ in 0..5 {
            node.netns.add_table(&table);
            node.netns.delete_table(&table);
        }
    }
    // Notifications keep their order, so by this repair the agent has heard all the others.
    assert_undone(&scene, "add chain ip sluice marker");
    assert_eq!(agent.metric(READINGS), readings + 1.0);
    assert_eq!(agent.metric("sluice_audits_total"), 0.0);
    scene.stop_traffic();
}
