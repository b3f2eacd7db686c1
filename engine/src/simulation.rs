//! Seeded histories of one node, in simulated time.
//!
//! The real loop, watchers, sweeper and cleaner run against a fake kernel and a fake API
//! server. `model` says independently what the outcome must be.

mod agent;
mod balancing;
mod cluster;
mod failover;
mod histories;
mod machine;
mod model;
mod network;
mod scenarios;
mod steps;
mod world;
