//! `explain`: where a Service's connections go, by the API, each agent and each kernel, and what
//! is wrong across many Services.

mod cause;
mod compare;
mod report;
mod service;
mod shares;
mod subject;
mod survey;
mod symptom;
#[cfg(test)]
mod tests;

use self::subject::Subject;
use crate::context::Context;
use crate::error::{Result, Verdict};
use crate::fleet::{self, admin::Scope};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// svc/NAME, pod/NAME, ns/NAME, or an IP address with or without a port [default: the namespace]
    #[arg(value_name = "SUBJECT", value_parser = Subject::parse)]
    subject: Option<Subject>,
    /// Show what is wrong in all namespaces
    #[arg(short = 'A', long, conflicts_with = "subject")]
    all_namespaces: bool,
    /// Show every endpoint or Service, however many there are
    #[arg(long)]
    all: bool,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let Context { cluster, stop, .. } = context;
    let all = options.all;
    let nodes = stop.or(fleet::discover(context)).await?;
    let survey = async |scope| survey::run(context, &nodes, scope, all).await;
    let leads = match options.subject {
        None if options.all_namespaces => return survey(Scope::All).await,
        None => return survey(Scope::Namespace(cluster.namespace.clone())).await,
        Some(Subject::Namespace(name)) => return survey(Scope::Namespace(name)).await,
        Some(Subject::Service(name)) => {
            let report = service::explain(context, cluster, &nodes, &name, all).await?;
            context.terminal.print(&report)?;
            return Ok(Verdict::pass_if(report.is_sound()));
        }
        Some(Subject::Pod(name)) => stop.or(subject::of_pod(cluster, &name)).await?,
        Some(Subject::Address(ip, port)) => stop.or(subject::of_address(cluster, ip, port)).await?,
    };
    let report = service::explain_each(context, &nodes, leads, all).await?;
    context.terminal.print(&report)?;
    Ok(Verdict::pass_if(report.is_sound()))
}
