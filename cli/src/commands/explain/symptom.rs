//! Signs that an endpoint does not work, although the API and the nodes agree about it.

use std::collections::HashSet;
use std::fmt;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use crate::clock::seconds;
use crate::cluster::event::is_of_readiness;
use crate::cluster::inventory::Objects;
use crate::cluster::pod::{Obstacle, Pod};
use crate::cluster::slice::State;
use crate::fleet::traffic::{Endpoints, Sum};
use crate::summary::names;

/// Fewer connections than this are no pile.
const PILE: u64 = 10;
/// Kubelets stamp whole seconds, by clocks that differ from the plugin's.
const CLOCK_SLACK_SECONDS: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    NodeLost,
    PileUp,
    ProbeFailing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Symptom {
    pub kind: Kind,
    /// An endpoint that is no pod has its address for a name.
    pods: Vec<String>,
    message: String,
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", names(&self.pods), self.message)
    }
}

/// `unreachable` are the nodes to which no port-forward could be opened.
pub fn symptoms(
    objects: &Objects,
    traffic: &Endpoints,
    unreachable: &HashSet<&str>,
    now: Timestamp,
) -> Vec<Symptom> {
    let pods = objects.pods.iter();
    let probes = pods.filter_map(|pod| failing_probe(pod, objects, now));
    let probes = probes.collect_vec();
    let mut symptoms = on_lost_nodes(objects, unreachable);
    symptoms.extend(pile_ups(objects, traffic, &probes));
    symptoms.extend(probes);
    symptoms
}

fn on_lost_nodes(objects: &Objects, unreachable: &HashSet<&str>) -> Vec<Symptom> {
    let pods = objects.pods.iter();
    let overruled = pods.filter(|pod| pod.obstacle == Some(Obstacle::NodeNotReady));
    let overruled: HashSet<_> = overruled.map(|pod| &pod.id.uid).collect();
    let mut lost = Vec::new();
    for endpoint in objects.service.listings(&objects.slices).into_values() {
        let pod = endpoint.identity();
        let Some(node) = &pod.node else { continue };
        let is_usable = endpoint.conditions.state() != State::Unusable;
        let message = match (unreachable.contains(&**node), overruled.contains(&pod.uid)) {
            (true, false) if is_usable => {
                format!("on the node {node}, which does not answer, and the API has yet to notice")
            }
            (true, true) => format!(
                "on the node {node}, which does not answer; the node controller has set Ready to false"
            ),
            (false, true) => format!(
                "on the node {node}, which is not ready; the node controller has set Ready to false"
            ),
            (_, false) => continue,
        };
        lost.push((message, pod.name));
    }
    let by_message = lost.into_iter().sorted().dedup().into_group_map();
    let symptom = |(message, pods)| Symptom {
        kind: Kind::NodeLost,
        pods,
        message,
    };
    by_message.into_iter().sorted().map(symptom).collect()
}

/// Only of a pod that is still ready, and only since it has been.
fn failing_probe(pod: &Pod, objects: &Objects, now: Timestamp) -> Option<Symptom> {
    let own = objects
        .failed_probes
        .iter()
        .filter(|it| it.uid == pod.id.uid);
    let own = own.filter(|it| is_of_readiness(&it.message) && it.last > pod.ready_changed);
    let latest = own.max_by_key(|it| it.last)?;
    let probe = pod.readiness_probe(&latest.container)?;
    let is_recent = seconds(latest.last?, now) < probe.gap_seconds() + CLOCK_SLACK_SECONDS;
    (pod.ready && !pod.deleting && is_recent).then(|| Symptom {
        kind: Kind::ProbeFailing,
        pods: vec![pod.id.name.clone()],
        message: format!(
            "its probe has begun to fail, with {probe}: {}",
            latest.message
        ),
    })
}

