//! Shares follow the slices' weights, and slow start.

use std::time::{Duration, Instant};

use sluice_integration::{Bed, Launch, Pod, Service, Slice, eventually, eventually_eq};
use sluice_proto::admin::{PORT, Pool, ServiceRouting};

use super::{assert_shares, lasting_flows, weighted};

tests![
    shares_match_the_weights_in_each_pool,
    weight_0_gets_new_connections_only_as_a_last_resort,
    a_load_balancer_leaves_a_node_that_has_only_weight_0,
    ramps_overlap_and_a_restart_ramps_nobody,
    a_share_rises_by_itself_until_it_is_whole,
];

fn shares_match_the_weights_in_each_pool() {
    let bed = Bed::start().with_large_updates();
    let ([client, canary, near], far) =
        (bed.a.pods(["client", "canary", "near"]), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web").node_port().external_local(),
        [near.endpoint()],
    );
    bed.set_slice(&weighted(&canary, 25));
    bed.set_slice(&weighted(&far, 300));
    assert_shares(
        &client,
        &web.cluster_ip(),
        &[(&canary, 1), (&near, 4), (&far, 12)],
    );
    assert_shares(
        &bed.outside,
        &web.node_port(&bed.a),
        &[(&canary, 1), (&near, 4)],
    );

    // These are rounded.
    bed.set_slice(&weighted(&canary, 21_845));
    bed.set_slice(&weighted(&far, 65_535));
    bed.set_endpoints(&web, []);
    assert_shares(&client, &web.cluster_ip(), &[(&canary, 1), (&far, 3)]);
    bed.set_slice(&weighted(&far, 65_533));
    assert_shares(&client, &web.cluster_ip(), &[(&canary, 1), (&far, 3)]);
}

fn weight_0_gets_new_connections_only_as_a_last_resort() {
    let bed = Bed::start().with_large_updates();
    let [client, old, new] = bed.a.pods(["client", "old", "new"]);
    let web = bed.set_service(&Service::new("web").affinity(600));
    let frontend = web.cluster_ip();
    bed.set_slice(&weighted(&old, 100));
    let mut open = lasting_flows(&client, &frontend);
    let mut assert_open = || {
        for flow in &mut open {
            assert_eq!(flow.ask().backend(), Some("old"));
        }
    };
    assert_open();

    // Neither the client's pin nor a hint keeps it there, and its open flows stay.
    let hinted = Slice::new("web", [old.endpoint().for_zone(&bed.a.zone)]).named("old");
    bed.set_endpoints(&web, [new.endpoint().for_zone(&bed.b.zone)]);
    bed.set_slice(&hinted.annotated("sluice/weight", "0"));
    for target in &frontend {
        eventually_eq("the backend", "new".to_owned(), || {
            client.answer(target).backend
        });
    }
    client.assert_reaches(&frontend, &[&new]);
    assert_open();

    bed.set_service(&Service::new("web"));
    for endpoint in [new.endpoint().draining(), new.endpoint().unready()] {
        bed.set_endpoints(&web, [endpoint]);
        client.assert_reaches(&frontend, &[&old]);
    }
}

fn a_load_balancer_leaves_a_node_that_has_only_weight_0() {
    let bed = Bed::start().with_large_updates();
    let (near, far) = (bed.a.pod("near"), bed.b.pod("far"));
    let web = bed.serve(
        &Service::new("web").exposed().external_local(),
        [far.endpoint()],
    );
    let wait_for_status = |status| {
        for ip in bed.a.ips.both() {
            let ask = || bed.outside.get((ip, web.health_check_port()).into(), "/");
            eventually_eq("the status", Some(status), || Some(ask().ok()?.status));
        }
    };
    bed.set_slice(&weighted(&near, 100));
    wait_for_status(200);
    bed.set_slice(&weighted(&near, 0));
    wait_for_status(503);
    // Until the load balancer has noticed, nothing is lost.
    bed.outside.assert_reaches(&web.load_balancer(), &[&near]);
    bed.set_endpoints(&web, []);
    wait_for_status(200);
}

fn slow_start(duration: &str) -> Service {
    Service::new("web").annotated("sluice/slow-start", duration)
}

fn ramps_overlap_and_a_restart_ramps_nobody() {
    let bed = Bed::start().with_large_updates();
    let [client, warm, second, third] = bed.a.pods(["client", "warm", "second", "third"]);
    let web = bed.serve(&Service::new("web"), [warm.endpoint()]);
    let frontend = web.cluster_ip();
    bed.set_service(&slow_start("10h"));
    bed.set_endpoints(
        &web,
        [
            warm.endpoint(),
            second.endpoint(),
            third.endpoint().unready(),
        ],
    );
    assert_shares(&client, &frontend, &[(&warm, 10), (&second, 1)]);
    bed.set_endpoints(&web, [&warm, &second, &third].map(Pod::endpoint));
    assert_shares(
        &client,
        &frontend,
        &[(&warm, 10), (&second, 1), (&third, 1)],
    );

    bed.proxy(&bed.a).terminate();
    bed.start_proxy(&bed.a, &Launch::default());
    bed.set_slice(&weighted(&client, 100));
    let shares = [(&warm, 10), (&second, 10), (&third, 10), (&client, 1)];
    assert_shares(&bed.outside, &frontend, &shares);
}

/// For each port: the newest endpoint's part of its weight and its slots in the kernel, while it ramps.
fn ramps(bed: &Bed) -> Vec<Option<(u32, u32)>> {
    let routing = bed
        .proxy(&bed.a)
        .get(PORT, "/v1/services/default/web")
        .json();
    let routing: ServiceRouting = serde_json::from_value(routing).expect("a routing");
    let ramps = routing.ports.iter().map(|port| {
        let share = port.balancing.get(&Pool::Cluster)?.shares.last()?;
        let slots = &port.frontends[0].kernel.as_ref()?.slots;
        let own = slots.get(&share.address).copied().unwrap_or(1);
        Some((share.slow_start_percent?, own))
    });
    ramps.collect()
}

fn a_share_rises_by_itself_until_it_is_whole() {
    let bed = Bed::start().with_large_updates();
    let [client, warm, new] = bed.a.pods(["client", "warm", "new"]);
    let web = bed.serve(&Service::new("web"), [warm.endpoint()]);
    bed.set_service(&slow_start("3s"));
    let began = Instant::now();
    bed.set_endpoints(&web, [warm.endpoint(), new.endpoint()]);
    let mut seen = Vec::new();
    eventually("the end of the ramp", || {
        let ports = ramps(&bed);
        seen.extend(ports[0]);
        ports.iter().all(Option::is_none)
    });
    assert!(began.elapsed() >= Duration::from_secs(3));
    assert!(seen.is_sorted_by_key(|(percent, _)| percent), "{seen:?}");
    let is_partway = |&(percent, slots): &(u32, u32)| slots > 1 && slots * 10 == percent;
    assert!(seen.iter().any(is_partway), "{seen:?}");
    assert_shares(&client, &web.cluster_ip(), &[(&warm, 1), (&new, 1)]);
}
