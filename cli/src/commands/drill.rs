//! `drill`: roll a Deployment under traffic, and say what that dropped and why.
//!
//! [`survey`] and [`brief`] come before any change, [`rehearsal`] makes the changes and watches,
//! [`clean_up`] puts them back, and [`findings`] turns what was seen into the [`receipt`].

mod advice;
mod baseline;
mod brief;
mod cause;
mod clean_up;
mod client;
mod findings;
mod observer;
mod options;
mod placer;
mod progress;
mod receipt;
mod record;
mod rehearsal;
mod requests;
mod sample;
mod survey;
#[cfg(test)]
mod tests;
mod timeline;
mod twin;
mod workload;

use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;

use self::brief::Brief;
use self::clean_up::Steps;
use self::findings::{Heading, Seen};
pub use self::options::Options;
use self::receipt::file::{self, Files};
use self::receipt::{Ending, Receipt};
use self::record::{Pause, Record};
use self::sample::Sample;
use self::survey::{Outset, Survey};
use crate::cluster::{may_exist, random_name};
use crate::context::Context;
use crate::error::{Error, Result, StopReason, Verdict};
use crate::terminal::{self, Terminal, Tone};

pub const TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What was seen if the roll was begun, and how putting things back went.
type Outcome = (Result<(Heading, Seen)>, Steps);

pub async fn run(context: &Context, options: &Options) -> Result<Verdict> {
    if options.cleanup {
        return clean_up::run(context, options).await;
    }
    let drill = random_name("sluice-drill");
    let files = Files::at(options.receipt.as_deref().unwrap_or(drill.as_ref()))?;
    let stop = &context.stop;
    let outset = stop.or(Outset::gather(context, options, drill)).await?;
    let outcome = match (&options.deployment, options.sample) {
        (Some(name), _) => {
            let survey = stop.or(Survey::take(context, &outset, name)).await?;
            let brief = Brief::new(&outset, &survey.subject, &survey.workload, &files);
            if !brief.is_confirmed(context, options).await? {
                return Ok(Verdict::Pass);
            }
            drill_deployment(context, &survey).await
        }
        (None, reaction) => {
            let sample = Sample::new(&outset, reaction.expect("the flags' group has one"));
            stop.or(Sample::check(context)).await?;
            let (subject, workload) = sample.preview();
            let brief = Brief::new(&outset, &subject, &workload, &files);
            if !brief.is_confirmed(context, options).await? {
                return Ok(Verdict::Pass);
            }
            drill_sample(context, &outset, &sample).await
        }
    };
    conclude(context.terminal, outcome, &files)
}

/// Needs no cluster.
pub fn show(terminal: Terminal, path: &Path, options: &Options) -> Result<Verdict> {
    let receipt = file::read(path)?;
    if let Some(prefix) = &options.receipt {
        Files::at(prefix)?.write(&receipt)?;
    }
    terminal.print(&receipt)?;
    Ok(Verdict::pass_if(receipt.passed))
}

async fn drill_deployment(context: &Context, survey: &Survey<'_>) -> Outcome {
    let record = survey.record(context.clock.now());
    let written = context
        .cluster
        .create::<ConfigMap>(&record.config_map())
        .await;
    let is_ours = may_exist(&written);
    let seen = match written {
        Ok(_) => rehearsal::run(context, survey, &record).await,
        Err(error) if error.is_status(409) => Err(survey::taken(&survey.subject)),
        Err(error) => Err(error),
    };
    let steps = match is_ours {
        true => put_back(context, &record, &seen).await,
        false => Steps::default(),
    };
    (seen, steps)
}

async fn put_back(context: &Context, record: &Record, seen: &Result<(Heading, Seen)>) -> Steps {
    let paused = matches!(seen, Ok((_, seen)) if seen.end.0 == Ending::Paused);
    let pause = if paused { Pause::Keep } else { Pause::Lift };
    clean_up::after(&context.cluster, record, pause).await
}

/// The namespace takes all else with it.
async fn drill_sample(context: &Context, outset: &Outset<'_>, sample: &Sample) -> Outcome {
    let inside = Context {
        cluster: context.cluster.within(&sample.namespace),
        ..context.clone()
    };
    let work = async {
        sample.deploy(&inside).await?;
        let survey = inside
            .stop
            .or(Survey::take(&inside, outset, sample::NAME))
            .await?;
        rehearsal::run(&inside, &survey, &survey.record(inside.clock.now())).await
    };
    let seen = work.await;
    (
        seen,
        clean_up::namespace(&context.cluster, &sample.namespace).await,
    )
}

fn conclude(terminal: Terminal, (seen, steps): Outcome, files: &Files) -> Result<Verdict> {
    let (heading, seen) = seen.inspect_err(|_| steps.complain())?;
    let receipt: Receipt = findings::receipt(heading, seen, steps.words.clone());
    // Each is tried, so that one place is enough to keep what was found.
    let (written, printed) = (files.write(&receipt), terminal.print(&receipt));
    if written.is_ok() {
        terminal::note(Tone::Faint.on(format!("The receipt is in {files}.")));
    }
    steps.outcome().and(written).and(printed)?;
    match receipt.rollout.ending {
        Ending::Interrupted => Err(Error::Stopped(StopReason::Interrupted)),
        Ending::Broken => Err(Error::Unanswerable(receipt.rollout.detail)),
        _ => Ok(Verdict::pass_if(receipt.passed)),
    }
}
