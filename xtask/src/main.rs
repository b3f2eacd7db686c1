//! The commands behind `cargo xtask`. Each fetches what it needs, builds, and hands over.

mod cluster;
mod image;
mod packages;
mod process;
mod soak;
mod test;
mod test_bed;
mod tools;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};

use crate::workspace::Workspace;

/// Sluice's chores. Each gets the programs it needs by itself, and runs in private
/// network namespaces, away from this machine's network and your current cluster.
#[derive(Debug, Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Show traffic following a Service's endpoints; --keep leaves the cluster running
    Demo(Forwarded),
    /// Check formatting and lints, then run the unit and integration tests
    Test(test::Options),
    /// Install the image and the chart in a cluster with real kubelets, and test them there
    Cluster(cluster::Options),
    /// Build the container image, without Docker
    Image(image::Options),
    /// Measure Sluice and kube-proxy on the same API server
    Bench(Forwarded),
    /// Compare where Sluice and kube-proxy send packets in random clusters
    Differential(Forwarded),
    /// Run random histories of changes and faults under traffic, and check each against a model
    Soak(soak::Options),
}

#[derive(Debug, Args)]
struct Forwarded {
    /// Passed on to the program; `-- --help` builds it and lists its options
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Returning the error would bury it under a backtrace wherever RUST_BACKTRACE is set.
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    anyhow::ensure!(
        cfg!(target_os = "linux"),
        "Sluice needs Linux; use a virtual machine"
    );
    let workspace = Workspace::locate()?;
    match task {
        Task::Demo(forwarded) => test_bed::demo(&workspace, &forwarded.args),
        Task::Test(options) => test::run(&workspace, &options),
        Task::Cluster(options) => cluster::run(&workspace, &options),
        Task::Image(options) => image::run(&workspace, &options),
        Task::Bench(forwarded) => test_bed::bench(&workspace, &forwarded.args),
        Task::Differential(forwarded) => test_bed::differential(&workspace, &forwarded.args),
        Task::Soak(options) => soak::run(&workspace, &options),
    }
}
