//! From what was seen to the receipt.

mod story;

use std::fs;

use expect_test::expect_file;
use itertools::Itertools;
use serde_json::{Value, json};
use sluice_proto::admin::Pool;

use self::story::Story;
use super::receipt::file::{self, Files};
use super::receipt::format::{Cause, Receipt};
use crate::terminal::Report;

/// Pod 1 goes at 5 s, and exits at once. Its last node follows after 0.4 s.
const ABRUPT: &str = "
    2000 pod 10
    2000 slice 1, 2, 10
    5000 pod 1 deleting
    5010 stopping 1
    5050 exit 1 0
    5100 slice 1 draining, 2, 10
    5200 node a 1 Terminating
    5400 node b 1 Terminating
    6000 gone 1
";

/// Pod 1 goes at 5 s, and is killed 10 s later.
const STUBBORN: &str = "
    5000 pod 1 deleting
    5100 slice 1 draining, 2
    5200 node a 1 Terminating
    15100 exit 1 137
    16000 gone 1
";

/// The only pod goes at 5 s, and the next is ready at 12 s.
const ALONE: &str = "
    5000 pod 1 deleting
    5050 exit 1 0
    5100 slice 1 draining
    6000 slice 1 stopped
    6100 node a 1 Stopped
    6500 gone 1
    12000 pod 10
    12000 slice 10
";

/// The receipt of a real drill, as the first release stored it.
const VERSION_1: &str = include_str!("tests/receipt-1.json");

fn receipt(pods: &str, lines: &[&str]) -> Receipt {
    Story::of(pods, &lines.join("\n")).receipt()
}

#[test]
fn the_roll_waits_for_clean_traffic_that_reaches_the_deployment() {
    let (url, header) = ("--url http://a", "--url http://a --pod-header x-pod");
    for (flags, line, answered_until, now, expected) in [
        ("", "100 short 1 accepted 101", 2000, 2100, "roll"),
        // The oldest request under way began at 0.2 s.
        ("", "100 short 1 accepted 101", 200, 4000, "wait"),
        (
            "",
            "100 short 1 accepted 101\n200 short 1 timeout 5200",
            6000,
            6000,
            "wait",
        ),
        (
            "",
            "19000 short 1 errorStatus 19001 status=404",
            20_000,
            20_000,
            "the status is 404",
        ),
        (
            "",
            "100 short 1 accepted 101 status=302",
            2000,
            2100,
            "roll",
        ),
        (
            "",
            "0 pod 10\n100 short 10 accepted 101",
            20_000,
            20_000,
            "web-10 answers",
        ),
        ("", "100 slow 1 accepted 400", 500, 500, "answers in 300 ms"),
        (
            url,
            "100 short ? accepted 101 status=200",
            2000,
            2100,
            "roll",
        ),
        (
            url,
            "100 short ? accepted 101 status=308",
            20_000,
            20_000,
            "the redirect 308",
        ),
        (
            header,
            "100 short ? accepted 101 header=10.1.0.1:8080",
            2000,
            2100,
            "roll",
        ),
        (
            header,
            "100 short ? accepted 101 header=api-1",
            20_000,
            20_000,
            "is no pod of",
        ),
        (
            header,
            "100 short ? accepted 101",
            20_000,
            20_000,
            "have no header x-pod",
        ),
    ] {
        let seen = match Story::of("1", line).baseline(flags, answered_until, now) {
            None => "wait".to_owned(),
            Some(Ok(())) => "roll".to_owned(),
            Some(Err(why)) => why.replace("no rollout was begun", ""),
        };
        assert!(seen.contains(expected), "{line}: {seen}");
    }
}

#[test]
fn a_delay_helps_a_cut_request_only_on_a_new_connection() {
    for (request, helps) in [
        ("4900 short 1 reset 5060", true),
        ("4900 slow 1 reset 5060 opened=1", false),
    ] {
        let advice = receipt("1, 2", &[ABRUPT, request]).advice;
        assert_eq!(advice.no_delay_helps.is_empty(), helps, "{request}");
    }
}

