//! Lost notifications, rejected batches, lost replies, and failures after a commit.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::{
    Bed, Endpoint, Family, Host, Protocol, Proxy, Resource, Service, Slice, eventually,
    eventually_eq, plan,
};
use sluice_proto::admin;

use super::injection;
use super::scene::{Scene, sluice};

tests![
    tampering_is_found_when_its_notification_was_lost,
    a_batch_that_the_kernel_rejects_is_made_good,
    a_lost_reply_is_made_good,
    a_service_that_cannot_be_written_holds_up_no_other,
    a_flow_that_cannot_be_deleted_holds_up_no_other_and_is_tried_again,
    a_failed_sweep_is_tried_again_and_counts_as_applied_only_then,
];

const COMMIT_ERRORS: &str = "sluice_commit_errors_total";

/// Whether a listener to netfilter has run out of room.
fn has_dropped_notifications(node: &Host) -> bool {
    let read = || fs::read_to_string("/proc/thread-self/net/netlink");
    let sockets = node.netns.enter(read).expect("the netlink sockets");
    sockets.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (protocol, drops) = (fields[1], fields[8]);
        protocol == "12" && drops != "0"
    })
}

fn tampering_is_found_when_its_notification_was_lost() {
    let mut scene = Scene::start();
    let (agent, node, before) = (scene.agent(), &scene.bed.a, scene.listing());
    let comment = "x".repeat(120);
    let elements = (0..500).map(|port| format!("{port} comment \"{comment}\""));
    let elements = Vec::from_iter(elements).join(",");
    // Many small sets, because a hash table cannot grow during a transaction.
    let mut sets = (0..).map(|n| {
        format!("add set ip flood s{n} {{ type inet_service; elements = {{ {elements} }}; }}\n")
    });
    agent.signal(Signal::SIGSTOP);
    node.netns.nft("add table ip flood");
    eventually("the agent's socket to overflow", || {
        node.netns.nft(&String::from_iter(sets.by_ref().take(40)));
        has_dropped_notifications(node)
    });
    let moving = scene.moving.cluster_ip();
    let ip = moving.target(Family::V4, Protocol::Tcp).address.ip();
    node.netns.nft(&format!(
        "delete table ip flood; delete element ip sluice frontends {{ {ip} . tcp . 80 }}"
    ));
    agent.signal(Signal::SIGCONT);

    scene.wait_for_listing(&before);
    agent.wait_for_metric(r#"sluice_repairs_total{cause="audit"}"#, 1.0);
    assert_eq!(agent.metric("sluice_repairs_total"), 1.0);
    scene.assert_follows_changes();
    scene.stop_traffic();
}

fn a_batch_that_the_kernel_rejects_is_made_good() {
    let mut scene = Scene::start();
    let (bed, agent) = (&scene.bed, scene.agent());
    let both = [scene.near.endpoint(), scene.far.endpoint()];
    let victim = bed.serve(&Service::new("victim"), both.clone());
    let ip = victim
        .cluster_ip()
        .target(Family::V4, Protocol::Tcp)
        .address
        .ip();
    // Adding it first makes the deletion succeed whether or not the element is there.
    let theft = ["add", "delete"].map(|verb| {
        ["upto-1", "upto-2"]
            .map(|set| format!("{verb} element ip sluice {set} {{ {ip} . tcp . 80 }}\n"))
    });
    let theft = theft.concat().concat();

    // Once repairs are being paced, a change of class finds the old class's element gone.
    let mut sizes = [1, 2].into_iter().cycle();
    eventually("a rejection", || {
        bed.a.netns.nft(&theft);
        let endpoints = both.iter().take(sizes.next().expect("a cycle")).cloned();
        bed.api.put_slice(&Slice::new("victim", endpoints));
        agent.metric(COMMIT_ERRORS) > 0.0
    });
    agent.wait_for_line(&["the kernel rejected", "upto-"]);
    bed.set_endpoints(&victim, both);
    scene.assert_follows_changes();
    scene
        .client
        .assert_reaches(&victim.cluster_ip(), &[&scene.near, &scene.far]);
    assert_eq!(agent.metric(r#"sluice_problems{kind="set_aside"}"#), 0.0);
    scene.stop_traffic();
}

fn a_lost_reply_is_made_good() {
    let mut scene = Scene::start();
    let agent = scene.agent();
    // In the first case the kernel has applied the batch, and in the second it never saw it.
    let faults = [
        ("recvfrom", "error=EAGAIN:when=1"),
        ("sendto", "retval=1:when=1"),
    ];
    let mut losses = 0.0;
    // The thread that reads a slice's lone event commits it. The barrier's Service goes to the other.
    for thread in ["sluice", "apply"] {
        for (call, how) in faults {
            let tracer = injection::attach_to_writer(&agent, thread, call, how);
            losses += 1.0;
            eventually("a reply to be lost", || {
                scene.assert_follows_changes();
                agent.metric(COMMIT_ERRORS) >= losses
            });
            assert_eq!(agent.metric(COMMIT_ERRORS), losses);
            tracer.terminate();
            scene.assert_follows_changes();
        }
    }
    agent.wait_for_line(&["reply to a batch was lost"]);
    scene.stop_traffic();
}

fn a_service_that_cannot_be_written_holds_up_no_other() {
    const SET_ASIDE: &str = r#"sluice_problems{kind="set_aside"}"#;
    // The writing socket keeps the default buffer sizes, much as in a user namespace.
    let launch = sluice().config(json!({"nftables": {"syncPeriod": "2s"}}));
    let launch = injection::launch(launch, "setsockopt", "retval=0:when=2..3");
    let mut scene = Scene::on(Bed::without_proxies(), &launch);
    let (api, agent) = (&scene.bed.api, scene.agent());

    let slices = (0..6).map(|slice| {
        let endpoints = (0..1000).map(|n| Endpoint::at(plan::SPARE.nth(1 + 1000 * slice + n)));
        let endpoints = endpoints.map(|endpoint| endpoint.node("elsewhere"));
        Slice::new("huge", endpoints).named(&format!("huge-{slice}"))
    });
    let slices: Vec<_> = slices
        .map(|slice| api.put_slice_of(Family::V6, &slice))
        .collect();
    scene.bed.sync();
    let huge = api.put_service(&Service::new("huge").single_stack(Family::V6));
    agent.wait_for_line(&["default/huge", "keeps its old routing"]);
    agent.wait_for_metric(SET_ASIDE, 1.0);
    scene.assert_follows_changes();
    assert_eq!(agent.health("/healthz").status, 200);

    // It gets another chance by itself.
    api.put_slice(&Slice::new("huge", [scene.far.endpoint()]));
    for slice in &slices {
        api.delete(&Resource::Slices.path_of(slice));
    }
    agent.wait_for_metric(SET_ASIDE, 0.0);
    scene.assert_follows_changes();
    scene
        .client
        .assert_reaches(&huge.cluster_ip(), &[&scene.far]);
    scene.stop_traffic();
}

const KERNEL_PROBLEMS: &str = r#"sluice_problems{kind="kernel"}"#;

fn is_applied(agent: &Proxy, service: &str) -> bool {
    let path = format!("/v1/services/default/{service}");
    agent.get(admin::PORT, &path).json()["applied"] == true
}

fn a_flow_that_cannot_be_deleted_holds_up_no_other_and_is_tried_again() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice().flag("--v=4"));
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let dns = bed.set_service(&Service::new("dns").single_stack(Family::V4));
    let target = dns.cluster_ip().target(Family::V4, Protocol::Udp);
    let make_stale = |flows| {
        bed.set_endpoints(&dns, [backend.endpoint()]);
        for _ in 0..flows {
            client.answer(target);
        }
        bed.set_endpoints(&dns, []);
    };
    let filter = format!("-p udp --reply-src {}", backend.ips.v4);
    let stale_flows = || bed.a.conntrack(Family::V4, &filter).len();
    let trace = |options: &[&str]| {
        let mut all = vec!["--trace=sendto".to_owned()];
        all.extend(options.iter().map(|&option| option.to_owned()));
        injection::attach_with(&agent, "conntrack", &all)
    };

    // Deletions have a socket of their own, and are the only requests that ask for an acknowledgement.
    let tracer = trace(&["--decode-fds=path"]);
    make_stale(1);
    let deletion = tracer.wait_for_line(&["NLM_F_ACK"]);
    let socket = deletion.split(['<', '>']).nth(1).expect("a socket");
    let socket = format!("--trace-path={socket}");
    tracer.terminate();
    eventually_eq("stale flows", 0, stale_flows);

    let tracer = trace(&[&socket, "--inject=sendto:error=EBUSY:when=1"]);
    make_stale(8);
    agent.wait_for_line(&["cleared 7 stale udp flows"]);
    eventually_eq("stale flows", 0, stale_flows);
    agent.wait_for_metric(KERNEL_PROBLEMS, 0.0);
    tracer.terminate();

    let tracer = trace(&[&socket, "--inject=sendto:error=EBUSY"]);
    make_stale(1);
    agent.wait_for_metric(KERNEL_PROBLEMS, 1.0);
    // Passes that succeed, as the barrier's do, end no other's failure.
    bed.sync();
    eventually("a third attempt", || {
        tracer.log().matches("EBUSY").count() >= 3
    });
    assert_eq!(agent.metric(KERNEL_PROBLEMS), 1.0);
    assert!(!is_applied(&agent, "dns"));
    assert!(is_applied(&agent, "barrier"));

    tracer.terminate();
    agent.wait_for_metric(KERNEL_PROBLEMS, 0.0);
    assert_eq!(stale_flows(), 0);
    assert!(is_applied(&agent, "dns"));
}

fn a_failed_sweep_is_tried_again_and_counts_as_applied_only_then() {
    const SAMPLES: &str = "sluice_apply_latency_seconds_count";
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let [client, old, new] = bed.a.pods(["client", "old", "new"]);
    let service = Service::new("web").single_stack(Family::V4).affinity(600);
    let web = bed.serve(&service, [old.endpoint()]);
    client.assert_reaches(&web.cluster_ip(), &[&old]);
    let pins_to_old = || {
        let pins = bed
            .a
            .netns
            .nft("list map ip sluice pins/default/web/tcp/tcp");
        pins.contains(&format!("{} . {}", old.ips.v4, plan::TARGET_PORT))
    };
    assert!(pins_to_old());
    // The loop answers only after it has counted the commits so far.
    assert!(is_applied(&agent, "web"));
    let samples = agent.metric(SAMPLES);

    let tracer = injection::attach(&agent, "pins", "sendto", "error=ENOBUFS");
    bed.api
        .put_slice_of(Family::V4, &Slice::new("web", [new.endpoint()]));
    agent.wait_for_line(&["cannot sweep affinity pins"]);
    eventually("the change to be in doubt", || !is_applied(&agent, "web"));
    assert_eq!(agent.metric(SAMPLES), samples);
    assert!(agent.metric(KERNEL_PROBLEMS) > 0.0);
    assert!(pins_to_old());

    tracer.terminate();
    agent.wait_for_metric(SAMPLES, samples + 1.0);
    agent.wait_for_metric(KERNEL_PROBLEMS, 0.0);
    eventually("the change to be applied", || is_applied(&agent, "web"));
    assert!(!pins_to_old());
    client.assert_reaches(&web.cluster_ip(), &[&new]);
}
