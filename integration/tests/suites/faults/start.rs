//! An agent that starts where it cannot work says why, and what to do about it.

use sluice_integration::bed::User;
use sluice_integration::{Bed, Family, Resource, Service, Slice, eventually, plan};

use super::injection;
use super::scene::{Scene, sluice};

tests![
    a_kernel_that_will_not_serve_is_explained,
    a_wrong_way_to_the_cluster_is_explained_and_the_rules_stay,
    without_ipv6_ipv4_is_served,
];

/// Asserts that the log has one line with the cause, and that it also has the fix.
#[track_caller]
fn assert_told_once(log: &str, cause: &str, fix: &str) {
    let lines: Vec<_> = log.lines().filter(|line| line.contains(cause)).collect();
    assert!(
        matches!(lines[..], [line] if line.contains(fix)),
        "not one line with {cause:?} and {fix:?} in:\n{log}"
    );
}

fn a_kernel_that_will_not_serve_is_explained() {
    let bed = Bed::without_proxies();
    let powerless = [
        "setpriv",
        "--bounding-set=-net_admin",
        "--inh-caps=-net_admin",
    ];
    let failing = |call, how| injection::launch(sluice(), call, how);
    for (launch, cause, fix) in [
        (sluice().under(&powerless), "denies access", "NET_ADMIN"),
        // Without nfnetlink there is no socket. Without nf_tables, its first request is invalid.
        (
            failing("socket", "error=EPROTONOSUPPORT"),
            "the kernel lacks",
            "nf_tables",
        ),
        (
            failing("sendto", "error=EINVAL"),
            "the kernel lacks",
            "nf_tables",
        ),
    ] {
        let finished = bed.run_proxy(&bed.a, &launch);
        assert_eq!(finished.status.code(), Some(1), "{finished:?}");
        assert_told_once(&finished.output, cause, fix);
    }
}

fn a_wrong_way_to_the_cluster_is_explained_and_the_rules_stay() {
    const ERRORS: &str = r#"sluice_api_errors_total{resource="endpointslices"}"#;
    let mut scene = Scene::start();
    let (bed, before) = (&scene.bed, scene.listing());
    // The table refuses it, because the bed gives the `kubernetes` Service no endpoints.
    let cluster_ip = (plan::SERVICES.nth(1).v4, 443).into();
    for (launch, fix) in [
        (sluice().user(User::Nobody), "system:node-proxier"),
        (sluice().server(cluster_ip), "--master"),
    ] {
        scene.agent().terminate();
        let agent = bed.spawn_proxy(&bed.a, &launch);
        eventually("several attempts", || {
            let metrics = agent.metrics();
            let errors = metrics.try_select(ERRORS);
            errors.is_ok_and(|errors| errors.iter().any(|errors| errors.value >= 3.0))
        });
        assert_told_once(&agent.log(), "cannot follow endpointslices", fix);
        scene.wait_for_listing(&before);
    }

    scene.agent().terminate();
    bed.api.delete(&Resource::Nodes.named(&bed.a.name));
    let agent = bed.spawn_proxy(&bed.a, &sluice());
    let cause = format!("no Node named {:?}", bed.a.name);
    agent.wait_for_line(&[&cause]);
    bed.api.create(Resource::Nodes, &bed.a.object());
    scene.assert_follows_changes();
    assert_told_once(&agent.log(), &cause, "--hostname-override");
    scene.stop_traffic();
}

fn without_ipv6_ipv4_is_served() {
    let bed = Bed::without_proxies();
    let [client, backend] = bed.a.pods(["client", "backend"]);
    bed.a.netns.set_sysctl("ipv6/conf/all/disable_ipv6", "1");
    let web = bed.api.put_service(&Service::new("web").exposed());
    bed.api.put_slice(&Slice::new("web", [backend.endpoint()]));

    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&["in step with the cluster"]);
    let frontends = web.cluster_ip().and(&web.external(&bed.a));
    client.assert_reaches(&frontends.family(Family::V4), &[&backend]);
    assert_told_once(&agent.log(), "IPv6 is disabled", "only IPv4");
    assert_eq!(bed.a.netns.nft("list tables"), "table ip sluice\n");
    eventually("health", || agent.health("/healthz").status == 200);
}
