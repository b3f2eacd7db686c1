//! `kubectl sluice`. It speaks to the API server and, through it, to each agent's admin API.
//!
//! A command gathers facts with [`cluster`] and [`fleet`], decides in pure functions, and hands a
//! report to the [`terminal`].

mod bypass;
mod clock;
mod cluster;
mod commands;
mod context;
mod drill;
mod error;
mod fleet;
mod history;
mod migrate;
mod options;
mod stop;
mod summary;
mod suspensions;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use self::commands::Invocation;

fn main() -> ExitCode {
    let invocation = Invocation::parse();
    #[cfg(unix)]
    allow_many_connections();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().expect("a runtime");
    let outcome = runtime.block_on(invocation.run());
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    match outcome {
        Ok(verdict) => (verdict as u8).into(),
        Err(error) => {
            terminal::complain(&error);
            error.exit_code().into()
        }
    }
}

/// Following a node takes two connections, and the usual soft limit is 1,024 files or 256.
#[cfg(unix)]
fn allow_many_connections() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    // macOS refuses more than this when there is no hard limit.
    const OPEN_MAX: u64 = 10_240;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|current| current.max(maximum.unwrap_or(OPEN_MAX)));
    // If this fails, the nodes beyond the limit are reported as unreachable, with the reason.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}