/// Only TCP counts: many UDP Services never answer.
fn pile_ups(objects: &Objects, traffic: &Endpoints, probes: &[Symptom]) -> Vec<Symptom> {
    let mut listings = objects.service.listings(&objects.slices);
    listings
        .retain(|(port, _), it| port.protocol == "TCP" && it.conditions.state() != State::Unusable);
    let mut symptoms = Vec::new();
    for ((_, address), endpoint) in listings {
        let Some(sum) = traffic.get(&(address, "TCP".to_owned())) else {
            continue;
        };
        let pods = vec![endpoint.identity().name];
        if piles_up(sum, probes.iter().any(|it| it.pods == pods)) {
            let message = format!(
                "connections pile up at {address}: {} open, {} unanswered, {} abandoned by their clients",
                sum.open, sum.unanswered, sum.abandoned
            );
            symptoms.push(Symptom {
                kind: Kind::PileUp,
                pods,
                message,
            });
        }
    }
    symptoms
}

fn piles_up(sum: &Sum, is_probe_failing: bool) -> bool {
    // Open connections alone prove nothing: long-lived ones are never spread evenly.
    if is_probe_failing {
        return sum.open + sum.stuck() >= PILE;
    }
    // A busy endpoint always has some handshakes under way, and more connections that are open.
    sum.stuck() >= PILE && sum.stuck() > sum.open
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;
    use crate::cluster::event::Unhealthy;
    use crate::cluster::fixtures::{address, objects, probe};

    #[test]
    fn a_pile_is_told_from_load() {
        for ([open, unanswered, abandoned], is_probe_failing, expected) in [
            ([5, 0, 288], false, true),
            ([0, 30, 0], false, true),
            ([288, 0, 0], true, true),
            ([288, 0, 0], false, false),
            ([500, 40, 0], false, false),
            ([0, 4, 5], true, false),
        ] {
            let sum = Sum {
                open,
                unanswered,
                abandoned,
                ..Sum::default()
            };
            assert_eq!(piles_up(&sum, is_probe_failing), expected, "{sum:?}");
        }
    }

    #[test]
    fn only_a_probe_that_fails_now_counts() {
        for (pod, ready_changed, failed, expected) in [
            ("1", 0, 95, true),
            ("1", 0, 70, false),
            ("1", 95, 95, false),
            ("1 unready", 0, 95, false),
            ("1 deleting", 0, 95, false),
        ] {
            let mut objects = objects("1", pod);
            objects.pods[0].readiness_probes = vec![probe()];
            objects.pods[0].ready_changed = Some(at(ready_changed * 1000));
            objects.failed_probes = vec![Unhealthy {
                uid: "uid-1".into(),
                container: "app".into(),
                message: "Readiness probe failed: timeout".into(),
                last: Some(at(failed * 1000)),
            }];
            let symptom = failing_probe(&objects.pods[0], &objects, at(100_000));
            assert_eq!(
                symptom.is_some(),
                expected,
                "{pod} {ready_changed} {failed}"
            );
        }
    }

    #[test]
    fn pods_on_a_lost_node_are_named_before_and_after_the_controller_acts() {
        let told = |objects: &Objects, unreachable: &[&str]| {
            let unreachable = unreachable.iter().copied().collect();
            symptoms(objects, &Endpoints::new(), &unreachable, at(0))
                .iter()
                .join("; ")
        };
        let before = objects("1, 2, 3 unready", "1, 2, 3 unready");
        assert_eq!(told(&before, &["b"]), "");
        assert_eq!(
            told(&before, &["a"]),
            "web-1, web-2: on the node a, which does not answer, and the API has yet to notice"
        );
        let mut after = objects("1 unready", "1 unready");
        after.pods[0].obstacle = Some(Obstacle::NodeNotReady);
        assert_eq!(
            told(&after, &["a"]),
            "web-1: on the node a, which does not answer; the node controller has set Ready to false"
        );
    }

    #[test]
    fn a_pile_at_an_endpoint_that_gets_no_more_is_over() {
        let stuck = Sum {
            abandoned: 50,
            ..Sum::default()
        };
        let traffic = ["1", "2"].map(|number| ((address(number), "TCP".into()), stuck.clone()));
        let found = pile_ups(&objects("1 unready, 2, 3", ""), &traffic.into(), &[]);
        assert_eq!(
            found.iter().join("; "),
            "web-2: connections pile up at 10.1.0.2:8080: 0 open, 0 unanswered, 50 abandoned by their clients"
        );
    }
}
