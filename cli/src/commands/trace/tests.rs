//! Scripts of what is seen, a line each: the time in milliseconds, the source, and the news.
//!
//! ```text
//! 10 pod 1 unready deleting exited@2000     the stamp is by node a's clock
//! 20 slice 7 1 draining, 2                  the version comes first
//! 30 a 7 1 Terminating                      node a commits version 7, ± 1 ms
//! ```

use expect_test::expect;
use itertools::Itertools;
use serde_json::{from_value, json};

use super::exit::Order;
use super::report::{Account, Cause, Line, Totals};
use super::timeline::Timeline;
use crate::clock::{Offset, at};
use crate::cluster::fixtures::{address, items, pods, probe, service, slice, suspension};
use crate::cluster::pod::{Exit, Obstacle};
use crate::cluster::slice::Slice;
use crate::cluster::watch::{ServiceUpdate, Update};
use crate::fleet::journal::{Gap, News};
use crate::terminal::Report;

/// Node a is a minute ahead, and the others a minute behind.
fn skew(node: &str) -> i64 {
    if node == "a" { 60_000 } else { -60_000 }
}

fn offset(node: &str, now: i64) -> Offset {
    Offset::sample(at(now - 1), at(now + skew(node)), at(now + 1))
}

fn pod_update(text: &str) -> ServiceUpdate {
    let mut pod = pods(text).remove(0);
    pod.deployment = Some("web".into());
    if text.contains("probed") {
        let container = "app".to_owned();
        pod.obstacle = Some(Obstacle::Probe { container });
        pod.readiness_probes = vec![probe()];
    } else if text.contains("overruled") {
        pod.obstacle = Some(Obstacle::NodeNotReady);
    }
    if let Some((_, stamp)) = text.split_once("exited@") {
        let finished = Some(at(stamp.parse().unwrap()));
        let (container, code) = ("app".to_owned(), 0);
        (pod.running, pod.exits) = (
            false,
            vec![Exit {
                has_run: true,
                container,
                code,
                finished,
            }],
        );
    }
    ServiceUpdate::Pod(if text.contains("gone") {
        Update::Deleted(pod)
    } else {
        Update::Put(pod)
    })
}

fn entry(node: &str, now: i64, version: &str, moves: &str) -> News {
    let moves = items(moves).map(|(number, reason)| {
        let (address, entered) = (address(number), reason == "Ready");
        json!({"portName": "http", "protocol": "TCP", "family": "IPv4", "pool": "Cluster",
               "address": address, "entered": entered, "reason": reason})
    });
    let entry = json!({
        "sequence": 0, "service": "shop/web", "wrote": true, "rerouted": false, "omittedMoves": 0,
        "object": {"kind": "EndpointSlice", "name": "shop/web-abc", "resourceVersion": version, "deleted": false},
        "received": at(now + skew(node) - 1), "applied": at(now + skew(node)), "moves": moves.collect_vec(),
    });
    News::Entry(from_value(entry).unwrap(), offset(node, now))
}

/// Pods 1 and 2 are ready at first.
fn play(nodes: &[&str], script: &str) -> Vec<Line> {
    let follow = |&node: &&str| (node.to_owned(), News::Following(offset(node, 0)));
    let nodes = nodes.iter().map(follow);
    let mut timeline = Timeline::new(at(0), &service(), pods("1, 2"), vec![slice("1, 2")], nodes);
    let mut lines = Vec::new();
    for line in script
        .split([';', '\n'])
        .map(str::trim)
        .filter(|line| !line.is_empty())
    {
        let (now, source, news) = line.splitn(3, ' ').collect_tuple().unwrap();
        let (now, (version, rest)) = (
            now.parse().unwrap(),
            news.split_once(' ').unwrap_or((news, "")),
        );
        lines.extend(timeline.due(at(now)));
        let (uid, message) = ("uid-1".to_owned(), news.to_owned());
        match source {
            "pod" => timeline.see(at(now), pod_update(news)),
            "probe" => timeline.see(at(now), ServiceUpdate::Event { uid, message }),
            "slice" => {
                let slice = Slice {
                    version: version.into(),
                    ..slice(rest)
                };
                timeline.see(at(now), ServiceUpdate::Slice(Update::Put(slice)));
            }
            "watch" => timeline.see(at(now), ServiceUpdate::Pod(Update::Interrupted(message))),
            node if news == "missed" => {
                timeline.hear(at(now), node.into(), News::Gap(Gap::Missed(3)))
            }
            node if version == "suspends" => {
                let News::Entry(mut entry, offset) =
                    entry(node, now, "", &format!("{rest} Suspended"))
                else {
                    unreachable!();
                };
                entry.object = None;
                entry.suspension = Some(Box::new(suspension(rest, now + skew(node))));
                timeline.hear(at(now), node.into(), News::Entry(entry, offset));
            }
            node => timeline.hear(at(now), node.into(), entry(node, now, version, rest)),
        }
    }
    lines.extend(timeline.due(at(1_000_000)));
    lines.extend(timeline.finish());
    lines
}

