//! `kubectl sluice`. It speaks to the API server and, through it, to each agent's admin API.
//!
//! A command gathers facts with [`cluster`] and [`fleet`], decides in pure functions, and hands a
//! report to the [`terminal`].

pub mod bypass;
pub mod clock;
pub mod cluster;
pub mod commands;
pub mod context;
pub mod error;
pub mod fleet;
pub mod options;
pub mod stop;
pub mod summary;
pub mod terminal;
