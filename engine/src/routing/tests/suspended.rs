//! What a suspension does to the pools.

use super::*;

fn target(host: &str) -> Target {
    let ip = ip(&format!("10.1.0.{host}"));
    Target { ip, port: 8080 }
}

fn with_suspended(endpoints: &str, hosts: &str) -> Routing {
    let mut routing = routing();
    routing.apply(put_service("web", service("10.96.0.1")));
    let port = routing
        .apply(put_slice("s", slice("web", endpoints)))
        .remove(0)
        .port;
    for host in hosts.split(' ') {
        routing.set_suspended(&port, target(host), true);
    }
    routing
}

#[test]
fn a_suspension_comes_before_hints_keeps_to_the_node_and_empties_no_pool() {
    for (endpoints, suspended, cluster, local) in [
        ("1, 2, 3", "1 3", "2", ""),
        ("1, 2", "1 2", "1 2", ""),
        ("1, 2 draining", "1", "2", ""),
        ("1, 2 draining", "1 2", "1", ""),
        ("1 draining, 2 unready", "1 2", "1", ""),
        ("1 east, 2 east, 3 west", "1", "2", ""),
        ("1 east, 2 west", "1", "2", ""),
        (
            "1 for-us east, 2 for-others east, 3 for-others west",
            "1",
            "2",
            "",
        ),
        ("1 here, 2 here, 3", "1", "2 3", "2"),
        ("1 here, 2", "1", "2", "1"),
    ] {
        let routing = with_suspended(endpoints, suspended);
        assert_eq!(
            members(&routing),
            [cluster, local],
            "{endpoints} without {suspended}"
        );
    }
}

#[test]
fn only_news_of_the_endpoint_itself_ends_a_suspension() {
    for (endpoints, cluster) in [("1, 2, 3", "2 3"), ("1 here, 2", "1 2")] {
        let mut routing = with_suspended("1, 2", "1");
        routing.apply(put_slice("s", slice("web", endpoints)));
        assert_eq!(members(&routing)[0], cluster, "{endpoints}");
    }
}

#[test]
fn a_suspended_endpoint_is_lost_again_when_it_leaves_the_local_pool() {
    for (endpoints, is_lost) in [
        ("2", true),
        ("1 here, 2, 3 here", true),
        ("1 here, 2, 3", false),
    ] {
        let mut routing = with_suspended("1 here, 2", "1");
        let changes = routing.apply(put_slice("s", slice("web", endpoints)));
        assert_eq!(changes[0].loses_endpoint(), is_lost, "{endpoints}");
    }
}
