//! Starting, stopping and cleaning up.

use sluice_integration::cluster::Lease;
use sluice_integration::{Bed, Launch, Service, Slice};

tests![
    what_exists_at_the_start_is_served,
    rules_keep_serving_after_sigterm,
    cleanup_removes_both_tables_and_nothing_else,
    a_cluster_without_the_service_cidr_api_is_served,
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
        .nft("add table ip kube-proxy; add table inet firewall");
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
