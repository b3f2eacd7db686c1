//! What matters of a pod.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1 as core;
use serde::Serialize;

use crate::clock::{Offset, Window};

/// Names survive in a StatefulSet and addresses are reused, so the UID is what tells pods apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Identity {
    pub name: String,
    pub uid: String,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub id: Identity,
    pub labels: BTreeMap<String, String>,
    pub host_network: bool,
    pub ready: bool,
    pub deleting: bool,
    /// Its phase is Succeeded or Failed.
    pub ended: bool,
    /// Why it is not ready, as far as its status says.
    pub obstacle: Option<Obstacle>,
    /// The names of its containers, init containers included.
    pub containers: Vec<String>,
    pub ports: Vec<Port>,
    /// The last exits of its main containers.
    pub exits: Vec<Exit>,
    /// Whether any main container runs.
    pub running: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// A container runs, and is not ready.
    Probe {
        container: String,
    },
    NotRunning {
        container: String,
        reason: String,
    },
    /// A readiness gate, the scheduler or the node.
    Condition(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: Option<String>,
    pub number: u16,
    pub protocol: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    pub container: String,
    pub code: i32,
    /// Otherwise the runtime could not start its program.
    pub has_run: bool,
    /// By the node's clock, cut down to a whole second.
    pub finished: Option<Timestamp>,
}

impl Pod {
    /// Why it is not ready, after whether waiting is of no use.
    pub fn trouble(&self) -> Option<(bool, String)> {
        const HOPELESS: [&str; 3] = [
            "CreateContainerConfigError",
            "CrashLoopBackOff",
            "RunContainerError",
        ];
        match &self.obstacle {
            Some(Obstacle::NotRunning { reason, .. }) => {
                let is_hopeless = reason.contains("Image") || HOPELESS.contains(&&**reason);
                Some((self.ended || is_hopeless, reason.clone()))
            }
            Some(Obstacle::Condition(why)) => Some((self.ended, why.clone())),
            Some(Obstacle::Probe { .. }) => Some((false, "it is not ready".to_owned())),
            None => self.ended.then(|| (true, "it has ended".to_owned())),
        }
    }
}

impl Exit {
    /// When it happened, given its node's clock and when it was seen. `None` if those disagree.
    pub fn window(&self, offset: Offset, seen: Timestamp) -> Option<Window> {
        let finished = self.finished?;
        let end = finished.checked_add(SignedDuration::from_secs(1)).ok()?;
        let window = Window {
            earliest: offset.translate(finished).earliest,
            latest: offset.translate(end).latest.min(seen),
        };
        (window.earliest <= window.latest).then_some(window)
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let ips = status.pod_ips.iter().flatten().map(|ip| &ip.ip);
        let ips = ips.chain(&status.pod_ip).filter_map(|ip| ip.parse().ok());
        let mut conditions = status.conditions.iter().flatten();
        let ready = conditions.any(|c| c.type_ == "Ready" && c.status == "True");
        let containers =
            || itertools::chain(&spec.containers, spec.init_containers.iter().flatten());
        let ports = containers().flat_map(|container| container.ports.iter().flatten());
        let statuses = status.container_statuses.as_deref().unwrap_or_default();
        Self {
            id: Identity {
                name: pod.metadata.name.unwrap_or_default(),
                uid: pod.metadata.uid.unwrap_or_default(),
                node: spec.node_name.clone(),
                addresses: ips.unique().collect(),
            },
            labels: pod.metadata.labels.unwrap_or_default(),
            host_network: spec.host_network == Some(true),
            ready,
            deleting: pod.metadata.deletion_timestamp.is_some(),
            ended: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            obstacle: (!ready).then(|| obstacle(&status)).flatten(),
            containers: containers().map(|c| c.name.clone()).collect(),
            ports: ports.filter_map(port).collect(),
            exits: statuses.iter().filter_map(exit).collect(),
            running: statuses.iter().any(is_running),
        }
    }
}

fn is_running(status: &core::ContainerStatus) -> bool {
    status.state.as_ref().is_some_and(|s| s.running.is_some())
}

fn port(port: &core::ContainerPort) -> Option<Port> {
    Some(Port {
        name: port.name.clone(),
        number: port.container_port.try_into().ok()?,
        protocol: port.protocol.as_deref().unwrap_or("TCP").to_owned(),
    })
}

fn exit(status: &core::ContainerStatus) -> Option<Exit> {
    let mut states = status.state.iter().chain(&status.last_state);
    let ended = states.find_map(|state| state.terminated.as_ref())?;
    let finished = ended.finished_at.as_ref().map(|time| time.0);
    Some(Exit {
        container: status.name.clone(),
        code: ended.exit_code,
        has_run: ended.reason.as_deref() != Some("StartError"),
        // A runtime that has lost the container gives the epoch.
        finished: finished.filter(|time| *time > Timestamp::UNIX_EPOCH),
    })
}

fn obstacle(status: &core::PodStatus) -> Option<Obstacle> {
    let containers = [&status.init_container_statuses, &status.container_statuses];
    let mut containers = containers.into_iter().flatten().flatten();
    if let Some(unready) = containers.find(|c| !c.ready) {
        let container = unready.name.clone();
        let state = unready.state.clone().unwrap_or_default();
        let waiting = state.waiting.and_then(|state| state.reason);
        let reason = waiting.or(state.terminated.and_then(|state| state.reason));
        return Some(match is_running(unready) {
            true => Obstacle::Probe { container },
            false => Obstacle::NotRunning {
                container,
                reason: reason.unwrap_or_else(|| "no reason given".to_owned()),
            },
        });
    }
    // The kubelet has refused or evicted it.
    if let Some(message) = status
        .message
        .clone()
        .filter(|_| status.phase.as_deref() == Some("Failed"))
    {
        return Some(Obstacle::Condition(message));
    }
    let unmet = status.conditions.iter().flatten();
    let mut unmet =
        unmet.filter(|c| c.status != "True" && matches!(&*c.type_, "Ready" | "PodScheduled"));
    let text = unmet.find_map(|c| c.message.clone().or(c.reason.clone()));
    text.map(Obstacle::Condition)
}
