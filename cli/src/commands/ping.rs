//! `ping`: the time from a write to the API until it is in each node's kernel.

mod report;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sluice_proto::admin::Entry;

use self::report::{Flip, Line, Reply, Tally};
use self::target::Target;
use crate::clock::{Offset, seconds};
use crate::context::Context;
use crate::error::{Error, Result, Verdict};
use crate::fleet::journal::{Journals, News};
use crate::summary::{count, group};
use crate::terminal::{self, Progress, Tone};
use crate::{fleet, options};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// How many changes to time; 0 goes on until Ctrl-C or --timeout
    #[arg(short, long, default_value_t = 10)]
    count: usize,
    /// The pause between changes
    #[arg(short, long, value_name = "DURATION", value_parser = options::duration, default_value = "250ms")]
    interval: Duration,
    /// How long a node may take before the change counts as lost
    #[arg(short = 'W', long, value_name = "DURATION", value_parser = options::period, default_value = "5s")]
    patience: Duration,
}

struct Pinger<'a> {
    context: &'a Context,
    options: Options,
    journals: Journals,
    /// Each node, and why it is not being followed if it is not.
    nodes: BTreeMap<String, Option<String>>,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let nodes = context.stop.or(fleet::discover(context)).await?;
    let mut target = Target::new(&context.cluster);
    let journals = Journals::follow(context, &nodes, &target.id()).await?;
    let nodes = journals.nodes.iter().cloned();
    let mut pinger = Pinger {
        context,
        options,
        nodes: nodes.map(|(node, offset)| (node, offset.err())).collect(),
        journals,
    };
    let mut tally = Tally::new(pinger.nodes.keys());
    let outcome = pinger.ping(&mut target, &mut tally).await;
    let removal = target.remove().await;
    if removal.is_err() {
        let id = target.id();
        terminal::note(Tone::Bad.on(format!("the Service {id} may be left over: delete it")));
    }
    match outcome {
        // As with ping, Ctrl-C is a way to ask for the summary.
        Err(Error::Stopped(_)) if tally.flips() > 0 => {}
        outcome => outcome?,
    }
    let summary = tally.summary();
    let verdict = Verdict::pass_if(summary.lost == 0);
    context.terminal.stream(&Line::Summary(summary))?;
    removal.map(|()| verdict)
}

impl Pinger<'_> {
    async fn ping(&mut self, target: &mut Target, tally: &mut Tally) -> Result<()> {
        let Context { clock, stop, .. } = self.context;
        let terminal = self.context.terminal;
        target.create().await?;
        let (service, nodes) = (target.id(), self.nodes.len());
        terminal.stream(&Line::Start { service, nodes })?;
        // A flip that overtook the Service on its way to a node would change nothing there.
        self.collect(|entry| entry.moves.iter().any(|step| step.entered))
            .await?;

        loop {
            let sent = clock.now();
            let version = target.flip().await?;
            let write_seconds = seconds(sent, clock.now());
            let is_flip = |entry: &Entry| {
                let mut object = entry.object.iter();
                entry.wrote
                    && object.any(|o| o.resource_version == version && o.kind == "EndpointSlice")
            };
            let mut entries = self.collect(is_flip).await?;
            let (mut replies, mut lost) = (Vec::new(), Vec::new());
            for (node, trouble) in &self.nodes {
                let Some((entry, offset)) = entries.remove(node) else {
                    let why = trouble.as_deref().unwrap_or("no commit in time");
                    lost.push((&**node, why.into()));
                    continue;
                };
                match Reply::new(node, sent, &entry, offset) {
                    Some(reply) => replies.push(reply),
                    None => lost.push((&**node, "the kernel rejected it".into())),
                }
            }
            let flip = Flip {
                sequence: tally.flips() + 1,
                write_seconds,
                replies,
                lost: group(lost),
            };
            tally.add(&flip);
            terminal.stream(&Line::Flip(flip))?;
            if tally.flips() == self.options.count {
                return Ok(());
            }
            stop.sleep(self.options.interval).await?;
        }
    }

    /// Waits for a wanted entry from each node that is being followed.
    async fn collect(
        &mut self,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Result<BTreeMap<String, (Entry, Offset)>> {
        let deadline = tokio::time::Instant::now() + self.options.patience;
        let followed = self.nodes.iter().filter(|(_, trouble)| trouble.is_none());
        let mut awaited: BTreeSet<_> = followed.map(|(node, _)| node.clone()).collect();
        let (mut entries, progress) = (BTreeMap::new(), Progress::start());
        // With no node to wait for, this is the time for one to come back.
        while !awaited.is_empty() || entries.is_empty() {
            let next = async { Ok(tokio::time::timeout_at(deadline, self.journals.next()).await) };
            let Ok((node, news)) = self.context.stop.or(next).await? else {
                break;
            };
            match news {
                News::Entry(entry, offset) if wanted(&entry) => {
                    awaited.remove(&node);
                    entries.insert(node, (*entry, offset));
                }
                News::Lost(why) => drop(self.nodes.insert(node, Some(why))),
                News::Following(_) => drop(self.nodes.insert(node, None)),
                News::Entry(..) | News::Gap(_) => {}
            }
            progress.show(&format!("waiting for {}", count(awaited.len(), "node")));
        }
        Ok(entries)
    }
}
