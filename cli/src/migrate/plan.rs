//! Decides which nodes move, and what the two DaemonSets need before and after.

mod obstacle;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use super::node::{Assignment, KEEP_LABEL, LABEL, Node, Proxy, SLUICE};
use super::placement::Placement;
use super::survey::Survey;
use crate::summary::{count, names};

#[derive(Debug)]
pub struct Plan {
    pub to: Proxy,
    pub moves: Vec<Move>,
    /// The selected nodes that are there already.
    pub arrived: Vec<String>,
    /// The selected nodes that cannot move, and why.
    pub stuck: Vec<(String, String)>,
    /// Puts the choice of proxy into the labels, and starts or stops no proxy that serves.
    pub preparation: Vec<Change>,
    /// Decides what new nodes get, if the moves leave the other proxy no node.
    pub conclusion: Vec<Change>,
    /// Why new nodes go on getting kube-proxy after `--all`.
    pub inconclusive: Option<String>,
    /// kube-proxy's DaemonSet asks for a label that no node has.
    revives_kube_proxy: bool,
    /// The nodes that can hold the other end of a check.
    peers: Vec<Node>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub node: Node,
    /// The proxy that it leaves is still assigned to it.
    pub has_old_proxy: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// A node's name, and a merge patch for its labels.
    Label(String, Value),
    Place(Proxy, Placement),
}

/// Where the proxies run now, and where they would without the labels.
struct Placements {
    kube_proxy: Placement,
    kube_proxy_at_most: Placement,
    /// `None` if it is not installed.
    sluice: Option<Placement>,
}

impl Placements {
    fn runs(&self, proxy: Proxy, node: &Node) -> bool {
        match proxy {
            Proxy::KubeProxy => self.kube_proxy.admits(node),
            Proxy::Sluice => self.sluice.as_ref().is_some_and(|it| it.admits(node)),
        }
    }

    fn may_run(&self, proxy: Proxy, node: &Node) -> bool {
        match (proxy, &self.sluice) {
            (Proxy::KubeProxy, _) => self.kube_proxy_at_most.admits(node),
            (Proxy::Sluice, Some(sluice)) => sluice.without_labels().admits(node),
            // A dry run before the chart is installed.
            (Proxy::Sluice, None) => true,
        }
    }

    /// Not so a Windows node, for one.
    fn concern(&self, node: &Node) -> bool {
        self.may_run(Proxy::KubeProxy, node) || self.runs(Proxy::Sluice, node)
    }
}

impl Plan {
    /// `all` is the flag. The error says why no node can move.
    pub fn new(survey: &Survey, to: Proxy, all: bool) -> Result<Self, String> {
        let kube_proxy = Placement::of(obstacle::check(survey)?);
        let unlabelled = kube_proxy.without_labels();
        let is_nowhere = !survey.nodes.iter().any(|node| unlabelled.admits(node));
        let placements = Placements {
            kube_proxy_at_most: match is_nowhere {
                true => unlabelled.without_what_no_node_meets(&survey.nodes),
                false => unlabelled,
            },
            kube_proxy,
            sluice: survey.sluice.as_ref().map(Placement::of),
        };
        let mut plan = Self {
            to,
            moves: Vec::new(),
            arrived: Vec::new(),
            stuck: Vec::new(),
            preparation: Vec::new(),
            conclusion: Vec::new(),
            inconclusive: None,
            revives_kube_proxy: is_nowhere,
            peers: Vec::new(),
        };
        for node in &survey.nodes {
            if node.ready && placements.concern(node) {
                plan.peers.push(node.clone());
            }
            if survey.selected.contains(&node.name) {
                plan.sort(node, &placements, all);
            }
        }
        if !plan.moves.is_empty() {
            plan.prepare(survey, &placements)?;
        }
        match to {
            Proxy::Sluice if all => plan.conclude_with_sluice(survey, &placements),
            Proxy::Sluice => {}
            Proxy::KubeProxy => plan.conclude_with_kube_proxy(survey, &placements),
        }
        Ok(plan)
    }

    fn sort(&mut self, node: &Node, placements: &Placements, all: bool) {
        let to = self.to;
        let has_old_proxy = placements.runs(to.other(), node);
        let why = if placements.runs(to, node) && !has_old_proxy && node.record.is_none() {
            return self.arrived.push(node.name.clone());
        } else if !placements.concern(node) {
            if all {
                return;
            }
            "kube-proxy's DaemonSet leaves it out".to_owned()
        } else if !placements.may_run(to, node) {
            format!("the nodeSelector or the affinity of {to}'s DaemonSet leaves it out")
        } else if node.lost || (!node.ready && to == Proxy::Sluice) {
            // On the way back, a node may be unready only because its CNI needs a proxy.
            "it is not ready".to_owned()
        } else {
            let node = node.clone();
            return self.moves.push(Move {
                node,
                has_old_proxy,
            });
        };
        self.stuck.push((node.name.clone(), why));
    }

