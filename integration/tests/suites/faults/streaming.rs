//! Real API servers with and without streaming lists, and what their own metrics say of the agent.

use sluice_integration::bed::Lease;
use sluice_integration::{Bed, Service, Slice, eventually};

use super::scene::sluice;

tests![
    a_server_that_streams_is_asked_for_no_ordinary_list,
    a_server_that_does_not_stream_lists_from_its_cache,
];

const STREAMED: &str = r#"apiserver_watch_list_duration_seconds_count{resource="endpointslices"}"#;
const LISTED: &str = r#"apiserver_request_total{resource="endpointslices",verb="LIST"}"#;
const REFUSED: &str = r#"apiserver_request_total{resource="endpointslices",code="422"}"#;
const FROM_CACHE: &str = r#"apiserver_cache_list_total{resource="endpointslices"}"#;
/// Objects, since a cache asks etcd for the current version with a list that is empty.
const FROM_ETCD: &str =
    r#"apiserver_storage_list_fetched_objects_total{resource="endpointslices"}"#;

/// Starts an agent, and asserts how much each of the server's counters has grown.
fn assert_start_costs<const N: usize>(bed: Bed, growth: [(&str, f64); N]) {
    let read = |bed: &Bed| {
        let metrics = bed.control.metrics();
        // A counter has no series until it counts.
        let sum = |selector| {
            metrics
                .try_select(selector)
                .map_or(0.0, |_| metrics.sum(selector))
        };
        growth.map(|(selector, _)| sum(selector))
    };
    let (client, backend) = (bed.a.pod("client"), bed.b.pod("backend"));
    let early = bed.api.put_service(&Service::new("early"));
    bed.api
        .put_slice(&Slice::new("early", [backend.endpoint()]));
    let before = read(&bed);
    let agent = bed.start_proxy(&bed.a, &sluice());
    client.assert_reaches(&early.cluster_ip(), &[&backend]);

    let after = read(&bed);
    for (n, (selector, expected)) in growth.into_iter().enumerate() {
        assert_eq!(after[n] - before[n], expected, "{selector}");
    }
    // The tests expect this one never to grow, so it must at least exist.
    assert!(bed.control.metrics().try_select(FROM_ETCD).is_ok());
    assert_eq!(agent.metric("sluice_api_errors_total"), 0.0);
    let lists = r#"sluice_api_lists_total{resource="endpointslices"}"#;
    assert_eq!(agent.metric(lists), 1.0);
}

/// A new server answers 429 until its cache is filled, and lists from etcd meanwhile.
fn bed_around(control: Lease) -> Bed {
    let path = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=none";
    eventually("the cache", || {
        control
            .api
            .send(&ureq::http::Method::GET, path, &[], &[])
            .is_ok()
    });
    Bed::around(control)
}

fn a_server_that_streams_is_asked_for_no_ordinary_list() {
    let growth = [(STREAMED, 1.0), (LISTED, 0.0), (FROM_ETCD, 0.0)];
    assert_start_costs(bed_around(Lease::pooled()), growth);
}

fn a_server_that_does_not_stream_lists_from_its_cache() {
    let control = Lease::private(&["--feature-gates=WatchList=false"]);
    let growth = [
        (REFUSED, 1.0),
        (STREAMED, 0.0),
        (LISTED, 1.0),
        (FROM_CACHE, 1.0),
        (FROM_ETCD, 0.0),
    ];
    assert_start_costs(bed_around(control), growth);
}
