//! All suites, in one binary that runs inside the sandbox.

use std::num::NonZero;
use std::process::ExitCode;
use std::thread;

use libtest_mimic::Arguments;
use sluice_integration::sandbox;

/// Lists a module's tests. One that is left out is dead code, which the lints refuse.
macro_rules! tests {
    ($($test:ident),+ $(,)?) => {
        pub fn tests() -> Vec<libtest_mimic::Trial> {
            let (_, suite) = module_path!().split_once("::").expect("a module");
            vec![$(libtest_mimic::Trial::test(format!("{suite}::{}", stringify!($test)), || {
                $test();
                Ok(())
            })),+]
        }
    };
}

mod admin;
mod affinity;
mod bad_objects;
mod balancing;
mod churn;
mod cluster_ip;
mod conflicts;
mod conntrack;
mod detectors;
mod dry_run;
mod evenness;
mod events;
mod failover;
mod faults;
mod firewalls;
mod frontends;
mod health;
mod hints;
mod invalid;
mod life_cycle;
mod localhost;
mod loopback;
mod metrics;
mod mismatches;
mod modes;
mod monitoring;
mod neighbours;
mod policies;
mod preflight;
mod protobuf;
mod reserved;
mod selection;
mod settings;
mod source_ranges;
mod table;
mod traffic;
mod transport;
mod verdicts;

fn main() -> ExitCode {
    sandbox::enter();
    let mut arguments = Arguments::from_args();
    // Each thread needs a control plane. Tests often wait, so one more than the cores pays off.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    arguments.test_threads.get_or_insert((cores + 1).min(6));
    let suites = [
        admin::all_tests(),
        affinity::tests(),
        bad_objects::tests(),
        balancing::all_tests(),
        churn::tests(),
        cluster_ip::tests(),
        conflicts::tests(),
        conntrack::tests(),
        detectors::tests(),
        dry_run::all_tests(),
        evenness::tests(),
        events::tests(),
        failover::all_tests(),
        faults::tests(),
        firewalls::all_tests(),
        frontends::tests(),
        health::tests(),
        hints::tests(),
        invalid::tests(),
        life_cycle::tests(),
        localhost::all_tests(),
        loopback::tests(),
        metrics::tests(),
        mismatches::tests(),
        modes::tests(),
        monitoring::tests(),
        neighbours::tests(),
        policies::tests(),
        preflight::tests(),
        protobuf::tests(),
        reserved::tests(),
        selection::tests(),
        settings::tests(),
        source_ranges::tests(),
        table::tests(),
        traffic::tests(),
        transport::tests(),
        verdicts::tests(),
    ];
    libtest_mimic::run(&arguments, suites.into_iter().flatten().collect()).exit_code()
}
