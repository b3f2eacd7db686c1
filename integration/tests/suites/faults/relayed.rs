//! An API server that throttles, stalls, lags, or breaks off its lists.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sluice_integration::bed::Lease;
use sluice_integration::network::Commits;
use sluice_integration::{Bed, Proxy, Resource, Service, eventually, wait_within};

use super::relay::{Ending, Fault, Relay, Request};
use super::scene::{Scene, sluice};

tests![
    the_pause_that_a_429_asks_for_is_kept,
    an_event_outlasts_a_429_and_a_lost_connection,
    a_server_that_answers_only_json_is_named_as_such,
    nothing_is_written_while_the_first_lists_stall,
    a_list_cut_short_deletes_nothing,
    a_list_that_loses_a_page_deletes_nothing,
    a_relay_that_ignores_streaming_lists_gets_ordinary_ones,
    a_lagging_replica_takes_nothing_back,
    watches_that_end_in_an_error_event_leave_the_data_stale,
    watches_that_end_in_410_leave_the_data_stale,
    watches_that_end_in_garbage_leave_the_data_stale,
    watches_that_end_at_once_leave_the_data_stale,
    comparisons_find_nothing_in_a_cluster_that_changes,
];

const RESOURCES: [&str; 2] = ["services", "endpointslices"];

fn start() -> (Scene, Relay) {
    let bed = Bed::without_proxies();
    let relay = Relay::start(&bed.api, &bed.a);
    (Scene::on(bed, &relay.launch(sluice())), relay)
}

/// Waits until each resource has had this many requests of some kind.
#[track_caller]
fn wait_for_requests(relay: &Relay, count: usize, kind: impl Fn(&Request) -> bool) {
    for resource in RESOURCES {
        wait_within(Duration::from_secs(60), "the agent to try again", || {
            let requests = relay.requests(resource);
            let seen = requests.iter().filter(|request| kind(request)).count();
            (seen >= count).then_some(()).ok_or(requests)
        });
    }
}

#[track_caller]
fn assert_silent(commits: Commits) {
    let first = commits.first(Duration::from_millis(1));
    assert_eq!(first, None, "the agent wrote something");
}

fn the_pause_that_a_429_asks_for_is_kept() {
    let (mut scene, relay) = start();
    relay.set(Fault::Throttling);
    scene.write_change();
    wait_for_requests(&relay, 3, |_| true);
    for resource in RESOURCES {
        for pair in relay.requests(resource).windows(2) {
            let pause = pair[1].time - pair[0].time;
            assert!(pause.as_secs() >= Relay::RETRY_AFTER_SECONDS, "{pair:?}");
        }
    }
    relay.set(Fault::None);
    scene.assert_caught_up();
    // Lists are what an overloaded server can least afford.
    let lists = r#"sluice_api_lists_total{resource="endpointslices"}"#;
    assert_eq!(scene.agent().metric(lists), 1.0);
    scene.stop_traffic();
}

