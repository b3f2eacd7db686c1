//! `explain`: where a Service's connections go, by the API, each agent and each kernel.

mod cause;
mod compare;
mod report;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::report::Explanation;
use crate::cluster::pod::Pod;
use crate::context::Context;
use crate::error::{Error, Result, StopReason, Verdict};
use crate::fleet::admin::Admin;
use crate::fleet::health::Health;
use crate::fleet::{self, Node};
use crate::{bypass, options};

/// The sources are not read at one instant, so a difference may be a change under way.
const SECOND_LOOKS: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(1)];

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Service
    #[arg(value_name = "svc/NAME", value_parser = options::service)]
    service: String,
    /// Show every endpoint, however many there are
    #[arg(long)]
    all: bool,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let (stop, name) = (&context.stop, &*options.service);
    let nodes = stop.or(fleet::discover(context)).await?;
    let (mut report, pods) = look(context, &nodes, name).await?;
    for pause in SECOND_LOOKS {
        if !report.has_differences() {
            break;
        }
        let again = async {
            stop.sleep(pause).await?;
            stop.or(look(context, &nodes, name)).await
        };
        match again.await {
            Err(Error::Stopped(StopReason::Timeout)) => break,
            outcome => report = outcome?.0,
        }
    }
    report.caveats = bypass::look_for(&context.cluster, &[name], &pods).await;
    report.all = options.all;
    context.terminal.print(&report)?;
    Ok(Verdict::pass_if(report.is_sound()))
}

async fn look(context: &Context, nodes: &[Node], name: &str) -> Result<(Explanation, Vec<Pod>)> {
    let (cluster, stop) = (&context.cluster, &context.stop);
    let service = stop.or(cluster.service(name)).await?;
    let pods = stop.or(cluster.pods_of(&service)).await?;
    let slices = stop.or(cluster.slices_of(&service)).await?;
    let listings = service.listings(&slices);
    // Each answer is reduced at once: a thousand whole ones would be large.
    let ask = async |node: &Node| {
        let mut admin = Admin::open(context, node).await?;
        let routing = admin.service(&service.id()).await?;
        let health = Health::of(&admin.status().await?);
        let alone = nodes.len() == 1;
        Ok(compare::view(&service, &listings, &routing, health, alone))
    };
    let views = fleet::fan_out(context, nodes, ask).await?;
    let views: Vec<_> = nodes.iter().map(|node| &*node.name).zip(views).collect();
    Ok((Explanation::new(&service, &slices, &pods, &views), pods))
}
