//! The nodes, their agents, and asking all of them.

pub mod admin;
pub mod flows;
pub mod health;
pub mod journal;
mod lines;
#[cfg(test)]
pub mod simulated;
pub mod traffic;

use std::collections::{BTreeMap, HashSet};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use crate::cluster::Selection;
use crate::cluster::pod::Pod;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::summary::count;
use crate::terminal::Progress;

pub const AGENT_LABEL: &str = "app.kubernetes.io/name=sluice";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    /// The likeliest to work comes first. Two overlap during a rollout, and since they share the
    /// node's loopback, a port-forward to either reaches the one that holds the port.
    pub agents: Vec<AgentPod>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentPod {
    pub namespace: String,
    pub name: String,
}

/// The selected nodes by name, with or without an agent. There is at least one.
pub async fn discover(context: &Context) -> Result<Vec<Node>> {
    let names = selected_nodes(context).await?;
    let only = names.first().filter(|_| names.len() == 1);
    let pods = agent_pods(context, only.map(String::as_str)).await?;
    Ok(pair(names, pods))
}

/// The names that `--node` and `-l` select, in order. There is at least one.
pub async fn selected_nodes(context: &Context) -> Result<Vec<String>> {
    let options = &context.options;
    let selection = Selection {
        labels: options.node_selector.clone(),
        ..Selection::default()
    };
    let nodes = context
        .cluster
        .list::<PartialObjectMeta<core::Node>>(&selection);
    let names = nodes.await?.iter().map(ResourceExt::name_any).collect();
    choose(names, &options.node).map_err(Error::Unanswerable)
}

impl Node {
    /// Looks up the agent's pods again, which a rollout replaces.
    async fn refresh(&mut self, context: &Context) -> Result<()> {
        let pods = agent_pods(context, Some(&self.name)).await?;
        *self = pair(vec![self.name.clone()], pods).remove(0);
        Ok(())
    }
}

async fn agent_pods(context: &Context, node: Option<&str>) -> Result<Vec<core::Pod>> {
    let selection = Selection {
        namespace: context.options.agent_namespace.clone(),
        labels: Some(AGENT_LABEL.to_owned()),
        fields: node.map(|node| format!("spec.nodeName={node}")),
    };
    context.cluster.list(&selection).await
}

/// With no node at all, every question about "every node" would be answered with yes.
fn choose(mut names: Vec<String>, wanted: &[String]) -> Result<Vec<String>, String> {
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(name)) {
        return Err(format!("there is no node {unknown} among those selected"));
    }
    names.retain(|name| wanted.is_empty() || wanted.contains(name));
    names.sort();
    match names.is_empty() {
        true => Err("no node is selected".to_owned()),
        false => Ok(names),
    }
}

fn pair(names: Vec<String>, pods: Vec<core::Pod>) -> Vec<Node> {
    let read = |pod: core::Pod| (pod.namespace().unwrap_or_default(), Pod::from(pod));
    let mut pods: Vec<_> = pods.into_iter().map(read).collect();
    // Anyone may use the label, and a pod with a network of its own could say what it liked.
    pods.retain(|(_, pod)| pod.host_network && !pod.ended);
    pods.sort_by_key(|(_, pod)| (!pod.running, pod.deleting, !pod.ready));
    let mut agents = BTreeMap::<_, Vec<_>>::new();
    for (namespace, Pod { id, .. }) in pods {
        let (node, name) = (id.node.unwrap_or_default(), id.name);
        agents
            .entry(node)
            .or_default()
            .push(AgentPod { namespace, name });
    }
    let node = |name| Node {
        agents: agents.remove(&name).unwrap_or_default(),
        name,
    };
    names.into_iter().map(node).collect()
}

/// The nodes to which no port-forward could be opened. If that is all of them, the fault is elsewhere.
pub fn unreachable<'a, T>(answers: &[(&'a str, Result<T>)]) -> HashSet<&'a str> {
    let lost = answers.iter();
    let lost = lost.filter(|(_, answer)| matches!(answer, Err(Error::Unreachable(_))));
    let lost: HashSet<_> = lost.map(|&(node, _)| node).collect();
    match lost.len() == answers.len() {
        true => HashSet::new(),
        false => lost,
    }
}

/// Runs `work` on each item, `--concurrency` at a time, and returns the outcomes in order.
///
/// What `--timeout` cuts short is an error of that item. Ctrl-C or a missing permission ends all.
pub async fn fan_out<I, T>(
    context: &Context,
    items: impl IntoIterator<Item = I>,
    work: impl AsyncFn(I) -> Result<T>,
) -> Result<Vec<Result<T>>> {
    let items: Vec<_> = items.into_iter().enumerate().collect();
    let (total, progress) = (count(items.len(), "node"), Progress::start());
    let one = async |(index, item)| (index, context.stop.or(work(item)).await);
    let limit = context.options.concurrency.get();
    let mut running = stream::iter(items).map(one).buffer_unordered(limit);
    let mut outcomes = BTreeMap::new();
    while let Some((index, outcome)) = running.next().await {
        match outcome {
            Err(error) if error.is_fatal() => return Err(error),
            outcome => outcomes.insert(index, outcome),
        };
        progress.show(&format!("asked {} of {total}", outcomes.len()));
    }
    Ok(outcomes.into_values().collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pod(name: &str, node: &str, traits: &str) -> core::Pod {
        let has = |word| traits.contains(word);
        let state = if has("waiting") { "waiting" } else { "running" };
        let container = json!({"name": "sluice", "ready": true, "state": {state: {}}});
        let pod = json!({
            "metadata": {
                "name": name,
                "deletionTimestamp": has("deleting").then_some("2026-01-01T00:00:00Z"),
            },
            "spec": {"nodeName": node, "hostNetwork": !has("impostor"), "containers": []},
            "status": {"phase": has("failed").then_some("Failed"), "containerStatuses": [container]},
        });
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn each_node_gets_its_agents_best_first() {
        let pods = vec![
            pod("new", "a", "waiting"),
            pod("old", "a", "deleting"),
            pod("old", "b", "deleting"),
            pod("new", "b", ""),
            pod("fake", "c", "impostor"),
            pod("evicted", "c", "failed"),
            pod("unselected", "d", ""),
        ];
        let nodes = pair(["a", "b", "c"].map(String::from).into(), pods);
        let agents = |node: &Node| node.agents.iter().map(|pod| pod.name.clone()).collect();
        let agents: Vec<Vec<_>> = nodes.iter().map(agents).collect();
        assert_eq!(agents, [vec!["old", "new"], vec!["new", "old"], vec![]]);
    }

    #[test]
    fn a_selection_without_nodes_is_refused() {
        let names = |text: &str| {
            text.split_whitespace()
                .map(String::from)
                .collect::<Vec<_>>()
        };
        for (all, wanted, expected) in [
            ("b a", "", Ok("a b")),
            ("b a", "b b", Ok("b")),
            ("b a", "c", Err("there is no node c among those selected")),
            ("", "", Err("no node is selected")),
        ] {
            let expected = expected.map(names).map_err(String::from);
            assert_eq!(choose(names(all), &names(wanted)), expected);
        }
    }
}
