//! A change as a list of hops, each timed from its cause.

use jiff::Timestamp;
use serde::Serialize;

use super::change::{Change, Direction, Step};
use super::deliveries::{Deliveries, Delivery};
use super::exit;
use super::order::in_order;
use crate::clock::{Window, seconds};
use crate::history::History;
use crate::summary::{self, count, names};

/// With more nodes than this, the text shows the first, the median and the last to commit.
const FEW: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    Probe,
    Deletion,
    Condition,
    Slice,
    Receipt,
    Commit,
    Exit,
    Removal,
    /// It stands in the text for the hops that are left out there.
    Summary,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hop {
    pub kind: Kind,
    pub actor: String,
    pub what: String,
    /// `None` if it was not observed.
    pub at: Option<Timestamp>,
    /// `None` for what the plugin saw through the API, which happened some time before `at`.
    pub uncertainty_seconds: Option<f64>,
    pub took_seconds: Option<f64>,
    #[serde(skip)]
    pub in_text: bool,
}

impl Hop {
    fn unknown(kind: Kind, actor: &str, what: impl Into<String>) -> Self {
        Self {
            kind,
            actor: actor.to_owned(),
            what: what.into(),
            at: None,
            uncertainty_seconds: None,
            took_seconds: None,
            in_text: true,
        }
    }

    fn seen(self, at: Timestamp, cause: Option<Timestamp>) -> Self {
        Self {
            at: Some(at),
            took_seconds: cause
                .filter(|cause| *cause <= at)
                .map(|cause| seconds(cause, at)),
            ..self
        }
    }

    fn within(self, window: Window, cause: Option<Timestamp>) -> Self {
        Self {
            uncertainty_seconds: Some(window.uncertainty()),
            ..self.seen(window.middle(), cause)
        }
    }
}

/// `over` says that what has not come by now is unknown, and not merely still to come.
pub fn hops(change: &Change, history: &History, deliveries: &Deliveries, over: bool) -> Vec<Hop> {
    let change = &in_order(change, deliveries);
    let mut hops = pod_hops(change, history, over);
    for (index, step) in change.steps.iter().enumerate() {
        let mut place = step.at;
        let of_step = [
            vec![slice_hop(change, index)],
            node_hops(step, history, deliveries),
        ];
        for hop in of_step.concat() {
            // A hop without a time follows all that came of its step.
            place = place.max(hop.at.unwrap_or(place));
            hops.push((hop.at.unwrap_or(place), hop));
        }
    }
    if change.awaits_slice() {
        let hop = Hop::unknown(Kind::Slice, "slice controller", "no slice has followed");
        hops.push((Timestamp::MAX, hop));
    }
    // The sort is stable, so a cause stays ahead of an effect at the same time.
    hops.sort_by_key(|(at, _)| *at);
    hops.into_iter().map(|(_, hop)| hop).collect()
}

/// Each after its place in time.
fn pod_hops(change: &Change, history: &History, over: bool) -> Vec<(Timestamp, Hop)> {
    let mut hops = Vec::new();
    let kubelet = |kind, what: &str| Hop::unknown(kind, "kubelet", what);
    let probe = change.failures.first().filter(|_| change.deleted.is_none());
    if let Some((at, message)) = probe {
        hops.push((*at, kubelet(Kind::Probe, message).seen(*at, None)));
    } else if change.awaits_probe() {
        let hop = kubelet(Kind::Probe, "no Event told of a failed probe");
        hops.push((Timestamp::MIN, hop));
    }
    if let Some(at) = change.deleted {
        let hop = Hop::unknown(Kind::Deletion, "API client", "deleted the pod");
        hops.push((at, hop.seen(at, None)));
    }
    let mut cause = probe.map(|(at, _)| *at);
    for reported @ (seen, exit) in &change.exits {
        let actor = format!("container {}", exit.container);
        let code = exit.code;
        let hop = |what: &str| Hop::unknown(Kind::Exit, &actor, format!("{what} with code {code}"));
        let mut window = exit::window(change, history, reported);
        // The kubelet's second can begin before the deletion, at which the container still ran.
        if let Some((window, deleted)) = window.as_mut().zip(change.deleted.filter(|at| at < seen))
        {
            window.narrow(deleted);
        }
        hops.push(match window {
            Some(window) => (
                window.middle(),
                hop("exited").within(window, change.deleted),
            ),
            None => (*seen, hop("had exited by now,").seen(*seen, None)),
        });
        if change.condition.is_some_and(|unready| *seen <= unready) {
            cause = window.map(Window::middle);
        }
    }
    if over && change.exits.is_empty() && change.deleted.is_some() && !change.steps.is_empty() {
        let hop = Hop::unknown(Kind::Exit, "container", "no exit was seen");
        hops.push((Timestamp::MAX, hop));
    }
    if let Some(at) = change.condition {
        hops.push((at, condition_hop(change).seen(at, cause)));
    } else if change.watched && !change.has_pod_news() {
        let hop = kubelet(Kind::Condition, "no change of the pod was seen");
        hops.push((Timestamp::MIN, hop));
    }
    if let Some(at) = change.gone {
        let what = match change.deleted {
            Some(_) => "removed the pod",
            None => "removed the pod, or its labels",
        };
        let hop = Hop::unknown(Kind::Removal, "API server", what);
        hops.push((at, hop.seen(at, change.deleted)));
    }
    hops
}

