//! What the clusters of both providers, and their pods, have in common.

use serde_json::{Value, json};

/// Low, so that a few pods fill several slices.
pub const ENDPOINTS_PER_SLICE: usize = 3;

/// The test application's, which also serves as the pause image.
pub const IMAGE: &str = "localhost/test-app:suite";

/// A busy machine leaves a pod without a request no processor time for seconds.
pub fn resources() -> Value {
    json!({"requests": {"cpu": "30m"}})
}
