use std::process::ExitCode;

use clap::Parser;
use sluice_cli::commands::Invocation;
use sluice_cli::terminal;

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
        Ok(verdict) => verdict.exit_code().into(),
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
