//! Whether what an agent says can be relied on.

use std::fmt;

use serde::Serialize;
use sluice_proto::admin::Status;

/// A quiet watch is renewed within 135 s, and given up 15 s later.
const STALE_SECONDS: f64 = 150.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Health {
    NoAgent,
    Unreachable,
    Stuck,
    Stale,
    Starting,
    Misconfigured,
    Healthy,
}

impl Health {
    pub fn of(status: &Status) -> Self {
        match status {
            Status { live: false, .. } => Self::Stuck,
            Status { ready: false, .. } => Self::Starting,
            Status { unwatched, .. } if !unwatched.is_empty() => Self::Stale,
            _ if data_age(status).is_none_or(|age| age > STALE_SECONDS) => Self::Stale,
            _ if status.node_ports_closed => Self::Misconfigured,
            _ => Self::Healthy,
        }
    }

    /// Why the node's answers prove nothing, if they do not.
    pub fn doubt(self) -> Option<&'static str> {
        Some(match self {
            Self::NoAgent => "no agent",
            Self::Unreachable => "the agent cannot be reached",
            Self::Stuck => "the agent has changes that it cannot write to the kernel",
            Self::Stale => "the agent is out of touch with the API server, so its data is stale",
            Self::Starting => "the agent has not caught up with the cluster yet",
            Self::Misconfigured | Self::Healthy => return None,
        })
    }
}

/// The time since the API server last spoke about the quietest resource, in seconds.
pub fn data_age(status: &Status) -> Option<f64> {
    status.data_age_seconds.values().copied().reduce(f64::max)
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoAgent => "no agent",
            Self::Unreachable => "unreachable",
            Self::Stuck => "stuck",
            Self::Stale => "stale",
            Self::Starting => "starting",
            Self::Misconfigured => "misconfigured",
            Self::Healthy => "healthy",
        })
    }
}

#[cfg(test)]
pub fn status(patch: serde_json::Value) -> Status {
    let mut status = serde_json::json!({
        "version": "1.2.3", "node": "n", "started": "2026-01-01T00:00:00Z", "live": true, "ready": true,
        "dataAgeSeconds": {"services": 40.0, "endpointslices": 2.0},
        "sizes": sluice_proto::admin::Sizes::default(), "latency": null, "repairs": {}, "problems": [],
        "unwatched": [],
    });
    for (key, value) in patch.as_object().unwrap() {
        status[key] = value.clone();
    }
    serde_json::from_value(status).unwrap()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_agent_that_is_in_touch_and_keeps_up_is_healthy() {
        let ages = |age| json!({"dataAgeSeconds": {"nodes": 1.0, "endpointslices": age}});
        for (patch, expected) in [
            (ages(134.0), Health::Healthy),
            (ages(151.0), Health::Stale),
            (json!({"dataAgeSeconds": {}}), Health::Stale),
            (json!({"unwatched": ["services"]}), Health::Stale),
            (json!({"ready": false}), Health::Starting),
            (json!({"nodePortsClosed": true}), Health::Misconfigured),
            (json!({"ready": false, "live": false}), Health::Stuck),
        ] {
            assert_eq!(Health::of(&status(patch.clone())), expected, "{patch}");
        }
    }
}
