//! What `kubectl sluice drill` runs in the cluster.

mod client;
mod sample;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

/// The pods of `kubectl sluice drill`, which starts them itself
#[derive(Debug, Parser)]
#[command(version)]
enum Command {
    /// Send the requests that the plugin orders through a port-forward
    Client,
    /// Answer HTTP with the pod's name: `/` at once, `/slow` after 3 s, `/slow/N` after N s
    Sample(sample::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Command::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<()> {
    // A container's first process gets a signal only if it asks for it.
    let mut signals = signal(SignalKind::terminate())?;
    let terminated = async move {
        signals.recv().await;
    };
    match command {
        Command::Sample(options) => sample::run(options, terminated).await,
        Command::Client => tokio::select! {
            outcome = client::run() => outcome,
            () = terminated => Ok(()),
        },
    }
}
