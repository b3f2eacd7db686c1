//! The admin API's JSON, version 1.
//!
//! Later releases only add to it. So a reader must ignore fields that it does
//! not know, and every enumeration has room for a value that it does not know.

mod balancing;
mod summary;
mod traffic;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::balancing::{Balance, PoolBalance, Share, Shortfall};
pub use self::summary::{ServiceSummary, Summaries, digest};
pub use self::traffic::{
    Client, Counts, EndpointTraffic, FrontendTraffic, Refusal, ServiceTraffic, Traffic,
};

pub const PORT: u16 = 19249;

/// Where a standby answers, while the writer holds `port`.
pub fn standby_port(port: u16) -> Option<u16> {
    port.checked_add(1)
}

/// `GET /v1/time`: the node's clock, for estimating its offset.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Time {
    pub time: Timestamp,
}

/// `GET /v1/status`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub node: String,
    /// The journal's numbers begin again with each start.
    pub started: Timestamp,
    /// No change has waited too long for the kernel.
    pub live: bool,
    /// The agent has caught up with the cluster at least once.
    pub ready: bool,
    /// `nodePortAddresses` matches no address of the node, in a family that should have one.
    #[serde(default)]
    pub node_ports_closed: bool,
    /// By resource: the time since the API server last spoke.
    pub data_age_seconds: BTreeMap<String, f64>,
    /// The resources whose list or watch has failed, and has not been resumed.
    pub unwatched: Vec<String>,
    pub sizes: Sizes,
    /// Of the changes in the journal that wrote to the kernel. `None` if there are none.
    pub latency: Option<Latency>,
    /// By cause.
    pub repairs: BTreeMap<String, u64>,
    /// At most 100.
    pub problems: Vec<Problem>,
    /// The newest 100.
    #[serde(default)]
    pub suspensions: Vec<Suspension>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sizes {
    pub services: i64,
    pub ready_endpoints: i64,
    pub draining_endpoints: i64,
    pub unusable_endpoints: i64,
    pub ports_on_fallback: i64,
    pub ports_without_endpoints: i64,
}

/// From an event's first byte to the kernel's acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Latency {
    pub samples: usize,
    pub p50_seconds: f64,
    pub p90_seconds: f64,
    pub p99_seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Problem {
    pub kind: String,
    pub message: String,
}

/// An endpoint that failover has found dead on this node, before the API says so.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suspension {
    /// `namespace/name`
    pub service: String,
    #[serde(flatten)]
    pub port: Port,
    pub address: SocketAddr,
    pub evidence: Evidence,
    /// By the node's clock.
    pub since: Timestamp,
    /// Only in the journal's entry that ends it.
    pub until: Option<Timestamp>,
    /// The Service only observes, so the endpoint keeps its traffic.
    pub observed: bool,
}

/// What the node's probe found, after a client had failed at the same endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Evidence {
    /// A TCP reset, or ICMP's "port unreachable".
    Refused,
    /// There is no route to its address.
    Unreachable,
    Silent,
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => "it refused a probe",
            Self::Unreachable => "a probe found no route to it",
            Self::Silent => "it did not answer a probe",
            Self::Unknown => "the agent's log says why",
        })
    }
}

/// `GET /v1/services/NAMESPACE/NAME`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceRouting {
    /// The agent has written all that it knows of this Service to the kernel.
    pub applied: bool,
    /// One for each port and family. Empty if the agent does not serve the Service.
    pub ports: Vec<PortRouting>,
    /// The newest 100.
    #[serde(default)]
    pub suspensions: Vec<Suspension>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortRouting {
    #[serde(flatten)]
    pub port: Port,
    pub affinity_seconds: Option<u64>,
    pub frontends: Vec<Frontend>,
    /// Where the NodePort answers on localhost. The agent relays these, so the kernel lacks them.
    #[serde(default)]
    pub localhost: Vec<Localhost>,
    /// Frontends that the port asks for, and that another Service has.
    pub conflicts: Vec<Conflict>,
    /// Frontends that the port asks for, and that no Service gets.
    #[serde(default)]
    pub omitted: Vec<Omitted>,
    /// How each pool is divided. Empty without hashing, weights and slow start.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub balancing: BTreeMap<Pool, PoolBalance>,
    pub endpoints: Vec<Endpoint>,
}

/// A port of a Service in one family.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub port_name: String,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
    /// `IPv4` or `IPv6`.
    pub family: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Frontend {
    pub address: SocketAddr,
    pub kind: FrontendKind,
    /// The pool that its clients get.
    pub pool: Pool,
    /// The pool that clients outside the cluster get instead, if any.
    pub outside_pool: Option<Pool>,
    /// Empty admits all, unless `closed` is set.
    pub source_ranges: Vec<String>,
    /// It admits nobody: the Service has source ranges, and none of this family.
    #[serde(default)]
    pub closed: bool,
    /// Read just after the rest. `None` if the kernel does not serve the frontend.
    pub kernel: Option<Slots>,
}

/// Its clients get the Cluster pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Localhost {
    pub address: SocketAddr,
    /// It is false without endpoints, and while the port is taken or left to a pod.
    pub listening: bool,
}

/// Where the kernel sends a frontend's connections.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slots {
    pub endpoints: Vec<SocketAddr>,
    pub outside_endpoints: Vec<SocketAddr>,
    /// The number of slots of each endpoint that has more than one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub slots: BTreeMap<SocketAddr, u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub outside_slots: BTreeMap<SocketAddr, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrontendKind {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    LoadBalancer,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    NodePort,
    #[serde(other)]
    Unknown,
}

