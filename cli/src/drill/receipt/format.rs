//! What a drill found. These types are the stored format: within a version, only add optional fields.
//!
//! They share nothing with the working model but the enums of the wire formats, whose names are fixed too.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sluice_proto::admin::{Pool, Reason};
use sluice_proto::drill::{Outcome, Traffic};

pub const KIND: &str = "SluiceDrillReceipt";
pub const VERSION: u32 = 1;

/// All times are by the plugin's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    pub kind: String,
    pub version: u32,
    /// As in each request's `X-Sluice-Drill` header.
    pub drill: String,
    pub passed: bool,
    /// Nothing failed, but no request is known to have reached the Deployment. It has not passed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inconclusive: bool,
    pub started: Timestamp,
    pub ended: Timestamp,
    pub subject: Subject,
    pub settings: Settings,
    pub versions: Versions,
    pub rollout: Rollout,
    pub traffic: Vec<Tally>,
    /// The most requests that were under way at one time.
    pub peak_concurrency: usize,
    /// The requests whose connection met a dead pod first, and that failover led to another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saved_by_failover: Option<usize>,
    pub advice: Advice,
    pub failures: Vec<Failure>,
    pub recoveries: Vec<Recovery>,
    pub caveats: Vec<String>,
    pub pods: Vec<Pod>,
    pub operations: Vec<Operation>,
}

/// The Deployment, as it was before the drill.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    pub namespace: String,
    pub deployment: String,
    pub service: String,
    pub port: u16,
    pub replicas: i32,
    pub strategy: String,
    pub grace_seconds: u32,
    /// The one that serves the port comes first.
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    /// The hook's kind: `sleep`, `exec`, `httpGet` or `tcpSocket`.
    pub pre_stop: Option<String>,
    /// Zero without a hook, and `None` if the hook does more than sleep.
    pub pre_stop_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub url: Option<String>,
    pub path: String,
    pub slow_path: Option<String>,
    pub rate: u32,
    pub persistent_connections: u32,
    pub patience_seconds: f64,
    pub direct: bool,
    pub reduced_capacity: bool,
    pub slow_routing_seconds: Option<f64>,
    pub max_errors: usize,
    pub client_image: String,
    pub client_node: String,
    /// The value of `--context`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Versions {
    pub plugin: String,
    pub agents: Vec<String>,
    pub kubernetes: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub began: Timestamp,
    pub ending: Ending,
    pub detail: String,
    /// Whether it came to rest with pods that are ready and answer. `None` if that was not seen.
    pub stopped_safely: Option<bool>,
    pub fewest_ready: usize,
    /// What the drill did to put things back, and what it has left.
    pub clean_up: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ending {
    Completed,
    /// By the drill, at its threshold.
    Paused,
    /// It passed its progress deadline.
    Stalled,
    /// Someone else changed the Deployment.
    Superseded,
    Interrupted,
    TimedOut,
    /// The drill could not go on.
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    pub traffic: Traffic,
    pub sent: usize,
    pub tied_to_a_pod: usize,
    pub accepted: usize,
    pub retried: usize,
    pub resets: usize,
    pub refusals: usize,
    pub timeouts: usize,
    /// A status of 400 or above, or an answer that is no HTTP.
    pub errors: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    pub id: u64,
    pub traffic: Traffic,
    /// When its connection was opened.
    pub opened: Timestamp,
    pub started: Timestamp,
    pub ended: Timestamp,
    pub outcome: Outcome,
    pub status: Option<u16>,
    /// The UID.
    pub pod: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    #[serde(flatten)]
    pub operation: Operation,
    pub error: Option<String>,
    pub cause: Cause,
    /// Why a persistent client could not reconnect.
    pub underlying_cause: Option<Cause>,
    pub evidence: Vec<String>,
    pub next: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    RoutingLagged,
    ExitedWithWork,
    Killed,
    CouldNotReconnect,
    NoEndpoint,
    ReadyTooEarly,
    Unknown,
}

/// A persistent client that lost its connection, and got an answer on a new one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    pub lost: Timestamp,
    pub recovered: Timestamp,
    pub pod: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Advice {
    /// From a pod's deletion to the last node's commit, for each pod that gave a sample.
    pub gap_seconds: Vec<f64>,
    /// Something else chooses pods, or nodes went unseen, so the true gap may be longer.
    pub lower_bound: bool,
    /// `None` without a sample.
    pub shutdown: Option<Shutdown>,
    /// The causes that were seen, and that no delay cures.
    pub no_delay_helps: Vec<Cause>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Shutdown {
    pub pre_stop_seconds: u32,
    pub pre_stop_margin_seconds: f64,
    /// The longest that was not for the slow path.
    pub short_request_seconds: f64,
    pub grace_seconds: u32,
    pub grace_margin_seconds: f64,
    pub longest_request_seconds: f64,
}

/// What happened to one pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub role: Role,
    /// When it was first seen with an address.
    pub addressed: Option<Timestamp>,
    pub ready: Option<Timestamp>,
    pub deleted: Option<Timestamp>,
    pub listings: Vec<Listing>,
    pub routing: Vec<Routing>,
    /// When the serving container was told to stop, where that can be known.
    pub signal: Option<Window>,
    pub exits: Vec<Exit>,
    pub gone: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Old,
    New,
    /// Behind the Service, and not of the Deployment.
    Other,
}

/// How the Service's own slices list a pod from then on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub at: Timestamp,
    /// `None` once they do not.
    pub conditions: Option<Conditions>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

/// The time in which something happened.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub earliest: Timestamp,
    pub latest: Timestamp,
}

/// A node's kernel began or ceased to send to a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    pub node: String,
    pub at: Window,
    pub pool: Pool,
    pub routed: bool,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    pub container: String,
    pub code: i32,
    pub at: Window,
    /// It was killed at the end of the grace period.
    pub forced: bool,
}

/// Direct requests go around what the drill tests.
pub fn counts_as_failure(traffic: Traffic, outcome: Outcome) -> bool {
    outcome.is_failure() && traffic != Traffic::Direct
}

impl Subject {
    /// The name of the container that serves the port.
    pub fn serving(&self) -> &str {
        self.containers.first().map_or("", |first| &first.name)
    }
}

impl Operation {
    pub fn counts_as_failure(&self) -> bool {
        counts_as_failure(self.traffic, self.outcome)
    }

    /// Whether routing brought it to this pod, which is never so for a direct one.
    pub fn was_routed_to(&self, uid: &str) -> bool {
        self.traffic != Traffic::Direct && self.pod.as_deref() == Some(uid)
    }
}

impl Window {
    pub fn middle(self) -> Timestamp {
        self.earliest + self.latest.duration_since(self.earliest) / 2
    }
}

impl Receipt {
    /// Whether any request that counts is known to have reached one of the Deployment's pods.
    pub fn reached_the_deployment(&self) -> bool {
        let mut own = self.pods.iter().filter(|pod| pod.role != Role::Other);
        own.any(|pod| {
            self.operations
                .iter()
                .any(|one| one.was_routed_to(&pod.uid))
        })
    }

    /// Traffic that something else answers would pass any rollout.
    pub fn withhold_an_unproven_pass(&mut self) {
        if self.passed && !self.reached_the_deployment() {
            self.passed = false;
            self.inconclusive = true;
        }
    }
}
