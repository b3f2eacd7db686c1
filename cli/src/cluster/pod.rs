//! What matters of a pod.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1 as core;
use kube::core::ObjectMeta;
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
    pub namespace: String,
    /// The one whose ReplicaSet owns it.
    pub deployment: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub host_network: bool,
    pub ready: bool,
    /// When `ready` last changed, by its node's clock.
    pub ready_changed: Option<Timestamp>,
    pub deleting: bool,
    /// Its phase is Succeeded or Failed.
    pub ended: bool,
    /// Why it is not ready, as far as its status says.
    pub obstacle: Option<Obstacle>,
    /// The names of its containers, init containers included.
    pub containers: Vec<String>,
    pub ports: Vec<Port>,
    pub readiness_probes: Vec<Probe>,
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
    /// A readiness gate, the scheduler or the kubelet.
    Condition(String),
    /// The node controller has overruled the kubelet, whose node is not ready.
    NodeNotReady,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    pub container: String,
    pub period_seconds: i32,
    pub timeout_seconds: i32,
    pub failure_threshold: i32,
}

impl Probe {
    /// The most time between two failures in a row, with room for their Events' way.
    pub fn gap_seconds(&self) -> f64 {
        1.5 * f64::from(self.period_seconds.max(self.timeout_seconds)) + 0.5
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "a period of {} s, a timeout of {} s and a failure threshold of {}",
            self.period_seconds, self.timeout_seconds, self.failure_threshold
        )
    }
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
            Some(Obstacle::NodeNotReady) => Some((false, "its node is not ready".to_owned())),
            None => self.ended.then(|| (true, "it has ended".to_owned())),
        }
    }

    pub fn readiness_probe(&self, container: &str) -> Option<&Probe> {
        let mut probes = self.readiness_probes.iter();
        probes.find(|probe| probe.container == container)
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
        let condition = conditions.find(|c| c.type_ == "Ready");
        let ready = condition.is_some_and(|c| c.status == "True");
        let containers =
            || itertools::chain(&spec.containers, spec.init_containers.iter().flatten());
        let ports = containers().flat_map(|container| container.ports.iter().flatten());
        let statuses = status.container_statuses.as_deref().unwrap_or_default();
        Self {
            deployment: deployment(&pod.metadata),
            namespace: pod.metadata.namespace.unwrap_or_default(),
            id: Identity {
                name: pod.metadata.name.unwrap_or_default(),
                uid: pod.metadata.uid.unwrap_or_default(),
                node: spec.node_name.clone(),
                addresses: ips.unique().collect(),
            },
            labels: pod.metadata.labels.unwrap_or_default(),
            host_network: spec.host_network == Some(true),
            ready,
            ready_changed: condition.and_then(|c| Some(c.last_transition_time.as_ref()?.0)),
            deleting: pod.metadata.deletion_timestamp.is_some(),
            ended: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            obstacle: (!ready).then(|| obstacle(&status)).flatten(),
            containers: containers().map(|c| c.name.clone()).collect(),
            ports: ports.filter_map(port).collect(),
            readiness_probes: containers().filter_map(readiness_probe).collect(),
            exits: statuses.iter().filter_map(exit).collect(),
            running: statuses.iter().any(is_running),
        }
    }
}

fn deployment(metadata: &ObjectMeta) -> Option<String> {
    let mut owners = metadata.owner_references.iter().flatten();
    let replica_set = owners.find(|owner| owner.kind == "ReplicaSet")?;
    let hash = metadata.labels.as_ref()?.get("pod-template-hash")?;
    let name = replica_set.name.strip_suffix(&format!("-{hash}"))?;
    Some(name.to_owned())
}

/// The API server has filled in the defaults.
fn readiness_probe(container: &core::Container) -> Option<Probe> {
    let probe = container.readiness_probe.as_ref()?;
    Some(Probe {
        container: container.name.clone(),
        period_seconds: probe.period_seconds?,
        timeout_seconds: probe.timeout_seconds?,
        failure_threshold: probe.failure_threshold?,
    })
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
    let text = unmet
        .clone()
        .find_map(|c| c.message.clone().or(c.reason.clone()));
    // The kubelet always gives a reason. The node controller changes only the status.
    let is_overruled = unmet.any(|c| c.type_ == "Ready");
    text.map(Obstacle::Condition)
        .or(is_overruled.then_some(Obstacle::NodeNotReady))
}