#[test]
fn each_failure_gets_its_cause() {
    for (story, request, expected) in [
        (ABRUPT, "5150 short 1 refused 5151", "routingLagged"),
        (ABRUPT, "5040 short 1 reset 5060", "routingLagged"),
        (
            ABRUPT,
            "5150 short 1 timeout 10150 unconnected",
            "routingLagged",
        ),
        (ABRUPT, "5020 short 1 errorStatus 5021", "routingLagged"),
        // The kubelet can be quicker than the plugin's watch.
        (ABRUPT, "4990 short 1 refused 4991", "routingLagged"),
        (ABRUPT, "4900 short 1 reset 5060", "exitedWithWork"),
        (
            ABRUPT,
            "5020 slow 1 reset 5060 opened=100",
            "exitedWithWork",
        ),
        (
            ABRUPT,
            "5150 persistent 1 refused 5151 lost=5060",
            "couldNotReconnect routingLagged",
        ),
        (
            ABRUPT,
            "5020 persistent 1 errorStatus 5021 opened=100",
            "unknown",
        ),
        (ABRUPT, "2100 short 10 errorStatus 2101", "readyTooEarly"),
        (ABRUPT, "20000 short 10 refused 20001", "readyTooEarly"),
        (
            ABRUPT,
            "8000 pod 3\n8100 short 3 errorStatus 8101",
            "readyTooEarly",
        ),
        (
            ABRUPT,
            "2500 short 10 accepted 2501\n20000 short 10 refused 20001",
            "unknown",
        ),
        (ABRUPT, "5150 short 2 errorStatus 5151", "unknown"),
        (ABRUPT, "5150 short ? errorStatus 5151", "unknown"),
        (ABRUPT, "5150 direct 1 refused 5151", "unknown"),
        (STUBBORN, "14000 slow 1 reset 15100 opened=100", "killed"),
        (STUBBORN, "5100 short 1 reset 15100", "killed"),
        (
            "5000 pod 1 deleting\n5050 exit 1 0 agent\n15100 exit 1 137",
            "14000 slow 1 reset 15100 opened=100",
            "killed",
        ),
        (ABRUPT, "9000 short 1 timeout 14000 unconnected", "unknown"),
        (
            "5050 exit 1 137",
            "5000 short 1 reset 5060",
            "exitedWithWork",
        ),
        (ALONE, "5500 short 1 refused 5501", "noEndpoint"),
        (ALONE, "8000 short ? refused 8001", "noEndpoint"),
        (ALONE, "12050 short ? refused 12051", "noEndpoint"),
        (
            ALONE,
            "8000 persistent ? refused 8001 lost=5060",
            "couldNotReconnect noEndpoint",
        ),
        (ALONE, "20000 short ? refused 20001", "unknown"),
        (
            ALONE,
            "20000 short ? refused 20001\n21000 node a 10 Ready",
            "noEndpoint",
        ),
    ] {
        let pods = if story == ALONE { "1" } else { "1, 2" };
        let failure = receipt(pods, &[story, request]).failures.remove(0);
        let causes = json!([failure.cause, failure.underlying_cause]);
        let causes = causes
            .as_array()
            .unwrap()
            .iter()
            .filter_map(Value::as_str)
            .join(" ");
        assert_eq!(causes, expected, "{request}: {failure:?}");
        assert!(!failure.evidence.is_empty(), "{request}");
    }
}

/// The client and pod 1 are on the node `a`, and pod 2 is on `b`.
#[test]
fn only_the_pool_of_the_cluster_ip_says_where_the_clients_node_sent() {
    use Cause::{NoEndpoint, RoutingLagged, Unknown};
    let fallback = "5000 pod 1 deleting\n5100 slice 1 draining, 2\n5200 node a 1 Terminating";
    let stopped = "9000 slice 1 stopped, 2\n9100 node a 1 Stopped Local";
    let lagging = "5000 pod 1 deleting\n5100 slice 1 draining, 2\n5200 node a 1 Terminating Local";
    for (pool, lines, expected) in [
        // The Cluster pool drops pod 1 at once. The Local pool has no other, and keeps it.
        (
            Pool::Local,
            [fallback, stopped, "7000 short 1 refused 7001"],
            NoEndpoint,
        ),
        // Pod 2 is ready, but the node never sends to it.
        (
            Pool::Local,
            [fallback, stopped, "12000 short ? timeout 17000 unconnected"],
            NoEndpoint,
        ),
        // The node had long stopped sending to pod 1 for the client, if not for outside clients.
        (
            Pool::Cluster,
            [fallback, stopped, "7000 short 1 refused 7001"],
            Unknown,
        ),
        // The Local pool dropping pod 1 does not show that the Cluster pool did.
        (
            Pool::Cluster,
            [lagging, "", "7000 short 1 refused 7001"],
            RoutingLagged,
        ),
    ] {
        let mut story = Story::of("1, 2", &format!("0 pod 2 on b\n{}", lines.join("\n")));
        story.metadata.pool = pool;
        let failure = story.receipt().failures.remove(0);
        assert_eq!(failure.cause, expected, "{pool:?} {lines:?}: {failure:?}");
    }
}

#[test]
fn a_forced_exit_fails_the_drill_and_a_direct_request_does_not() {
    for (story, request, passed) in [
        (ABRUPT, "100 short 1 accepted 101", true),
        (ABRUPT, "5050 persistent 1 retried 5051 opened=1", true),
        (
            ABRUPT,
            "100 short 1 accepted 101\n5150 direct 1 refused 5151",
            true,
        ),
        (ABRUPT, "5150 short 1 refused 5151", false),
        (STUBBORN, "100 short 1 accepted 101", false),
    ] {
        assert_eq!(
            receipt("1, 2", &[story, request]).passed,
            passed,
            "{request}"
        );
    }
}