    fn prepare(&mut self, survey: &Survey, placements: &Placements) -> Result<(), String> {
        let mut later = Vec::new();
        for node in &survey.nodes {
            let has_kube_proxy = placements.runs(Proxy::KubeProxy, node);
            let needs_label = placements.runs(Proxy::Sluice, node) && !node.is_labelled();
            let needs_keeping = has_kube_proxy
                && (needs_label || node.is_labelled())
                && !node.labels.contains_key(KEEP_LABEL);
            let change = |labels| Change::Label(node.name.clone(), labels);
            if needs_keeping {
                self.preparation.push(change(json!({KEEP_LABEL: "true"})));
            }
            match (needs_label, has_kube_proxy) {
                (false, _) => {}
                // Its DaemonSet may leave on this label, and not yet stay for the other.
                (true, true) => later.push(change(json!({LABEL: SLUICE}))),
                (true, false) => {
                    let labels = Assignment::Only(Proxy::Sluice).labels();
                    self.preparation.push(change(labels));
                }
            }
        }
        let kube_proxy = placements.kube_proxy_at_most.on_unlabelled_or_kept_nodes();
        self.preparation
            .push(Change::Place(Proxy::KubeProxy, kube_proxy));
        self.preparation.extend(later);
        if let Some((set, now)) = survey.sluice.as_ref().zip(placements.sluice.as_ref()) {
            if !now.selects_label() {
                obstacle::check_manager(set)?;
            }
            self.preparation
                .push(Change::Place(Proxy::Sluice, now.on_labelled_nodes()));
        }
        Ok(())
    }

    fn conclude_with_sluice(&mut self, survey: &Survey, placements: &Placements) {
        let Some((set, now)) = survey.sluice.as_ref().zip(placements.sluice.as_ref()) else {
            return;
        };
        let everywhere = now.without_labels();
        let manager = obstacle::manager(set).filter(|_| now.selects_label());
        self.inconclusive = if !self.stuck.is_empty() {
            Some("not every node can move".to_owned())
        } else if let Some(manager) = manager {
            Some(format!(
                "{manager} manages Sluice's DaemonSet. Take {LABEL} out of its nodeSelector there, and run this again"
            ))
        } else if let Some(node) = survey
            .nodes
            .iter()
            .find(|node| everywhere.admits(node) && !placements.concern(node))
        {
            let name = &node.name;
            Some(format!(
                "Sluice would also start on {name}, which kube-proxy leaves out. Give the chart kube-proxy's affinity"
            ))
        } else if !everywhere.covers(&placements.kube_proxy_at_most) {
            Some("Sluice's nodeSelector or affinity could leave a new node out".to_owned())
        } else {
            self.conclusion = vec![
                Change::Place(Proxy::Sluice, everywhere),
                Change::Place(
                    Proxy::KubeProxy,
                    placements.kube_proxy_at_most.on_kept_nodes(),
                ),
            ];
            None
        };
    }

    fn conclude_with_kube_proxy(&mut self, survey: &Survey, placements: &Placements) {
        let stays = |node: &Node| {
            let has_sluice = node.is_labelled() || placements.runs(Proxy::Sluice, node);
            has_sluice && !self.moves.iter().any(|it| it.node.name == node.name)
        };
        if !survey.nodes.iter().any(stays) {
            let original = placements.kube_proxy_at_most.clone();
            self.conclusion = vec![Change::Place(Proxy::KubeProxy, original)];
        }
    }

    /// One that stands still, if there is any. The next by name, so that a batch's pods spread out.
    pub fn peer_of(&self, node: &Node, batch: &[Move]) -> Option<&Node> {
        let is_moving = |peer: &Node| batch.iter().any(|it| it.node.name == peer.name);
        let peers = self.peers.iter().filter(|peer| peer.name != node.name);
        peers.min_by_key(|peer| (is_moving(peer), peer.name < node.name))
    }

    /// What it will do, for the one who is asked.
    pub fn describe(&self, survey: &Survey, batch_size: usize) -> Vec<String> {
        let (to, from) = (self.to, self.to.other());
        let mut steps = Vec::new();
        if !self.moves.is_empty() {
            steps.push(format!(
                "let the label {LABEL}={SLUICE} choose each node's proxy, without restarting any; \
                 a new node gets kube-proxy"
            ));
            if self.revives_kube_proxy {
                steps.push(
                    "take from kube-proxy's DaemonSet the labels that it asks for and no node has"
                        .into(),
                );
            }
            let nodes = Vec::from_iter(self.moves.iter().map(|it| &it.node.name));
            let total = count(nodes.len(), "node");
            steps.push(format!("move {total} to {to}: {}", names(&nodes)));
            if nodes.len() > 1 {
                steps.push(format!(
                    "take one node first, and then {batch_size} at a time"
                ));
            }
            steps.push(format!(
                "on each node start {to}, then stop {from} and remove its rules"
            ));
            steps.push(format!(
                "check each step with throwaway pods and Services in the namespace {}",
                survey.namespace()
            ));
            steps.push(format!(
                "put a node back on {from} and stop, if a check fails"
            ));
        }
        let is_new = |change: &Change| match change {
            Change::Place(proxy, new) => {
                survey.daemon_set(*proxy).map(Placement::of).as_ref() != Some(new)
            }
            Change::Label(..) => true,
        };
        if self
            .conclusion
            .iter()
            .any(|change| !self.moves.is_empty() || is_new(change))
        {
            steps.push(match to {
                Proxy::Sluice => {
                    "have new nodes get Sluice, and keep kube-proxy's DaemonSet on no node".into()
                }
                Proxy::KubeProxy => "take the labels out of kube-proxy's DaemonSet again".into(),
            });
        }
        steps
    }
}
