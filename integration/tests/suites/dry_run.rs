//! `sluice --dry-run` beside the real kube-proxy, in each of its modes.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use libtest_mimic::Trial;
use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::{
    Bed, Endpoint, Family, Frontend, Ips, Launch, Program, Protocol, Service, Slice, Steady, plan,
    sandbox,
};
use sluice_proto::migrate::{DryRun, KubeProxyRules};

use crate::firewalls::with_legacy_iptables;

tests![
    nftables_mode_is_compared,
    iptables_mode_is_compared,
    legacy_iptables_is_compared_and_cleaned_up,
    node_ports_on_localhost_differ_or_are_lost,
    a_closed_load_balancer_ip_is_lost,
    a_service_that_kube_proxy_has_yet_to_remove_is_no_loss,
    a_table_of_several_batches_is_rehearsed,
];

/// The machine's own kernel may lack IPVS, so that test runs under `cargo xtask test --kernel`.
pub fn all_tests() -> Vec<Trial> {
    let in_ipvs_mode = Trial::test("dry_run::ipvs_mode_is_compared_and_cleaned_up", || {
        ipvs_mode_is_compared_and_cleaned_up();
        Ok(())
    });
    let mut all = tests();
    all.push(in_ipvs_mode.with_ignored_flag(true));
    all
}

fn launch(program: Program, mode: &str) -> Launch {
    Launch::of(program).config(json!({
        "mode": mode,
        "iptables": {"minSyncPeriod": "1ms", "localhostNodePorts": false},
        // In a fresh guest these sysctls do not exist yet, which would end kube-proxy.
        "conntrack": {"tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        "ipvs": {"minSyncPeriod": "1ms"},
    }))
}

#[track_caller]
fn answer<T: serde::de::DeserializeOwned>(bed: &Bed, launch: Launch, code: i32) -> T {
    let finished = bed.run_proxy(&bed.a, &launch);
    assert_eq!(finished.status.code(), Some(code), "{finished:?}");
    let mut lines = finished.output.lines();
    let answer = lines.find_map(|line| serde_json::from_str(line).ok());
    answer.unwrap_or_else(|| panic!("{finished:?}"))
}

#[track_caller]
fn dry_run(bed: &Bed, launch: Launch, code: i32) -> DryRun {
    answer(bed, launch.flag("--dry-run=json"), code)
}

fn served_by_kube_proxy(bed: &Bed) -> BTreeSet<SocketAddr> {
    let launch = Launch::of(Program::Sluice).flag("--list-kube-proxy");
    answer::<KubeProxyRules>(bed, launch, 0)
        .addresses
        .into_iter()
        .collect()
}

#[track_caller]
fn assert_differs(report: &DryRun, lost: bool, frontend: &Frontend) {
    let differences = report.differences.iter().filter(|it| it.lost == lost);
    let listed = differences.map(|it| format!("{} {:?}", it.frontend, it.service.as_deref()));
    let expected = frontend.into_iter().map(|target| {
        let protocol = format!("{:?}", target.protocol).to_lowercase();
        format!("{}/{protocol} {:?}", target.address, Some("default/web"))
    });
    assert_eq!(BTreeSet::from_iter(listed), expected.collect());
}

fn nftables_mode_is_compared() {
    assert_compared(
        &Bed::without_proxies(),
        &launch(Program::KubeProxy, "nftables"),
        "nftables",
    );
}

fn iptables_mode_is_compared() {
    assert_compared(
        &Bed::without_proxies(),
        &launch(Program::KubeProxy, "iptables"),
        "iptables",
    );
}

fn legacy_iptables_is_compared_and_cleaned_up() {
    let (bed, folder) = (Bed::without_proxies(), sandbox::directory());
    let kube_proxy = with_legacy_iptables(launch(Program::KubeProxy, "iptables"), folder.path());
    assert_compared(&bed, &kube_proxy, "iptables");
    replace_under_traffic(&bed, "iptables", || {
        bed.run_proxy(&bed.a, &kube_proxy.clone().flag("--cleanup"));
    });
}

fn ipvs_mode_is_compared_and_cleaned_up() {
    let bed = Bed::without_proxies();
    let kube_proxy = launch(Program::KubeProxy, "ipvs");
    assert_compared(&bed, &kube_proxy, "ipvs");
    replace_under_traffic(&bed, "ipvs", || {
        // As in a pod that does not mount them.
        let script = r#"mount -t tmpfs none /lib/modules && exec "$0" "$@""#;
        let cleanup = kube_proxy.clone().flag("--cleanup");
        bed.run_proxy(
            &bed.a,
            &cleanup
                .clone()
                .under(&["unshare", "--mount", "sh", "-c", script]),
        );
        assert_ne!(served_by_kube_proxy(&bed), BTreeSet::new());
        bed.run_proxy(&bed.a, &cleanup);
        assert!(!bed.a.netns.ip("link show").contains("kube-ipvs0"));
    });
}

fn assert_compared(bed: &Bed, kube_proxy: &Launch, mode: &str) {
    bed.start_proxy(&bed.a, kube_proxy);
    let backend = Endpoint::at(bed.a.pod_cidr.nth(200));
    let web = bed.serve(&Service::new("web").exposed(), [backend]);
    bed.set_service(&Service::new("without-endpoints").node_port());
    let sluice = launch(Program::Sluice, mode);

    let same = dry_run(bed, sluice.clone(), 0);
    assert_eq!(same.differences, []);
    let frontends = web.cluster_ip().and(&web.external(&bed.a));
    // The barrier's Service has a frontend in each family.
    assert_eq!(same.compared, frontends.into_iter().count() + 2);
    assert!(!bed.a.netns.nft("list tables").contains("sluice"));
    let config = &same.config;
    assert_eq!(config["clusterCIDR"], plan::PODS.to_string());
    assert_eq!(
        config.get("clientConnection").or(config.get("logging")),
        None
    );

    let elsewhere = json!({"nodePortAddresses": plan::SPARE.cidrs()});
    let closing = dry_run(bed, sluice.config(elsewhere), 1);
    assert_differs(&closing, true, &web.node_port(&bed.a));
}

/// Takes the steps of `kubectl sluice migrate`.
fn replace_under_traffic(bed: &Bed, mode: &str, clean_up: impl FnOnce()) {
    let [client, first, second] = bed.a.pods(["client", "first", "second"]);
    let web = bed.serve(
        &Service::new("steady"),
        [first.endpoint(), second.endpoint()],
    );
    let traffic = Steady::start(&client, &web.cluster_ip().protocol(Protocol::Tcp));
    let target = web.cluster_ip().target(Family::V4, Protocol::Tcp);
    let mut open = Vec::from_iter((0..32).map(|_| client.flow(target)));
    let mut all_answer = || open.iter_mut().all(|it| it.ask().backend().is_some());
    assert!(all_answer());
    let old = bed.proxy(&bed.a);
    let agent = bed.spawn_proxy(&bed.a, &launch(Program::Sluice, mode));
    agent.wait_for_line(&["in step with the cluster"]);
    traffic.wait_for_more(20);
    old.terminate();
    assert_ne!(served_by_kube_proxy(bed), BTreeSet::new());
    assert!(all_answer());
    clean_up();
    assert_eq!(served_by_kube_proxy(bed), BTreeSet::new());
    traffic.wait_for_more(20);
    traffic.take().assert_no_failures();
    // IPVS takes its connections' entries with it, so each is drawn anew.
    assert_eq!(all_answer(), mode != "ipvs");
}

fn node_ports_on_localhost_differ_or_are_lost() {
    let bed = Bed::without_proxies();
    let in_mode = |program| {
        launch(program, "iptables").config(json!({"iptables": {"localhostNodePorts": true}}))
    };
    bed.start_proxy(&bed.a, &in_mode(Program::KubeProxy));
    let backend = Endpoint::at(bed.a.pod_cidr.nth(200));
    let web = bed.serve(&Service::new("web").node_port(), [backend]);
    let report = dry_run(&bed, in_mode(Program::Sluice), 1);
    let localhost = Ips::LOOPBACK
        .port(web.node_port_number())
        .family(Family::V4);
    assert_differs(&report, false, &localhost.protocol(Protocol::Tcp));
    let others = localhost
        .protocol(Protocol::Udp)
        .and(&localhost.protocol(Protocol::Sctp));
    assert_differs(&report, true, &others);
}

fn a_closed_load_balancer_ip_is_lost() {
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &launch(Program::KubeProxy, "nftables"));
    let backend = Endpoint::at(bed.a.pod_cidr.nth(200));
    let guarded = Service::new("web")
        .exposed()
        .source_ranges([plan::LAN.cidr(Family::V4)]);
    let web = bed.serve(&guarded, [backend]);
    let finished = bed.run_proxy(&bed.a, &Launch::of(Program::Sluice).flag("--dry-run"));
    assert_eq!(finished.status.code(), Some(1), "{finished:?}");
    let lost = Vec::from_iter(
        finished
            .output
            .lines()
            .filter(|line| line.starts_with("lost: ")),
    );
    let closed = web.load_balancer().family(Family::V6);
    assert_eq!(lost.len(), closed.into_iter().count(), "{lost:?}");
    for target in &closed {
        let start = format!("lost: {}/", target.address);
        assert!(lost.iter().any(|line| line.starts_with(&start)), "{lost:?}");
    }
}

