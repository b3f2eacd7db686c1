//! The control plane, and the objects that tests write to it.

mod api;
mod control_plane;
mod lease;
mod service;
mod slice;

use serde_json::Value;

pub use api::{Api, Resource};
pub use control_plane::{ControlPlane, User};
pub use lease::Lease;
pub use service::{Served, Service};
pub use slice::{Endpoint, Slice};

/// The namespace of all objects, unless a test says otherwise.
pub const NAMESPACE: &str = "default";

/// Applies a JSON merge patch: objects merge, null removes, and anything else replaces.
pub(crate) fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                match value {
                    Value::Null => _ = target.remove(&key),
                    value => merge(target.entry(key).or_insert(Value::Null), value),
                }
            }
        }
        (target, patch) => *target = patch,
    }
}
