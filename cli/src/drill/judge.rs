//! A drill's decisions. They have no clock and do no I/O.

mod advice;
pub mod baseline;
mod cause;
mod export;
pub mod findings;
pub mod progress;
pub mod requests;
pub mod roles;
pub mod slow;
pub mod timeline;