fn condition_hop(change: &Change) -> Hop {
    let what = format!("set Ready to {}", change.direction == Direction::In);
    match &change.pod.node {
        Some(node) if change.is_overruled => {
            let what = format!("{what}, because the node {node} does not answer or is not ready");
            Hop::unknown(Kind::Condition, "node controller", what)
        }
        _ => Hop::unknown(Kind::Condition, "kubelet", what),
    }
}

fn slice_hop(change: &Change, index: usize) -> Hop {
    let step = &change.steps[index];
    let slice = step.version.0.split_once('/').map_or("", |(_, name)| name);
    let what = match step.conditions {
        None => format!("removed it from {slice}"),
        Some(c) => {
            let state = match (c.ready, c.serving, c.terminating) {
                (true, ..) => "ready",
                (_, true, true) => "terminating and serving",
                (_, false, true) => "terminating, not serving",
                _ => "not ready",
            };
            format!("listed it as {state} in {slice}")
        }
    };
    let actor = match step.manager.as_deref() {
        Some("endpointslice-controller.k8s.io") => "slice controller",
        other => other.unwrap_or("API client"),
    };
    let what = format!("{what}, version {}", step.version.1);
    let hop = Hop::unknown(Kind::Slice, actor, what);
    hop.seen(step.at, change.cause_of(index))
}

fn node_hops(step: &Step, history: &History, deliveries: &Deliveries) -> Vec<Hop> {
    let mut heard = Vec::new();
    let mut silent = Vec::new();
    for name in history.nodes.keys() {
        match deliveries.get(&step.version, name) {
            Some(delivery) => heard.push((name, delivery)),
            None => silent.push(name),
        }
    }
    heard.sort_by_key(|(_, delivery)| delivery.applied.map_or(Timestamp::MAX, Window::middle));
    let matters = |delivery: &Delivery| {
        delivery.abridged
            || delivery.applied.is_none()
            || delivery.moves.iter().any(|(ip, _)| *ip == step.ip)
    };
    let (moved, idle): (Vec<_>, Vec<_>) = heard
        .into_iter()
        .partition(|(_, delivery)| matters(delivery));
    let pair = |(name, delivery): (&String, &Delivery), in_text| {
        let received = Hop::unknown(Kind::Receipt, name, "received the slice");
        let commit = Hop::unknown(Kind::Commit, name, commit_text(step, delivery));
        let commit = match delivery.applied {
            Some(applied) => commit.within(applied, Some(delivery.received.middle())),
            None => commit,
        };
        [received.within(delivery.received, Some(step.at)), commit]
            .map(|hop| Hop { in_text, ..hop })
    };
    let shown = |rank| moved.len() <= FEW || [0, moved.len() / 2, moved.len() - 1].contains(&rank);
    let mut hops = Vec::new();
    for (rank, &node) in moved.iter().enumerate() {
        hops.extend(pair(node, shown(rank)));
    }
    hops.extend(idle.iter().flat_map(|&node| pair(node, false)));
    let summary = |nodes: &[(&String, &Delivery)], what: &str| {
        let last = nodes
            .iter()
            .rev()
            .find_map(|(_, delivery)| delivery.applied)?;
        let hop = Hop::unknown(Kind::Summary, &count(nodes.len(), "node"), what);
        Some(hop.within(last, Some(step.at)))
    };
    if moved.len() > FEW {
        let what = "committed; above are the first, the median and the last";
        hops.extend(summary(&moved, what));
    }
    hops.extend(summary(&idle, "applied it, with no change for this pod"));
    let in_text = silent.len() <= FEW;
    for name in &silent {
        let hop = Hop::unknown(Kind::Commit, name, "was not seen to apply it");
        hops.push(Hop { in_text, ..hop });
    }
    if !in_text {
        let actor = count(silent.len(), "node");
        let what = format!("were not seen to apply it: {}", names(&silent));
        hops.push(Hop::unknown(Kind::Summary, &actor, what));
    }
    hops
}

fn commit_text(step: &Step, delivery: &Delivery) -> String {
    if delivery.applied.is_none() {
        return "the kernel rejected it".to_owned();
    }
    let own = delivery.moves.iter().filter(|(ip, _)| *ip == step.ip);
    match own.map(|&(_, reason)| reason).min() {
        Some(reason) => {
            let verb = match reason.gets_traffic() {
                true => "sends",
                false => "stops sending",
            };
            format!("committed: {verb} to it ({})", summary::reason(reason))
        }
        None if delivery.abridged => "committed, with too many moves to list".to_owned(),
        None => "applied it, with no change for this pod".to_owned(),
    }
}
