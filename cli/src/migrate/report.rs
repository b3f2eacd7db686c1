//! What a migration prints: a preview, a line for each step of each node, and a summary.

mod preview;

use std::collections::BTreeMap;

use serde::Serialize;

pub use self::preview::Preview;
use super::node::Proxy;
use super::plan::{Move, Plan};
use crate::summary::{count, remarks};
use crate::terminal::{Page, Report, Tone};

/// For each path of the checks, why it failed, if it did.
pub type Results = BTreeMap<String, Option<String>>;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Line<'a> {
    Preview(&'a Preview),
    Step {
        node: &'a str,
        #[serde(flatten)]
        step: Step<'a>,
    },
    Summary(&'a Summary),
}

#[derive(Serialize)]
#[serde(tag = "step", rename_all = "camelCase")]
pub enum Step<'a> {
    /// Before any change.
    Checked {
        paths: &'a Results,
    },
    Unchecked {
        reason: &'a str,
    },
    Started {
        proxy: Proxy,
    },
    Stopped {
        proxy: Proxy,
    },
    CleanedUp {
        proxy: Proxy,
        paths: &'a Results,
    },
    PuttingBack {
        reason: &'a str,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "outcome", rename_all = "camelCase")]
pub enum Outcome {
    Moved,
    AlreadyThere,
    /// The run ended before its turn.
    Waiting,
    Interrupted,
    TakenOver,
    Unchanged {
        reason: String,
    },
    PutBack {
        reason: String,
    },
    /// Putting it back failed too.
    Unfinished {
        reason: String,
    },
    /// kube-proxy serves it, and Sluice's tables may still be there.
    NotCleanedUp,
}

impl Outcome {
    pub fn lets_run_go_on(&self, to: Proxy) -> bool {
        match self {
            Self::Moved | Self::NotCleanedUp => true,
            // One node's trouble must not keep the others on a Sluice that is broken.
            Self::Unchanged { .. } => to == Proxy::KubeProxy,
            _ => false,
        }
    }

    fn has_arrived(&self) -> bool {
        matches!(self, Self::Moved | Self::AlreadyThere)
    }

    fn describe(&self, to: Proxy) -> String {
        match self {
            Self::Moved => format!("moved to {to}"),
            Self::AlreadyThere => format!("already on {to}"),
            Self::Waiting => "not moved yet; run this again".to_owned(),
            Self::Interrupted => "stopped between two steps, and served; run this again".to_owned(),
            Self::TakenOver => "left to a later run, which has taken over".to_owned(),
            Self::Unchanged { reason } => format!("not moved: {reason}"),
            Self::PutBack { reason } => format!("put back on {}: {reason}", to.other()),
            Self::Unfinished { reason } => format!("LEFT HALFWAY: {reason}"),
            Self::NotCleanedUp => {
                "moved to kube-proxy without checks; to remove Sluice's tables, run \
                this again, if need be with an --image that works"
                    .to_owned()
            }
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    to: Proxy,
    nodes: BTreeMap<String, Outcome>,
    /// The other proxy has no node left, and new nodes get this one.
    pub concluded: bool,
    inconclusive: Option<String>,
}

impl Summary {
    pub fn new(plan: &Plan) -> Self {
        let mut summary = Self {
            to: plan.to,
            nodes: BTreeMap::new(),
            concluded: false,
            inconclusive: None,
        };
        for node in &plan.arrived {
            summary.nodes.insert(node.clone(), Outcome::AlreadyThere);
        }
        summary.add_what_is_left(plan);
        summary
    }

    /// Adds the plan's nodes, unless it is known why they have not arrived.
    pub fn add_what_is_left(&mut self, plan: &Plan) {
        let waiting = plan
            .moves
            .iter()
            .map(|it| (it.node.name.clone(), Outcome::Waiting));
        let stuck = plan.stuck.iter().cloned();
        let stuck = stuck.map(|(node, reason)| (node, Outcome::Unchanged { reason }));
        for (node, outcome) in waiting.chain(stuck) {
            if self.nodes.get(&node).is_none_or(Outcome::has_arrived) {
                self.nodes.insert(node, outcome);
            }
        }
        self.inconclusive = plan.inconclusive.clone();
    }

    pub fn add(&mut self, batch: &[Move], outcomes: Vec<Outcome>) {
        self.nodes
            .extend(batch.iter().map(|it| it.node.name.clone()).zip(outcomes));
    }

    pub fn is_whole(&self) -> bool {
        self.nodes.values().all(Outcome::has_arrived) && self.inconclusive.is_none()
    }
}

impl Report for Line<'_> {
    fn add_to(&self, page: &mut Page) {
        match self {
            Self::Preview(preview) => preview.add_to(page),
            Self::Step { node, step } => step.add_to(node, page),
            Self::Summary(summary) => summary.add_to(page),
        }
    }
}

impl Step<'_> {
    fn add_to(&self, node: &str, page: &mut Page) {
        let mut say = |tone: Tone, text: String| page.line(tone.on(format!("{node}: {text}")));
        match self {
            Self::Checked { paths } => {
                say(Tone::Plain, describe(paths));
                let any_works = paths.values().any(Option::is_none);
                for (path, failure) in paths.iter().filter(|_| any_works) {
                    if let Some(why) = failure {
                        say(Tone::Warning, format!("they already fail {path}: {why}"));
                    }
                }
            }
            Self::Unchecked { reason } => {
                say(Tone::Warning, format!("going on without checks: {reason}"))
            }
            Self::Started { proxy } => say(
                Tone::Plain,
                format!("{proxy} has started, and has its rules"),
            ),
            Self::Stopped { proxy } => say(Tone::Plain, format!("{proxy} has stopped")),
            Self::CleanedUp { proxy, paths } => say(
                Tone::Good,
                format!("{proxy}'s rules are gone; {}", describe(paths)),
            ),
            Self::PuttingBack { reason } => say(
                Tone::Bad,
                format!("putting the node back, because {reason}"),
            ),
        }
    }
}

fn describe(paths: &Results) -> String {
    let working = paths.values().filter(|failure| failure.is_none()).count();
    format!(
        "connections work on {working} of {}",
        count(paths.len(), "path")
    )
}

impl Report for Summary {
    fn add_to(&self, page: &mut Page) {
        let outcomes = self
            .nodes
            .iter()
            .map(|(node, it)| (&**node, it.describe(self.to)));
        let heading = match self.is_whole() {
            true => Tone::Good.on("Done:"),
            false => Tone::Bad.on("Not done:"),
        };
        page.list(heading, &remarks(outcomes));
        if let Some(why) = &self.inconclusive {
            page.line(Tone::Warning.on(format!("New nodes still get kube-proxy: {why}.")));
        }
        if self.concluded {
            page.line(format!("New nodes get {}.", self.to));
        }
        if self.concluded && self.to == Proxy::Sluice {
            page.line(
                "With kubeadm, set proxy.disabled in the ClusterConfiguration, or `kubeadm upgrade` starts kube-proxy again.",
            );
        }
    }
}
