use super::Goal::{Drained, Routed, Unrouted};
use super::*;
use crate::cluster::fixtures::{address, endpoints, pods, port, service, slice};

/// The wait is for pod 1. `pod` is its state now, and empty if it is gone.
fn subject(goal: Goal, pod: &str, listed: Slice) -> Subject {
    let mut subject = Subject::new(goal, "shop", pods("1").remove(0));
    subject.update(pods(pod).pop(), vec![service()], vec![listed]);
    subject
}

fn listings(agent: &str) -> Vec<api::Listing> {
    let listing = |endpoint| api::Listing {
        service: "shop/web".into(),
        port: port(),
        endpoint,
    };
    endpoints(agent).into_iter().map(listing).collect()
}

fn show(finding: Finding) -> String {
    match finding {
        Finding::Holds(why) => why,
        other => format!("{other:?}"),
    }
}

#[test]
fn the_api_must_agree_before_any_node_counts() {
    for (goal, pod, listed, expected) in [
        (Routed, "1", "1", ""),
        (
            Routed,
            "1",
            "2",
            "shop/web selects it, and no slice lists it",
        ),
        (
            Routed,
            "1 unready",
            "1 unready",
            "a slice of shop/web lists it as not ready",
        ),
        (Routed, "", "1", "the pod is gone"),
        (Unrouted, "1 deleting", "1 draining, 2", ""),
        (Unrouted, "", "", ""),
        (
            Unrouted,
            "1 unready",
            "1",
            "a slice of shop/web lists it as ready",
        ),
        (
            Drained,
            "1",
            "1 unready",
            "the pod is ready, and shop/web selects it",
        ),
    ] {
        let obstacle = subject(goal, pod, slice(listed)).obstacle();
        assert_eq!(
            obstacle.unwrap_or_default(),
            expected,
            "{goal} {pod} / {listed}"
        );
    }
}

#[test]
fn a_node_is_done_when_it_has_seen_the_slices_and_routes_accordingly() {
    const BEHIND: &str = "has not seen the latest slice of shop/web";
    const SUSPENDED: &str = "has suspended it in shop/web, for now";
    for (goal, listed, agent, expected) in [
        (Routed, "1", "1 Ready", "Done"),
        (Routed, "1 draining", "1 Fallback", "Done"),
        (Routed, "1", "1 OtherZone", "Exempt"),
        (Routed, "1", "1 NotReady", BEHIND),
        (Routed, "1", "", BEHIND),
        (Routed, "", "", "does not send to it"),
        (
            Routed,
            "1 unready",
            "1 NotReady",
            "does not send shop/web to it: not ready",
        ),
        (Unrouted, "1 unready", "1 NotReady", "Done"),
        (Unrouted, "1 draining", "1 Terminating", "Done"),
        (Unrouted, "", "", "Done"),
        (Unrouted, "", "1 Ready", "sends shop/web to it"),
        (Drained, "1 draining", "1 Fallback", "sends shop/web to it"),
        (Unrouted, "1 draining", "", BEHIND),
        (Unrouted, "1 unready", "1 Unknown", BEHIND),
        (Routed, "1", "1 Suspended", SUSPENDED),
        (Unrouted, "1 draining", "1 Suspended", SUSPENDED),
    ] {
        let finding =
            subject(goal, "1", slice(listed)).judge(Health::Healthy, true, &listings(agent));
        assert_eq!(show(finding), expected, "{goal} {listed} / {agent}");
    }
}

#[test]
fn an_agent_that_is_stale_or_behind_with_the_kernel_is_never_done() {
    for (goal, listed, agent) in [(Routed, "1", "1 Ready"), (Unrouted, "", "")] {
        for (health, applied) in [
            (Health::Stale, true),
            (Health::Starting, true),
            (Health::Stuck, true),
            (Health::Healthy, false),
        ] {
            let subject = subject(goal, "1", slice(listed));
            assert!(subject.judge(health, applied, &listings(agent)).holds());
        }
    }
}

#[test]
fn a_ready_pod_that_has_inherited_the_address_is_not_this_one() {
    for (listed, expected) in [("1", "Done"), ("1 unready", "sends shop/web to it")] {
        let mut successor = slice(listed);
        successor.endpoints[0].pod.as_mut().unwrap().uid = "successor".into();
        let subject = subject(Unrouted, "", successor);
        assert_eq!(subject.obstacle(), None);
        assert_eq!(
            show(subject.judge(Health::Healthy, true, &listings("1 Ready"))),
            expected
        );
    }
}

#[test]
fn every_open_connection_holds_up_a_drain() {
    for (pod, traits, omitted, holds) in [
        ("1", "replied", 0, true),
        ("1", "replied direct", 0, true),
        ("1", "", 0, true),
        ("1", "direct", 0, false),
        ("1", "replied closed", 9, false),
        ("1", "replied closing", 9, false),
        ("1 host", "replied", 0, true),
        ("1 host", "replied direct ssh", 0, false),
        ("1 host", "replied direct ssh", 9, true),
    ] {
        let port = if traits.contains("ssh") { 22 } else { 8080 };
        let endpoint = SocketAddr::new(address("1").ip(), port);
        let flow = api::Flow {
            protocol: "TCP".into(),
            source: address("9"),
            destination: if traits.contains("direct") {
                endpoint
            } else {
                address("100")
            },
            endpoint,
            replied: traits.contains("replied"),
            masqueraded_as: None,
            closing: traits.contains("closing"),
            closed: traits.contains("closed"),
        };
        let flows = api::Flows {
            flows: vec![flow],
            omitted,
        };
        let finding = subject(Drained, pod, slice("1 stopped")).judge_flows(&[flows]);
        assert_eq!(finding.holds(), holds, "{pod} {traits} {omitted}");
    }
}

#[test]
fn a_ready_pod_can_be_drained_by_the_weight_of_a_slice_that_is_written_by_hand() {
    let (mut by_hand, mut listed) = (service(), slice("1"));
    by_hand.selector.clear();
    listed.endpoints[0].has_zero_weight = true;
    let mut subject = Subject::new(Unrouted, "shop", pods("1").remove(0));
    subject.update(pods("1").pop(), vec![by_hand], vec![listed]);
    assert_eq!(subject.obstacle(), None);
    for (agent, expected) in [
        ("1 Ready", "sends shop/web to it"),
        ("1 ZeroWeight", "Done"),
    ] {
        let finding = subject.judge(Health::Healthy, true, &listings(agent));
        assert_eq!(show(finding), expected);
    }
}
