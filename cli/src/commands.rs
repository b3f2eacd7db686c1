//! The command line.

mod bundle;
mod completion;
mod explain;
mod ping;
mod status;
mod top;
mod trace;
mod wait;

use clap::CommandFactory;

use crate::context::Context;
use crate::error::{Result, Verdict};
use crate::options::Global;
use crate::terminal::Terminal;
use crate::{drill, migrate};

const EXIT_CODES: &str = "Exit codes: 0 all is well; 1 something is wrong or unconfirmed; \
    2 bad usage; 3 the question could not be asked; 130 interrupted.";

/// See what every node routes, and time a change hop by hop
#[derive(Debug, clap::Parser)]
#[command(name = "kubectl-sluice", bin_name = "kubectl sluice", version, after_help = EXIT_CODES)]
pub struct Invocation {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Show each node's agent: its health, its sizes and how fast it is
    Status(status::Options),
    /// Show the Services by their connections, or one Service's endpoints and refused clients
    Top(top::Options),
    /// Show where a Service's connections go and why, or what is wrong across many Services
    Explain(explain::Options),
    /// Follow each change of a Service's pods to every node's kernel
    Trace(trace::Options),
    /// Time writes to the API until they are in each node's kernel, with a throwaway Service
    Ping(ping::Options),
    /// Wait until every node sends to a pod, or none does [default timeout: 30s]
    Wait(wait::Options),
    /// Roll a Deployment under traffic, and get a receipt of what it dropped [default timeout: 15m]
    Drill(Box<drill::Options>),
    /// Move nodes from kube-proxy to Sluice, or back, and check each step with packets
    Migrate(migrate::Options),
    /// Write one archive for a bug report, with the state and the logs of some nodes' agents
    Bundle(bundle::Options),
    /// Print the script through which kubectl completes this plugin's arguments
    Completion,
    #[command(name = "__complete", hide = true, disable_help_flag = true)]
    Complete(completion::Options),
}

impl Invocation {
    pub async fn run(self) -> Result<Verdict> {
        if let Command::Migrate(options) = &self.command {
            options
                .check_selection(&self.global)
                .unwrap_or_else(|error| error.exit());
        }
        let format = self.global.output;
        let context = |timeout| Context::new(self.global, timeout);
        match self.command {
            Command::Status(options) => status::run(&context(None).await?, options).await,
            Command::Top(options) => top::run(&context(None).await?, options).await,
            Command::Bundle(options) => bundle::run(&context(None).await?, options).await,
            Command::Explain(options) => explain::run(&context(None).await?, options).await,
            Command::Trace(options) => trace::run(&context(None).await?, options).await,
            Command::Ping(options) => ping::run(&context(None).await?, options).await,
            Command::Wait(options) => {
                wait::run(&context(Some(wait::TIMEOUT)).await?, options).await
            }
            Command::Drill(options) => match &options.show {
                Some(file) => drill::show(Terminal(format), file, &options),
                None => drill::run(&context(Some(drill::TIMEOUT)).await?, &options).await,
            },
            Command::Migrate(options) => migrate::run(&context(None).await?, &options).await,
            Command::Completion => completion::print_script(),
            Command::Complete(options) => completion::run(Self::command(), options).await,
        }
    }
}