fn text(lines: &[Line]) -> String {
    lines.iter().map(Line::page).join("")
}

fn accounts(lines: &[Line]) -> impl Iterator<Item = &Account> {
    lines.iter().filter_map(|line| match line {
        Line::Change(account) if account.over => Some(&**account),
        _ => None,
    })
}

fn totals(lines: &[Line]) -> [usize; 3] {
    let mut totals = Totals::default();
    lines.iter().for_each(|line| totals.add(line));
    [totals.changes, totals.flagged, totals.unconfirmed]
}

#[test]
fn a_failed_probe_is_followed_to_each_kernel() {
    let script =
        "100 probe Readiness probe failed: \x1b[2J; 110 pod 1 unready; 130 slice 7 1 unready, 2
                  133 b 7 1 NotReady; 135 a 7 1 NotReady";
    let lines = play(&["a", "b"], script);
    assert_eq!(totals(&lines), [1, 0, 0]);
    expect![[r#"

        #1 web-1 turned unready at 00:00:00.100 UTC
        UID uid-1, 10.1.0.1 on a
        AT                 TOOK     ACTOR             HOP
        0.00 ms            -        kubelet           Readiness probe failed: \u{1b}[2J
        10.0 ms            10.0 ms  kubelet           set Ready to false
        30.0 ms            20.0 ms  slice controller  listed it as not ready in web-abc, version 7
        32.0 ms ± 1.00 ms  2.00 ms  b                 received the slice
        33.0 ms ± 1.00 ms  1.00 ms  b                 committed: stops sending to it (not ready)
        34.0 ms ± 1.00 ms  4.00 ms  a                 received the slice
        35.0 ms ± 1.00 ms  1.00 ms  a                 committed: stops sending to it (not ready)
    "#]]
    .assert_eq(&text(&lines));
}

#[test]
fn a_deletion_is_printed_when_it_is_routed_and_again_when_it_has_exited() {
    let script = "100 pod 1 deleting; 120 slice 7 1 draining, 2; 123 a 7 1 Terminating; 125 b 7 1 Terminating
                  5400 pod 1 unready deleting exited@65000; 5420 slice 8 1 stopped, 2; 5423 a 8; 5424 b 8
                  5900 pod 1 unready deleting gone exited@65000; 5920 slice 9 2";
    let lines = play(&["a", "b"], script);
    assert_eq!(totals(&lines), [1, 0, 0]);
    expect![[r#"

        #1 web-1 was deleted at 00:00:00.100 UTC
        UID uid-1, 10.1.0.1 on a
        AT                 TOOK     ACTOR             HOP
        0.00 ms            -        API client        deleted the pod
        20.0 ms            20.0 ms  slice controller  listed it as terminating and serving in web-abc, version 7
        22.0 ms ± 1.00 ms  2.00 ms  a                 received the slice
        23.0 ms ± 1.00 ms  1.00 ms  a                 committed: stops sending to it (terminating, and another is ready)
        24.0 ms ± 1.00 ms  4.00 ms  b                 received the slice
        25.0 ms ± 1.00 ms  1.00 ms  b                 committed: stops sending to it (terminating, and another is ready)
        No exit has been reported yet.

        #1 web-1 was deleted at 00:00:00.100 UTC, continued
        UID uid-1, 10.1.0.1 on a
        AT                TOOK     ACTOR             HOP
        5.10 s ± 201 ms   5.10 s   container app     exited with code 0
        5.30 s            201 ms   kubelet           set Ready to false
        5.32 s            20.0 ms  slice controller  listed it as terminating, not serving in web-abc, version 8
        5.32 s ± 1.00 ms  4.00 ms  2 nodes           applied it, with no change for this pod
        5.80 s            5.80 s   API server        removed the pod
        Every node had stopped sending to the pod before app exited, by at least 4.87 s.
    "#]].assert_eq(&text(&lines));
}

#[test]
fn what_was_not_observed_is_unknown() {
    let script = "100 pod 1 unready; 130 slice 7 1 unready, 2; 135 a 7 1 NotReady; 140 b missed
                  20000 watch reset; 20100 pod 1";
    let lines = play(&["a", "b"], script);
    assert_eq!(totals(&lines), [2, 0, 2]);
    expect![[r#"
        b: 3 journal entries were dropped unread

        #1 web-1 turned unready at 00:00:00.100 UTC
        UID uid-1, 10.1.0.1 on a
        AT                 TOOK     ACTOR             HOP
        unknown            -        kubelet           no Event told of a failed probe
        0.00 ms            -        kubelet           set Ready to false
        30.0 ms            30.0 ms  slice controller  listed it as not ready in web-abc, version 7
        34.0 ms ± 1.00 ms  4.00 ms  a                 received the slice
        35.0 ms ± 1.00 ms  1.00 ms  a                 committed: stops sending to it (not ready)
        unknown            -        b                 was not seen to apply it
        a watch was interrupted: reset

        #2 web-1 turned ready at 00:00:20.100 UTC
        UID uid-1, 10.1.0.1 on a
        AT       TOOK  ACTOR             HOP
        0.00 ms  -     kubelet           set Ready to true
        unknown  -     slice controller  no slice has followed
        A watch was interrupted, so the API's hops may have been seen late.
    "#]]
    .assert_eq(&text(&lines));
}

#[test]
fn an_exit_is_put_in_order_with_the_last_commit_only_when_that_is_certain() {
    const DELETED: &str = "100 pod 1 deleting; 120 slice 7 1 draining, 2; 123 a 7 1 Terminating";
    const EXITED: &str =
        "2400 pod 1 unready deleting exited@62000; 2420 slice 8 1 stopped, 2; 2423 a 8";
    let deleted = |before: &str, after: &str| format!("{DELETED}; {before}; {EXITED}; {after}");
    for (script, order, nodes) in [
        (deleted("1990 b 7 1 Terminating", "2424 b 8"), Order::UnroutedFirst, ""),
        // It never sent to the pod, as under a Local policy.
        (deleted("125 b 7", "2424 b 8"), Order::UnroutedFirst, ""),
        (deleted("1999 b 7 1 Terminating", "2424 b 8"), Order::TooCloseToCall, "b"),
        (deleted("2300 b 7 1 Terminating", "2424 b 8"), Order::TooCloseToCall, "b"),
        (deleted("", "2500 b 7 1 Terminating; 2501 b 8"), Order::ExitedWhileRouted, "b"),
        // The pod was its fallback until it stopped.
        (deleted("125 b 7", "2424 b 8 1 Stopped"), Order::ExitedWhileRouted, "b"),
        (deleted("", ""), Order::Unknown, "b"),
        (deleted("2100 b missed", "2424 b 8"), Order::Unknown, "b"),
        (deleted("200 b missed", "2424 b 8"), Order::UnroutedFirst, ""),
        (format!("{DELETED}; 125 b 7; 2400 pod 1 unready deleting exited@62000"), Order::Unknown, ""),
        ("2400 pod 1 unready exited@62000".into(), Order::ExitedWhileRouted, ""),
        // A crash. The clocks cannot tell, and the pod's watch is even behind, but the cause can.
        (
            "2398 slice 8 1 unready, 2; 2399 a 8 1 NotReady; 2399 b 8 1 NotReady; 2400 pod 1 unready exited@62000".into(),
            Order::ExitedWhileRouted,
            "a b",
        ),
        (
            "1 pod 1 unready; 2 slice 7 1 unready, 2; 3 a 7; 3 b 7; 20400 pod 1 unready exited@80000".into(),
            Order::AlreadyUnlisted,
            "",
        ),
    ] {
        let lines = play(&["a", "b"], &script);
        let findings = accounts(&lines).flat_map(|account| &account.exits);
        let findings = findings.map(|finding| (finding.order, finding.nodes.join(" ")));
        assert_eq!(findings.collect_vec(), [(order, nodes.to_owned())], "{script}");
    }
}

#[test]
fn without_its_nodes_clock_an_exit_is_never_cleared() {
    let script = "100 pod 1 deleting; 120 slice 7 1 draining, 2; 123 b 7 1 Terminating
                  9400 pod 1 unready deleting exited@69000; 9420 slice 8 1 stopped, 2; 9423 b 8";
    assert_eq!(totals(&play(&["b"], script)), [1, 0, 1]);
}

#[test]
fn news_is_sorted_into_changes_in_whatever_order_it_comes() {
    use Cause::{Listed, Ready, Unlisted, Unready};
    for (script, expected) in [
        (
            "1 a 7 1 NotReady; 2 slice 7 1 unready, 2; 3 pod 1 unready; 4 probe Readiness probe failed",
            vec![Unready],
        ),
        (
            "1 pod 1 unready; 2 pod 1; 3 slice 7 1 unready, 2; 4 slice 8 1, 2; 5 a 7; 6 a 8",
            vec![Unready, Ready],
        ),
        (
            "1 slice 7 1 unready, 2; 2 slice 8 1, 2; 3 pod 1 unready; 4 pod 1; 5 a 7; 6 a 8",
            vec![Unready, Ready],
        ),
        (
            "1 pod 1 unready; 2 pod 2 unready; 3 slice 7 1 unready, 2 unready; 4 a 7",
            vec![Unready, Unready],
        ),
        (
            "1 pod 3 unready; 2 slice 7 1, 2, 3 unready; 3 pod 3; 4 slice 8 1, 2, 3; 5 a 8",
            vec![Ready],
        ),
        ("1 slice 7 2, 9; 2 a 7", vec![Unlisted, Listed]),
    ] {
        let lines = play(&["a"], script);
        assert_eq!(
            accounts(&lines).map(|a| a.cause).collect_vec(),
            expected,
            "{script}"
        );
        assert_eq!(totals(&lines), [expected.len(), 0, 0], "{script}");
    }
}

#[test]
fn a_thousand_nodes_take_a_few_lines() {
    let names = (0..1000).map(|n| format!("n{n:03}")).collect_vec();
    let commits = (200..)
        .zip(&names[..990])
        .map(|(now, node)| format!("{now} {node} 7 1 NotReady"));
    let script = format!(
        "110 pod 1 unready; 130 slice 7 1 unready, 2; {}",
        commits.format("; ")
    );
    let lines = play(&names.iter().map(String::as_str).collect_vec(), &script);
    assert!(accounts(&lines).all(|account| account.hops.len() > 1990));
    expect![[r#"

        #1 web-1 turned unready at 00:00:00.110 UTC
        UID uid-1, 10.1.0.1 on a
        AT                 TOOK     ACTOR             HOP
        unknown            -        kubelet           no Event told of a failed probe
        0.00 ms            -        kubelet           set Ready to false
        20.0 ms            20.0 ms  slice controller  listed it as not ready in web-abc, version 7
        89.0 ms ± 1.00 ms  69.0 ms  n000              received the slice
        90.0 ms ± 1.00 ms  1.00 ms  n000              committed: stops sending to it (not ready)
        584 ms ± 1.00 ms   564 ms   n495              received the slice
        585 ms ± 1.00 ms   1.00 ms  n495              committed: stops sending to it (not ready)
        1.08 s ± 1.00 ms   1.06 s   n989              received the slice
        1.08 s ± 1.00 ms   1.00 ms  n989              committed: stops sending to it (not ready)
        1.08 s ± 1.00 ms   1.06 s   990 nodes         committed; above are the first, the median and the last
        unknown            -        10 nodes          were not seen to apply it: n990, n991, n992 and 7 more
    "#]].assert_eq(&text(&lines));
}

#[test]
fn a_suspension_is_told_by_the_plugins_clock_and_excuses_no_early_exit() {
    let script = "
        10000 pod 1 deleting
        11500 a suspends 1
        12000 pod 1 unready deleting exited@70000
        13000 slice 7 1 stopped, 2
        13010 a 7 1 Stopped";
    let lines = play(&["a"], script);
    expect![[r#"
        a: suspended 10.1.0.1:8080/TCP (web-1) at 00:00:11 UTC: it refused a probe
    "#]]
    .assert_eq(&text(&lines[..1]));
    assert_eq!(totals(&lines), [1, 1, 0]);
}

#[test]
fn a_frozen_pod_is_told_from_its_first_failed_probe() {
    let script = "1000 probe Readiness probe failed: a blip
                  21000 probe Readiness probe failed: timeout; 25000 probe Liveness probe failed
                  31000 probe (combined from similar events): Readiness probe failed: timeout
                  41000 pod 1 unready probed; 41002 probe Readiness probe failed: timeout
                  41020 slice 7 1 unready, 2; 41025 a 7 1 NotReady";
    expect![[r#"

        #1 web-1 turned unready at 00:00:21.000 UTC
        UID uid-1, 10.1.0.1 on a
        AT                TOOK     ACTOR             HOP
        0.00 ms           -        kubelet           Readiness probe failed: timeout
        20.0 s            20.0 s   kubelet           set Ready to false
        20.0 s            20.0 ms  slice controller  listed it as not ready in web-abc, version 7
        20.0 s ± 1.00 ms  4.00 ms  a                 received the slice
        20.0 s ± 1.00 ms  1.00 ms  a                 committed: stops sending to it (not ready)
        The probe has a period of 10 s, a timeout of 1 s and a failure threshold of 3. The fault began up to a period before the first failure.
    "#]].assert_eq(&text(&play(&["a"], script)));
}

#[test]
fn a_lost_nodes_pods_are_withdrawn_by_the_node_controller() {
    let script = "100 pod 1 unready overruled; 120 slice 7 1 unready, 2; 125 b 7 1 NotReady";
    expect![[r#"

        #1 web-1 turned unready at 00:00:00.100 UTC
        UID uid-1, 10.1.0.1 on a
        AT                 TOOK     ACTOR             HOP
        0.00 ms            -        node controller   set Ready to false, because the node a does not answer or is not ready
        20.0 ms            20.0 ms  slice controller  listed it as not ready in web-abc, version 7
        24.0 ms ± 1.00 ms  4.00 ms  b                 received the slice
        25.0 ms ± 1.00 ms  1.00 ms  b                 committed: stops sending to it (not ready)
    "#]].assert_eq(&text(&play(&["b"], script)));
}

#[test]
fn a_rollout_is_in_order_has_no_impossible_time_and_points_to_the_drill() {
    // The nodes hear before the plugin, the pods' watch is behind, and the stamps are cut down.
    let script = "1610 a 7 1 Terminating; 1612 b 7 1 Terminating; 1615 slice 7 1 draining, 2
                  1616 pod 1 deleting; 1700 pod 3; 1720 slice 8 1 draining, 2, 3; 1722 a 8 3 Ready
                  1723 b 8 3 Ready; 1900 pod 1 unready deleting exited@61000
                  1920 slice 9 1 stopped, 2, 3; 1921 a 9; 1922 b 9";
    let script = format!("{script}; 2800 watch reset");
    let lines = play(&["a", "b"], &script);
    let causes = accounts(&lines).map(|account| account.cause).collect_vec();
    assert_eq!(causes, [Cause::Deleted, Cause::Ready]);
    for account in accounts(&lines) {
        assert!(account.hops.iter().map(|hop| hop.at.unwrap()).is_sorted());
        assert!(
            account
                .hops
                .iter()
                .skip(1)
                .all(|hop| hop.took_seconds >= Some(0.0))
        );
    }
    let mut totals = Totals::default();
    lines.iter().for_each(|line| totals.add(line));
    expect![[r#"

        #1 web-1 was deleted at 00:00:01.609 UTC
        UID uid-1, 10.1.0.1 on a
        AT                 TOOK     ACTOR             HOP
        0.00 ms            -        API client        deleted the pod
        0.00 ms            0.00 ms  slice controller  listed it as terminating and serving in web-abc, version 7
        0.00 ms ± 1.00 ms  0.00 ms  a                 received the slice
        1.00 ms ± 1.00 ms  1.00 ms  a                 committed: stops sending to it (terminating, and another is ready)
        2.00 ms ± 1.00 ms  2.00 ms  b                 received the slice
        3.00 ms ± 1.00 ms  1.00 ms  b                 committed: stops sending to it (terminating, and another is ready)
        146 ms ± 146 ms    146 ms   container app     exited with code 0
        291 ms             146 ms   kubelet           set Ready to false
        311 ms             20.0 ms  slice controller  listed it as terminating, not serving in web-abc, version 9
        313 ms ± 1.00 ms   2.00 ms  2 nodes           applied it, with no change for this pod
        Too close to call: app may have exited while a, b still sent to it.

        2 changes: 0 with an exit while routed, 1 unconfirmed.
        Pods deleted: 1. Pods that turned ready: 1.
        A trace sees no requests. `kubectl sluice drill deploy/web` says which a rollout drops, and what to change.
    "#]].assert_eq(&(text(&lines[1..2]) + &text(&[Line::End(totals)])));
}
