//! Everything that Sluice decides. `ARCHITECTURE.md` is the map of this crate.
//!
//! Nothing here opens a socket, starts a thread or reads a clock. So the same code
//! runs in the agent and, against fakes, in the simulation.

#![cfg_attr(
    test,
    expect(
        clippy::disallowed_methods,
        reason = "simulated time has to begin somewhere"
    )
)]

pub mod event;
pub mod failover;
pub mod firewall;
pub mod flows;
pub mod journal;
pub mod kernel;
mod pace;
pub mod pins;
pub mod problems;
pub mod routing;
pub mod sync;
pub mod table;
pub mod traffic;
pub mod watch;

#[cfg(test)]
mod simulation;
