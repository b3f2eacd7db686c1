//! What the agent's program prints, as JSON, in the pods of `kubectl sluice migrate`.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// `sluice --dry-run=json`
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DryRun {
    pub findings: Vec<Finding>,
    /// How many frontends kube-proxy's rules serve.
    pub compared: usize,
    pub differences: Vec<Difference>,
    pub api_server: Option<String>,
    /// A `KubeProxyConfiguration` without its defaults.
    pub config: Map<String, Value>,
    /// The settings that change how every frontend is served.
    pub settings: BTreeMap<String, String>,
}

impl DryRun {
    pub fn would_lose_traffic(&self) -> bool {
        let mut findings = self.findings.iter();
        findings.any(|finding| finding.severity == Severity::Error)
            || self.differences.iter().any(|difference| difference.lost)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// Sluice cannot work.
    Error,
    /// Some traffic may break, depending on what else runs here.
    Warning,
}

/// A problem, and its fix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    pub problem: String,
    pub fix: String,
}

impl Finding {
    pub fn error(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            problem: problem.into(),
            fix: fix.into(),
        }
    }

    pub fn warning(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::error(problem, fix)
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.problem, self.fix)
    }
}

/// A frontend that kube-proxy serves, and that Sluice would serve differently or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// Such as `10.96.0.10:53/udp`.
    pub frontend: String,
    /// `namespace/name`, if it is known.
    pub service: Option<String>,
    /// Sluice would not serve it.
    pub lost: bool,
    pub reason: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.frontend)?;
        if let Some(service) = &self.service {
            write!(f, " of Service {service}")?;
        }
        write!(f, ": {}", self.reason)
    }
}

/// `sluice --list-kube-proxy`
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeProxyRules {
    /// What they serve, whatever the protocol.
    pub addresses: Vec<SocketAddr>,
    pub in_ipvs_mode: bool,
    /// Calico looks for kube-proxy's nftables table, which `kube-proxy --cleanup` would delete.
    pub needed_by_calico: bool,
}

/// `sluice --connect`: for each address, in order, why the connection failed, if it did.
pub type Connections = Vec<Option<String>>;