/// The endpoints that one traffic policy selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pool {
    Cluster,
    Local,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    pub address: SocketAddr,
    /// `namespace/name`
    pub winner: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Omitted {
    /// For a NodePort without an address, the IP is the family's wildcard.
    pub address: SocketAddr,
    pub reason: Omission,
}

/// Why a frontend is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Omission {
    SpecialAddress,
    ApiServer,
    AgentPort,
    HealthCheckPort,
    NoNodePortAddress,
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Omission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SpecialAddress => {
                "it is a loopback, link-local, multicast, broadcast or unspecified address"
            }
            Self::ApiServer => "it is the API server's address",
            Self::AgentPort => "the agent itself listens there",
            Self::HealthCheckPort => "it is a Service's healthCheckNodePort",
            Self::NoNodePortAddress => {
                "nodePortAddresses matches no address of the node in this family"
            }
            Self::Unknown => "the agent's log says why",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// For each pool that a frontend uses, why the endpoint is in it or is not.
    pub pools: BTreeMap<Pool, Reason>,
}

/// Why an endpoint gets new connections, or does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    Ready,
    /// It is serving and terminating, and no endpoint of the pool is ready.
    Fallback,
    NotReady,
    /// It is serving and terminating, and another endpoint is ready.
    Terminating,
    /// It is terminating, and no longer serving.
    Stopped,
    /// Its hints name another zone.
    OtherZone,
    /// Its hints name another node.
    OtherNode,
    /// The policy is Local, and it is not on this node.
    NotLocal,
    /// Failover has found it dead.
    Suspended,
    /// Its weight is 0, and that of another endpoint is not.
    ZeroWeight,
    /// No slice lists it any more.
    Removed,
    #[serde(other)]
    Unknown,
}

impl Reason {
    pub fn gets_traffic(self) -> bool {
        matches!(self, Self::Ready | Self::Fallback)
    }
}

/// `GET /v1/endpoints/IP`: every place where the agent knows this address as an endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndpointRouting {
    /// The agent has written all that it knows to the kernel.
    pub applied: bool,
    pub listings: Vec<Listing>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// `namespace/name`
    pub service: String,
    #[serde(flatten)]
    pub port: Port,
    #[serde(flatten)]
    pub endpoint: Endpoint,
}

/// `GET /v1/flows?endpoint=IP` or `?source=IP`, or both: entries of the node's conntrack table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flows {
    /// At most 10,000. Open ones are the last to be left out.
    pub flows: Vec<Flow>,
    pub omitted: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub protocol: String,
    pub source: SocketAddr,
    /// Where the client sent its packets.
    pub destination: SocketAddr,
    /// Where they go. It is the destination, unless a Service has translated them.
    pub endpoint: SocketAddr,
    /// The source that the endpoint sees, if this node has changed it.
    #[serde(default, rename = "masqueradedAs")]
    pub masqueraded_as: Option<SocketAddr>,
    pub replied: bool,
    /// A TCP connection that at least one side has closed, and that has not ended yet.
    #[serde(default)]
    pub closing: bool,
    /// A TCP connection that has ended, and that conntrack still remembers.
    pub closed: bool,
}

/// A line of `GET /v1/flows?source=IP&follow=true`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum FlowLine {
    /// An entry as it was made, and when the agent heard of it.
    Flow {
        time: Timestamp,
        #[serde(flatten)]
        flow: Flow,
    },
    /// The reader has fallen behind, and the kernel has dropped events.
    Missed,
    /// The first line, and one after each second without another.
    Listening { time: Timestamp },
    #[serde(other)]
    Unknown,
}

/// A line of `GET /v1/journal?since=N&service=NAMESPACE/NAME&follow=true`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum JournalLine {
    Entry(Entry),
    /// The ring has dropped entries that the reader had not seen, of any Service.
    Missed {
        count: u64,
    },
    /// The reader has caught up. It comes again every few seconds, and `next` is its `since`.
    Position {
        next: u64,
        started: Timestamp,
    },
    #[serde(other)]
    Unknown,
}

/// What one event did to one Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub sequence: u64,
    /// `namespace/name`
    pub service: String,
    /// `None` for a change that came with a list, from the node's addresses or from failover.
    pub object: Option<Object>,
    /// By the node's clock.
    pub received: Timestamp,
    /// When the kernel acknowledged. `None` if it rejects this Service's elements.
    pub applied: Option<Timestamp>,
    /// Whether any element changed.
    pub wrote: bool,
    /// Frontends, policies or affinity changed, or a port came or went.
    pub rerouted: bool,
    /// At most 100.
    pub moves: Vec<Move>,
    pub omitted_moves: usize,
    /// The suspension that begins or ends with this entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Box<Suspension>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Object {
    /// `EndpointSlice`, `Service`, `Node` or `ServiceCIDR`.
    pub kind: String,
    /// `namespace/name`
    pub name: String,
    pub resource_version: String,
    pub deleted: bool,
}

/// An endpoint entering or leaving a pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    #[serde(flatten)]
    pub port: Port,
    pub address: SocketAddr,
    pub pool: Pool,
    pub entered: bool,
    pub reason: Reason,
}

/// `GET /v1/table`: what the kernel holds, for people to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub generation: u32,
    pub lines: Vec<String>,
}

/// The body of any answer but 200.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub error: String,
}