#[test]
fn a_drill_passes_only_if_a_request_is_known_to_have_reached_the_deployment() {
    for (request, verdict) in [
        ("100 short ? accepted 101 header=web-1", "PASSED"),
        ("100 short ? accepted 101", "INCONCLUSIVE"),
        ("100 short ? accepted 101 header=ingress-1", "INCONCLUSIVE"),
        (
            "100 short ? accepted 101\n200 direct 1 accepted 201",
            "INCONCLUSIVE",
        ),
        ("", "INCONCLUSIVE"),
        ("100 short ? refused 101", "FAILED"),
    ] {
        let receipt = receipt("1, 2", &[ABRUPT, request]);
        let stored = json!(receipt);
        assert_eq!(stored["passed"], verdict == "PASSED", "{request}");
        let is_inconclusive = stored["inconclusive"] == true;
        assert_eq!(is_inconclusive, verdict == "INCONCLUSIVE", "{request}");
        assert!(receipt.page().to_string().starts_with(verdict), "{request}");

        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("out");
        Files::at(&prefix).unwrap().write(&receipt).unwrap();
        let page = fs::read_to_string(prefix.with_extension("html")).unwrap();
        assert!(page.contains(&format!(">{verdict}</span>")), "{request}");
    }
}

#[test]
fn a_stored_pass_that_reached_no_pod_of_the_deployment_opens_as_inconclusive() {
    let mut stored: Value = serde_json::from_str(VERSION_1).unwrap();
    stored["passed"] = true.into();
    assert!(file::parse(&stored.to_string()).unwrap().passed);
    for pod in stored["pods"].as_array_mut().unwrap() {
        pod["role"] = "other".into();
    }
    let receipt = file::parse(&stored.to_string()).unwrap();
    assert!(receipt.inconclusive && !receipt.passed);
}

#[test]
fn the_gap_runs_to_the_last_node_and_leaves_out_what_no_delay_would_change() {
    let unready = "1000 slice 1 unready, 2\n1100 node a 1 NotReady\n5000 pod 1 deleting";
    for (pods, lines, gaps, lower_bound) in [
        ("1, 2", &[ABRUPT][..], "0.40", false),
        ("1, 2", &[ABRUPT, "100 lost c"], "0.40", true),
        (
            "1, 2",
            &[
                ABRUPT,
                "7000 pod 2 deleting\n7500 slice 10\n10000 node a 2 Removed",
            ],
            "0.40 3.00",
            false,
        ),
        (
            "1, 2",
            &["4900 slice 1 draining, 2\n5000 pod 1 deleting\n5400 node a 1 Terminating"],
            "0.50",
            false,
        ),
        ("1", &[ALONE], "", false),
        ("1, 2", &[unready], "", false),
        ("1, 2", &["5000 pod 1 deleting"], "", false),
    ] {
        let advice = receipt(pods, lines).advice;
        let seen = advice
            .gap_seconds
            .iter()
            .map(|gap| format!("{gap:.2}"))
            .join(" ");
        assert_eq!(
            (&*seen, advice.lower_bound),
            (gaps, lower_bound),
            "{lines:?}"
        );
        assert_eq!(advice.shutdown.is_some(), !gaps.is_empty());
    }
}

#[test]
fn an_exit_is_no_earlier_than_the_last_accepted_request() {
    for (request, earliest) in [("", 5000), ("5040 short 1 accepted 5041", 5040)] {
        let exit = receipt("1, 2", &[ABRUPT, request]).pods[0].exits[0].at;
        let millis = [exit.earliest, exit.latest].map(|at| at.as_millisecond());
        assert_eq!(millis, [earliest, 5550]);
    }
}

#[test]
fn a_rate_that_was_not_reached_is_a_caveat() {
    for (rate, caveats) in [(2, 0), (3, 1)] {
        let mut story = Story::of("1", "0 short 1 accepted 1\n1000 short 1 accepted 1001");
        story.metadata.settings.rate = rate;
        assert_eq!(story.receipt().caveats.len(), caveats);
    }
}

#[test]
fn an_address_that_is_used_again_belongs_to_each_pod_in_turn() {
    let reuse = "
        7000 pod 11 with 1
        7500 node c 1 Removed
        8000 node a 1 Ready
        100 short 1 accepted 101
        9000 short 1 accepted 9001
    ";
    let receipt = receipt("1, 2", &[ABRUPT, reuse]);
    let pods = receipt
        .operations
        .iter()
        .flat_map(|operation| &operation.pod);
    assert_eq!(pods.collect_vec(), ["uid-1", "uid-11"]);
    let nodes = |uid| {
        let pod = receipt.pods.iter().find(|pod| pod.uid == uid).unwrap();
        pod.routing.iter().map(|routing| &routing.node).join("")
    };
    assert_eq!([nodes("uid-1"), nodes("uid-11")], ["abc", "a"]);
}

