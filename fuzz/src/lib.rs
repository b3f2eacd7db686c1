//! The checks of the decoders' property tests, for a fuzzer to drive.

#[path = "../../proto/tests/decoders/exercise.rs"]
mod exercise;

pub use exercise::{framing, netlink, object};
