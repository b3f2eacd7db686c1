//! `GET /v1/traffic`, `?namespace=NAME` or `?service=NAMESPACE/NAME`

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    /// When the counts began, which is when the agent started.
    pub since: Timestamp,
    /// The time that the recent counts cover, up to now.
    pub recent_seconds: f64,
    /// For all Services, whichever were asked for.
    pub node: Counts,
    /// New connections and refusals that did not fit into the kernel's sets, and are in no count.
    pub uncounted: u64,
    /// Conntrack's entries that did not fit, and are in no count.
    pub omitted_flows: u64,
    /// The reasons for which the kernel has had no room for further clients.
    pub clients_omitted: Vec<Refusal>,
    /// Those that have had any traffic.
    pub services: Vec<ServiceTraffic>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counts {
    /// Connections, or UDP flows, that were sent to an endpoint.
    pub new: u64,
    pub recently_new: u64,
    /// Packets that would have begun one.
    pub refused: BTreeMap<Refusal, u64>,
    pub recently_refused: BTreeMap<Refusal, u64>,
    /// Now, by conntrack: the endpoint has answered, and neither side has closed.
    pub open: u64,
    /// Now: the endpoint has sent nothing.
    pub unanswered: u64,
    /// Now: the client has closed its end, and the endpoint has not.
    pub abandoned: u64,
}

/// Why a node has refused or dropped a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Refusal {
    NoEndpoint,
    UndefinedPort,
    LocalPolicy,
    SourceRange,
    #[serde(other)]
    Unknown,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoEndpoint => "no endpoint",
            Self::UndefinedPort => "undefined port",
            Self::LocalPolicy => "Local policy",
            Self::SourceRange => "source range",
            Self::Unknown => "another reason",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceTraffic {
    /// `namespace/name`
    pub service: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// Only for a Service that was asked for by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub frontends: Vec<FrontendTraffic>,
    /// For the others, only conntrack's counts of TCP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<EndpointTraffic>,
    /// Only for a Service that was asked for by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clients: Vec<Client>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FrontendTraffic {
    pub address: SocketAddr,
    pub protocol: String,
    #[serde(flatten)]
    pub counts: Counts,
}

/// What has gone from one frontend to one endpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndpointTraffic {
    pub frontend: SocketAddr,
    pub protocol: String,
    pub address: SocketAddr,
    #[serde(flatten)]
    pub counts: Counts,
}

/// A client that was refused or dropped of late.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Client {
    pub address: IpAddr,
    /// What it dialled.
    pub destination: SocketAddr,
    pub protocol: String,
    pub reason: Refusal,
    pub packets: u64,
    /// Since the last of them.
    pub seconds_ago: f64,
}
