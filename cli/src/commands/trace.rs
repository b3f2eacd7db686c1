//! `trace`: each change of a Service's pods, hop by hop.

mod change;
mod deliveries;
mod exit;
mod hops;
mod order;
mod probes;
mod report;
#[cfg(test)]
mod tests;
mod timeline;

use std::num::NonZeroUsize;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::MissedTickBehavior;

use self::report::{Line, NodeClock, Totals};
use self::timeline::Timeline;
use crate::cluster::watch::ServiceWatch;
use crate::context::Context;
use crate::error::{Result, Verdict};
use crate::fleet::journal::Journals;
use crate::{bypass, fleet, options};

/// How often to look for changes that are ready to print. It has no part in their times.
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Service
    #[arg(value_name = "svc/NAME", value_parser = options::service)]
    service: String,
    /// Stop after this many changes, instead of at Ctrl-C or --timeout
    #[arg(short, long)]
    count: Option<NonZeroUsize>,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let Context { cluster, stop, .. } = context;
    let clock = context.clock;
    let terminal = context.terminal;
    let service = stop.or(cluster.service(&options.service)).await?;
    let nodes = stop.or(fleet::discover(context)).await?;
    // The journals come first, so that they hold whatever the watches show.
    let mut journals = Journals::follow(context, &nodes, &service.id()).await?;
    let watch = ServiceWatch::start(cluster, &service, "reason=Unhealthy", clock);
    let mut watch = stop.or(watch).await?;
    terminal.stream(&Line::Start {
        service: service.id(),
        nodes: journals.nodes.iter().map(NodeClock::new).collect(),
        caveats: bypass::look_for(cluster, &[&service.name], &watch.pods).await,
    })?;
    let nodes = journals.first_news();
    let mut timeline = Timeline::new(clock.now(), &service, watch.pods, watch.slices, nodes);

    let mut totals = Totals::default();
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut print = |lines: Vec<Line>| {
        for line in lines {
            totals.add(&line);
            terminal.stream(&line)?;
        }
        Result::<_>::Ok(totals.clone())
    };
    let totals = loop {
        tokio::select! {
            // Nothing is given up on while news of it is still queued.
            biased;
            _ = stop.requested() => break print(timeline.finish())?,
            Some((at, update)) = watch.updates.next() => timeline.see(at, update),
            (node, news) = journals.next() => timeline.hear(clock.now(), node, news),
            _ = ticks.tick() => {
                let totals = print(timeline.due(clock.now()))?;
                if options.count.is_some_and(|count| totals.changes >= count.get()) {
                    break totals;
                }
            }
        }
    };
    let verdict = Verdict::pass_if(totals.flagged + totals.unconfirmed == 0);
    terminal.stream(&Line::End(totals))?;
    Ok(verdict)
}