fn an_event_outlasts_a_429_and_a_lost_connection() {
    let bed = Bed::without_proxies();
    let relay = Relay::start(&bed.api, &bed.a);
    let agent = bed.start_proxy(&bed.a, &relay.launch(sluice()));
    eventually("the first Event", || bed.api.events_of_proxies().len() == 1);
    agent.terminate();
    relay.set(Fault::Throttling);
    let agent = bed.spawn_proxy(&bed.a, &relay.launch(sluice()));
    for fault in [Fault::Throttling, Fault::Down] {
        relay.set(fault);
        eventually("an attempt", || !relay.requests("events").is_empty());
    }
    relay.set(Fault::None);
    eventually("the second Event", || {
        bed.api.events_of_proxies().len() == 2
    });
    for code in ["429", "<error>"] {
        let posts = format!(r#"rest_client_requests_total{{method="POST",code="{code}"}}"#);
        assert!(agent.metric(&posts) >= 1.0);
    }
}

fn a_server_that_answers_only_json_is_named_as_such() {
    let bed = Bed::without_proxies();
    let relay = Relay::start(&bed.api, &bed.a);
    relay.set(Fault::OnlyJson);
    let agent = bed.spawn_proxy(&bed.a, &relay.launch(sluice()));
    agent.wait_for_line(&["services", "answers only in JSON", "needs protobuf"]);
    relay.set(Fault::None);
    bed.sync();
}

fn nothing_is_written_while_the_first_lists_stall() {
    let (mut scene, relay) = start();
    scene.agent().kill();
    relay.set(Fault::Stalling);
    scene.write_change();
    let commits = Commits::listen(&scene.bed.a.netns);
    let agent = scene.bed.spawn_proxy(&scene.bed.a, &relay.launch(sluice()));
    wait_for_requests(&relay, 1, |_| true);
    scene.pass(1000);
    assert_eq!(agent.health("/healthz").status, 200);
    assert_eq!(relay.requests("endpointslices").len(), 1);
    assert_silent(commits);

    relay.set(Fault::None);
    scene.assert_caught_up();
    scene.stop_traffic();
}

fn a_list_cut_short_deletes_nothing() {
    assert_harmless(Fault::CuttingLists);
}

fn a_list_that_loses_a_page_deletes_nothing() {
    assert_harmless(Fault::LosingPages);
}

fn assert_harmless(fault: Fault) {
    let (mut scene, relay) = start();
    let commits = Commits::listen(&scene.bed.a.netns);
    relay.set(fault);
    // The agent begins a list anew only when it is done with the one before.
    let begins_list = |r: &Request| !r.is_watch() && r.parameter("continue").is_none();
    wait_for_requests(&relay, 3, begins_list);
    assert_silent(commits);

    scene.write_change();
    relay.set(Fault::None);
    scene.assert_caught_up();
    scene.stop_traffic();
}

fn a_relay_that_ignores_streaming_lists_gets_ordinary_ones() {
    // A server that has the feature would mark the end even without the parameters.
    let bed = Bed::around(Lease::private(&["--feature-gates=WatchList=false"]));
    let relay = Relay::start(&bed.api, &bed.a);
    relay.set(Fault::DroppingParameters);
    let agent = bed.spawn_proxy(&bed.a, &relay.launch(sluice()));
    // Nothing changes, so only the silence can tell.
    for resource in RESOURCES {
        agent.wait_for_line(&[&format!("listed {resource} in pages"), "not marked in time"]);
    }
    bed.sync();
    assert_eq!(agent.metric("sluice_api_errors_total"), 0.0);
}

fn a_lagging_replica_takes_nothing_back() {
    let (mut scene, relay) = start();
    let list = scene.bed.api.get(&Resource::Slices.path(None));
    let version = list["metadata"]["resourceVersion"].as_str();
    let stale = version.and_then(|version| version.parse().ok());
    scene.assert_follows_changes();

    // First an agent that knows better, and then one that has only the table to go by.
    let commits = Commits::listen(&scene.bed.a.netns);
    relay.set(Fault::Lagging(stale.expect("a version")));
    wait_for_requests(&relay, 2, Request::is_watch);
    scene.agent().kill();
    let agent = scene.bed.spawn_proxy(&scene.bed.a, &relay.launch(sluice()));
    agent.wait_for_line(&["in step with the cluster"]);
    eventually("the replica to refuse a watch", || {
        agent.metric("sluice_api_errors_total") > 0.0
    });
    assert_silent(commits);
    let moving = scene.moving.cluster_ip();
    scene.client.assert_reaches(&moving, &[scene.backend()]);

    relay.set(Fault::None);
    scene.assert_follows_changes();
    scene.stop_traffic();
}

fn watches_that_end_in_an_error_event_leave_the_data_stale() {
    assert_stale(Ending::ErrorEvent(500));
}

fn watches_that_end_in_410_leave_the_data_stale() {
    assert_stale(Ending::ErrorEvent(410));
}

fn watches_that_end_in_garbage_leave_the_data_stale() {
    assert_stale(Ending::Garbage);
}

fn watches_that_end_at_once_leave_the_data_stale() {
    assert_stale(Ending::Nothing);
}

fn is_watched(agent: &Proxy, resource: &str) -> bool {
    let status = agent.get(sluice_proto::admin::PORT, "/v1/status");
    let status: Value = serde_json::from_str(&status.body).expect("JSON");
    let unwatched = status["unwatched"].as_array().expect("a list");
    !unwatched.contains(&resource.into())
}

fn assert_stale(ending: Ending) {
    let bed = Bed::without_proxies();
    let relay = Relay::start(&bed.api, &bed.a);
    let agent = bed.start_proxy(&bed.a, &relay.launch(sluice()));
    let age = |resource| {
        agent.metric(&format!(
            r#"sluice_data_age_seconds{{resource="{resource}"}}"#
        ))
    };
    relay.set(Fault::EndingWatches(ending));
    wait_for_requests(&relay, 2, Request::is_watch);
    let since = Instant::now();
    wait_for_requests(&relay, 4, Request::is_watch);
    for resource in RESOURCES {
        let least = since.elapsed().as_secs_f64();
        assert!(age(resource) >= least, "{resource}: under {least} s");
        assert!(!is_watched(&agent, resource), "{resource}");
    }

    // Nothing changes, so only a watch that stays open can show the recovery.
    let mended = Instant::now();
    relay.set(Fault::None);
    for resource in RESOURCES {
        eventually("the watch to count", || is_watched(&agent, resource));
        let most = mended.elapsed().as_secs_f64();
        assert!(age(resource) < most + 1.0, "{resource}");
    }
}

fn comparisons_find_nothing_in_a_cluster_that_changes() {
    let bed = Bed::without_proxies();
    let relay = Relay::start(&bed.api, &bed.a);
    let launch = relay.launch(sluice().config(json!({"configSyncPeriod": "1s"})));
    let scene = Scene::on(bed, &launch);
    let gone = scene.bed.set_service(&Service::new("gone"));
    scene.bed.api.delete(&gone.path());
    // The second has begun only once the first has been judged.
    relay.set(Fault::None);
    for resource in RESOURCES {
        eventually("two comparisons", || {
            scene.assert_follows_changes();
            relay.requests(resource).len() >= 2
        });
    }
    let log = scene.agent().log();
    assert!(!log.contains("differ from those watched"), "{log}");
    for resource in RESOURCES {
        assert!(!relay.requests(resource).iter().any(Request::is_watch));
    }
}
