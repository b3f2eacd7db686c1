//! Starting, stopping and cleaning up.

use std::fs;

use serde_json::{Value, json};
use sluice_integration::bed::{ControlPlane, Lease, User};
use sluice_integration::network::ruleset::{NfFamily, Table};
use sluice_integration::{Bed, Launch, Service, Slice, eventually_eq, plan};

tests![
    what_exists_at_the_start_is_served,
    rules_keep_serving_after_sigterm,
    cleanup_removes_both_tables_and_nothing_else,
    a_cluster_without_the_service_cidr_api_is_served,
    a_pods_credentials_are_used_without_a_kubeconfig,
    master_overrides_the_kubeconfigs_server,
    a_changed_file_takes_effect,
    the_log_can_be_json,
    init_only_sets_sysctls_and_writes_no_rules,
];

fn what_exists_at_the_start_is_served() {
    let bed = Bed::without_proxies();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let web = bed.api.put_service(&Service::new("web").exposed());
    bed.api.put_slice(&Slice::new("web", [backend.endpoint()]));
    client.assert_dropped(&web.cluster_ip());

    bed.start_proxy(&bed.a, &Launch::default());
    client.assert_reaches(&web.cluster_ip().and(&web.external(&bed.a)), &[&backend]);
}

fn rules_keep_serving_after_sigterm() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    assert_eq!(bed.proxy(&bed.a).terminate().status.code(), Some(0));
    client.assert_reaches(&web.cluster_ip(), &[&backend]);
}

fn cleanup_removes_both_tables_and_nothing_else() {
    let bed = Bed::start();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let web = bed.serve(&Service::new("web").affinity(60), [backend.endpoint()]);
    bed.a
        .netns
        .add_table(&Table::new(NfFamily::IP, "kube-proxy"));
    bed.a
        .netns
        .add_table(&Table::new(NfFamily::INet, "firewall"));
    let cleanup = Launch::default().flag("--cleanup");

    let refused = bed.run_proxy(&bed.a, &cleanup);
    assert!(
        !refused.status.success(),
        "beside a running agent: {refused:?}"
    );
    client.assert_reaches(&web.cluster_ip(), &[&backend]);

    bed.proxy(&bed.a).terminate();
    for attempt in ["first", "second"] {
        let finished = bed.run_proxy(&bed.a, &cleanup);
        assert!(finished.status.success(), "{attempt} attempt: {finished:?}");
        assert_eq!(
            bed.a.netns.nft("list tables"),
            "table ip kube-proxy\ntable inet firewall\n"
        );
    }
    client.assert_dropped(&web.cluster_ip());
}

fn a_cluster_without_the_service_cidr_api_is_served() {
    let bed = Bed::around(Lease::private(&["--emulated-version=1.31"]));
    let resources = bed.api.get("/apis/networking.k8s.io/v1").to_string();
    assert!(!resources.contains("servicecidrs"), "{resources}");

    let [client, backend] = bed.a.pods(["client", "backend"]);
    let agent = bed.start_proxy(&bed.a, &Launch::default());
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    client.assert_reaches(&web.cluster_ip(), &[&backend]);
    assert_eq!(agent.health("/healthz").status, 200);
}

#[track_caller]
fn assert_serves(bed: &Bed, launch: &Launch) {
    let backend = bed.a.pod("backend");
    bed.start_proxy(&bed.a, launch);
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    bed.a.assert_reaches(&web.cluster_ip(), &[&backend]);
}

fn a_pods_credentials_are_used_without_a_kubeconfig() {
    let bed = Bed::without_proxies();
    let (server, token, certificate) = (
        ControlPlane::address(),
        User::Proxy.token(),
        bed.control.certificate(),
    );
    // What a kubelet provides, in a mount namespace of the agent's own.
    let script = format!(
        r#"set -e
        mount -t tmpfs tmpfs /var/run
        account=/var/run/secrets/kubernetes.io/serviceaccount
        mkdir -p $account
        printf {token} >$account/token
        printf kube-system >$account/namespace
        cp {} $account/ca.crt
        KUBERNETES_SERVICE_HOST={} KUBERNETES_SERVICE_PORT={} exec "$0" "$@""#,
        certificate.display(),
        server.ip(),
        server.port(),
    );
    let launch = Launch::default().under(&["unshare", "--mount", "sh", "-c", &script]);
    let launch = launch
        .without_file()
        .flag("--kubeconfig=")
        .flag("--proxy-mode=nftables")
        .flag("--conntrack-max-per-core=0");
    assert_serves(&bed, &launch);
}

fn master_overrides_the_kubeconfigs_server() {
    let closed = (plan::GATEWAY.v4, ControlPlane::PORT).into();
    let master = format!("--master=https://{}", ControlPlane::address());
    assert_serves(
        &Bed::without_proxies(),
        &Launch::default().server(closed).flag(&master),
    );
}

fn a_changed_file_takes_effect() {
    let bed = Bed::start();
    let (client, backend) = (bed.a.pod("client"), bed.b.pod("backend"));
    let web = bed
        .serve(&Service::new("web"), [backend.endpoint()])
        .cluster_ip();
    client.assert_seen_as(&web, client.ips);

    let path = bed.proxy(&bed.a).directory.path().join("config.json");
    let mut config: Value =
        serde_json::from_slice(&fs::read(&path).expect("a file")).expect("JSON");
    config["nftables"]["masqueradeAll"] = true.into();
    let next = path.with_extension("next");
    fs::write(&next, config.to_string()).expect("a new file");
    fs::rename(next, path).expect("a swap");
    for target in &web {
        eventually_eq("the source", bed.a.ips.get(target.family()), || {
            client.answer(target).source
        });
    }
}

fn the_log_can_be_json() {
    let bed = Bed::start_with(&Launch::default().config(json!({"logging": {"format": "json"}})));
    let log = bed.proxy(&bed.a).terminate().output;
    assert!(log.contains(&bed.a.name), "{log}");
    for line in log.lines() {
        assert!(
            serde_json::from_str::<Value>(line).is_ok_and(|entry| entry.is_object()),
            "{line}"
        );
    }
}

fn init_only_sets_sysctls_and_writes_no_rules() {
    let bed = Bed::without_proxies();
    let finished = bed.run_proxy(&bed.a, &Launch::default().flag("--init-only"));
    assert!(finished.status.success(), "{finished:?}");
    assert_eq!(
        bed.a
            .netns
            .sysctl("netfilter/nf_conntrack_tcp_timeout_close_wait"),
        "3600"
    );
    assert_eq!(bed.a.netns.nft("list ruleset"), "");
}
