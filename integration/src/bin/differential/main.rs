//! Gives the same random clusters to Sluice and to kube-proxy, and compares what packets meet.
//!
//! Each proxy has a bed of its own, with the same names and addresses. So the
//! outcomes can be compared as they are. [`exceptions`] lists all that may differ.

mod cases;
mod compare;
mod exceptions;
mod generate;
mod model;
mod probe;
mod setup;
mod twin;

use std::process::ExitCode;
use std::thread;

use clap::{Parser, ValueEnum};
use fastrand::Rng;
use serde_json::{Value, json};
use sluice_integration::{Program, sandbox};

use compare::{Mismatch, Tally};
use model::Cluster;
use setup::Setup;
use twin::Twin;

/// Compares Sluice with kube-proxy, on random clusters and changes.
#[derive(Parser)]
struct Options {
    /// The modes and firewalls to try.
    #[arg(long, value_delimiter = ',', default_values_t = Setup::value_variants().to_vec())]
    setup: Vec<Setup>,
    /// The seed of the first cluster. Each further cluster takes the next number.
    #[arg(long)]
    seed: Option<u64>,
    /// How many clusters to try in each set-up. Any five in a row cover all pod detectors.
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// How many rounds of changes each cluster goes through.
    #[arg(long, default_value_t = 2)]
    rounds: usize,
    /// A patch for Sluice's configuration alone, to see what a setting changes.
    #[arg(long, value_name = "JSON", default_value = "{}")]
    #[arg(value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    sluice_config: Value,
}

/// Sluice's twin, then kube-proxy's.
struct Twins([Twin; 2]);

fn main() -> ExitCode {
    let options = Options::parse();
    sandbox::enter();
    let twins = Twins(both([Program::Sluice, Program::KubeProxy], Twin::create));
    twins.check_that_differences_show();

    let mut failed = 0;
    for &setup in &options.setup {
        let (first, count) = setup.short_run();
        let first = options.seed.unwrap_or(first);
        for seed in (0..options.count.unwrap_or(count)).map(|n| first.wrapping_add(n)) {
            match twins.play(setup, seed, &options) {
                Some(tally) => println!("{setup}, seed {seed}: the same at {tally}"),
                None => failed += 1,
            }
        }
    }
    if failed > 0 {
        println!("{failed} clusters differ");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

impl Twins {
    /// Stops at the first round that shows a difference, and prints it.
    fn play(&self, setup: Setup, seed: u64, options: &Options) -> Option<Tally> {
        let mut rng = Rng::with_seed(seed);
        let mut cluster = generate::cluster(setup, seed, &mut rng);
        let (mut tally, mut before) = (Tally::default(), None);
        self.start(&cluster, &options.sluice_config);
        for round in 0..=options.rounds {
            if round > 0 {
                before = Some(cluster.clone());
                generate::change(&mut cluster, &mut rng);
                both(self.0.each_ref(), |twin| twin.update(&cluster));
            }
            let mismatches = compare::everything(&self.0, &cluster, &mut tally);
            if !mismatches.is_empty() {
                println!("{setup}, seed {seed}: DIFFERENT after {round} rounds of changes");
                explain(&mismatches, &cluster, before.as_ref());
                println!(
                    "Repeat it with --setup {setup} --seed {seed} --count 1 --rounds {round}\n"
                );
                return None;
            }
        }
        Some(tally)
    }

    fn start(&self, cluster: &Cluster, sluice_config: &Value) {
        let [sluice, kube_proxy] = &self.0;
        let starts = [(sluice, sluice_config), (kube_proxy, &json!({}))];
        both(starts, |(twin, patch)| twin.start(cluster, patch));
    }

    /// Agreement would mean nothing if the probes were blind.
    fn check_that_differences_show(&self) {
        let cluster = Cluster::plain();
        self.start(&cluster, &json!({"nftables": {"masqueradeAll": true}}));
        let found = compare::everything(&self.0, &cluster, &mut Tally::default()).len();
        assert!(found > 0, "masqueradeAll on one twin went unnoticed");
        println!("control: masqueradeAll on one twin alone shows at {found} targets");
    }
}

fn explain(mismatches: &[Mismatch<'_>], cluster: &Cluster, before: Option<&Cluster>) {
    const SHOWN: usize = 6;
    println!("configuration: {}", cluster.config);
    let is_alike = |a: &Mismatch<'_>, b: &Mismatch<'_>| a.case.service == b.case.service;
    for group in mismatches.chunk_by(is_alike) {
        if let Some(now) = group[0].case.service {
            let earlier = before.map(|before| &before.services[usize::from(now.index)]);
            if let Some(earlier) = earlier.filter(|earlier| *earlier != now) {
                println!("before the last round:\n{earlier}");
            }
            println!("objects:\n{now}");
        }
        for mismatch in group.iter().take(SHOWN) {
            println!("{mismatch}");
        }
        if group.len() > SHOWN {
            println!("and {} more", group.len() - SHOWN);
        }
    }
}

fn both<T: Send, U: Send>(inputs: [T; 2], work: impl Fn(T) -> U + Sync) -> [U; 2] {
    thread::scope(|scope| {
        let threads = inputs.map(|input| scope.spawn(|| work(input)));
        threads.map(|thread| thread.join().expect("both twins to work"))
    })
}