#[test]
fn a_stored_receipt_opens_whole_and_reads_the_same() {
    let receipt = file::parse(VERSION_1).unwrap();
    assert_eq!(
        json!(receipt),
        serde_json::from_str::<Value>(VERSION_1).unwrap()
    );
    expect_file!["tests/receipt-1.txt"].assert_eq(&receipt.page().to_string());
}

#[test]
fn a_receipt_is_read_as_people_save_it_or_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let utf16 = format!("\u{feff}{VERSION_1}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let newer = json!({"kind": "SluiceDrillReceipt", "version": 2});
    for (bytes, complaint) in [
        (
            format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")).into_bytes(),
            "",
        ),
        (utf16, ""),
        (newer.to_string().into(), "it has version 2"),
        (br#"{"kind": "Pod"}"#.into(), "it is no drill receipt"),
        (b"<!DOCTYPE html>".into(), "it is no receipt in JSON"),
    ] {
        let path = folder.path().join("receipt.json");
        fs::write(&path, bytes).unwrap();
        let error = file::read(&path).err().map(|error| error.to_string());
        assert_eq!(error.is_none(), complaint.is_empty(), "{error:?}");
        assert!(error.unwrap_or_default().contains(complaint), "{complaint}");
    }
}

/// Every string of the receipt that is no name of the format's own becomes markup.
#[test]
fn text_from_the_cluster_stays_text() {
    const HOSTILE: &str = "\"></title></svg><script>\u{202e}\u{1b}[2J";
    fn poison(receipt: &mut Value, pointer: &str) {
        match receipt.pointer(pointer).unwrap().clone() {
            Value::Array(items) => {
                (0..items.len().min(3)).for_each(|n| poison(receipt, &format!("{pointer}/{n}")))
            }
            Value::Object(fields) => fields
                .keys()
                .for_each(|key| poison(receipt, &format!("{pointer}/{key}"))),
            Value::String(text) if !pointer.ends_with("/uid") && !pointer.ends_with("/pod") => {
                *receipt.pointer_mut(pointer).unwrap() = HOSTILE.into();
                if serde_json::from_value::<Receipt>(receipt.clone()).is_err() {
                    *receipt.pointer_mut(pointer).unwrap() = text.into();
                }
            }
            _ => {}
        }
    }
    let mut stored: Value = serde_json::from_str(VERSION_1).unwrap();
    stored["caveats"] = json!([""]);
    stored["operations"].as_array_mut().unwrap().truncate(3);
    poison(&mut stored, "");
    let receipt: Receipt = serde_json::from_value(stored).unwrap();
    let folder = tempfile::tempdir().unwrap();
    Files::at(&folder.path().join("a.b.html"))
        .unwrap()
        .write(&receipt)
        .unwrap();
    let [page, json] =
        ["a.b.html", "a.b.json"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script"));
    for text in [page, json, receipt.page().to_string()] {
        assert!(!text.contains(['\u{202e}', '\u{1b}']));
    }
}

#[test]
fn requests_that_failover_saved_are_counted_and_shorten_no_delay() {
    let requests = "
        1000 short 1 accepted 1001
        5060 short 2 accepted 5075 tried=1
        5070 short 2 accepted 5085 tried=1
        5080 short 2 accepted 5081";
    let saved = receipt("1, 2", &[ABRUPT, "5061 node a 1 Suspended", requests]);
    assert!(saved.passed);
    assert_eq!(saved.saved_by_failover, Some(2));
    assert_eq!(saved.operations[1].pod.as_deref(), Some("uid-2"));
    let text = saved.page().to_string();
    assert!(text.contains("Saved by failover"), "{text}");
    assert!(text.contains("The preStop delay is still needed"), "{text}");

    // An attempt is also drawn anew when the API withdraws its endpoint.
    let without = receipt("1, 2", &[ABRUPT, requests]);
    assert_eq!(without.saved_by_failover, None);
    assert_eq!(saved.advice.gap_seconds, without.advice.gap_seconds);
    assert!(saved.advice.shutdown.is_some());
}

#[test]
fn a_repeated_syn_that_reaches_a_retiring_pod_is_late_whenever_it_was_opened() {
    let request = "2000 short 1 timeout 12000 unconnected tried=2";
    let failures = receipt("1, 2", &[ABRUPT, request]).failures;
    assert_eq!(failures[0].cause, Cause::RoutingLagged);
}
