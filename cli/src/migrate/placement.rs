//! Which nodes a DaemonSet runs on.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement as Requirement, NodeSelectorTerm as Term,
};
use serde_json::{Map, Value, json};

use super::node::{KEEP_LABEL, LABEL, Node, SLUICE};

/// A pod template's `nodeSelector` and required node affinity.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    selector: BTreeMap<String, String>,
    /// A node must meet one of them, unless there are none.
    terms: Vec<Term>,
    /// The affinity says more than the terms, so it cannot go with them.
    has_other_affinity: bool,
}

impl Placement {
    pub fn of(set: &DaemonSet) -> Self {
        let pod = set.spec.as_ref().and_then(|it| it.template.spec.as_ref());
        let mut affinity = pod.and_then(|it| it.affinity.clone()).unwrap_or_default();
        let mut of_nodes = affinity.node_affinity.take().unwrap_or_default();
        let required = of_nodes
            .required_during_scheduling_ignored_during_execution
            .take();
        Self {
            selector: pod
                .and_then(|it| it.node_selector.clone())
                .unwrap_or_default(),
            terms: required.unwrap_or_default().node_selector_terms,
            has_other_affinity: (affinity, of_nodes) != Default::default(),
        }
    }

    pub fn admits(&self, node: &Node) -> bool {
        let has = |(key, value)| node.labels.get(key) == Some(value);
        let meets_term = |term: &Term| {
            let mut labels = term.match_expressions.iter().flatten();
            let mut fields = term.match_fields.iter().flatten();
            labels.all(|it| is_met(it, node.labels.get(&it.key)))
                && fields.all(|it| is_met(it, Some(&node.name)))
        };
        self.selector.iter().all(has)
            && (self.terms.is_empty() || self.terms.iter().any(meets_term))
    }

    pub fn selects_label(&self) -> bool {
        self.selector.contains_key(LABEL)
    }

    pub fn has_label_in_affinity(&self) -> bool {
        self.terms != self.without_labels().terms
    }

    /// Whether it admits every Linux node that `other` does, as far as that is plain to see.
    pub fn covers(&self, other: &Self) -> bool {
        let is_shared = |(key, value): (&String, &String)| {
            key == "kubernetes.io/os" || other.selector.get(key) == Some(value)
        };
        self.selector.iter().all(is_shared) && (self.terms.is_empty() || self.terms == other.terms)
    }

    /// As it was before any migration.
    pub fn without_labels(&self) -> Self {
        self.retain(|requirement| !matches!(&*requirement.key, LABEL | KEEP_LABEL))
    }

    /// Undoes the usual way to scale a DaemonSet to no node: asking for a label that none has.
    pub fn without_what_no_node_meets(&self, nodes: &[Node]) -> Self {
        self.retain(|it| {
            nodes
                .iter()
                .any(|node| is_met(it, node.labels.get(&it.key)))
        })
    }

    /// For Sluice, while nodes move.
    pub fn on_labelled_nodes(&self) -> Self {
        let mut placement = self.without_labels();
        placement.selector.insert(LABEL.into(), SLUICE.into());
        placement
    }

    /// For kube-proxy, while nodes move.
    pub fn on_unlabelled_or_kept_nodes(&self) -> Self {
        let unlabelled = requirement(LABEL, "NotIn", Some(SLUICE));
        self.and_one_of(&[unlabelled, requirement(KEEP_LABEL, "Exists", None)])
    }

    /// For kube-proxy, once all nodes have moved.
    pub fn on_kept_nodes(&self) -> Self {
        self.and_one_of(&[requirement(KEEP_LABEL, "Exists", None)])
    }

    /// The merge patch that turns a pod's spec with the `old` placement into one with this.
    pub fn patch(&self, old: &Self) -> Value {
        let keys = old.selector.keys().chain(self.selector.keys());
        let entry = |key: &String| (key.clone(), json!(self.selector.get(key)));
        let mut patch = json!({"nodeSelector": Map::from_iter(keys.map(entry))});
        if self.terms.is_empty() && !self.has_other_affinity {
            patch["affinity"] = Value::Null;
        } else if self.terms != old.terms {
            let required =
                (!self.terms.is_empty()).then(|| json!({"nodeSelectorTerms": self.terms}));
            patch["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!(required);
        }
        patch
    }

    fn and_one_of(&self, alternatives: &[Requirement]) -> Self {
        let mut placement = self.without_labels();
        let mut terms = std::mem::take(&mut placement.terms);
        if terms.is_empty() {
            terms.push(Term::default());
        }
        for term in terms {
            for alternative in alternatives {
                let mut term = term.clone();
                let requirements = term.match_expressions.get_or_insert_default();
                requirements.push(alternative.clone());
                placement.terms.push(term);
            }
        }
        placement
    }

    fn retain(&self, keep: impl Fn(&Requirement) -> bool) -> Self {
        let mut selector = self.selector.clone();
        selector.retain(|key, value| keep(&requirement(key, "In", Some(value))));
        let mut terms = Vec::new();
        for mut term in self.terms.iter().cloned() {
            let mut kept = term.match_expressions.take().unwrap_or_default();
            kept.retain(&keep);
            term.match_expressions = Some(kept).filter(|kept| !kept.is_empty());
            if !terms.contains(&term) {
                terms.push(term);
            }
        }
        // Kubernetes would take a term without requirements to admit no node.
        if terms.contains(&Term::default()) {
            terms.clear();
        }
        Self {
            selector,
            terms,
            ..*self
        }
    }
}

fn requirement(key: &str, operator: &str, value: Option<&str>) -> Requirement {
    Requirement {
        key: key.to_owned(),
        operator: operator.to_owned(),
        values: value.map(|value| vec![value.to_owned()]),
    }
}

fn is_met(requirement: &Requirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match &*requirement.operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}
