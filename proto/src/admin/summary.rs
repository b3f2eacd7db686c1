//! `GET /v1/services` or `?namespace=NAME`: enough to tell which Services need a closer look.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::net::SocketAddr;

use fnv::FnvHasher;
use serde::{Deserialize, Serialize};

use super::{Conflict, Omitted, Port, Shortfall};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summaries {
    pub services: Vec<ServiceSummary>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceSummary {
    /// `namespace/name`
    pub service: String,
    pub applied: bool,
    /// See [`digest`].
    pub digest: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conflicts: Vec<Conflict>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omitted: Vec<Omitted>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shortfalls: BTreeSet<Shortfall>,
}

/// Takes each port with its cluster IP's frontend, and with each of its ready endpoints.
///
/// Agents and plugins of different releases compare the result, so it must never change.
pub fn digest(mut addresses: Vec<(&Port, SocketAddr)>) -> String {
    addresses.sort_unstable();
    let mut hasher = FnvHasher::default();
    for (port, address) in addresses {
        let line = format!("{} {} {address}\n", port.port_name, port.protocol);
        hasher.write(line.as_bytes());
    }
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_fixed_and_ignores_the_order() {
        let port = Port {
            port_name: "http".into(),
            protocol: "TCP".into(),
            family: "IPv4".into(),
        };
        let of =
            |addresses: [&str; 2]| digest(addresses.map(|it| (&port, it.parse().unwrap())).into());
        assert_eq!(of(["10.96.0.1:80", "10.1.0.1:8080"]), "97129034876bd7d7");
        assert_eq!(of(["10.1.0.1:8080", "10.96.0.1:80"]), "97129034876bd7d7");
    }
}
