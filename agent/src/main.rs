//! `sluice`, a Kubernetes Service proxy. `ARCHITECTURE.md` is the map of this crate.

mod address;
mod cluster;
mod commands;
mod config;
mod descriptors;
mod firewall;
mod kernel;
mod kube_proxy;
mod observe;
mod preflight;
mod prober;
mod process;
mod queue;
mod reachability;
mod run;
mod serve;
mod traffic;
mod tuning;

use config::Action;
use observe::logging;

fn main() {
    if let Err(error) = logging::start() {
        eprintln!("sluice: cannot start a thread: {error}");
        process::exit(1);
    }
    let invocation = match config::load() {
        Ok(invocation) => invocation,
        Err(error) => {
            logging::print(&format!(
                "sluice: {}",
                sluice_engine::problems::describe(&error)
            ));
            process::exit(1);
        }
    };
    logging::init(&invocation.config.logging);
    process::exit_on_panic();
    invocation.log_notes();
    let outcome = match &invocation.action {
        Action::Run => run::run(&invocation),
        Action::Check => commands::check(&invocation.config),
        Action::DryRun(format) => commands::dry_run(&invocation, *format),
        Action::Answer(port) => reachability::answer(*port).map_err(Into::into),
        Action::Connect(addresses) => commands::print_json(&reachability::connect(addresses)),
        Action::ListKubeProxy => commands::list_kube_proxy(),
        Action::Cleanup => commands::cleanup(),
        Action::InitOnly => {
            tuning::apply(&invocation.config);
            Ok(())
        }
        Action::Probe(probe, socket) => serve::probe::ask(socket, *probe).map_err(Into::into),
        Action::WriteConfig(path) => invocation.write_config(path).map_err(Into::into),
    };
    match outcome {
        Ok(()) => process::exit(0),
        Err(error) => process::fail(&error),
    }
}
