//! What `kubectl sluice drill` and its client pod tell each other, a line of JSON at a time.
//!
//! The plugin sends a [`Plan`] and then [`Order`]s, and the client answers with [`Report`]s. The
//! plan travels this way, and not in the pod's arguments, because its headers may be secrets.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// On the pod's loopback interface, for a port-forward.
pub const PORT: u16 = 19248;

/// Changes whenever one side would misread the other.
pub const VERSION: u32 = 1;

/// A client that has had no order for this long stops, so that traffic never outlives its drill.
pub const SILENCE: Duration = Duration::from_secs(30);

/// Requests a second on each persistent connection.
pub const PERSISTENT_RATE: u32 = 5;

/// Requests a second to all pods' addresses together.
pub const DIRECT_RATE: u32 = 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// Labels every request.
    pub drill: String,
    /// An address, or a name that is looked up once.
    pub host: String,
    pub port: u16,
    pub tls: bool,
    /// In PEM. Without it, the public authorities are trusted.
    pub authorities: Option<String>,
    /// With `Host`.
    pub headers: Vec<(String, String)>,
    /// The response header that names the pod.
    pub pod_header: Option<String>,
    pub path: String,
    pub slow_path: Option<String>,
    /// Short requests a second.
    pub rate: u32,
    pub persistent_connections: u32,
    pub patience: Duration,
    pub slow_patience: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Order {
    /// Asks for a [`Report::Time`].
    Time,
    Start {
        plan: Box<Plan>,
    },
    /// Opens a connection and sends nothing yet: only conntrack knows which pod it leads to.
    Dial {
        line: u32,
    },
    /// Keeps a slow request in hand on that connection, until it ends.
    Hold {
        line: u32,
    },
    HangUp {
        line: u32,
    },
    /// Replaces the pods' addresses that get requests of their own.
    Direct {
        addresses: Vec<SocketAddr>,
    },
    /// Starts nothing more, gives up the slow requests and waits for the others.
    Finish,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Report {
    /// Always the first.
    Hello {
        version: u32,
    },
    Time {
        time: Timestamp,
    },
    /// Follows each `Time`. Every request that began earlier has been reported, but for the slow ones.
    Answered {
        until: Timestamp,
    },
    Operation(Operation),
    Dialled {
        line: u32,
        connection: Connection,
    },
    /// The line could not be opened, or has ended.
    Closed {
        line: u32,
    },
    Finished,
    /// The plan cannot be carried out.
    Failed {
        why: String,
    },
}

/// One request. Times are by the client's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Operation {
    /// As in its `X-Sluice-Operation` header.
    pub id: u64,
    pub traffic: Traffic,
    pub started: Timestamp,
    pub ended: Timestamp,
    pub connection: Connection,
    /// Whether the handshake succeeded.
    pub connected: bool,
    /// For a persistent client's new connection: when the last one that worked ended.
    pub lost: Option<Timestamp>,
    pub outcome: Outcome,
    pub status: Option<u16>,
    pub error: Option<String>,
    /// The value of the plan's `pod_header`.
    pub pod_header: Option<String>,
}

/// What finds a connection among conntrack's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    pub source_port: u16,
    pub destination: SocketAddr,
    pub opened: Timestamp,
}

/// Receipts store these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Traffic {
    /// A connection for each request.
    Short,
    Slow,
    Persistent,
    /// To a pod's own address.
    Direct,
}

/// Receipts store these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// A whole response, with a status below 400.
    Accepted,
    /// The server closed a kept-alive connection as the request set out. HTTP allows that, and
    /// clients send the request again.
    Retried,
    /// The connection was reset or closed before the response was whole.
    Reset,
    Refused,
    /// An ICMP error, or no route.
    Unreachable,
    Timeout,
    /// A status of 400 or above.
    ErrorStatus,
    /// No HTTP, or no TLS.
    Invalid,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Accepted | Self::Retried)
    }
}
