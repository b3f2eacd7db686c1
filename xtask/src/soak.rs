//! `cargo xtask soak`

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use clap::Args;

use crate::process::{self, announce};
use crate::tools::{self, Tools};
use crate::workspace::Workspace;

const MODEL_TEST: &str = "faults::model::random_histories_end_as_the_model_says";

const SIMULATED_HISTORIES: u64 = 20_000;

#[derive(Debug, Args)]
pub struct Options {
    /// How long to begin new histories
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    minutes: u32,
    /// Repeats the steps of an earlier run, though not their timing [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let minutes = options.minutes;
    let seed = options
        .seed
        .unwrap_or_else(|| RandomState::new().hash_one(()) % 1_000_000);

    let first = seed.wrapping_mul(SIMULATED_HISTORIES);
    let seeds = format!("{first}..{}", first.saturating_add(SIMULATED_HISTORIES));
    announce("Simulating", &format!("the histories {seeds}"));
    let mut simulation = workspace.cargo(&["test", "--locked", "--package=sluice-engine"]);
    simulation.args(["--lib", "simulation::histories"]);
    process::run(simulation.env("SLUICE_SIMULATION_SEEDS", seeds))?;

    let tools = Tools::provide(workspace, &[tools::TEST_BED])?;
    // The memory of an optimised agent is what counts. The demo's build has one.
    let built = workspace.build_release("demo")?;
    announce("Soaking", &format!("for {minutes} min, with --seed {seed}"));
    let mut test = workspace.cargo(&["test", "--locked", "--package=sluice-integration"]);
    test.args(["--test=suites", "--", "--exact", MODEL_TEST])
        .env("SLUICE_SOAK_SECONDS", (60 * u64::from(minutes)).to_string())
        .env("SLUICE_SOAK_SEED", seed.to_string());
    built.expose(&mut test)?;
    tools.expose(&mut test)?;
    process::hand_over(&mut test)
}
