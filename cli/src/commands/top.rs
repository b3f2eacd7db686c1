//! `top`: who gets connections, and who is refused, over all nodes.

mod clients;
mod report;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::time::Duration;

use self::report::{Column, Layout, Top};
use crate::context::Context;
use crate::error::{Error, Result, Verdict};
use crate::fleet::admin::{Admin, Scope};
use crate::fleet::traffic::Totals;
use crate::fleet::{self, Node};
use crate::options;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Show this Service's endpoints and refused clients [default: the namespace's Services]
    #[arg(value_name = "svc/NAME", value_parser = options::service)]
    service: Option<String>,
    /// Show the Services of all namespaces
    #[arg(short = 'A', long, conflicts_with = "service")]
    all_namespaces: bool,
    /// The column whose largest figure comes first
    #[arg(long, value_enum, value_name = "COLUMN", default_value_t)]
    sort_by: Column,
    /// Show every row, however many there are
    #[arg(long)]
    all: bool,
    /// Show it again and again, until Ctrl-C or --timeout
    #[arg(short, long)]
    watch: bool,
    /// The pause between those rounds, in each of which every node walks its conntrack table
    #[arg(long, value_name = "DURATION", value_parser = options::period, default_value = "5s", requires = "watch")]
    interval: Duration,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let mut top = look(context, &options).await?;
    if !options.watch {
        context.terminal.print(&top)?;
        return Ok(Verdict::pass_if(top.is_whole()));
    }
    loop {
        context.terminal.redraw(&top)?;
        let next = async {
            context.stop.sleep(options.interval).await?;
            context.stop.or(look(context, &options)).await
        };
        match next.await {
            Ok(next) => top = next,
            Err(Error::Stopped(_)) => return Ok(Verdict::pass_if(top.is_whole())),
            // An outage is when the screen is needed.
            Err(
                error @ Error::Api {
                    code: None | Some(429 | 500..),
                    ..
                },
            ) => {
                top.outdated = Some(error.to_string());
            }
            Err(error) => return Err(error),
        }
    }
}

async fn look(context: &Context, options: &Options) -> Result<Top> {
    let Context { cluster, stop, .. } = context;
    let service = match &options.service {
        Some(name) => Some(stop.or(cluster.service(name)).await?),
        None => None,
    };
    let scope = match &service {
        Some(service) => Scope::Service(service.id()),
        None if options.all_namespaces => Scope::All,
        None => Scope::Namespace(cluster.namespace.clone()),
    };
    let nodes = stop.or(fleet::discover(context)).await?;
    let totals = RefCell::new(Totals::default());
    let ask = async |node: &Node| {
        let traffic = Admin::open(context, node).await?.traffic(&scope).await?;
        totals.borrow_mut().add(&node.name, traffic);
        Ok(())
    };
    let outcomes = fleet::fan_out(context, &nodes, ask).await?;
    let outcomes: Vec<_> = nodes.iter().map(|node| &*node.name).zip(outcomes).collect();
    let mut totals = totals.into_inner();
    let layout = Layout {
        sort_by: options.sort_by,
        all: options.all,
    };
    let mut top = Top::new(context.clock.now(), &scope, &outcomes, &totals, layout);
    match service {
        None => top.add_services(totals),
        Some(service) => {
            let sum = totals.take(&service.id());
            let slices = stop.or(cluster.slices_of(&service)).await?;
            let senders = clients::identify(context, &sum.clients).await?;
            top.add_service(&service, &slices, sum, &senders);
        }
    }
    Ok(top)
}
