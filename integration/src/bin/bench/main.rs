//! Measures Sluice against bare references and against kube-proxy, on a real API server.
//!
//! Each module of [`scenario`] describes its method. Every figure that has a target
//! is a ratio within one run, a count or an amount of memory.

mod bare;
mod chart;
mod client;
mod commits;
mod netlink;
mod objects;
mod report;
mod rig;
mod run;
mod scenario;
mod series;
mod station;
mod stats;
mod usage;
mod workload;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use sluice_integration::sandbox;

use report::Report;
use run::{Plan, Run};
use scenario::Scenario;

/// Measures Sluice in private network namespaces. Keep the machine quiet meanwhile.
#[derive(Parser)]
struct Options {
    /// The scenarios to run [default: all]
    scenarios: Vec<Scenario>,
    /// Where the JSON and the charts go [default: `bench` in the target folder]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Fail if a target is missed
    #[arg(long, conflicts_with = "quick")]
    strict: bool,
    #[command(flatten)]
    plan: Plan,
}

fn main() -> ExitCode {
    let options = Options::parse();
    sandbox::enter();
    let out = options.out.unwrap_or_else(default_folder);
    let chosen =
        |scenario: &&Scenario| options.scenarios.is_empty() || options.scenarios.contains(scenario);
    let mut report = Report::new(options.plan.quick);
    let save = |report: &Report| {
        let saved = report.save(&out);
        saved.unwrap_or_else(|error| panic!("cannot write to {}: {error}", out.display()));
    };
    // Now, to learn of a bad folder at once, and after each scenario, in case a later one fails.
    save(&report);
    let (mut run, began) = (Run::new(options.plan), Instant::now());
    for scenario in Scenario::value_variants().iter().filter(chosen) {
        eprintln!("[{:4} s] {scenario}", began.elapsed().as_secs());
        report.begin(scenario.to_string());
        scenario.run(&mut run, &mut report);
        save(&report);
    }
    println!("\n{report}");
    let seconds = began.elapsed().as_secs();
    println!(
        "That took {seconds} s. The results are in {}.",
        out.display()
    );
    match options.strict && report.missed() > 0 {
        true => ExitCode::FAILURE,
        false => ExitCode::SUCCESS,
    }
}

/// This program is `TARGET/PROFILE/bench`.
fn default_folder() -> PathBuf {
    let program = env::current_exe().expect("the path of this program");
    let target = program.ancestors().nth(2);
    target
        .expect("a target folder; else use --out")
        .join("bench")
}