fn a_service_that_kube_proxy_has_yet_to_remove_is_no_loss() {
    let bed = Bed::without_proxies();
    let kube_proxy = bed.start_proxy(&bed.a, &launch(Program::KubeProxy, "nftables"));
    let web = bed.serve(
        &Service::new("web"),
        [Endpoint::at(bed.a.pod_cidr.nth(200))],
    );
    kube_proxy.signal(Signal::SIGSTOP);
    bed.api.delete(&web.path());
    let impatient = Launch::of(Program::Sluice).config(json!({"nftables": {"syncPeriod": "1s"}}));
    assert_eq!(
        dry_run(&bed, impatient, 1).differences.len(),
        web.cluster_ip().into_iter().count()
    );

    let patient = bed.spawn_proxy(&bed.a, &Launch::of(Program::Sluice).flag("--dry-run"));
    patient.wait_for_line(&["waiting for kube-proxy"]);
    kube_proxy.signal(Signal::SIGCONT);
    let finished = patient.wait();
    assert!(finished.status.success(), "{finished:?}");
}

fn a_table_of_several_batches_is_rehearsed() {
    let bed = Bed::without_proxies();
    for number in 0..6 {
        let name = format!("web-{number}");
        bed.api
            .put_service(&Service::new(&name).node_port().affinity(60));
        let endpoints = (1..=200).map(|host| Endpoint::at(bed.b.pod_cidr.nth(host)));
        bed.api.put_slice(&Slice::new(&name, endpoints));
    }
    let report = dry_run(&bed, Launch::of(Program::Sluice), 0);
    assert_eq!(report.findings, []);
    assert_eq!(bed.a.netns.nft("list ruleset"), "");
}
