//! What matters of a kubelet's Event about a failed probe.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;

/// Selects them. Kubelets drop Events that come too often.
pub const UNHEALTHY: &str = "involvedObject.kind=Pod,reason=Unhealthy";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unhealthy {
    /// The pod's.
    pub uid: String,
    pub container: String,
    pub message: String,
    /// The last time that it failed, by the node's clock.
    pub last: Option<Timestamp>,
}

impl From<core::Event> for Unhealthy {
    fn from(event: core::Event) -> Self {
        let object = event.involved_object;
        // Such as `spec.containers{app}`.
        let path = object.field_path.unwrap_or_default();
        Self {
            uid: object.uid.unwrap_or_default(),
            container: path.split(['{', '}']).nth(1).unwrap_or_default().to_owned(),
            message: event.message.unwrap_or_default().trim().to_owned(),
            last: event.last_timestamp.map(|time| time.0),
        }
    }
}

pub fn is_of_readiness(message: &str) -> bool {
    // client-go adds this once an object has had ten different messages.
    let message = message.trim_start_matches("(combined from similar events): ");
    message.starts_with("Readiness probe")
}
